"""`run_mode: finetune` and `train` on Ascend: MindFormers' Trainer, fed by our handlers."""

import logging
import shutil
from pathlib import Path
from typing import Any

from launcher.backends.ascend import host, runtime
from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.lora import adapter_matrices
from launcher.backends.ascend.rows import row_keys, write_rows
from launcher.backends.ascend.settings import overlay
from launcher.backends.ascend.staging import make_once, stage_model
from launcher.backends.ascend.training_plan import TrainingPlan
from launcher.checkpoint.adapter import write_adapter
from launcher.config import Config
from launcher.data.plan import data_loader
from launcher.files import atomic

log = logging.getLogger(__name__)


def train(config: Config, work: Path) -> None:
    """Every worker calls this. `work` is a folder that they share, and that no other job uses."""
    output = Path(config.output_dir).resolve()
    plan = TrainingPlan.make(config, host.worker_count())
    model = stage_model(config, plan.model, runtime.work_folder(config))
    rows = work.resolve() / "rows"
    if data_loader(config).is_ours:
        make_once(rows, lambda draft: write_rows(config, draft))
    settings = trainer_settings(config, plan, model, rows)
    if resuming := plan.resuming(output / "checkpoint"):
        log.info("resuming from %s", output / "checkpoint")
        settings = overlay(settings, resuming)

    with runtime.started(config, settings, "training") as theirs:
        from mindformers import Trainer
        from mindformers.tools.logger import get_logger

        get_logger().addHandler(_Losses())
        trainer = Trainer(theirs)
        trainer.train()
    log.info("the checkpoints are in %s", output / "checkpoint")
    if config.lora and host.rank() == 0:
        _save_adapter(config, plan, trainer.trainer.network, output / "adapter")


def trainer_settings(
    config: Config, plan: TrainingPlan, model: Settings, rows: Path, written_at: Path | None = None
) -> Settings:
    """The whole MindFormers config, given the keys of the staged model and the folder of the rows."""
    if data_loader(config).is_ours:
        data = row_keys(config, plan, rows, written_at)
    else:
        data = {"train_dataset": config.to_dict()["train_dataset"]}
    settings = overlay(plan.settings, model, plan.loading(model["load_checkpoint"]), data)
    # A stock file repeats train_dataset here through an anchor, and MindFormers fills it in again by itself.
    settings["train_dataset_task"].pop("dataset_config", None)
    return settings


class _Losses(logging.Handler):
    """Passes on the line that MindFormers logs for each step."""

    def emit(self, record: logging.LogRecord) -> None:
        if str(record.msg).startswith("{ Epoch:"):
            log.info("%s", record.getMessage().lstrip("{ "))


def _save_adapter(config: Config, plan: TrainingPlan, network: Any, folder: Path) -> None:
    if plan.degrees.cards_per_replica > 1 or plan.settings["parallel"].get("enable_parallel_optimizer"):
        log.info("no card holds the whole adapter, so it is in the checkpoints only")
        return
    trained = {parameter.name: parameter.asnumpy().astype("float32") for parameter in network.trainable_params()}
    with atomic(folder) as draft:
        write_adapter(adapter_matrices(trained), config, draft)
        shutil.rmtree(folder, ignore_errors=True)  # left by an attempt that was killed just before its end
    log.info("the adapter is in %s", folder)
