"""What the two operator sets for training share, and the one of stock MindSpore operators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from mindspore import Tensor, nn, ops

from launcher.backends.cpu import stock
from launcher.backends.cpu.decoder import Projection
from launcher.backends.cpu.training.batch import Pass
from launcher.backends.cpu.training.low_rank import LowRank
from launcher.checkpoint.adapter import Adapter
from launcher.models.spec import OUTPUT, ModelSpec


class TrainingOperators(ABC):
    """With one of these the decoder takes a Pass, and gives the sum of its labels' losses in place of logits."""

    free_rows = 0
    batch: Pass
    """The pass under way."""
    rotations: np.ndarray
    """Its tokens' cosines and sines. They are no argument, since MindSpore prints an array that a `bprop` takes."""

    def __init__(self, spec: ModelSpec, adapter: Adapter) -> None:
        self.spec, self._adapter = spec, adapter
        self.low_ranks: list[LowRank] = []
        self._frequencies = spec.rope.frequencies(spec.head_dim)

    def prepare(self, batch: Pass) -> Pass:
        self.batch, self.rotations = batch, np.stack(self.spec.rope.rotations(batch.positions, self._frequencies), 1)
        return batch

    def linear(self, parts: Sequence[Projection], norm: np.ndarray | None = None, gated: bool = False) -> nn.Cell:
        if f"{parts[0].name}.weight" == OUTPUT:
            assert norm is not None
            return self.loss(parts[0], norm)
        return self.adapted_linear(parts, norm, gated)

    def low_rank(self, parts: Sequence[Projection], starts: Sequence[int], inputs: int, outputs: int) -> LowRank | None:
        pairs = self._adapter.pairs
        adapted = {part.name: start for part, start in zip(parts, starts, strict=True) if part.name in pairs}
        if not adapted:
            return None
        self.low_ranks.append(LowRank(pairs, adapted, inputs, outputs))
        return self.low_ranks[-1]

    @abstractmethod
    def adapted_linear(self, parts: Sequence[Projection], norm: np.ndarray | None, gated: bool) -> nn.Cell:
        """As the decoder's `linear`, with the adapter's share added."""

    @abstractmethod
    def loss(self, output: Projection, norm: np.ndarray) -> nn.Cell:
        """`cell(x)` gives the summed cross-entropy of the wanted rows."""


class Linear(stock.Linear):
    def __init__(
        self, operators: TrainingOperators, parts: Sequence[Projection], norm: np.ndarray | None, gated: bool
    ) -> None:
        super().__init__(parts, norm, gated, operators.spec.norm_eps)
        *starts, outputs = accumulate((len(part.weight) for part in parts), initial=0)
        self.operators, self.low_rank = operators, operators.low_rank(parts, starts, self.weight.shape[1], outputs)

    def project(self, x: Tensor) -> Tensor:
        y, batch = super().project(x), self.operators.batch
        if self.low_rank is None:
            return y
        if (mask := batch.draw_mask(*x.shape)) is not None:
            x = x * stock.tensor(mask * batch.kept_gain)
        return y + ops.MatMul()(self.product(x, self.low_rank.a), self.low_rank.b)


class Attention(stock.Heads):
    def __init__(
        self, operators: TrainingOperators, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None
    ) -> None:
        super().__init__(operators.spec, layer, q_norm, k_norm)
        self.operators = operators

    def construct(self, qkv: Tensor, batch: Pass, wanted_only: bool) -> Tensor:
        rotations = self.operators.rotations
        heads = self.split(qkv, stock.tensor(rotations[:, :1]), stock.tensor(rotations[:, 1:]))
        samples = [[kind[start:end] for kind in heads] for start, end in pairwise(batch.bounds.tolist())]
        mixed = ops.cat([stock.attend(queries, keys, values, self.window) for queries, keys, values in samples])
        return mixed[batch.logit_rows.tolist()] if wanted_only else mixed


class Loss(stock.Linear):
    def __init__(self, operators: TrainingOperators, output: Projection, norm: np.ndarray) -> None:
        super().__init__([output], norm, False, operators.spec.norm_eps)
        self.operators = operators

    def construct(self, x: Tensor, residual: None = None) -> Tensor:
        labels = Tensor.from_numpy(self.operators.batch.labels[:, None])
        return -ops.gather_elements(ops.log_softmax(super().construct(x), -1), 1, labels).sum()


class StockOperators(TrainingOperators):
    """In float32. MindSpore derives every gradient, which makes this the reference for the kernels."""

    def embedding(self, table: np.ndarray) -> nn.Cell:
        return stock.Embedding(table)

    def adapted_linear(self, parts: Sequence[Projection], norm: np.ndarray | None, gated: bool) -> nn.Cell:
        return Linear(self, parts, norm, gated)

    def attention(self, layer: int, q_norm: np.ndarray | None, k_norm: np.ndarray | None) -> nn.Cell:
        return Attention(self, layer, q_norm, k_norm)

    def loss(self, output: Projection, norm: np.ndarray) -> nn.Cell:
        return Loss(self, output, norm)
