"""The MindFormers config for training, worked out without importing it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.lora import pet_config
from launcher.backends.ascend.model import Model, is_training_checkpoint
from launcher.backends.ascend.parallel import Degrees
from launcher.backends.ascend.settings import common_settings, in_model, overlay
from launcher.config import Config
from launcher.data.plan import data_loader
from launcher.errors import InputError, raise_together

TRAINABLE = ("qwen3", "qwen3_moe", "deepseek_v3")
RESHARDED = ("qwen3", "qwen3_moe")
"""The families whose Hugging Face weights MindFormers splits as it loads them, with no converted copy."""
SAVE_EVERY = 500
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
        raise_together(
            degrees.training_problems(cards) + degrees.model_problems(model, training=True) + _refusals(config)
        )
        settings = common_settings(
            config, model, overlay(_defaults(config), {} if config.use_legacy else MODEL_DEFAULTS)
        )
        fixed = {
            "run_mode": config.run_mode,
            "use_parallel": cards > 1,
            "parallel_config": {"data_parallel": degrees.data_parallel},
            "runner_config": _batching(config, settings, degrees),
            **in_model(pet_config=pet_config(config, model)),
        }
        settings = overlay(settings, fixed)
        if not any(callback.get("type") == "CheckpointMonitor" for callback in settings["callbacks"]):
            monitor = {"type": "CheckpointMonitor", "save_checkpoint_steps": SAVE_EVERY, "keep_checkpoint_max": 2}
            settings["callbacks"].append(monitor | {"integrated_save": False, "checkpoint_format": "safetensors"})
        return cls(model, degrees, settings)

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


def _defaults(config: Config) -> Settings:
    return {
        "optimizer": {"type": "AdamW"},
        "runner_wrapper": {"type": "MFTrainOneStepCell", "scale_sense": 1.0, "use_clip_grad": True},
        "train_dataset_task": {"type": "CausalLanguageModelDataset"},
        "parallel": {"parallel_mode": 1},
        "context": {"ascend_config": {"precision_mode": "must_keep_origin_dtype"}},
        "callbacks": [{"type": "MFLossMonitor"}],
        "runner_config": {"batch_size": 1, "gradient_accumulation_steps": 1},
    }


def _batching(config: Config, settings: Settings, degrees: Degrees) -> Settings:
    """MindFormers drops gradient accumulation on one card and in a pipeline, so there it joins the batch."""
    runner = settings["runner_config"]
    batch_size = (config.train_dataset and config.train_dataset.batch_size) or runner["batch_size"]
    if degrees.pipeline_stage > 1 or degrees.data_parallel * degrees.cards_per_replica == 1:
        return {"batch_size": batch_size * runner["gradient_accumulation_steps"], "gradient_accumulation_steps": 1}
    return {"batch_size": batch_size}


def _refusals(config: Config) -> list[InputError]:
    given, problems = config.to_dict(), []
    callbacks = given.get("callbacks") or []
    if not isinstance(callbacks, list) or not all(isinstance(item, dict) and "type" in item for item in callbacks):
        problems.append(InputError("expected a list, as in `- type: MFLossMonitor`", config.where("callbacks")))
    if config.train_dataset and data_loader(config).is_ours:
        problems += [
            InputError("on Ascend every batch has one shape, made from our rows", config.where(key), "remove this key")
            for name, usual in {"drop_remainder": True, "dynamic_batch": False, "eod_reset": False}.items()
            if getattr(config.train_dataset, name) not in (usual, None) and (key := f"train_dataset.{name}")
        ]
    if config.use_legacy:
        return problems
    if (given.get("micro_batch_interleave_num") or 1) != 1:
        problems.append(InputError("only a legacy model can use this", config.where("micro_batch_interleave_num")))
    return problems
