"""The training operator set of Numba kernels. Each Cell has its own `bprop`, and MindSpore's autodiff chains them.

A Cell keeps its activations in memory of its own, which every pass reuses and its backward pass may overwrite.
"""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numba
import numpy as np
from mindspore import Tensor, nn

from launcher.backends.cpu.decoder import Projection
from launcher.backends.cpu.kernels.instructions import CPU
from launcher.backends.cpu.kernels.vector import WIDTH
from launcher.backends.cpu.matrix import Matrix, Workspace, padded, stand_in
from launcher.backends.cpu.training.batch import Pass
from launcher.backends.cpu.training.kernels import rows
from launcher.backends.cpu.training.kernels.attention import Room, attention, attention_backward
from launcher.backends.cpu.training.kernels.products import correlate, multiply
from launcher.backends.cpu.training.low_rank import LowRank
from launcher.backends.cpu.training.operators import TrainingOperators
from launcher.backends.cpu.training.plan import LOSS_ROWS, TrainingPlan
from launcher.checkpoint.adapter import Adapter
from launcher.models.spec import ModelSpec

VOCABULARY_SLICE = 2048
"""Going backward the vocabulary is the sum's length, and this much of it stays in a core's cache."""


class Frozen:
    """A matrix of the model, packed once for each direction."""

    def __init__(self, operators: "FusedOperators", weight: np.ndarray, biases: Sequence[np.ndarray] = ()) -> None:
        storage, workspace, narrow = operators.plan.storage, operators.workspace, operators.narrow
        # NumPy transposes its own types far faster than bfloat16.
        transposed = np.ascontiguousarray(weight.view(stand_in(weight.dtype)).T).view(weight.dtype)
        self.forward = Matrix([weight], storage, workspace, narrow=narrow, biases=biases)
        self.backward = Matrix([transposed], storage, workspace, narrow=narrow)


class Norm:
    def __init__(self, operators: "FusedOperators", gain: np.ndarray) -> None:
        self._settings = (_widened(gain, padded(len(gain))), len(gain), operators.spec.norm_eps)
        self._out = operators.shared("normed", padded(len(gain)))

    def forward(self, x: np.ndarray) -> np.ndarray:
        rows.norm(x, *self._settings, self._out[: len(x)])
        return self._out[: len(x)]

    def backward(self, x: np.ndarray, gradient: np.ndarray) -> None:
        rows.norm_backward(x, *self._settings, gradient)


class Embedding(nn.Cell):
    def __init__(self, table: np.ndarray) -> None:
        super().__init__()
        self.table = table

    def construct(self, tokens: np.ndarray) -> Tensor:
        return Tensor.from_numpy(_widened(self.table[tokens], padded(self.table.shape[1])))


