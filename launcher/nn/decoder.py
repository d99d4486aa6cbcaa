"""The decoder of every family that runs on a CPU, with Hugging Face's names for its Cells and Parameters."""

from collections.abc import Callable, Mapping
from dataclasses import astuple
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from launcher.models.experts import MoESpec
from launcher.models.gated_delta import GatedDeltaNetSpec
from launcher.models.layers import AttentionSpec, LayerSpec, SwiGLUSpec
from launcher.models.spec import EMBEDDING, OUTPUT, ModelSpec
from launcher.nn.cell import Cell, tensor
from launcher.nn.experts import MoE
from launcher.nn.gated_delta import GatedDeltaNet
from launcher.nn.layers import MLP, Attention, Embedding, Linear, RMSNorm, SwiGLU
from launcher.nn.masks import batch_mask, sample_lengths

PART_CELLS: dict[type, Callable[[Any, ModelSpec], Cell]] = {
    AttentionSpec: Attention,
    GatedDeltaNetSpec: GatedDeltaNet,
    SwiGLUSpec: SwiGLU,
    MoESpec: MoE,
}
"""The Cell for each kind of attention and of MLP."""


class DecoderLayer(Cell):
    def __init__(self, spec: ModelSpec, layer: LayerSpec) -> None:
        super().__init__()
        self.before_attention, self.before_mlp, self.after_attention, self.after_mlp = names = astuple(layer.norm_names)
        self.attention_name = layer.attention_name
        for name in filter(None, names):
            setattr(self, name, RMSNorm(spec.norm_eps, spec.norm_offset))
        setattr(self, layer.attention_name, PART_CELLS[type(layer.attention)](layer.attention, spec))
        self.mlp = PART_CELLS.get(type(layer.mlp), MLP)(layer.mlp, spec)

    def construct(self, x: Tensor, context: tuple) -> Tensor:
        attention = getattr(self, self.attention_name)
        x = x + self.normed(self.after_attention, attention(self.normed(self.before_attention, x), context))
        return x + self.normed(self.after_mlp, self.mlp(self.normed(self.before_mlp, x)))

    def normed(self, name: str | None, x: Tensor) -> Tensor:
        return x if name is None else getattr(self, name)(x)


class Decoder(Cell):
    """Token ids to the last hidden states."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = Embedding(spec.padding_idx, spec.embedding_scale)
        self.layers = nn.CellList([DecoderLayer(spec, layer) for layer in spec.layer_specs], auto_prefix=False)
        self.norm = RMSNorm(spec.norm_eps, spec.norm_offset)
        axes = (len(spec.ropes), 1, 1, 1, -1)
        self.inv_freq = tensor(np.reshape([rope.frequencies(spec.rotary_dim) for rope in spec.ropes], axes))
        self.short_context = spec.rope.short_context or 0
        self.long_inv_freq = tensor(spec.rope.frequencies(spec.rotary_dim, is_long=True))
        self.rope_gain = tensor(np.reshape([rope.gain for rope in spec.ropes], axes))

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        actual_seq_len: Tensor | None = None,
    ) -> Tensor:
        if input_ids.ndim != 2:
            raise ValueError("input_ids must be [batch, length]")
        mask, is_long = batch_mask(input_ids, attention_mask, position_ids, actual_seq_len), None
        if self.short_context:
            is_long = sample_lengths(input_ids, attention_mask, position_ids, mask) > self.short_context
        cos, sin = self.rotary_emb(
            ops.arange(input_ids.shape[1])[None] if position_ids is None else position_ids, is_long
        )
        return self.norm(self.run_layers(input_ids, (cos, sin, mask)))

    def rotary_emb(self, position_ids: Tensor, is_long: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Cosines and sines, as [rope, batch, length, 1, pair]. `is_long` is for longrope, by token."""
        inv_freq = self.inv_freq
        if self.short_context and is_long is not None:
            long = is_long.astype(mindspore.float32)[:, :, None, None]
            inv_freq = long * self.long_inv_freq + (1 - long) * inv_freq
        angles = position_ids.astype(mindspore.float32)[:, :, None, None] * inv_freq
        return ops.cos(angles) * self.rope_gain, ops.sin(angles) * self.rope_gain

    def run_layers(self, input_ids: Any, context: Any) -> Any:
        """The residual stream after the last layer. `context` is what this network's attention Cells need."""
        x = self.embed_tokens(input_ids)
        for layer in self.layers:
            x = layer(x, context)
        return x


class CausalLM(Cell):
    """[batch, length] token ids to [batch, length, vocabulary] logits. docs/mindspore.md describes the arguments."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.model = Decoder(spec)
        self.lm_head = Linear()

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        actual_seq_len: Tensor | None = None,
    ) -> Tensor:
        return self.lm_head(self.model(input_ids, attention_mask, position_ids, actual_seq_len))


def output_name(weights: Mapping[str, np.ndarray]) -> str:
    """The tensor that is the output matrix."""
    return OUTPUT if OUTPUT in weights else EMBEDDING


def load_weights(network: CausalLM, spec: ModelSpec, weights: Mapping[str, np.ndarray], trainable: bool) -> None:
    """Give the Cells their Parameters, in float32. Cells that a backend has swapped in have their own weights."""
    loaded: dict[str, Parameter] = {}
    for path, cell in network.cells_and_names():
        for attribute in getattr(cell, "weight_names", ()):
            name = f"{path}.{attribute}"
            if name == OUTPUT and _is_tied(spec, weights):
                cell.weight = loaded[EMBEDDING]
            elif (values := cell.read_weight(name, weights)) is not None:
                loaded[name] = Parameter(tensor(values), name, requires_grad=trainable)
                setattr(cell, attribute, loaded[name])


def _is_tied(spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> bool:
    """Some tied checkpoints store the matrix twice, and an adapter can untie a model."""
    return OUTPUT not in weights or (spec.tied and np.array_equal(weights[OUTPUT], weights[EMBEDDING]))
