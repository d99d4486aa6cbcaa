"""The one decoder. It fixes the order of operations, and an operator set does the arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from mindspore import nn

from launcher.engine.batch import Batch
from launcher.models.spec import EMBEDDING, OUTPUT, ModelSpec

Rows = Any
"""Float32 activations, a row for each token, in the array type of the operator set."""


@dataclass(frozen=True)
class Projection:
    """One matrix of the checkpoint, outputs by inputs."""

    name: str
    weight: np.ndarray
    bias: np.ndarray | None = None


class Operators(Protocol):
    """Builds the Cells that the decoder is made of."""

    free_rows: int

    def embedding(self, table: np.ndarray) -> nn.Cell:
        """`cell(tokens)` looks up rows."""

    def linear(self, parts: Sequence[Projection], norm: np.ndarray | None = None, gated: bool = False) -> nn.Cell:
        """`cell(x, residual=None)` applies the RMS norm, if any, then the parts side by side, and adds the residual.

        Gated, it has two parts and gives silu(first) * second.
        """

    def attention(self, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None) -> nn.Cell:
        """`cell(qkv, step, wanted_only)` norms and rotates queries and keys, and attends causally."""

    def prepare(self, batch: Batch) -> Any:
        """The `step` for attention: what all its layers need to know about this batch."""


class Layer(nn.Cell):
    def __init__(self, number: int, weights: Mapping[str, np.ndarray], operators: Operators) -> None:
        super().__init__(auto_prefix=False)
        prefix = f"model.layers.{number}"

        def parts(*names: str) -> list[Projection]:
            paths = [f"{prefix}.{name}_proj" for name in names]
            return [Projection(path, weights[f"{path}.weight"], weights.get(f"{path}.bias")) for path in paths]

        def norm(name: str) -> np.ndarray | None:
            return weights.get(f"{prefix}.{name}.weight")

        self.qkv = operators.linear(parts("self_attn.q", "self_attn.k", "self_attn.v"), norm("input_layernorm"))
        self.attention = operators.attention(number, norm("self_attn.q_norm"), norm("self_attn.k_norm"))
        self.mix = operators.linear(parts("self_attn.o"))
        self.gate_up = operators.linear(parts("mlp.gate", "mlp.up"), norm("post_attention_layernorm"), gated=True)
        self.down = operators.linear(parts("mlp.down"))
        self.__dict__.update(self.name_cells())  # a Cell finds its children through __getattr__, which is slow

    def construct(self, x: Rows, step: Any, wanted: np.ndarray | None = None) -> Rows:
        attended = self.attention(self.qkv(x), step, wanted is not None)
        x = self.mix(attended, x if wanted is None else x[wanted.tolist()])
        return self.down(self.gate_up(x), x)


class Decoder(nn.Cell):
    def __init__(self, spec: ModelSpec, weights: Mapping[str, np.ndarray], operators: Operators) -> None:
        super().__init__(auto_prefix=False)
        self.operators = operators
        # The output matrix is the largest. It goes first, while its mapped file and its copy have the memory alone.
        output = OUTPUT if OUTPUT in weights else EMBEDDING
        self.head = operators.linear([Projection("lm_head", weights[output])], weights["model.norm.weight"])
        self.embedding = operators.embedding(weights[EMBEDDING])
        self.layers = nn.CellList([Layer(number, weights, operators) for number in range(spec.layers)])

    def construct(self, batch: Batch) -> Rows:
        """The logits of the batch's wanted rows, or None if there are none."""
        step = self.operators.prepare(batch)
        x = self.embedding(batch.tokens)
        *lower, top = self.layers
        for layer in lower:
            x = layer(x, step)
        # The other rows of the top layer feed nothing but its keys and values.
        if len(batch.logit_rows):
            return self.head(top(x, step, batch.logit_rows))
        top.attention(top.qkv(x), step, True)
        return None