class Linear(nn.Cell):
    """Hands the adapter's parameters on as arguments, so that `bprop` can give their gradients."""

    def __init__(self, function: "LinearFunction", low_rank: LowRank | None) -> None:
        super().__init__(auto_prefix=False)
        self.function, self.pair = function, (None, None) if low_rank is None else (low_rank.a, low_rank.b)

    def construct(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self.function(x, residual, *self.pair)


class LinearFunction(nn.Cell):
    def __init__(
        self, operators: "FusedOperators", matrix: Frozen, bypass: "Bypass | None", norm: Norm | None, gated: bool
    ) -> None:
        super().__init__()
        self.operators, self.matrix, self.bypass, self.norm = operators, matrix, bypass, norm
        self.sums = operators.own(matrix.forward.outputs)
        self.gated = operators.own(matrix.forward.outputs // 2) if gated else None

    def construct(self, x: Tensor, residual: Tensor | None, a: Tensor | None, b: Tensor | None) -> Tensor:
        self.x = x.asnumpy()
        inputs, out = self._normed(), self.sums[: len(self.x)]
        if residual is not None:
            out[:] = residual.asnumpy()
        self.matrix.forward.apply(inputs, out, add=residual is not None)
        if self.bypass:
            self.bypass.forward(inputs, out)
        if self.gated is None:
            return Tensor.from_numpy(out)
        rows.gate(out, self.gated[: len(out)])
        return Tensor.from_numpy(self.gated[: len(out)])

    def bprop(
        self, x: Tensor, residual: Tensor | None, a: Tensor | None, b: Tensor | None, out: Tensor, of_out: Tensor
    ) -> tuple[Tensor | None, ...]:
        of_sums, (count, width) = of_out.asnumpy(), self.x.shape
        if self.gated is not None:
            rows.gate_backward(self.sums[:count], of_sums)
            of_sums = self.sums[:count]
        # The gradient of a normed input joins that of the residual, and MindSpore may keep either for the sum.
        of_x = np.empty_like(self.x) if self.norm else self.operators.shared("gradient", width)[:count]
        of_pair = map(Tensor.from_numpy, self.bypass.backward(self._normed(), of_sums, of_x)) if self.bypass else [a, b]
        self.matrix.backward.apply(of_sums, of_x, add=bool(self.bypass))
        if self.norm:
            self.norm.backward(self.x, of_x)
        return Tensor.from_numpy(of_x), None if residual is None else of_out, *of_pair

    def _normed(self) -> np.ndarray:
        return self.norm.forward(self.x) if self.norm else self.x


class Bypass:
    """The adapter's way past a frozen matrix."""

    def __init__(self, operators: "FusedOperators", low_rank: LowRank, inputs: int) -> None:
        self._operators, self._inputs, self._threads = operators, inputs, operators.plan.threads
        self._a, self._b = low_rank.arrays
        self._inner = operators.own(len(self._a) + -len(self._a) % WIDTH)
        self._mask: np.ndarray | None = None

    def forward(self, x: np.ndarray, out: np.ndarray) -> None:
        """Add to `out`."""
        mask, inner = self._operators.batch.draw_mask(len(x), self._inputs), self._inner[: len(x)]
        self._mask = None if mask is None else _widened(mask, x.shape[1], np.bool_)
        multiply(self._dropped(x), _widened(self._a.T, inner.shape[1]), inner, False, self._threads)
        multiply(inner, self._b, out, True, self._threads)

    def backward(self, x: np.ndarray, of_out: np.ndarray, of_x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Write `of_x`, and return the gradients of a and b."""
        of_a, of_b = np.empty_like(self._a), np.empty_like(self._b)
        inner = of_inner = self._inner[: len(x)]
        correlate(inner, of_out, of_b, self._threads)
        multiply(of_out, _widened(self._b.T, inner.shape[1]), of_inner, False, self._threads)
        correlate(of_inner, self._dropped(x), of_a, self._threads)
        multiply(of_inner, self._a, of_x, False, self._threads)
        if self._mask is not None:
            of_x[:] = self._dropped(of_x)
        return of_a, of_b

    def _dropped(self, values: np.ndarray) -> np.ndarray:
        if self._mask is None:
            return values
        out = np.multiply(values, self._mask, out=self._operators.shared("dropped", values.shape[1])[: len(values)])
        return np.multiply(out, self._operators.batch.kept_gain, out=out)


class Attention(nn.Cell):
    def __init__(self, operators: "FusedOperators", layer: int, gains: np.ndarray) -> None:
        super().__init__()
        spec, self.operators = operators.spec, operators
        self.fixed = (gains, spec.norm_eps, spec.heads, spec.kv_heads, spec.windows[layer] or operators.plan.capacity)
        self.out = operators.own(padded(spec.heads * spec.head_dim))
        self.layer: tuple = ()

    def construct(self, qkv: Tensor, batch: Pass, wanted_only: bool) -> Tensor:
        out = self.out[: len(batch.tokens)]
        self.layer = (qkv.asnumpy(), batch.bounds, self.operators.rotations, *self.fixed)
        attention(self.layer, self.operators.room, out)
        return Tensor.from_numpy(out[batch.logit_rows] if wanted_only else out)

    def bprop(self, qkv: Tensor, batch: Pass, wanted_only: bool, out: Tensor, of_out: Tensor) -> tuple:
        gradient = of_out.asnumpy()
        if wanted_only:
            gradient = np.zeros((len(batch.tokens), gradient.shape[1]), np.float32)
            gradient[batch.logit_rows] = of_out.asnumpy()
        attention_backward(self.layer, self.operators.room, gradient)
        return Tensor.from_numpy(self.layer[0]), None, None


class Loss(nn.Cell):
    """The logits exist for a few rows at a time, and so their gradient is worked out along with the loss."""

    def __init__(self, operators: "FusedOperators", weight: np.ndarray, norm: np.ndarray) -> None:
        super().__init__()
        self.operators, self.norm = operators, Norm(operators, norm)
        width = min(VOCABULARY_SLICE, padded(len(weight)))
        slices = (weight[start : start + width] for start in range(0, len(weight), width))
        self.slices = [Frozen(operators, np.pad(part, [(0, width - len(part)), (0, 0)])) for part in slices]
        self.logits = operators.workspace.arena.zeros((len(self.slices) * LOSS_ROWS, width), np.float32)
        self.of_normed = operators.own(padded(weight.shape[1]))

    def construct(self, x: Tensor) -> Tensor:
        normed, batch = self.norm.forward(x.asnumpy()), self.operators.batch
        losses = np.empty(len(normed))
        for start in range(0, len(normed), LOSS_ROWS):
            some = slice(start, min(start + LOSS_ROWS, len(normed)))
            count = some.stop - start
            logits = self.logits[: len(self.slices) * count].reshape(len(self.slices), count, -1)
            for matrix, part in zip(self.slices, logits, strict=True):
                matrix.forward.apply(normed[some], part)
            rows.cross_entropy(logits, batch.labels[some], self.operators.spec.vocab_size, losses[some])
            for number, matrix in enumerate(self.slices if batch.learns else ()):
                matrix.backward.apply(logits[number], self.of_normed[some], add=number > 0)
        return Tensor.from_numpy(np.array([losses.sum()], np.float32))

    def bprop(self, x: Tensor, out: Tensor, of_out: Tensor) -> tuple[Tensor]:
        of_x = self.of_normed[: len(x)] * of_out.asnumpy()
        self.norm.backward(x.asnumpy(), of_x)
        return (Tensor.from_numpy(of_x),)


class FusedOperators(TrainingOperators):
    def __init__(self, spec: ModelSpec, adapter: Adapter, plan: TrainingPlan) -> None:
        super().__init__(spec, adapter)
        self.plan, self.workspace = plan, Workspace(plan.threads)
        self.narrow = plan.arithmetic == "bfloat16" and CPU.bfloat16 is not None
        self._shared: dict[tuple[str, int], np.ndarray] = {}
        self._head_width = head = spec.head_dim + -spec.head_dim % WIDTH
        # With an odd number of vectors in a row, a column spreads over the sets of the CPU's caches.
        positions = (-(-plan.capacity // WIDTH) | 1) * WIDTH
        zeros = partial(self.workspace.arena.zeros, dtype=np.float32)
        room = Room(
            heads=zeros((spec.heads + 2 * spec.kv_heads, plan.capacity, head)),
            gradients=zeros((3, spec.heads, plan.capacity, head)),
            columns=zeros((plan.threads, 2, head, positions)),
            scores=zeros((plan.threads, 2, WIDTH, positions)),
            block=zeros((plan.threads, WIDTH, head)),
        )
        self.room = tuple(room)

    def own(self, width: int) -> np.ndarray:
        """A row for each token of the longest pass."""
        return self.workspace.arena.zeros((self.plan.capacity, width), np.float32)

    def shared(self, role: str, width: int) -> np.ndarray:
        """The same, for all the Cells that ask."""
        if (role, width) not in self._shared:
            self._shared[role, width] = self.own(width)
        return self._shared[role, width]

    def prepare(self, batch: Pass) -> Pass:
        assert len(batch.tokens) <= self.plan.capacity
        numba.set_num_threads(min(self.plan.threads, numba.config.NUMBA_NUM_THREADS))
        return super().prepare(batch)

    def embedding(self, table: np.ndarray) -> nn.Cell:
        return Embedding(table)

    def adapted_linear(self, parts: Sequence[Projection], norm: np.ndarray | None, gated: bool) -> nn.Cell:
        # The halves of a gate each start on a whole vector.
        widths = [padded(len(part.weight)) if gated else len(part.weight) for part in parts]
        *starts, outputs = accumulate(widths, initial=0)
        inputs = parts[0].weight.shape[1]
        kinds = {part.weight.dtype for part in parts}
        weight = np.zeros((outputs, inputs), kinds.pop() if len(kinds) == 1 else np.float32)
        bias = np.zeros(outputs, np.float32)
        for part, start in zip(parts, starts, strict=True):
            place = slice(start, start + len(part.weight))
            weight[place], bias[place] = part.weight, 0 if part.bias is None else part.bias
        low_rank = self.low_rank(parts, starts, padded(inputs), padded(outputs))
        bypass = None if low_rank is None else Bypass(self, low_rank, inputs)
        normer = None if norm is None else Norm(self, norm)
        return Linear(LinearFunction(self, Frozen(self, weight, [bias]), bypass, normer, gated), low_rank)

    def attention(self, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None) -> nn.Cell:
        gains = (
            np.zeros((2, 0), np.float32) if q_norm is None else _widened(np.array([q_norm, k_norm]), self._head_width)
        )
        return Attention(self, layer, gains)

    def loss(self, output: Projection, norm: np.ndarray) -> nn.Cell:
        return Loss(self, output.weight, norm)


def _widened(values: np.ndarray, width: int, dtype: type = np.float32) -> np.ndarray:
    """A copy, with rows padded by zeros."""
    wide: np.ndarray = np.zeros((*values.shape[:-1], width), dtype)
    wide[..., : values.shape[-1]] = values
    return wide
