"""The tensors of a safetensors checkpoint, sharded or not, read from disk as they are asked for."""

import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np
import orjson
from safetensors import SafetensorError, safe_open

from launcher.checkpoint.unsupported import refuse_gguf
from launcher.errors import InputError
from launcher.files import DOWNLOAD_AGAIN, read_json, refuse_lfs_pointer
from launcher.models.spec import EMBEDDING, OUTPUT

INDEX = "model.safetensors.index.json"
DTYPES = {"BF16": np.dtype(ml_dtypes.bfloat16), "F16": np.dtype(np.float16), "F32": np.dtype(np.float32)}
MOST_REPORTED = 8


def dtype_named(name: str) -> np.dtype:
    """Importing MindSpore gives the name bfloat16 to a type of its own, which NumPy cannot convert ours to."""
    return DTYPES["BF16"] if name == "bfloat16" else np.dtype(name)


class HasTensors(Protocol):
    def tensor_shapes(self) -> dict[str, tuple[int, ...]]: ...


class _File:
    """A file that is held open, so that replacing or deleting it changes nothing for us.

    It is read and not memory-mapped: a map would show what another program writes into the file, and would kill the
    process if the file were cut short.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._opened = self._version()

    def read_into(self, array: np.ndarray, offset: int) -> None:
        """Call `check_unchanged` before trusting the values."""
        rest = array.reshape(-1).view(np.uint8)
        while len(rest) and (count := os.preadv(self._descriptor, [rest.data], offset)):
            rest, offset = rest[count:], offset + count

    def read(self, offset: int, size: int) -> bytes:
        return os.pread(self._descriptor, size, offset)

    def check_unchanged(self) -> None:
        if self._version() != self._opened:
            raise InputError(
                "the file was overwritten while its weights were in use", self.path, "load the model again"
            )

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class _Location(NamedTuple):
    file: _File
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Lookup:
    """A matrix that stays on disk. `lookup[ids]` reads those rows."""

    def __init__(self, location: _Location, dtype: np.dtype) -> None:
        self._file, self._offset, _, self.shape = location
        self.dtype = dtype

    def __getitem__(self, ids: np.ndarray) -> np.ndarray:
        size, numbers = self.shape[1] * self.dtype.itemsize, np.ravel(ids).tolist()
        if numbers and not 0 <= min(numbers) <= max(numbers) < self.shape[0]:
            raise IndexError(f"an id is outside the matrix's {self.shape[0]} rows")
        rows = bytearray().join([self._file.read(self._offset + number * size, size) for number in numbers])
        self._file.check_unchanged()
        return np.frombuffer(rows, self.dtype).reshape(*np.shape(ids), self.shape[1])


class Weights(Mapping[str, np.ndarray]):
    """Opening reads only the headers. Each `weights[name]` reads that tensor into a new array."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = _find_files(path)
        self.renamed = False
        """Whether `check` gave a tensor another name than it has in its file."""
        self._locations: dict[str, _Location] = {}
        for file in self.files:
            for name, location in _read_header(file).items():
                if self._locations.setdefault(name, location) is not location:
                    cause = f"{name} is in both {self._locations[name].file.path.name} and {file.name}"
                    raise InputError(cause, path, "keep the files of one checkpoint in the folder")
        self.shapes = {name: location.shape for name, location in self._locations.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        file, offset, _, shape = self._locations[name]
        values = np.empty(shape, self.dtype(name))
        file.read_into(values, offset)
        file.check_unchanged()
        return values

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def dtype(self, name: str) -> np.dtype:
        file, _, dtype, _ = self._locations[name]
        if dtype not in DTYPES:
            raise InputError(f"{name} is stored as {dtype}", file.path, "use weights in bfloat16, float16 or float32")
        return DTYPES[dtype]

    def lookup(self, name: str) -> Lookup:
        return Lookup(self._locations[name], self.dtype(name))

    def check(self, spec: HasTensors) -> None:
        """Refuse tensors that are missing, misshapen, quantized or that the model has no place for.

        A tied model may store its one matrix under either name. From here on it is the embedding.
        """
        expected = spec.tensor_shapes()
        if OUTPUT in self and EMBEDDING not in self and OUTPUT not in expected:
            self._locations[EMBEDDING], self.shapes[EMBEDDING] = self._locations.pop(OUTPUT), self.shapes.pop(OUTPUT)
            self.renamed = True
        if OUTPUT in self:
            expected[OUTPUT] = expected[EMBEDDING]
        causes = [f"{name} is missing" for name in expected if name not in self]
        for name, shape in self.shapes.items():
            if name in expected and shape != expected[name]:
                causes.append(f"{name} has shape {list(shape)}, but config.json implies {list(expected[name])}")
            elif name in expected:
                self.dtype(name)
            elif not name.endswith("rotary_emb.inv_freq"):  # old exports saved this table, which config.json implies
                causes.append(f"{name} has no place in the model that config.json describes")
        if len(causes) > MOST_REPORTED:
            causes[MOST_REPORTED:] = [f"and {len(causes) - MOST_REPORTED} more"]
        if causes:
            cause = "the weights do not fit the model:" + "".join(f"\n  {cause}" for cause in causes)
            raise InputError(cause, self.path, "use the config.json and all the weight files of one model")


def _find_files(path: Path) -> list[Path]:
    if path.is_file():
        refuse_gguf([path.name], path)
        return [path]
    if (path / "model.safetensors").exists():
        return [path / "model.safetensors"]
    if (path / INDEX).exists():
        weight_map = read_json(path / INDEX).get("weight_map")
        if not weight_map or not isinstance(weight_map, dict):
            raise InputError("there is no weight_map", path / INDEX, DOWNLOAD_AGAIN)
        files = sorted({path / str(name) for name in weight_map.values()})
        if missing := [file for file in files if not file.is_file()]:
            rest = f", as are {len(missing) - 1} more" * (len(missing) > 1)
            raise InputError(f"{INDEX} lists this file, but it is missing{rest}", missing[0], "finish the download")
        return files
    if files := sorted(path.glob("*.safetensors")):
        return files
    others = [file.name for pattern in ("*.bin", "*.ckpt", "*.pth", "*.gguf") for file in path.glob(pattern)]
    raise InputError(
        "there are no .safetensors weights" + (f", only {others[0]}" if others else ""),
        path,
        "download the model's safetensors files, or name their folder in load_checkpoint",
    )


def _read_header(path: Path) -> dict[str, _Location]:
    refuse_lfs_pointer(path)
    file = _File(path)
    try:
        safe_open(path, "numpy")  # checks the header against the file, but does not give the offsets
    except SafetensorError as error:
        raise InputError(f"not a safetensors file, or cut off ({error})", path, DOWNLOAD_AGAIN) from None
    size = int.from_bytes(file.read(0, 8), "little")
    header = file.read(8, size)
    file.check_unchanged()
    return {
        name: _Location(file, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in orjson.loads(header).items()
        if name != "__metadata__"
    }
