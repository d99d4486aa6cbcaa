"""The table of run modes. Code asks `config.mode` what a job does, and never compares names."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class RunMode:
    module: str
    """Its module in `launcher.modes`."""
    keys: frozenset[str]
    """The top-level keys that it reads and some other mode does not."""
    runs_model: bool
    """Whether it loads weights onto a device."""
    generates: bool = False
    trains: bool = False
    allows_random_weights: bool = False
    """Whether it may start from a model that has no weights yet."""
    is_interactive: bool = False
    """Whether it runs until someone stops it, and so has no result and cannot be queued."""

    @property
    def reads_prompts(self) -> bool:
        return "predict_data" in self.keys

    @property
    def reads_training_data(self) -> bool:
        return "train_dataset" in self.keys


_GENERATION = frozenset({"generation_config"})
_DATA = frozenset({"train_dataset", "preprocess"})
_TRAINER = frozenset({"lora", "finetune", "runner_config", "runner_wrapper", "optimizer", "lr_schedule"})
_FINETUNE = RunMode(module="finetune", keys=_DATA | _TRAINER, runs_model=True, trains=True)

RUN_MODES = {
    "predict": RunMode(
        module="predict",
        keys=_GENERATION | {"predict_data", "save_file", "save_token_ids"},
        runs_model=True,
        generates=True,
    ),
    "chat": RunMode(module="chat", keys=_GENERATION, runs_model=True, generates=True, is_interactive=True),
    "preprocess": RunMode(module="preprocess", keys=_DATA, runs_model=False),
    "finetune": _FINETUNE,
    "train": replace(_FINETUNE, allows_random_weights=True),
}
