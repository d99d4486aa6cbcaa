"""The types and sizes that a config comes to on this machine, worked out before anything large is loaded."""

import logging
import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from launcher.checkpoint.weights import Weights, dtype_named
from launcher.config import Config
from launcher.engine.blocks import BLOCK_SIZE, blocks_for
from launcher.engine.scheduler import Limits
from launcher.errors import InputError
from launcher.machine import available_memory, usable_cores
from launcher.models.spec import EMBEDDING, OUTPUT, ModelSpec

log = logging.getLogger(__name__)

GB = 10**9
DEFAULT_CACHE = 4 * GB
WORKING_MEMORY = GB // 2
"""For the libraries, the activations and the logits."""
LEAST_CACHE_TOKENS = 256
WIDEST = 65_536
"""The most int8 products that a 32-bit sum is sure to hold."""


@dataclass(frozen=True)
class Plan:
    storage: str
    """The type that matrices are kept in."""
    arithmetic: np.dtype
    """The type of the KV cache, and the narrowest that activations are rounded to, int8 products apart."""
    threads: int
    limits: Limits

    @classmethod
    def make(cls, config: Config, spec: ModelSpec, weights: Weights) -> Self:
        cpu, stored = config.cpu, weights.dtype("model.layers.0.mlp.down_proj.weight").name
        arithmetic = "float32" if cpu.kernels == "mindspore" else config.model.settings.compute_dtype or stored
        # Widening is exact, so float32 arithmetic leaves 16-bit weights as they are, unless an adapter changes them.
        kept = arithmetic == "float32" and cpu.kernels == "numba" and not config.adapter_dir
        storage = "int8" if cpu.quantization == "int8" else stored if kept else arithmetic
        if storage == "int8" and max(spec.hidden_size, spec.intermediate_size, spec.heads * spec.head_dim) > WIDEST:
            cause = f"int8 takes layers up to {WIDEST:,} wide, and this model's are wider"
            raise InputError(cause, config.where("cpu.quantization"), "set it to none")

        context = min(spec.context_length, config.model.settings.seq_length or spec.context_length)
        block_bytes = math.prod(block_shape(spec)) * dtype_named(arithmetic).itemsize
        blocks = _cache_blocks(config, _weight_bytes(spec, storage), block_bytes, context)
        if blocks * BLOCK_SIZE < context:
            log.info(
                "The KV cache holds %d tokens, so that is the context; the model's is %d", blocks * BLOCK_SIZE, context
            )
        limits = Limits(
            context_length=min(context, blocks * BLOCK_SIZE),
            blocks=blocks,
            max_num_seqs=cpu.max_batch_size,
            max_num_batched_tokens=cpu.max_step_tokens,
            prefix_caching=cpu.prefix_caching,
            speculation=cpu.speculation,
        )
        return cls(storage, dtype_named(arithmetic), cpu.threads or usable_cores(), limits)


def block_shape(spec: ModelSpec) -> tuple[int, int, int, int]:
    """[slot][keys or values][group] squares, as the attention kernel reads them.

    With an odd number of slots, one head's blocks spread over the sets of the CPU's caches.
    """
    return spec.layers * spec.kv_heads | 1, 2, 2 * blocks_for(spec.head_dim // 2), BLOCK_SIZE * BLOCK_SIZE


def _weight_bytes(spec: ModelSpec, storage: str) -> int:
    """The embedding is read from its file as needed, so it counts once, as the output matrix."""
    sizes = [math.prod(shape) for name, shape in spec.tensor_shapes().items() if name not in (EMBEDDING, OUTPUT)]
    return (sum(sizes) + spec.vocab_size * spec.hidden_size) * dtype_named(storage).itemsize


def _cache_blocks(config: Config, weight_bytes: int, block_bytes: int, context: int) -> int:
    asked, memory = int((config.cpu.kv_cache_gb or 0) * GB), available_memory()
    least = asked or blocks_for(min(context, LEAST_CACHE_TOKENS)) * block_bytes
    spare = memory - weight_bytes - WORKING_MEMORY
    if spare < least:
        raise InputError(
            f"the model does not fit in memory: its weights take {weight_bytes / GB:.1f} GB, its KV cache "
            f"{least / GB:.1f} GB and the program {WORKING_MEMORY / GB:.1f} GB, but {memory / GB:.1f} GB are available",
            config.load_checkpoint or config.pretrained_model_dir,
            "use a smaller model, cpu.quantization: int8 or a smaller cpu.kv_cache_gb, or free some memory",
        )
    wanted = max(DEFAULT_CACHE, blocks_for(context) * block_bytes)
    budget = asked or min(wanted, max(least, spare * 3 // 4))
    if budget < block_bytes:
        cause = f"too small for one block of {BLOCK_SIZE} tokens"
        raise InputError(cause, "cpu.kv_cache_gb", f"give at least {block_bytes / GB:.2g}")
    return min(budget // block_bytes, blocks_for(context) * (config.cpu.max_batch_size + 1))
