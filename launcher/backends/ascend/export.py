"""The device's part of `mindlaunch export mindformers`: the staged model, the rows and MindFormers' settings."""

from pathlib import Path

from launcher.backends.ascend.inference_plan import InferencePlan
from launcher.backends.ascend.settings import Settings, overlay
from launcher.backends.ascend.staging import model_keys, write_model
from launcher.backends.ascend.training.export import export_training
from launcher.config import Config
from launcher.errors import InputError


def export_mindformers(config: Config, output: Path, draft: Path) -> Settings:
    """Write the files into `draft`, and return settings that find them in `output`."""
    cards = config.cluster.nodes * config.cluster.workers_per_node
    if config.mode.trains:
        return export_training(config, cards, output, draft)
    plan = InferencePlan.make(config, cards)
    if rope := plan.model.rope:
        cause = f"run_mindformer.py cannot compute this model's {rope.rope_type} rope_scaling"
        raise InputError(cause, "pretrained_model_dir", "use `mindlaunch run`")
    write_model(config, plan.model, draft / "model")
    return overlay(plan.settings, model_keys(config, output / "model", draft / "model"))
