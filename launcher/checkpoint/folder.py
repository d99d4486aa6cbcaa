"""Finding a model's files, in a local folder or on the hub."""

import logging
import re
from contextlib import suppress
from functools import cache
from hashlib import sha256
from os.path import lexists
from pathlib import Path
from typing import Any

from launcher.config import Config
from launcher.errors import InputError
from launcher.files import atomic, cache_folder, read_json, user_path

log = logging.getLogger(__name__)

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
WEIGHT_FILES = ["model*.safetensors"]
HUB_TIMEOUT = 15
NAME_A_MODEL = "give a model folder or a hub id, such as Qwen/Qwen3-0.6B"


def model_folder(config: Config) -> Path:
    """The folder with config.json and the tokenizer. No weights are downloaded."""
    checkpoint = Path(config.load_checkpoint)
    is_local = config.pretrained_model_dir and Path(config.pretrained_model_dir).is_dir()
    if config.load_checkpoint and not is_local:
        if not checkpoint.exists():
            return find_folder(config.load_checkpoint, "load_checkpoint")
        if (checkpoint / "config.json").exists():
            return checkpoint
    return find_folder(config.pretrained_model_dir)


def weights_path(config: Config) -> Path:
    """The folder, or the one file, with the weights."""
    if not config.load_checkpoint:
        return find_folder(config.pretrained_model_dir, weights=True)
    checkpoint = Path(config.load_checkpoint)
    return checkpoint if checkpoint.is_file() else find_folder(config.load_checkpoint, "load_checkpoint", weights=True)


def find_folder(name: str | Path, key: str = "pretrained_model_dir", *, weights: bool = False) -> Path:
    """A local folder as it is, or the cached copy of a hub model, downloaded if need be."""
    if not name:
        raise InputError("no model is named", key, NAME_A_MODEL)
    path = user_path(name)
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"{name} is a file", key, f"give the model's folder, {path.parent}")
    if isinstance(name, Path) or not HUB_ID.fullmatch(name):
        raise InputError(f"there is no folder {name}", key, NAME_A_MODEL)
    return _from_hub(name, key, weights)


def optional_json(folder: Path, name: str) -> dict[str, Any]:
    """A broken link is an error: the model has this file, and would answer differently without it."""
    return read_json(folder / name) if lexists(folder / name) else {}


@cache
def _from_hub(name: str, key: str, weights: bool) -> Path:
    """The hub is asked only until a download has finished, so later runs start at once and keep their revision."""
    from huggingface_hub import model_info, snapshot_download

    def receipt(snapshot: Path) -> Path:
        return cache_folder() / "downloads" / sha256(f"{snapshot} {weights}".encode()).hexdigest()

    def listing(snapshot: Path) -> str:
        return "\n".join(sorted(file.name for pattern in patterns for file in snapshot.glob(pattern)))

    patterns, cached = SMALL_FILES + WEIGHT_FILES * weights, None
    with suppress(OSError, ValueError):
        cached = Path(snapshot_download(name, allow_patterns=patterns, local_files_only=True))
        if receipt(cached).read_text() == listing(cached):
            return cached
    try:
        model_info(name, timeout=HUB_TIMEOUT)  # the download itself would wait for ever on a blocked network
        snapshot = Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub client's errors share no base class across its versions
        if cached:
            log.info("The hub did not serve %s, so its cached files are used as they are", name)
            return cached
        raise InputError(
            f"{name} is not a local folder, and the hub did not serve it ({type(error).__name__})",
            key,
            "give a local model folder; or check the id, log in for a gated model, or set HF_ENDPOINT to a mirror",
        ) from None
    with suppress(OSError), atomic(receipt(snapshot)) as draft:
        draft.write_text(listing(snapshot))
    return snapshot
