"""Writing a safetensors file one tensor at a time. The library wants them all in memory at once."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from launcher.checkpoint.weights import DTYPES


def write_tensors(
    path: Path, shapes: Mapping[str, tuple[int, ...]], kinds: Mapping[str, np.dtype], make: Callable[[str], np.ndarray]
) -> None:
    """`make` gives the values of a name, which are rounded to its kind."""
    codes = {kind: code for code, kind in DTYPES.items()}
    names = sorted(kinds, key=lambda name: -kinds[name].itemsize)  # so that each tensor is aligned
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        start, end = end, end + math.prod(shapes[name]) * kinds[name].itemsize
        entries[name] = {"dtype": codes[kinds[name]], "shape": shapes[name], "data_offsets": [start, end]}
    header = orjson.dumps(entries)
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for name in names:
            file.write(make(name).astype(kinds[name], copy=False).ravel().view(np.uint8).data)
