"""`run_mode: finetune` and `train`: a LoRA adapter on CPU, or MindFormers' Trainer on Ascend."""

import logging
import shutil
from pathlib import Path

from launcher.backends import choose_device, device_of, serve_as_scheduler
from launcher.backends.ascend import host
from launcher.backends.cpu.training.plan import find_problems
from launcher.backends.cpu.training.trainer import METRICS, PLOT, Trainer
from launcher.config import Config
from launcher.data.plan import Plan, data_loader
from launcher.data.source import KEY, open_source
from launcher.errors import InputError, raise_together
from launcher.files import atomic
from launcher.modes.preprocess import describe_plan
from launcher.store.identity import Job, model_files, settings_of
from launcher.store.output import Output, Summary, claim
from launcher.workers import Worker

log = logging.getLogger(__name__)

ADAPTER, ASCEND_CHECKPOINTS = "adapter", "checkpoint"
KEYS = ("seed", "model", "lora", "runner_config", "optimizer", "lr_schedule", "runner_wrapper", "finetune.eval_split")
BATCH_KEYS = tuple(f"train_dataset.{key}" for key in ("batch_size", "drop_remainder", "repeat", "seed"))
CPU_KEYS = ("cpu.kernels",)
ASCEND_KEYS = ("use_legacy", KEY, "parallel_config", "moe_config", "grouped_lr_schedule", "lr_scale", "layer_decay")


def run(config: Config) -> None:
    worker = Worker.from_environment()
    if worker.is_scheduler:
        serve_as_scheduler(config)
        return
    config = worker.take_resources(config)
    on_cpu = choose_device(config) == "CPU"
    _check(config, worker, on_cpu)
    with claim(config, describe(config), worker) as output:
        if output.summary is not None:
            log.info("this job has finished already")
        elif on_cpu:
            _on_cpu(output)
        else:
            _on_ascend(output)
    if on_cpu and output.summary:
        adapter, metrics, plot = output.job.outputs
        log.info("%s: see %s and %s", output.summary["text"], plot, metrics)
        log.info("the adapter is in %s: give that as adapter_dir to try it", adapter)


def describe(config: Config) -> Job:
    on_cpu, loader = device_of(config) == "CPU", data_loader(config)
    names = (ADAPTER, METRICS, PLOT) if on_cpu else (ASCEND_CHECKPOINTS, *[ADAPTER] * bool(config.lora))
    settings = settings_of(config, KEYS + BATCH_KEYS + (CPU_KEYS if on_cpu else ASCEND_KEYS))
    has_weights = on_cpu or bool(config.load_checkpoint or config.pretrained_model_dir)
    files = model_files(config, weights=has_weights)
    if loader.is_ours or on_cpu:
        data = describe_plan(Plan.of(config), open_source(loader))
        settings = {name: value for name, value in settings.items() if not name.startswith(KEY)} | dict(data.settings)
        files = dict(data.files) | files
    outputs = tuple(Path(config.output_dir) / name for name in names)
    return Job(outputs, settings, files, summary_keys=("text",) if on_cpu else ())


def _check(config: Config, worker: Worker, on_cpu: bool) -> None:
    if on_cpu and worker.count > 1:
        cause = f"training on a CPU takes one worker, and this is one of {worker.count}"
        raise InputError(cause, fix="start one process, which uses every core, or train on Ascend")
    if on_cpu:
        raise_together(find_problems(config))
    elif worker.count != host.worker_count():  # each would train alone, into the same checkpoints
        raise InputError("training on several cards needs msrun", fix="start the job with `mindlaunch submit`")


def _on_cpu(output: Output) -> None:
    from launcher.backends.cpu.kernels.compiler import announcing_compilation

    config, folder = output.config, output.job.outputs[0]
    with announcing_compilation():
        trainer = Trainer(config, output.work)
        adapter = trainer.train(output.report)

    def gather() -> Summary:
        assert config.lora
        with atomic(folder) as draft:
            adapter.write(draft, config.pretrained_model_dir or config.load_checkpoint, config.lora.dropout)
            shutil.rmtree(folder, ignore_errors=True)  # left by a run that was killed just before its end
        changes = [
            f"{name} went from {losses[0]:.4f} to {losses[-1]:.4f}"
            for key, name in (("loss", "the loss"), ("eval_loss", "the held-out loss"))
            if (losses := [row[key] for row in trainer.history if key in row])
        ]
        return {"done": trainer.steps, "failed": 0, "text": f"in {trainer.steps:,} steps {', and '.join(changes)}"}

    output.finish(gather)


def _on_ascend(output: Output) -> None:
    from launcher.backends.ascend.train import train

    train(output.config, output.work)
    output.finish(lambda: {"done": 1, "failed": 0})
