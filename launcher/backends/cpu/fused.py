"""The transform that makes the decoder fast: each layer is swapped for one that runs on five fused kernels.

Inference and training share it, and differ in the Cells that do the arithmetic.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from launcher.models.layers import AttentionSpec, SwiGLUSpec
from launcher.models.spec import ModelSpec
from launcher.nn.cell import Cell
from launcher.nn.decoder import CausalLM, DecoderLayer

Rows = Any
"""Float32 activations with a padded row for each token: a NumPy array in inference, and a Tensor in training."""


@dataclass
class Projection:
    """A Linear of the reference decoder. Its weights are read from the checkpoint when they are first used."""

    name: str
    cell: Cell
    weights: Mapping[str, np.ndarray]
    weight_name: str = ""
    """If it is not the Linear's own, as in a tied output matrix."""

    @cached_property
    def weight(self) -> np.ndarray:
        return self.weights[self.weight_name or f"{self.name}.weight"]

    @cached_property
    def bias(self) -> np.ndarray | None:
        return self.weights.get(f"{self.name}.bias")


class Kernels(Protocol):
    """Builds the kernel-backed Cells."""

    spec: ModelSpec

    @property
    def weights(self) -> Mapping[str, np.ndarray]: ...

    def embedding(self, reference: Cell) -> Cell: ...

    def linear(self, parts: Sequence[Projection], norm: np.ndarray | None = None, gated: bool = False) -> Cell:
        """`cell(x, residual=None)` applies the RMS norm, if any, then all the parts, and adds the residual.

        With `gated`, there are two parts and the result is silu(first) * second.
        """

    def attention(self, index: int, spec: AttentionSpec, qk_norms: np.ndarray) -> Cell:
        """`cell(qkv, step, logit_rows_only)` normalizes and rotates the queries and keys, and attends causally."""

    def add_unfused_block(self, x: Rows, block: Callable[[Any], Any]) -> Rows:
        """x + block(x), for a block that takes and returns a Tensor without padding."""


class FusedLayer(Cell):
    """A DecoderLayer in which each norm and each residual is part of the matrix product next to it."""

    def __init__(self, layer: DecoderLayer, index: int, kernels: Kernels) -> None:
        super().__init__()
        spec, weights, prefix = kernels.spec.layer_specs[index], kernels.weights, f"model.layers.{index}"
        cells = dict(layer.cells_and_names(name_prefix=prefix))

        def projections(*names: str) -> list[Projection]:
            paths = [f"{prefix}.{name}_proj" for name in names]
            return [Projection(path, cells[path], weights) for path in paths]

        def norm(name: str) -> np.ndarray:
            return weights[f"{prefix}.{name}.weight"]

        qk_norms = [norm(f"self_attn.{name}_norm") if spec.attention.qk_norm else np.zeros(0) for name in "qk"]
        qkv = projections("self_attn.q", "self_attn.k", "self_attn.v")
        self.qkv_proj = kernels.linear(qkv, norm("input_layernorm"))
        self.attend = kernels.attention(index, spec.attention, np.array(qk_norms, np.float32))
        self.o_proj = kernels.linear(projections("self_attn.o"))
        self.is_last, self.has_swiglu = index == kernels.spec.layers - 1, type(spec.mlp) is SwiGLUSpec
        if self.has_swiglu:
            gate_up = projections("mlp.gate", "mlp.up")
            self.gate_up_proj = kernels.linear(gate_up, norm("post_attention_layernorm"), gated=True)
            self.down_proj = kernels.linear(projections("mlp.down"))
        else:
            self.post_attention_layernorm, self.mlp, self.kernels = layer.post_attention_layernorm, layer.mlp, kernels
        self.__dict__.update(self.name_cells())  # a Cell finds its children through __getattr__, which is slow

    def construct(self, x: Rows, step: Any) -> Rows:
        attended = self.attend(self.qkv_proj(x), step, self.is_last)
        if self.is_last:  # the other rows were needed only for their keys and values
            x = x[step.logit_rows]
            if not step.logit_rows:
                return x
        x = self.o_proj(attended, x)
        if self.has_swiglu:
            return self.down_proj(self.gate_up_proj(x), x)
        return self.kernels.add_unfused_block(x, lambda x: self.mlp(self.post_attention_layernorm(x)))


def fuse(network: CausalLM, kernels: Kernels) -> None:
    """Swap the embedding and the layers. `run_layers` then takes flat token ids, and returns the logit rows."""
    decoder = network.model
    decoder.embed_tokens = kernels.embedding(decoder.embed_tokens)
    for index, layer in enumerate(list(decoder.layers)):
        decoder.layers[index] = FusedLayer(layer, index, kernels)
