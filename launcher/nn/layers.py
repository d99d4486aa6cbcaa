"""The Cells that a decoder is made of. They are built without weights, and `load_weights` adds the Parameters."""

from typing import Any

import mindspore
from mindspore import Tensor, ops

from launcher.models.layers import AttentionSpec
from launcher.nn.cell import Cell

MASKED = -1e30


class Embedding(Cell):
    def __init__(self, padding_idx: int | None = None) -> None:
        """As in transformers, looking up `padding_idx` gives its row no gradient."""
        super().__init__()
        self.padding_idx = padding_idx

    def construct(self, input_ids: Tensor) -> Tensor:
        rows = ops.gather(self.weight, input_ids, 0)
        if self.padding_idx is None:
            return rows
        return ops.where((input_ids == self.padding_idx).unsqueeze(-1), ops.stop_gradient(rows), rows)


class Linear(Cell):
    def __init__(self) -> None:
        super().__init__()
        self.bias = None

    def construct(self, x: Tensor) -> Tensor:
        y = project(x, self.weight)
        return y if self.bias is None else y + self.bias


def project(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T, over the last axis of x."""
    y = ops.MatMul(transpose_b=True)(x.reshape(-1, x.shape[-1]), weight)
    return y.reshape(x.shape[:-1] + weight.shape[:1])


class RMSNorm(Cell):
    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def construct(self, x: Tensor) -> Tensor:
        return x * ops.rsqrt(ops.mean(x * x, -1, keep_dims=True) + self.eps) * self.weight


class MLP(Cell):
    """Has a Cell for each weight that its spec names, and runs the spec's `forward` on them."""

    def __init__(self, spec: Any, hidden_size: int, eps: float) -> None:
        super().__init__()
        for name, shape in spec.shapes(hidden_size).items():
            if name.endswith(".weight"):
                setattr(self, name.removesuffix(".weight"), Linear() if len(shape) == 2 else RMSNorm(eps))
        self.function = spec.forward

    def construct(self, x: Tensor) -> Tensor:
        return self.function(self, x)


class Attention(Cell):
    def __init__(self, spec: AttentionSpec, eps: float, dropout: float) -> None:
        super().__init__()
        self.head_dim, self.qk_norm = spec.head_dim, spec.qk_norm
        self.q_proj, self.k_proj, self.v_proj, self.o_proj = Linear(), Linear(), Linear(), Linear()
        if spec.qk_norm:
            self.q_norm, self.k_norm = RMSNorm(eps), RMSNorm(eps)
        self.attend = DotProductAttention(spec.window, dropout)

    def construct(self, x: Tensor, context: tuple) -> Tensor:
        cos, sin, mask = context
        heads = (x.shape[0], x.shape[1], -1, self.head_dim)
        q, k, v = self.q_proj(x).reshape(heads), self.k_proj(x).reshape(heads), self.v_proj(x).reshape(heads)
        if self.qk_norm:
            q, k = self.q_norm(q), self.k_norm(k)
        return self.o_proj(self.attend(apply_rope(q, cos, sin), apply_rope(k, cos, sin), v, mask))


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = ops.chunk(x, 2, -1)
    return ops.cat([first * cos - second * sin, second * cos + first * sin], -1)


class DotProductAttention(Cell):
    """Causal grouped-query attention, on [batch, length, heads, head_dim]. The queries are the last positions."""

    def __init__(self, window: int | None, dropout: float) -> None:
        super().__init__()
        self.window, self.dropout = window, dropout

    def construct(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        """`mask` is true where a query may attend to a key."""
        batch, queries, heads, head_dim = q.shape
        _, keys, kv_heads, _ = k.shape
        distance = ops.arange(keys - queries, keys).unsqueeze(-1) - ops.arange(keys)
        visible = ops.logical_and(distance >= 0, distance < (self.window or keys))
        if mask is not None:
            visible = ops.logical_and(visible, mask)

        grouped = q.transpose(0, 2, 1, 3).reshape(batch, kv_heads, -1, head_dim)
        scores = ops.bmm(grouped, k.transpose(0, 2, 3, 1)).reshape(batch, heads, queries, keys) * head_dim**-0.5
        probabilities = ops.softmax(scores + ops.logical_not(visible).astype(mindspore.float32) * MASKED, -1)
        if self.training and self.dropout:
            probabilities = ops.dropout(probabilities, self.dropout)
        out = ops.bmm(probabilities.reshape(batch, kv_heads, -1, keys), v.transpose(0, 2, 1, 3))
        return out.reshape(batch, heads, queries, head_dim).transpose(0, 2, 1, 3).reshape(batch, queries, -1)
