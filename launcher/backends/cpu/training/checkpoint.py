"""All that an interrupted run needs to go on as if it had never stopped."""

from pathlib import Path
from typing import Any

import numpy as np
import orjson
from safetensors import SafetensorError
from safetensors.numpy import load, save

from launcher.backends.cpu.training.optimizer import State
from launcher.errors import InputError
from launcher.files import atomic

VERSION = 1
VECTORS = ("values", "mean", "mean_square")
History = list[dict[str, Any]]
"""The rows of the metrics file."""


def save_checkpoint(path: Path, state: State, history: History) -> None:
    record = {"version": VERSION, "step": state.step, "history": [row for row in history if row["step"] <= state.step]}
    tensors = {name: getattr(state, name) for name in VECTORS}
    with atomic(path) as draft:
        draft.write_bytes(save(tensors | {"record": np.frombuffer(orjson.dumps(record), np.uint8)}))


def load_checkpoint(path: Path) -> tuple[State, History]:
    try:
        tensors = load(path.read_bytes())
        record = orjson.loads(tensors["record"].tobytes())
        if record["version"] > VERSION:
            raise InputError("a later release of mindlaunch wrote this checkpoint", path, "upgrade mindlaunch")
        return State(record["step"], *(tensors[name] for name in VECTORS)), record["history"]
    except (SafetensorError, KeyError, orjson.JSONDecodeError):
        raise InputError("the checkpoint is damaged", path, "remove it, and training starts again") from None
