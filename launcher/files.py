"""Reading small files with errors that name them, and writing files whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson

from launcher.errors import InputError

LFS_POINTER = b"version https://git-lfs"
DOWNLOAD_AGAIN = "download the file again"


def cache_folder() -> Path:
    """For what can be made again. It lies outside the install, which may be read-only."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "mindlaunch"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(LFS_POINTER)) == LFS_POINTER:
            raise InputError(
                "this is a Git LFS pointer, not the file itself", path, f"run `git lfs pull` in {path.parent}"
            )


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"not UTF-8 text (byte {error.start})", path, "save the file as UTF-8") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", path, "check the path and its permissions") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object, as those of a model folder do."""
    text = read_text(path)
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        refuse_lfs_pointer(path)
        cause = f"not valid JSON, or cut off: {error.msg}"
        raise InputError(cause, f"{path}:{error.lineno}", f"mend that line, or {DOWNLOAD_AGAIN}") from None
    if not isinstance(value, dict):
        raise InputError("expected a JSON object", path, DOWNLOAD_AGAIN)
    return value


def write_json(path: Path, value: object) -> None:
    with atomic(path) as draft:
        draft.write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE))


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a name to write a file or a folder under. It becomes `path` only if the block ends well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        yield draft
        for written in (draft, *draft.rglob("*")):
            descriptor = os.open(written, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)
        draft.replace(path)
    except OSError as error:
        if error.errno and (error.filename is None or draft.name in str(error.filename)):
            error.filename = str(path)  # the draft's name means nothing to the user, and a failed write has none
        raise
    finally:
        if draft.is_dir():
            shutil.rmtree(draft)
        draft.unlink(missing_ok=True)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Like `atomic`, for an output folder that must not hold anything yet."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError("already exists and is not an empty folder", path, "choose another output, or remove this one")
    with atomic(path.resolve()) as draft:
        draft.mkdir()
        yield draft
