"""Our `lora` section as MindFormers' `pet_config`, and what that trains as a PEFT adapter."""

import re
from collections.abc import Mapping

import numpy as np

from launcher.backends.ascend.families import Settings
from launcher.backends.ascend.model import Model
from launcher.config import Config
from launcher.errors import InputError

# MindFormers fuses Q, K and V into one matrix, and gate with up, so only these two get the adapter that a CPU trains.
THEIR_NAMES = {"o_proj": "linear_proj", "down_proj": "linear_fc2"}
OUR_NAMES = {"linear_proj": "self_attn.o_proj", "linear_fc2": "mlp.down_proj"}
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
    if fused := [name for name in lora.target_modules if name not in THEIR_NAMES]:
        cause = f"MindFormers fuses {', '.join(fused)} into larger matrices, and would train another adapter than a CPU"
        fix = f"set it to [{', '.join(THEIR_NAMES)}], which are the same on both devices"
        raise InputError(cause, config.where("lora.target_modules"), fix)
    return {
        "pet_type": "lora",
        "lora_rank": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": "|".join(THEIR_NAMES[name] for name in lora.target_modules),
        "freeze_include": ["*"],
        "freeze_exclude": ["*lora*"],
    }


def adapter_matrices(parameters: Mapping[str, np.ndarray]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A and B of each projection, under its Hugging Face name."""
    return {
        f"model.layers.{match[1]}.{OUR_NAMES[match[2]]}": (a, parameters[name.replace("lora_A", "lora_B")])
        for name, a in parameters.items()
        if (match := PARAMETER.search(name))
    }
