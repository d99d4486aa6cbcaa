"""`mindlaunch export merged`: an ordinary Hugging Face folder, with the adapter in its weights."""

import logging
from pathlib import Path

from launcher.checkpoint.adapter import Adapter, write_merged
from launcher.checkpoint.folder import model_folder, optional_json
from launcher.checkpoint.job_model import open_model
from launcher.config import Config
from launcher.errors import InputError
from launcher.files import new_folder, read_json, write_json
from launcher.tokenizer import build_tokenizer
from launcher.tokenizer.tools.export import write_model_configs, write_tokenizer
from launcher.vocab.special import stop_ids

log = logging.getLogger(__name__)


def export_merged(config: Config, output: Path) -> None:
    adapter_dir, folder = _adapter_dir(config), model_folder(config)
    spec, weights = open_model(config)
    adapter, dtype = Adapter.read(adapter_dir, spec), config.model.settings.compute_dtype
    tokenizer = build_tokenizer(config, padding_side=config.padding_side)
    with new_folder(output) as draft:
        write_tokenizer(tokenizer, folder, draft)
        write_model_configs(folder, draft)
        if dtype:
            settings = read_json(draft / "config.json")
            write_json(draft / "config.json", settings | dict.fromkeys(("dtype", "torch_dtype"), dtype))
        # Other programs stop only at the ids in this file, where we also ask the tokenizer and config.json.
        stops = {"eos_token_id": sorted(stop_ids(folder, tokenizer))}
        write_json(draft / "generation_config.json", optional_json(draft, "generation_config.json") | stops)
        write_merged(weights, adapter, draft, dtype)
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
