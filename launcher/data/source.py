"""Where a data loader's rows are: in files, in a saved data set or on the hub."""

import glob
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from launcher.checkpoint.folder import HUB_ID
from launcher.config.sections.data import DataLoader
from launcher.data.readers import table_rows
from launcher.data.readers.chunks import COLUMNS
from launcher.data.records import READERS, Chunk, ReadOptions, is_data_file, read_chunks
from launcher.errors import InputError, suggest
from launcher.files import read_json, user_path
from launcher.vocab.library import import_transformers

log = logging.getLogger(__name__)

KEY = "train_dataset.data_loader"
FORMATS = {name: name for name in READERS} | {"jsonl": "json", "tsv": "csv", "txt": "text"}
HUB_KEYS = ("name", "revision", "cache_dir", "token")


@dataclass(frozen=True)
class Files:
    paths: tuple[Path, ...]
    options: ReadOptions

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.paths)

    def chunks(self) -> Iterator[Chunk]:
        before = 0
        for path in self.paths:
            for chunk in read_chunks(path, self.options):
                chunk.reached = before + (chunk.reached or 0)
                yield chunk
            before += path.stat().st_size


@dataclass(frozen=True)
class Loaded:
    """A data set that `datasets` has fetched, or put together from a folder by its own rules."""

    name: str
    dataset: Any
    options: ReadOptions

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(Path(file["filename"]) for file in self.dataset.cache_files)

    @property
    def size(self) -> int:
        return self.dataset.data.nbytes

    def chunks(self) -> Iterator[Chunk]:
        tables = self.dataset.with_format("arrow").iter(table_rows.BATCH_ROWS)
        return table_rows.chunks_of(tables, self.name, self.options, self.size / max(len(self.dataset), 1))


def open_source(loader: DataLoader) -> Files | Loaded:
    return local_files(loader) or _load(loader)


def local_files(loader: DataLoader) -> Files | None:
    """The files that the loader names, or None for a data set that `datasets` must resolve."""
    path = loader.location
    place = user_path(path)
    options = replace(_options(loader), format=FORMATS.get(path.lower()))
    is_format = not path or options.format is not None
    if not is_format and not place.exists() and not is_data_file(path):
        if loader.load_func == "load_from_disk" or not HUB_ID.fullmatch(path):
            raise InputError(f"there is no file or folder {path}", f"{KEY}.path", suggest(path, FORMATS))
        # Giving local files to a config that names a hub data set is how people try their own data.
        if not loader.data_files or not all(_matches(pattern, loader.data_dir) for pattern in _patterns(loader)):
            return None
        log.info("reading data_files from this machine, not from the data set %s", path)
        paths = _expand(_patterns(loader), loader.data_dir)
    elif is_format:
        if not loader.data_files and not loader.data_dir:
            raise InputError("no data is named", KEY, "set data_files to your files, or path to a hub data set")
        paths = _expand(_patterns(loader) or (".",), loader.data_dir)
    elif not place.is_dir():
        if loader.data_files:
            raise InputError("path and data_files both name files", KEY, "keep one of the two")
        paths = _expand(_patterns(loader) or (path,), None)
    elif (place / "state.json").exists() or (place / "dataset_dict.json").exists():
        paths = _saved_files(place, loader.split)
    elif loader.data_files:
        paths = _expand(_patterns(loader), place / (loader.data_dir or ""))
    else:
        return None
    if unused := [key for key in HUB_KEYS if getattr(loader, key) is not None]:
        log.info("not used, since the data is in local files: %s", ", ".join(f"{KEY}.{key}" for key in unused))
    return Files(paths, options)


def _options(loader: DataLoader) -> ReadOptions:
    mapped = loader.tokenizing.columns.values() if loader.tokenizing else ()
    columns = COLUMNS.union(mapped, () if loader.tokenizing else ("input_ids", "labels"))
    return ReadOptions(None, columns, loader.field, loader.delimiter, loader.sample_by)


def _patterns(loader: DataLoader) -> tuple[str, ...]:
    by_split = loader.data_files if isinstance(loader.data_files, dict) else {"train": loader.data_files or ()}
    patterns = by_split[_known_split(loader.split, list(by_split))]
    return (patterns,) if isinstance(patterns, str) else patterns


def _known_split(split: str, known: list[str]) -> str:
    if split not in known:
        fix = "for part of local data, use the `take` and `skip` handlers" if re.search(r"[\[+]", split) else None
        raise InputError(f"the data has no split {split}, only {', '.join(known)}", f"{KEY}.split", fix)
    return split


def _expand(patterns: tuple[str, ...], folder: str | Path | None) -> tuple[Path, ...]:
    paths: list[Path] = []
    for pattern in patterns:
        if not (found := _matches(pattern, folder)):
            wanted = Path(folder or "", pattern)
            nearest = suggest(wanted.name, (other.name for other in wanted.parent.glob("*")))
            raise InputError(f"found no data file {wanted}", f"{KEY}.data_files", nearest or "check the path")
        paths += found
    return tuple(paths)


def _matches(pattern: str, folder: str | Path | None) -> list[Path]:
    root = user_path(folder or "")
    literal = root / user_path(pattern)
    if literal.is_dir():
        inside = (path for path in literal.rglob("*") if is_data_file(path) and path.name.lower() != "readme.md")
        return sorted(path for path in inside if not any(part[0] == "." for part in path.relative_to(literal).parts))
    if literal.exists():
        return [literal]
    found = glob.glob(str(user_path(pattern)), root_dir=root, recursive=True)  # noqa: PTH207 (it may be absolute)
    return sorted(root / name for name in found if (root / name).is_file())


def _saved_files(folder: Path, split: str) -> tuple[Path, ...]:
    """The Arrow files of `save_to_disk`, which are read without the second that importing `datasets` takes."""
    try:
        if (folder / "dataset_dict.json").exists():
            folder /= _known_split(split, read_json(folder / "dataset_dict.json")["splits"])
        return _expand(tuple(file["filename"] for file in read_json(folder / "state.json")["_data_files"]), folder)
    except (KeyError, TypeError):
        raise InputError("its JSON files are not those of save_to_disk", folder, "save the data set again") from None


def _load(loader: DataLoader) -> Loaded:
    import_transformers()
    import datasets

    name = loader.location
    given = loader.model_dump(mode="json", include={*HUB_KEYS, "data_files", "data_dir", "field", "delimiter"})
    try:
        dataset = datasets.load_dataset(
            str(user_path(name)),
            split=loader.split,
            **{key: value for key, value in given.items() if value is not None},
        )
    except Exception as error:  # the library's and the hub client's errors share no base class
        raise InputError(
            f"could not load the data set {name}: {str(error.__cause__ or error).partition(chr(10))[0]:.300}",
            f"{KEY}.path",
            "name local files in data_files; or check the id, log in, or set HF_ENDPOINT to a mirror",
        ) from None
    return Loaded(name, dataset, _options(loader))
