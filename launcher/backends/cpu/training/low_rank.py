"""The adapter's part in one linear Cell, whose projections stand side by side."""

from collections.abc import Mapping

import numpy as np
from mindspore import Parameter, Tensor, nn

from launcher.checkpoint.adapter import Pair


class LowRank(nn.Cell):
    """Holds the a and b of x @ a.T @ b: `a` stacks the projections' A, and `b` has their scaled B on its diagonal."""

    def __init__(self, pairs: Mapping[str, Pair], starts: Mapping[str, int], inputs: int, outputs: int) -> None:
        """`starts` has the first output of each projection that has a pair."""
        super().__init__(auto_prefix=False)
        self.places, rank = {}, 0
        for name, start in starts.items():
            pair = pairs[name]
            rows, rank = slice(rank, rank + pair.rank), rank + pair.rank
            self.places[name] = (rows, slice(pair.a.shape[1])), (rows, slice(start, start + len(pair.b)))
        self.a, self.b = (
            Parameter(Tensor(np.zeros((rank, width), np.float32)), name=f"{min(starts)}.{letter}")
            for letter, width in (("a", inputs), ("b", outputs))
        )
        self.arrays = self.a.asnumpy(), self.b.asnumpy()  # they share the parameters' memory

    def load(self, pairs: Mapping[str, Pair]) -> None:
        a, b = self.arrays
        for name, (in_a, in_b) in self.places.items():
            a[in_a], b[in_b] = pairs[name].a, pairs[name].b.T * pairs[name].scale

    def store_gradients(self, of_a: np.ndarray, of_b: np.ndarray, pairs: Mapping[str, Pair]) -> None:
        for name, (in_a, in_b) in self.places.items():
            pairs[name].a[:], pairs[name].b[:] = of_a[in_a], of_b[in_b].T * pairs[name].scale
