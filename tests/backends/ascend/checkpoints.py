"""Tiny checkpoints of every family that runs on Ascend, laid out as transformers 5 saves them."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from launcher.models.spec import ModelSpec
from tests.models import random_tensor

SAVED = json.loads(Path(__file__).with_name("families.json").read_text())

SCALED = {"rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = SCALED | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = SCALED | {"rope_type": "yarn"}
GROUPS = {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "routed_scaling_factor": 2.5}
VARIANTS = {family: (family, {}) for family in SAVED} | {
    "llama": ("llama", {"rope_parameters": LLAMA3}),
    "glm4_moe": ("glm4_moe", GROUPS),
    "deepseek_v3": ("deepseek_v3", GROUPS | {"kv_lora_rank": 512}),
    "glm4 with yarn": ("glm4", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    "glm4_moe with yarn": ("glm4_moe", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    "qwen2 with linear rope": ("qwen2", {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 2.0}}),
    "qwen3_moe with a yarn gain": ("qwen3_moe", {"rope_parameters": YARN | {"attention_factor": 1.3}}),
}
"""The models whose log-probabilities are recorded: a family, and changes to its config.json."""
TEXT = np.random.default_rng(0).integers(3, 300, 72).tolist()
RECORDED = Path(__file__).with_name("logprobs.safetensors")
RECORDED_IDS = 16
"""At each position of TEXT, the log-probabilities of the ids below this are recorded."""


def write_family(folder, family, **changes):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SAVED[family]["config"] | changes))
    tensors = {name: random_tensor(name, shape, "bfloat16") for name, shape in SAVED[family]["shapes"].items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def write_variant(folder, name):
    family, changes = VARIANTS[name]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(SAVED[family]["config"] | changes))
    shapes = ModelSpec.read(folder, "Ascend").tensor_shapes()
    save_file({key: random_tensor(key, shapes[key], "bfloat16") for key in shapes}, folder / "model.safetensors")
    return folder


def all_values(tensors):
    """What stays the same however tensors are fused, renamed and transposed."""
    return np.sort(np.concatenate([tensor.astype(np.float32).ravel() for tensor in tensors]))
