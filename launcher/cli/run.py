"""`mindlaunch run`, which is also run_infer.py."""

import logging
from argparse import ArgumentParser, Namespace
from importlib import import_module
from typing import TYPE_CHECKING

from launcher.cli.options import add_config, config_from

if TYPE_CHECKING:
    from launcher.config import Config

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.set_defaults(handler=run)


def run(args: Namespace) -> int | None:
    return run_job(config_from(args))


def run_job(config: "Config") -> int | None:
    _name_unread_keys(config)
    return import_module(f"launcher.modes.{config.mode.module}").run(config)


def _name_unread_keys(config: "Config") -> None:
    from launcher.config.run_modes import MODE_KEYS
    from launcher.workers import Worker

    others = MODE_KEYS - config.mode.keys
    if unread := [name for name, value in config.to_dict().items() if name in others and value is not None]:
        log.info("not used by run_mode %s: %s", config.run_mode, ", ".join(unread))
    if config.generation_config.max_length and config.generation_config.max_new_tokens:
        log.info("max_length is not used, since max_new_tokens is given")
    if config.cluster.nodes * config.cluster.workers_per_node > 1 and Worker.from_environment().count == 1:
        log.info("running one worker here; `mindlaunch submit` starts the workers that `cluster` describes")
