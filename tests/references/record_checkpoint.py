"""Record a checkpoint of an unfinished fine-tune as release 0.1.0 wrote it, and the metrics of the whole run.

Run `PYTHONPATH=RELEASE_0_1_0 python tests/references/record_checkpoint.py`, so that `launcher` is that release's.
"""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from launcher import load_config
from tests.models import TINY, write_model
from tests.references.record_training import make_samples

CHECKPOINT = Path(__file__).with_name("checkpoint-0.1.0.safetensors")
METRICS = Path(__file__).with_name("checkpoint-0.1.0.json")
STOPPED_AFTER = 3


def write_job(folder):
    rows = [{"input_ids": ids.tolist(), "labels": labels.tolist()} for ids, labels in make_samples(TINY["vocab_size"])]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {
        "run_mode": "finetune",
        "pretrained_model_dir": str(write_model(folder / "model")),
        "output_dir": str(folder),
        "model.model_config.compute_dtype": "float32",
        "cpu.threads": 1,
        "train_dataset.data_loader": {"data_files": str(folder / "rows.jsonl"), "shuffle": True},
        "lora": {"rank": 1, "dropout": 0.2},
        "runner_config": {"epochs": 3, "batch_size": 2},
        "lr_schedule.learning_rate": 0.01,
        "optimizer.weight_decay": 0.1,
        "finetune.eval_split": 2,
    }
    return load_config(None, settings)


def main():
    from launcher.backends.cpu.training.trainer import Trainer

    def interrupt(step, _):
        if step == STOPPED_AFTER:
            raise KeyboardInterrupt

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        config = write_job(folder)
        with suppress(KeyboardInterrupt):
            Trainer(config, folder).train(interrupt)
        shutil.copyfile(folder / "checkpoint.safetensors", CHECKPOINT)
        trainer = Trainer(config, folder)
        trainer.train(interrupt)
    metrics = {key: [row[key] for row in trainer.history if key in row] for key in ("loss", "grad_norm", "eval_loss")}
    METRICS.write_text(json.dumps(metrics) + "\n")


if __name__ == "__main__":
    main()
