"""The MindFormers config for training, worked out without importing it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.lora import pet_config
from launcher.backends.ascend.model import Model, is_training_checkpoint
from launcher.backends.ascend.parallel import Degrees
from launcher.backends.ascend.settings import common_settings, in_model, overlay
from launcher.config import Config
from launcher.config.mindformers import ARGUMENTS
from launcher.errors import InputError, raise_together, suggest

# The families that MindFormers trains, each with what config.json does not tell it.
TRAINABLE: dict[str, Settings] = {
    "qwen3": {},
    "qwen3_moe": {"moe_grouped_gemm": True, "router_dense_type": "float32"},
    "deepseek_v3": {"moe_grouped_gemm": True, "qk_layernorm": True, "mla_qkv_concat": False},
}
RESHARDED = ("qwen3", "qwen3_moe")
"""The families whose Hugging Face weights MindFormers splits as it loads them, with no converted copy."""
MERGE_FIRST = "merge it with `mindlaunch export merged`, and train a new one on the result"
SAVE_EVERY = 500
DEFAULTS = {
    "runner_wrapper": {"type": "MFTrainOneStepCell", "scale_sense": 1.0},
    "train_dataset_task": {"type": "CausalLanguageModelDataset"},
    "parallel": {"parallel_mode": 1},
    "callbacks": [{"type": "MFLossMonitor"}],
}
MODEL_DEFAULTS = in_model(
    params_dtype="float32",
    rotary_dtype="float32",
    qkv_concat=True,
    hidden_dropout=0.0,
    use_interleaved_weight_layout_mlp=True,
    use_contiguous_weight_layout_attention=False,
)


@dataclass(frozen=True)
class TrainingPlan:
    model: Model
    degrees: Degrees
    settings: Settings
    """All but what depends on the rows and on where the weights are."""

    @classmethod
    def make(cls, config: Config, cards: int) -> Self:
        model, degrees = Model.read(config), Degrees.read(config, cards)
        if not config.use_legacy and model.family not in TRAINABLE:
            fix = f"use one of {', '.join(TRAINABLE)}, or a legacy config"
            raise InputError("MindFormers cannot train this family of models", "pretrained_model_dir", fix)
        if model.shapes and model.context_length < model.settings["max_position_embeddings"]:
            raise InputError("MindFormers would ignore its sliding window", "pretrained_model_dir", "train it on a CPU")
        raise_together(
            degrees.training_problems(cards) + degrees.model_problems(model, training=True) + _refusals(config)
        )
        of_model = {} if config.use_legacy else overlay(MODEL_DEFAULTS, in_model(**TRAINABLE[model.family]))
        settings = common_settings(config, model, overlay(DEFAULTS, of_model))
        raise_together(_unknown_arguments(config, settings))
        fixed = {
            "run_mode": config.run_mode,
            "use_parallel": cards > 1,
            "parallel_config": asdict(degrees),
            "runner_config": _batching(config, degrees),
            "optimizer": config.optimizer.model_dump(mode="json", exclude_unset=True) | {"type": config.optimizer.type},
            "runner_wrapper": config.runner_wrapper.model_dump(mode="json"),
            "callbacks": _callbacks(config, settings["callbacks"]),
            **in_model(pet_config=pet_config(config, model)),
        }
        return cls(model, degrees, overlay(settings, fixed) | {"lr_schedule": _schedule(config)})

    def loading(self, weights: str, resume: bool = False) -> Settings:
        """The keys that make MindFormers start from `weights`. It has an older checkpoint layout and a newer."""
        resume = resume or bool(self.settings.get("resume_training"))
        is_older = (Path(weights) / "rank_0").exists() or Path(weights).is_file()
        if not self.settings.get("use_legacy_format", is_older or self.model.family not in RESHARDED):
            checkpoint = {"load_path": weights, "no_load_optim": not resume}
            return {"use_legacy_format": False, "auto_trans_ckpt": False, "checkpoint": checkpoint}
        is_whole = bool(weights) and not (Path(weights) / "rank_0").exists()
        splits = self.settings["use_parallel"] and is_whole
        return {"load_checkpoint": weights, "resume_training": resume, "auto_trans_ckpt": splits or None}

    def resuming(self, checkpoints: Path) -> Settings | None:
        """The keys that carry on from this job's own last checkpoint, if it has one."""
        if not is_training_checkpoint(checkpoints):
            return None
        keys = self.loading(str(checkpoints), resume=True) | {"auto_trans_ckpt": False}
        if (checkpoints / "rank_0").exists():
            if not (checkpoints / "rank_0/meta.json").exists():
                return None
            keys["load_ckpt_format"] = "ckpt" if any(checkpoints.glob("rank_0/*.ckpt")) else "safetensors"
        return keys


