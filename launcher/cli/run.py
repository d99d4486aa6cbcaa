"""`mindlaunch run`, which is also run_infer.py."""

from argparse import ArgumentParser, Namespace
from importlib import import_module

from launcher.cli.options import add_config, config_from


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    parser.set_defaults(handler=run)


def run(args: Namespace) -> int | None:
    config = config_from(args)
    job = "finetune" if config.run_mode == "train" else config.run_mode
    return import_module(f"launcher.jobs.{job}").run(config)
