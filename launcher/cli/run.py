"""`mindlaunch run`, which is also run_infer.py."""

import logging
from argparse import ArgumentParser, Namespace
from importlib import import_module
from typing import TYPE_CHECKING

from launcher.cli.options import add_config, config_from

if TYPE_CHECKING:
    from launcher.config import Config

log = logging.getLogger(__name__)

TRAINER_KEYS = {"runner_config", "runner_wrapper", "optimizer", "lr_schedule"}
# The keys that only some jobs read.
JOB_KEYS = {
    "predict": {"generation_config", "predict_data", "save_file", "save_token_ids"},
    "chat": {"generation_config"},
    "preprocess": {"train_dataset", "preprocess"},
    "finetune": {"train_dataset", "preprocess", "lora", "finetune", *TRAINER_KEYS},
}


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.set_defaults(handler=run)


def run(args: Namespace) -> int | None:
    config = config_from(args)
    job = config.mode.module
    _name_unread_keys(config, job)
    return import_module(f"launcher.modes.{job}").run(config)


def _name_unread_keys(config: "Config", job: str) -> None:
    from launcher.workers import Worker

    others = set().union(*JOB_KEYS.values()) - JOB_KEYS[job]
    if unread := [name for name, value in config.to_dict().items() if name in others and value is not None]:
        log.info("not used by run_mode %s: %s", config.run_mode, ", ".join(unread))
    if config.generation_config.max_length and config.generation_config.max_new_tokens:
        log.info("max_length is not used, since max_new_tokens is given")
    if config.cluster.nodes * config.cluster.workers_per_node > 1 and Worker.from_environment().count == 1:
        log.info("running one worker here; `mindlaunch submit` starts the workers that `cluster` describes")