def _schedule(config: Config) -> Settings:
    """Spelt out, since MindFormers has defaults for a missing section but none for a missing key."""
    schedule = config.lr_schedule
    keys = schedule.model_dump(mode="json", exclude_none=True)
    if schedule.warmup_steps:
        keys.pop("warmup_ratio", None)  # a ratio of 0 would win over the steps
    return keys


def _batching(config: Config, degrees: Degrees) -> Settings:
    """MindFormers drops gradient accumulation on one card and in a pipeline, so there it joins the batch."""
    runner = config.runner_config
    batch_size = (config.train_dataset and config.train_dataset.batch_size) or runner.batch_size
    steps = runner.gradient_accumulation_steps
    if degrees.pipeline_stage > 1 or degrees.data_parallel * degrees.cards_per_replica == 1:
        batch_size, steps = batch_size * steps, 1
    return {"epochs": runner.epochs, "batch_size": batch_size, "gradient_accumulation_steps": steps}


def _callbacks(config: Config, given: list[Settings]) -> list[Settings]:
    """Left to itself, MindFormers saves nothing and never acts on `stop_step`."""
    callbacks = list(given)
    if not any(callback["type"] == "CheckpointMonitor" for callback in given):
        callbacks.append(
            {
                "type": "CheckpointMonitor",
                "save_checkpoint_steps": config.finetune.save_steps or SAVE_EVERY,
                "keep_checkpoint_max": 2,
                "integrated_save": False,
                "checkpoint_format": "safetensors",
            }
        )
    elif config.finetune.save_steps:
        raise InputError("CheckpointMonitor under callbacks sets this too", "finetune.save_steps", "keep one of them")
    if config.runner_config.stop_step:
        callbacks.append({"type": "TrainCallBack", "stop_step": config.runner_config.stop_step})
    return callbacks


def _unknown_arguments(config: Config, settings: Settings) -> list[InputError]:
    sections = {f"callbacks.{number}": callback for number, callback in enumerate(settings["callbacks"])}
    return [
        InputError("unknown key", config.where(f"{place}.{key}"), suggest(key, known) or "remove it")
        for place, section in (sections | {"runner_wrapper": settings["runner_wrapper"]}).items()
        if (known := ARGUMENTS.get(str(section["type"]), "").split())
        for key in section
        if key not in (*known, "type")
    ]


def _refusals(config: Config) -> list[InputError]:
    given, data = config.to_dict(), config.train_dataset
    callbacks = [] if given.get("callbacks") is None else given["callbacks"]
    is_list = isinstance(callbacks, list) and all(isinstance(item, dict) and "type" in item for item in callbacks)
    interleaves = given.get("micro_batch_interleave_num") not in (None, 1)
    one_shape = "on Ascend every batch has the same shape", "remove this key"
    is_misplaced = config.optimizer.learning_rate and "learning_rate" not in config.lr_schedule.model_fields_set
    rules = {
        "adapter_dir": (config.adapter_dir and config.lora, "only a CPU run goes on training an adapter", MERGE_FIRST),
        "optimizer.learning_rate": (is_misplaced, "the rate comes from lr_schedule", "move it there"),
        "callbacks": (not is_list, "expected a list", "write items such as `- type: MFLossMonitor`"),
        "finetune.eval_split": (config.finetune.eval_split, "only a CPU run holds samples out", "use eval_dataset"),
        "lr_schedule.warmup_epochs": (config.lr_schedule.warmup_epochs, "MindFormers fails on it", "use warmup_ratio"),
        "micro_batch_interleave_num": (interleaves and not config.use_legacy, "needs a legacy model", "remove it"),
    }
    if data and data.data_loader.is_ours:
        rules |= {
            "train_dataset.drop_remainder": (not data.drop_remainder, *one_shape),
            "train_dataset.dynamic_batch": (data.dynamic_batch, *one_shape),
            "train_dataset.eod_reset": (data.eod_reset, "our rows mark their own boundaries", "use PackingHandler"),
        }
    return [InputError(cause, config.where(key), fix) for key, (broken, cause, fix) in rules.items() if broken]
