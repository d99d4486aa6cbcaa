"""Tiny checkpoints of every family that runs on Ascend, laid out as transformers 5 saves them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from tests.models import random_tensor

SAVED = json.loads(Path(__file__).with_name("families.json").read_text())


def write_family(folder, family, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SAVED[family]["config"] | changes))
    tensors = {name: random_tensor(name, shape, "bfloat16") for name, shape in SAVED[family]["shapes"].items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def all_values(tensors):
    """What stays the same however tensors are fused, renamed and transposed."""
    return np.sort(np.concatenate([tensor.astype(np.float32).ravel() for tensor in tensors]))
