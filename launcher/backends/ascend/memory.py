"""An estimate of the memory that a job takes on each card."""

import math
import re
from dataclasses import dataclass

from launcher.backends.ascend.inference_plan import InferencePlan
from launcher.backends.ascend.model import Model
from launcher.backends.ascend.settings import ALL_MEMORY, Settings
from launcher.backends.ascend.training.plan import TrainingPlan
from launcher.errors import InputError

GIB = 1 << 30
USUAL_CARD = 58 * GIB
"""What MindSpore can use of a 64 GB card. `check` assumes it, unless the job sets `max_device_memory`."""
MEMORY_UTILIZATION = 0.9
"""The share of a card that inference fills. The rest is for the driver, collectives and fragmentation."""


@dataclass(frozen=True)
class Estimate:
    parts: dict[str, float]
    """Bytes that the job cannot do without. Activations and workspace come on top."""
    limit: float
    note: str = ""

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in self.parts.items())
        total = sum(self.parts.values())
        return f"{total / GIB:.1f} of {self.limit / GIB:g} GB before activations ({parts}){self.note}"

    def check(self) -> None:
        if sum(self.parts.values()) > self.limit:
            fix = "split the model over more cards with parallel_config, or set this key if the cards are larger"
            raise InputError(f"each card would need {self}", "context.max_device_memory", fix)


def memory_limit(settings: Settings, default: float = math.inf) -> float:
    """`context.max_device_memory` in bytes."""
    limit = settings.get("context", {}).get("max_device_memory", ALL_MEMORY)
    if not re.fullmatch(r"\d+(\.\d+)?GB", str(limit)):
        raise InputError(f"expected a size such as 58GB, not {limit!r}", "context.max_device_memory")
    return default if limit == ALL_MEMORY else float(limit.removesuffix("GB")) * GIB


def estimate_memory(plan: InferencePlan | TrainingPlan) -> Estimate | None:
    """None where only MindFormers knows the model's tensors."""
    limit = memory_limit(plan.settings, USUAL_CARD)
    if not plan.model.shapes:
        return None
    return _inference(plan, limit) if isinstance(plan, InferencePlan) else Estimate(_training(plan), limit)


def _inference(plan: InferencePlan, limit: float) -> Estimate:
    model, keys, ways = plan.model.settings, plan.settings["model"]["model_config"], plan.degrees.model_parallel
    if plan.model.family == "deepseek_v3":  # latent attention keeps one vector for all heads, whole on every card
        per_layer = model["kv_lora_rank"] + model["qk_rope_head_dim"]
    else:
        per_layer = 2 * max(model["num_key_value_heads"] // ways, 1) * model["head_dim"]
    per_token = model["num_hidden_layers"] * per_layer * _width(keys, "compute_dtype")
    parts = {"weights": _count(plan.model) / ways * _width(keys, "params_dtype")}
    if plan.num_blocks:
        return Estimate(parts | {"KV cache": plan.num_blocks * plan.block_size * per_token}, limit)
    if plan.seq_length:
        parts["KV cache of one text"] = plan.seq_length * per_token
    most_useful = plan.max_num_seqs * plan.max_context_length
    limit *= MEMORY_UTILIZATION
    tokens = min(int(limit - parts["weights"]) // per_token, most_useful)
    return Estimate(parts, limit, f", with room for a KV cache of up to {tokens:,} tokens" if tokens > 0 else "")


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
        if plan.micro_batches > 1:
            parts["accumulated gradients"] = parts["weights"]
        if not plan.settings["optimizer"].get("swap"):
            parts["optimizer"] = held * 8
    return parts


def _count(model: Model, within: str = "") -> int:
    return sum(math.prod(shape) for name, shape in model.shapes.items() if within in name)


def _width(keys: Settings, name: str) -> int:
    return 4 if keys[name] in ("float32", "fp32") else 2
