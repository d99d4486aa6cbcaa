"""An estimate of the memory that a job takes on each card."""

import math
import re
from dataclasses import dataclass

from launcher.backends.ascend.families import Settings, head_dim
from launcher.backends.ascend.inference_plan import InferencePlan
from launcher.backends.ascend.model import Model
from launcher.backends.ascend.training_plan import TrainingPlan
from launcher.errors import InputError

GIB = 1 << 30
DEFAULT_LIMIT = "58GB"


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]
    """Bytes that the job cannot do without. Activations and workspace come on top."""
    limit: float

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts.items())
        return f"{sum(self.parts.values()) / GIB:.1f} of {self.limit / GIB:g} GB before activations ({parts})"

    def check(self) -> None:
        if sum(self.parts.values()) > self.limit:
            fix = "split the model over more cards with parallel_config, or raise this limit if the cards are larger"
            raise InputError(f"each card would need {self}", "context.max_device_memory", fix)


def estimate_memory(plan: InferencePlan | TrainingPlan) -> Estimate | None:
    """None where only MindFormers knows the model's tensors."""
    if not plan.model.shapes:
        return None
    parts = _inference(plan) if isinstance(plan, InferencePlan) else _training(plan)
    limit = plan.settings["context"].get("max_device_memory", DEFAULT_LIMIT)
    if not re.fullmatch(r"\d+(\.\d+)?GB", str(limit)):
        raise InputError(f"expected a size such as {DEFAULT_LIMIT}, not {limit!r}", "context.max_device_memory")
    return Estimate(parts, float(limit.removesuffix("GB")) * GIB)


def _inference(plan: InferencePlan) -> dict[str, float]:
    model, keys, ways = plan.model.settings, plan.settings["model"]["model_config"], plan.degrees.model_parallel
    if plan.model.family == "deepseek_v3":  # latent attention keeps one vector for all heads, whole on every card
        per_token = model["kv_lora_rank"] + model["qk_rope_head_dim"]
    else:
        per_token = 2 * max(model["num_key_value_heads"] // ways, 1) * head_dim(model)
    tokens = plan.capacity.num_blocks * plan.capacity.block_size
    return {
        "weights": _count(plan.model) / ways * _width(keys, "params_dtype"),
        "KV cache": tokens * model["num_hidden_layers"] * per_token * _width(keys, "compute_dtype"),
    }


def _training(plan: TrainingPlan) -> dict[str, float]:
    keys, degrees = plan.settings["model"]["model_config"], plan.degrees
    experts, ways = _count(plan.model, ".experts."), degrees.model_parallel
    held = (_count(plan.model) - experts) / ways + experts / max(ways, degrees.expert_parallel)
    if plan.settings["parallel"].get("enable_parallel_optimizer"):
        held = _count(plan.model) / (degrees.data_parallel * degrees.context_parallel * ways)
    held /= degrees.pipeline_stage
    parts = {"weights": held * _width(keys, "params_dtype")}
    if "pet_config" not in keys:
        parts["gradients"] = parts["weights"]
        if not plan.settings["optimizer"].get("swap"):
            parts["optimizer"] = held * 8
    return parts


def _count(model: Model, within: str = "") -> int:
    return sum(math.prod(shape) for name, shape in model.shapes.items() if within in name)


def _width(keys: Settings, name: str) -> int:
    return 4 if keys[name] in ("float32", "fp32") else 2
