"""Two real training steps on one card, for `mindlaunch check --on-device`."""

from itertools import accumulate
from pathlib import Path
from typing import Any

from launcher.backends.ascend import runtime
from launcher.backends.ascend.staging import make_once
from launcher.backends.ascend.training import rows
from launcher.backends.ascend.training.plan import TrainingPlan
from launcher.backends.ascend.training.trainer import started_trainer, trainer_settings
from launcher.backends.ascend.training.weights import StartingModel
from launcher.config import Config
from launcher.data.rows import IGNORED
from launcher.errors import InputError
from launcher.vocab.library import import_transformers

LEARNING_RATE = 1e-4


def trial_step(config: Config, samples: list[list[int]], work: Path) -> list[float]:
    """The loss of the samples, packed into one row with every token supervised, before a step and after it.

    The job's data, schedule and degrees play no part. Without LoRA only the first layer learns, so that a model
    which needs several cards to train fits one, and gradients still pass through every layer.
    """
    if config.use_legacy:
        raise InputError("a trial step needs a model that is not legacy", "--on-device", "set use_legacy: False")
    config = config.override(
        {
            "output_dir": str(work),
            "use_parallel": False,
            "parallel.enable_parallel_optimizer": False,
            "train_dataset.batch_size": 1,
            "train_dataset.repeat": 1,
            "runner_config.gradient_accumulation_steps": 1,
            "runner_config.epochs": 1,
            "runner_config.stop_step": 0,
        }
    )
    plan = TrainingPlan.make(config, 1)
    start = StartingModel.read(config, plan.model)
    make_once(model := runtime.work_folder(config) / "model", start.write)
    packed = _packed_twice(samples)
    rows.save_rows(packed, work / "rows")
    settings = trainer_settings(
        plan, model, start.checkpoint(model), rows.row_keys(config, plan, packed, work / "rows")
    )
    settings = {key: value for key, value in settings.items() if key not in ("do_eval", "grouped_lr_schedule")}
    settings["lr_schedule"] = {"type": "ConstantWarmUpLR", "learning_rate": LEARNING_RATE, "warmup_steps": 0}
    settings["callbacks"] = [{"type": "MFLossMonitor"}]
    settings["runner_config"]["sink_size"] = 1
    settings["runner_wrapper"]["scale_sense"] = 1.0  # a dynamic loss scale may skip the first steps
    settings.get("checkpoint", {})["no_load_optim"] = True

    def train_first_layer(network: Any) -> None:
        for parameter in [] if "pet_config" in plan.model_keys else network.trainable_params():
            parameter.requires_grad = parameter.name.startswith("decoder.layers.0.")

    losses: list[float] = []
    with started_trainer(config, plan, settings, train_first_layer) as trainer:
        from launcher.backends.ascend.training.callbacks import Monitor

        trainer.add_callback(Monitor(trainer.trainer, lambda row, _: losses.append(row["loss"]), None, None))
        trainer.train()
    return losses


def _packed_twice(samples: list[list[int]]) -> Any:
    """Long enough for the compressed mask, which most jobs use."""
    import_transformers()
    from datasets import Dataset

    padding = [0] * max(rows.MIN_COMPRESSED_LENGTH - sum(map(len, samples)), 0)
    labels = [label for sample in samples for label in (*sample[1:], IGNORED)] + [IGNORED] * len(padding)
    row = {
        "input_ids": [token for sample in (*samples, padding) for token in sample],
        "labels": labels,
        "loss_mask": [int(label != IGNORED) for label in labels],
        "position_ids": [position for sample in (*samples, padding) for position in range(len(sample))],
        "actual_seq_len": list(accumulate(map(len, (*samples, padding, [])))),  # a job's rows have unused places too
    }
    return Dataset.from_list([row, row])
