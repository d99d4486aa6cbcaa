"""The decoder of every family that runs on a CPU, with Hugging Face's names for its Cells and Parameters."""

from collections.abc import Mapping
from typing import Any

import mindspore
import numpy as np
from mindspore import Parameter, Tensor, nn, ops

from launcher.models.layers import AttentionSpec, LayerSpec
from launcher.models.spec import EMBEDDING, OUTPUT, ModelSpec
from launcher.nn.cell import Cell, tensor
from launcher.nn.layers import MLP, Attention, Embedding, Linear, RMSNorm
from launcher.nn.masks import batch_mask


class DecoderLayer(Cell):
    def __init__(self, spec: ModelSpec, layer: LayerSpec) -> None:
        super().__init__()
        if layer.post_norms or not isinstance(layer.attention, AttentionSpec) or spec.rotary_dim != spec.head_dim:
            raise NotImplementedError(f"there is no Cell for the layers of {spec.family}")
        self.input_layernorm = RMSNorm(spec.norm_eps)
        self.self_attn = Attention(layer.attention, spec.norm_eps, spec.attention_dropout or 0.0)
        self.post_attention_layernorm = RMSNorm(spec.norm_eps)
        self.mlp = MLP(layer.mlp, spec.hidden_size, spec.norm_eps)

    def construct(self, x: Tensor, context: tuple) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), context)
        return x + self.mlp(self.post_attention_layernorm(x))


class Decoder(Cell):
    """Token ids to the last hidden states."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = Embedding(spec.padding_idx)
        self.layers = nn.CellList([DecoderLayer(spec, layer) for layer in spec.layer_specs], auto_prefix=False)
        self.norm = RMSNorm(spec.norm_eps)
        self.inv_freq, self.rope_gain = tensor(spec.rope.frequencies(spec.rotary_dim)), spec.rope.gain

    def construct(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        actual_seq_len: Tensor | None = None,
    ) -> Tensor:
        if input_ids.ndim != 2:
            raise ValueError("input_ids must be [batch, length]")
        cos, sin = self.rotary_emb(ops.arange(input_ids.shape[1])[None] if position_ids is None else position_ids)
        mask = batch_mask(input_ids, attention_mask, position_ids, actual_seq_len)
        return self.norm(self.run_layers(input_ids, (cos, sin, mask)))

    def rotary_emb(self, position_ids: Tensor) -> tuple[Tensor, Tensor]:
        angles = position_ids.astype(mindspore.float32)[:, :, None, None] * self.inv_freq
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
        if not isinstance(cell, Embedding | Linear | RMSNorm):
            continue
        for attribute in ("weight", "bias"):
            name = f"{path}.{attribute}"
            if name == OUTPUT and _is_tied(spec, weights):
                cell.weight = loaded[EMBEDDING]
            elif name in weights:
                loaded[name] = Parameter(tensor(weights[name]), name, requires_grad=trainable)
                setattr(cell, attribute, loaded[name])


def _is_tied(spec: ModelSpec, weights: Mapping[str, np.ndarray]) -> bool:
    """Some tied checkpoints store the matrix twice, and an adapter can untie a model."""
    return OUTPUT not in weights or (spec.tied and np.array_equal(weights[OUTPUT], weights[EMBEDDING]))
