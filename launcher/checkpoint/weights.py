"""The tensors of a safetensors checkpoint, sharded or not, mapped from disk as they are asked for."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, Protocol

import ml_dtypes
import numpy as np
import orjson
from safetensors import SafetensorError, safe_open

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


class _Location(NamedTuple):
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]


class Weights(Mapping[str, np.ndarray]):
    """Opening reads only the headers. A tensor takes memory only while its array is alive."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.files = _find_files(path)
        self._locations: dict[str, _Location] = {}
        for file in self.files:
            for name, location in _read_header(file).items():
                if self._locations.setdefault(name, location) is not location:
                    cause = f"{name} is in both {self._locations[name].file.name} and {file.name}"
                    raise InputError(cause, path, "keep the files of one checkpoint in the folder")
        self.shapes = {name: location.shape for name, location in self._locations.items()}

    def __getitem__(self, name: str) -> np.ndarray:
        file, offset, _, shape = self._locations[name]
        return np.asarray(np.memmap(file, self.dtype(name), "r", offset, shape))

    def __contains__(self, name: object) -> bool:
        return name in self._locations

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)

    def dtype(self, name: str) -> np.dtype:
        file, _, dtype, _ = self._locations[name]
        if dtype not in DTYPES:
            raise InputError(f"{name} is stored as {dtype}", file, "use weights in bfloat16, float16 or float32")
        return DTYPES[dtype]

    def check(self, spec: HasTensors) -> None:
        """Refuse tensors that are missing, misshapen, quantized or that the model has no place for."""
        expected = spec.tensor_shapes()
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


def _read_header(file: Path) -> dict[str, _Location]:
    refuse_lfs_pointer(file)
    try:
        safe_open(file, "numpy")  # checks the header against the file, but would hand out copies and not offsets
    except SafetensorError as error:
        raise InputError(f"not a safetensors file, or cut off ({error})", file, DOWNLOAD_AGAIN) from None
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        header = orjson.loads(stream.read(size))
    return {
        name: _Location(file, 8 + size + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"]))
        for name, entry in header.items()
        if name != "__metadata__"
    }
