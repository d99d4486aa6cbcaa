"""What a CPU run can train, and the types and sizes that it comes to. None of this needs MindSpore."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from launcher.backends.cpu.plan import GB, WORKING_MEMORY
from launcher.checkpoint.adapter import Adapter
from launcher.checkpoint.weights import Weights, dtype_named
from launcher.config import Config
from launcher.errors import InputError, raise_together
from launcher.machine import available_memory, usable_cores
from launcher.models.spec import EMBEDDING, OUTPUT, ModelSpec
from launcher.training import lr_schedule

LOSS_ROWS = 192
"""How many tokens have logits at one time."""
ADAPTER_COPIES = 16
"""The values, two moments and a gradient, in their several forms, and the temporaries of a step."""


def find_problems(config: Config) -> list[InputError]:
    """What the config asks for that a CPU run does not do."""
    problems = lr_schedule.find_problems(config)

    def refuse(key: str, cause: str, fix: str) -> None:
        problems.append(InputError(cause, config.where(key), fix))

    if config.lora is None:
        cause = "without this section every weight is trained, and a CPU run trains only a LoRA adapter"
        refuse("lora", cause, "add `lora: {rank: 8, alpha: 16}`, or run on Ascend")
    if config.optimizer.type != "AdamW":
        refuse("optimizer.type", f"a CPU run has no optimizer {config.optimizer.type}", "use AdamW, or run on Ascend")
    if config.cpu.quantization != "none":
        refuse("cpu.quantization", "training needs the weights unquantized", "set it for inference only")
    return problems


def starting_adapter(config: Config, spec: ModelSpec) -> Adapter:
    """A new one, or that of `adapter_dir`, with which the given keys of `lora` must agree."""
    lora = config.lora
    assert lora
    if not config.adapter_dir:
        return Adapter.new(spec, lora, config.seed)
    adapter = Adapter.read(Path(config.adapter_dir), spec)
    comparisons: dict[str, tuple[set, set]] = {
        "rank": ({lora.rank}, {pair.rank for pair in adapter.pairs.values()}),
        "alpha": ({lora.alpha}, {pair.alpha for pair in adapter.pairs.values()}),
        "target_modules": (set(lora.target_modules), {name.rpartition(".")[2] for name in adapter.pairs}),
    }
    raise_together(
        [
            InputError(
                f"training goes on from the adapter in adapter_dir, which has {', '.join(map(str, sorted(actual)))}",
                config.where(f"lora.{key}"),
                "remove this key, or remove adapter_dir to train a new adapter",
            )
            for key, (asked, actual) in comparisons.items()
            if key in lora.model_fields_set and asked != actual
        ]
    )
    return adapter


@dataclass(frozen=True)
class TrainingPlan:
    kernels: str
    storage: str
    """The type that the frozen matrices are kept in."""
    arithmetic: str
    """The narrowest type that their inputs are rounded to. Everything else is float32."""
    threads: int
    pass_tokens: int
    """Samples share a pass up to this many tokens."""
    capacity: int
    """The most tokens in any pass, since a longer sample has one to itself."""

    @classmethod
    def make(cls, config: Config, spec: ModelSpec, weights: Weights, adapter: Adapter, longest: int) -> Self:
        cpu, stored = config.cpu, weights.dtype("model.layers.0.mlp.down_proj.weight").name
        arithmetic = "float32" if cpu.kernels == "mindspore" else config.model.settings.compute_dtype or stored
        storage = stored if arithmetic == "float32" and cpu.kernels == "numba" else arithmetic  # widening is exact
        capacity = max(longest, cpu.max_step_tokens)
        plan = cls(cpu.kernels, storage, arithmetic, cpu.threads or usable_cores(), cpu.max_step_tokens, capacity)
        fixed, activations, memory = plan._fixed_bytes(spec, adapter), plan._pass_bytes(spec), available_memory()
        if fixed + activations > memory:
            shorter = "the handler's seq_length" if longest > cpu.max_step_tokens else "cpu.max_step_tokens"
            raise InputError(
                f"training does not fit in memory: the model and the adapter take {fixed / GB:.1f} GB and a pass of "
                f"{capacity:,} tokens {activations / GB:.1f} GB, but {memory / GB:.1f} GB are available",
                config.load_checkpoint or config.pretrained_model_dir,
                f"lower {shorter}, or free some memory" if fixed < memory else "use a smaller model, or run on Ascend",
            )
        return plan

    def _fixed_bytes(self, spec: ModelSpec, adapter: Adapter) -> int:
        """The kernels keep each matrix twice, once for each direction."""
        sizes = [math.prod(shape) for name, shape in spec.tensor_shapes().items() if name not in (EMBEDDING, OUTPUT)]
        weights = (sum(sizes) + spec.vocab_size * spec.hidden_size) * dtype_named(self.storage).itemsize
        trained = sum(pair.a.nbytes + pair.b.nbytes for pair in adapter.pairs.values())
        return weights * (2 if self.kernels == "numba" else 1) + trained * ADAPTER_COPIES + WORKING_MEMORY

    def _pass_bytes(self, spec: ModelSpec) -> int:
        layer = 2 * (spec.hidden_size + (spec.heads + spec.kv_heads) * spec.head_dim) + 3 * spec.intermediate_size
        if self.kernels == "numba":
            return 4 * (self.capacity * (spec.layers + 2) * layer + LOSS_ROWS * spec.vocab_size)
        # Stock operators keep every intermediate result, attention's scores and all the logits among them.
        return 4 * self.capacity * (spec.layers * (4 * layer + 2 * spec.heads * self.capacity) + 4 * spec.vocab_size)
