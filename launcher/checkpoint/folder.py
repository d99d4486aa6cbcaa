"""Finding a model's files, in a local folder or on the hub."""

import re
from os.path import lexists
from pathlib import Path
from typing import Any

from launcher.checkpoint.hub import download
from launcher.checkpoint.peft_config import ADAPTER_CONFIG, PeftConfig
from launcher.checkpoint.unsupported import refuse_gguf
from launcher.config import Config
from launcher.errors import InputError
from launcher.files import read_json, user_path

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
NAME_A_MODEL = "give a model folder or a hub id, such as Qwen/Qwen3-0.6B"


def model_folder(config: Config) -> Path:
    """The folder with config.json and the tokenizer. No weights are downloaded."""
    checkpoint = Path(config.load_checkpoint)
    is_local = config.pretrained_model_dir and Path(config.pretrained_model_dir).is_dir()
    if config.load_checkpoint and not is_local and (not checkpoint.exists() or (checkpoint / "config.json").exists()):
        return _folder_in(config, "load_checkpoint")
    return _folder_in(config, "pretrained_model_dir")


def weights_path(config: Config) -> Path:
    """The folder, or the one file, with the weights."""
    if not config.load_checkpoint:
        return _folder_in(config, "pretrained_model_dir", weights=True)
    checkpoint = Path(config.load_checkpoint)
    return checkpoint if checkpoint.is_file() else _folder_in(config, "load_checkpoint", weights=True)


def find_folder(
    name: str | Path, key: str = "pretrained_model_dir", *, weights: bool = False, revision: str | None = None
) -> Path:
    """A local folder as it is, or the cached copy of a hub model, downloaded if need be."""
    if not name:
        raise InputError("no model is named", key, NAME_A_MODEL)
    path = user_path(name)
    if path.is_dir():
        if revision:
            raise InputError(f"only a hub model has revisions, and {name} is a local folder", "revision", "remove it")
        refuse_gguf([file.name for file in path.glob("*")], path)
        return path
    if path.exists():
        refuse_gguf([path.name], path)
        raise InputError(f"{name} is a file", key, f"give the model's folder, {path.parent}")
    if isinstance(name, Path) or not HUB_ID.fullmatch(name):
        raise InputError(f"there is no folder {name}", key, NAME_A_MODEL)
    return download(name, key, weights, revision)


def optional_json(folder: Path, name: str) -> dict[str, Any]:
    """A broken link is an error: the model has this file, and would answer differently without it."""
    return read_json(folder / name) if lexists(folder / name) else {}


def _folder_in(config: Config, key: str, weights: bool = False) -> Path:
    """`revision` belongs to whichever of the two keys is a hub id. Left out, it is the one that the adapter names."""
    name, revision = getattr(config, key), config.revision
    if not Path(name).is_dir():
        revision = revision or _adapters_revision(config, name)
    elif any(other and not Path(other).exists() for other in (config.pretrained_model_dir, config.load_checkpoint)):
        revision = None
    return find_folder(name, key, weights=weights, revision=revision)


def _adapters_revision(config: Config, model: str) -> str | None:
    if not (config.adapter_dir and Path(config.adapter_dir, ADAPTER_CONFIG).is_file()):
        return None
    adapter = PeftConfig.read(Path(config.adapter_dir))
    return adapter.revision if adapter.base_model_name_or_path == model else None
