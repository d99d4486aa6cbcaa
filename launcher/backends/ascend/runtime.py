"""Starting MindFormers: its logs, its context and its model. Importing it takes seconds, so that happens in here."""

import logging
import os
import re
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from launcher.backends.ascend import host
from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.parallel import Degrees
from launcher.backends.ascend.staging import digest
from launcher.config import Config
from launcher.errors import JobError
from launcher.files import atomic
from launcher.machine import uninterrupted
from launcher.vocab.library import import_mindformers, set_register_path

log = logging.getLogger(__name__)

STDOUT, STDERR = 1, 2


def work_folder(config: Config) -> Path:
    return Path(config.output_dir).resolve() / "ascend"


def write_settings(settings: Settings, path: Path) -> None:
    with atomic(path) as draft:
        draft.write_text(yaml.safe_dump(settings, sort_keys=False, allow_unicode=True), encoding="utf-8")


def failure(doing: str, error: BaseException) -> JobError:
    """MindSpore's messages run to pages, so the whole of one goes to the log."""
    from mindformers.tools.logger import get_logger

    get_logger().error("Failed while %s", doing, exc_info=error)
    cause = textwrap.shorten(re.sub(r"-{10,}", "", str(error).partition("- C++ Call Stack")[0]), 500)
    logs = os.environ["LOG_MF_PATH"]
    return JobError(f"MindFormers failed while {doing}: {type(error).__name__}: {cause}\n  its logs are in {logs}")


@contextmanager
def started(config: Config, settings: Settings, doing: str) -> Iterator[Any]:
    """Yield MindFormers' config, with its context built. What it prints meanwhile goes to a file."""
    folder = work_folder(config)
    logs = folder / "log"
    logs.mkdir(parents=True, exist_ok=True)
    # Without these, importing it makes ./output. It keeps a logger for each log path, so this holds even where a
    # legacy tokenizer has imported it already.
    os.environ |= {"LOG_MF_PATH": str(logs), "LOCAL_DEFAULT_PATH": str(folder.parent)}
    set_register_path(config)
    if "DEVICE_ID" in os.environ:  # the launcher's choice of card
        settings = settings | {"context": settings["context"] | {"device_id": int(os.environ["DEVICE_ID"])}}
    # Only a config that is read from a file gets MindFormers' defaults and checks.
    write_settings(settings, path := folder / f"config-{digest(settings)}.yaml")
    log.info("starting MindFormers, whose logs are in %s", logs)

    # MindFormers gives the root logger a handler, which would repeat each line that ours has shown.
    ours = logging.getLogger("launcher")
    ours.propagate = not ours.handlers
    printed = logs / f"printed_{host.rank()}.log"
    with _diverted(STDOUT, printed):
        with _diverted(STDERR, printed), uninterrupted():
            mindformers = import_mindformers()
            from mindformers.tools.logger import get_logger

            logger = get_logger()
            logger.handlers = [handler for handler in logger.handlers if isinstance(handler, logging.FileHandler)]
        try:
            with _diverted(STDERR, printed):
                theirs = mindformers.MindFormerConfig(str(path))
                mindformers.build_context(theirs)
            yield theirs
        except Exception as error:
            raise failure(doing, error) from error


@contextmanager
def _diverted(descriptor: int, path: Path) -> Iterator[None]:
    """By its descriptor, since MindSpore also prints from C++."""

    def point_to(target: int) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os.dup2(target, descriptor)
        os.close(target)

    original = os.dup(descriptor)
    point_to(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600))
    try:
        yield
    finally:
        point_to(original)


def load_network(config: Config, settings: Settings) -> Any:
    with started(config, settings, "loading the model") as theirs:
        if config.use_legacy:
            return _load_legacy(theirs)
        from mindformers import AutoModel
        from mindspore.nn.utils import no_init_parameters

        with no_init_parameters():
            network = AutoModel.from_config(theirs)
        network.load_weights(theirs.load_checkpoint)
        network.init_parameters_data()
        return network


def _load_legacy(theirs: Any) -> Any:
    """A legacy model has no `load_weights`: its checkpoint is converted and split by the trainer's functions."""
    import numpy as np
    from mindformers import AutoModel, build_parallel_config
    from mindformers.trainer.utils import convert_checkpoint_config, transform_and_load_checkpoint
    from mindformers.utils.load_checkpoint_utils import get_load_path_after_hf_convert
    from mindspore import Model

    build_parallel_config(theirs)
    convert_checkpoint_config(theirs)
    network = AutoModel.from_config(theirs, download_checkpoint=False, moe_config=theirs.moe_config)
    theirs.checkpoint.load_path = get_load_path_after_hf_convert(theirs, network)
    shape = network.config.batch_size, network.config.seq_length
    layout = network.prepare_inputs_for_predict_layout(np.ones(shape)) if theirs.use_parallel else None
    transform_and_load_checkpoint(theirs, Model(network), network, layout, do_predict=True)
    return network


def introduce_workers(config: Config) -> None:
    """In msrun's scheduler process: serve the workers that will talk to each other, until they are done."""
    workers = host.worker_count()
    is_split = config.mode.generates and Degrees.read(config, workers).model_parallel > 1
    if is_split or (config.mode.trains and workers > 1):
        import mindspore
        from mindspore.communication import init

        mindspore.set_device("Ascend")
        init()
