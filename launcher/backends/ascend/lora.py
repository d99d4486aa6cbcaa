"""Our `lora` section as MindFormers' `pet_config`, and what that trains as a PEFT adapter.

MindFormers fuses Q, K and V into one matrix, and gate with up. The projections of a fused matrix share one A.
"""

import re
from collections.abc import Mapping

import numpy as np

from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.model import Model
from launcher.config import Config
from launcher.errors import InputError

FUSED = {
    "linear_qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "linear_proj": ("self_attn.o_proj",),
    "linear_fc1": ("mlp.gate_proj", "mlp.up_proj"),
    "linear_fc2": ("mlp.down_proj",),
}
PARAMETER = re.compile(r"decoder\.layers\.(\d+)\.\w+\.(\w+)\.lora_A\.weight$")


def pet_config(config: Config, model: Model) -> Settings | None:
    lora = config.lora
    if lora is None:
        return None
    if model.family != "qwen3":
        fix = "describe it in model.model_config.pet_config, which only MindFormers reads"
        raise InputError(f"on Ascend this section serves Qwen3, not {model.family}", "lora", fix)
    if "pet_config" in model.settings:
        raise InputError("model.model_config.pet_config describes an adapter too", "lora", "keep one of the two")
    targets = []
    for fused, parts in FUSED.items():
        names = [part.rpartition(".")[2] for part in parts]
        if missing := [name for name in names if name not in lora.target_modules]:
            if missing != names:
                cause = f"MindFormers adapts {', '.join(names)} together or not at all"
                raise InputError(cause, "lora.target_modules", f"add {' and '.join(missing)}")
        else:
            targets.append(fused)
    return {
        "pet_type": "lora",
        "lora_rank": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": "|".join(targets),
        "freeze_include": ["*"],
        "freeze_exclude": ["*lora*"],
    }


def split_matrices(
    parameters: Mapping[str, np.ndarray], model: Model, keys: Settings
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A and B for each Hugging Face projection. `keys` is the model_config that laid out the fused matrices."""
    groups = {
        "linear_qkv": 1 if keys["use_contiguous_weight_layout_attention"] else model.settings["num_key_value_heads"],
        "linear_fc1": model.settings["intermediate_size"] if keys["use_interleaved_weight_layout_mlp"] else 1,
    }
    matrices = {}
    for name, a in parameters.items():
        if match := PARAMETER.search(name):
            layer, fused = match.groups()
            count, rank = groups.get(fused, 1), len(a)
            projections = [f"model.layers.{layer}.{part}" for part in FUSED[fused]]
            # The rows come in `count` groups, each with its share of every projection.
            b = parameters[name.replace("lora_A", "lora_B")].reshape(count, -1, rank)
            ends = np.cumsum([model.shapes[f"{projection}.weight"][0] // count for projection in projections])
            for projection, rows in zip(projections, np.split(b, ends[:-1], axis=1), strict=True):
                matrices[projection] = a, rows.reshape(-1, rank)
    return matrices
