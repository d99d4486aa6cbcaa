"""`mindlaunch export merged`: an ordinary Hugging Face folder, with the adapter in its weights."""

import logging
from pathlib import Path

from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.job_model import open_model
from launcher.checkpoint.prompt_format import PROMPT_CONFIG
from launcher.config import Config
from launcher.data.trained_format import trained_format
from launcher.errors import InputError
from launcher.files import new_folder
from launcher.tokenizer.tools.model_folder import write_model_folder

log = logging.getLogger(__name__)


def export_merged(config: Config, output: Path) -> None:
    adapter_dir = _adapter_dir(config)
    # An adapter from mindlaunch 0.1.0 does not record its format, but the config that trained it does.
    lacks_format = config.mode.trains and config.train_dataset and not (adapter_dir / PROMPT_CONFIG).exists()
    trained = trained_format(config) if lacks_format else None
    config = config.override({"adapter_dir": str(adapter_dir)})
    spec, weights = open_model(config, target=None)
    adapter = Adapter.read(adapter_dir, spec, may_grow=True)
    with new_folder(output) as draft:
        write_model_folder(config, weights, draft, adapter, trained)
    log.info("the model with %s merged in is in %s", adapter_dir, output)


def _adapter_dir(config: Config) -> Path:
    """The one in `adapter_dir` or, for a fine-tuning job, its result."""
    trains, result = config.mode.trains, Path(config.output_dir) / "adapter"
    if not config.adapter_dir:
        if not trains:
            raise InputError("no adapter is named", "adapter_dir", "give --adapter_dir, or the config that trained one")
        if not result.is_dir():
            raise InputError("this job has not left its adapter yet", result, "run it first, or give --adapter_dir")
        return result
    named = Path(config.adapter_dir)
    if trains and result.is_dir() and result.resolve() != named.resolve():
        fix = f"give --adapter_dir {result} to merge the result, or --run_mode predict to merge {named}"
        raise InputError(f"names {named}, but this job's result is {result}", "adapter_dir", fix)
    return named
