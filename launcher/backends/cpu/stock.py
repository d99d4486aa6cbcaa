"""The operator set of stock MindSpore operators, in float32: the reference for the kernels, and differentiable."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import mindspore
import numpy as np
from mindspore import Tensor, nn, ops

from launcher.backends.cpu.decoder import Projection
from launcher.engine.batch import Batch
from launcher.engine.blocks import BLOCK_SIZE
from launcher.models.spec import ModelSpec


def use_cpu(threads: int) -> None:
    """MindSpore takes its device and its threads once in a process, before the first operator runs."""
    with suppress(RuntimeError):
        mindspore.set_device("CPU")
        mindspore.device_context.cpu.op_tuning.threads_num(threads)
    # Otherwise operators queue for other threads, and each read of a result spins until those are given a core.
    mindspore._c_expression.disable_multi_thread()


def start_operators() -> None:
    """Under NumPy 2, MindSpore 2.10 fails the first tensor method of a process, and none after it."""
    with suppress(SystemError):
        _ = tensor(np.ones(1)) * tensor(np.ones(1))


def tensor(values: np.ndarray) -> Tensor:
    return Tensor.from_numpy(np.array(values, np.float32, order="C"))


def rms_norm(x: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    return x if gain is None else x * ops.rsqrt(ops.mean(x * x, -1, keep_dims=True) + eps) * gain


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = ops.chunk(x, 2, -1)
    return ops.cat([first * cos - second * sin, second * cos + first * sin], -1)


def attend(queries: Tensor, keys: Tensor, values: Tensor, window: int | None) -> Tensor:
    """Causal attention within one sequence, whose last tokens the queries are. All are tokens by heads by size."""
    (count, heads, size), (length, kv_heads, _) = queries.shape, keys.shape
    distance = np.arange(length - count, length)[:, None] - np.arange(length)
    hidden = np.tile((distance < 0) | (distance >= (window or length)), (heads // kv_heads, 1))
    grouped = queries.transpose(1, 0, 2).reshape(kv_heads, -1, size)
    scores = ops.BatchMatMul()(grouped, keys.transpose(1, 2, 0)) * size**-0.5 + tensor(np.where(hidden, -1e30, 0))
    mixed = ops.BatchMatMul()(ops.softmax(scores, -1), values.transpose(1, 0, 2))
    return mixed.reshape(heads, count, size).transpose(1, 0, 2).reshape(count, -1)


@dataclass(frozen=True)
class Step:
    batch: Batch
    cos: Tensor
    sin: Tensor


class Embedding(nn.Cell):
    def __init__(self, table: np.ndarray) -> None:
        super().__init__()
        self.table = table

    def construct(self, tokens: np.ndarray) -> Tensor:
        return tensor(self.table[tokens])


class Linear(nn.Cell):
    def __init__(self, parts: Sequence[Projection], norm: np.ndarray | None, gated: bool, eps: float) -> None:
        super().__init__()
        self.weight = tensor(np.concatenate([part.weight for part in parts]))
        biases = [part.bias for part in parts if part.bias is not None]
        self.bias = tensor(np.concatenate(biases)) if biases else None
        self.norm = None if norm is None else tensor(norm)
        self.gated, self.eps = gated, eps
        self.product = ops.MatMul(transpose_b=True)

    def project(self, x: Tensor) -> Tensor:
        y = self.product(x, self.weight)
        return y if self.bias is None else y + self.bias

    def construct(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.project(rms_norm(x, self.norm, self.eps))
        if self.gated:
            gate, up = ops.chunk(y, 2, -1)
            y = gate * ops.sigmoid(gate) * up
        return y if residual is None else residual + y


class Heads(nn.Cell):
    """What attention is with a cache and without."""

    def __init__(self, spec: ModelSpec, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None) -> None:
        super().__init__()
        self.spec, self.window = spec, spec.windows[layer]
        self.q_norm, self.k_norm = (None if norm is None else tensor(norm) for norm in (q_norm, k_norm))

    def split(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries and keys, normed and rotated, and values."""
        spec = self.spec
        heads = qkv.reshape(len(qkv), -1, spec.head_dim)
        queries, keys, values = ops.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], 1)
        queries = rotate(rms_norm(queries, self.q_norm, spec.norm_eps), cos, sin)
        return queries, rotate(rms_norm(keys, self.k_norm, spec.norm_eps), cos, sin), values


class Attention(Heads):
    def __init__(
        self, spec: ModelSpec, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None, cache: np.ndarray
    ) -> None:
        super().__init__(spec, layer, q_norm, k_norm)
        self.cache = cache

    def construct(self, qkv: Tensor, step: Step, wanted_only: bool) -> Tensor | None:
        queries, keys, values = self.split(qkv, step.cos, step.sin)
        mixed, end = [], 0
        for span in step.batch.spans:  # in order, so a span finds the blocks that an earlier one filled
            start, end = end, end + len(span.tokens)
            positions = np.arange(span.start + len(span.tokens))
            slots = np.array(span.block_table)[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE
            self.cache[:, slots[span.start :]] = keys[start:end].asnumpy(), values[start:end].asnumpy()
            if count := span.logit_rows if wanted_only else len(span.tokens):
                seen_keys, seen_values = map(tensor, self.cache[:, slots])
                mixed.append(attend(queries[end - count : end], seen_keys, seen_values, self.window))
        return ops.cat(mixed) if mixed else None


class StockOperators:
    free_rows = 8

    def __init__(self, spec: ModelSpec, blocks: int) -> None:
        self.spec = spec
        self._blocks = blocks
        start_operators()
        self._frequencies = spec.rope.frequencies(spec.head_dim)

    def embedding(self, table: np.ndarray) -> Embedding:
        return Embedding(table)

    def linear(self, parts: Sequence[Projection], norm: np.ndarray | None = None, gated: bool = False) -> Linear:
        return Linear(parts, norm, gated, self.spec.norm_eps)

    def attention(self, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None) -> Attention:
        cache = np.zeros((2, self._blocks * BLOCK_SIZE, self.spec.kv_heads, self.spec.head_dim), np.float32)
        return Attention(self.spec, layer, q_norm, k_norm, cache)

    def prepare(self, batch: Batch) -> Step:
        cos, sin = self.spec.rope.rotations(batch.positions, self._frequencies)
        return Step(batch, tensor(cos[:, None]), tensor(sin[:, None]))
