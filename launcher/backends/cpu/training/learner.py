"""The loss of samples under an adapter, and its gradient."""

from collections.abc import Mapping, Sequence
from typing import cast

import mindspore
import numpy as np

from launcher.backends.cpu.decoder import Decoder, Operators
from launcher.backends.cpu.stock import start_operators, use_cpu
from launcher.backends.cpu.training.batch import Sample, count_labels, passes
from launcher.backends.cpu.training.operators import StockOperators, TrainingOperators
from launcher.backends.cpu.training.plan import TrainingPlan
from launcher.checkpoint.adapter import Adapter
from launcher.models.spec import ModelSpec


class Learner:
    """Losses are means over all the labels given, however the samples fall into passes.

    An adapter's values, and their gradient, are vectors in the order of `Adapter.flatten`.
    """

    def __init__(
        self, spec: ModelSpec, weights: Mapping[str, np.ndarray], adapter: Adapter, plan: TrainingPlan
    ) -> None:
        mindspore.set_context(mode=mindspore.PYNATIVE_MODE)
        if plan.kernels == "numba":
            from launcher.backends.cpu.training.fused import FusedOperators

            use_cpu(1)  # MindSpore only adds gradients, and its idle threads would spin on the kernels' cores
            operators: TrainingOperators = FusedOperators(spec, adapter, plan)
        else:
            use_cpu(plan.threads)
            start_operators()
            operators = StockOperators(spec, adapter)
        self._adapter, self._plan, self._low_ranks = adapter, plan, operators.low_ranks
        self._decoder = Decoder(spec, weights, cast(Operators, operators))  # for a Pass in place of a Batch
        self._parameters = [matrix for low_rank in self._low_ranks for matrix in (low_rank.a, low_rank.b)]
        self._differentiate = mindspore.value_and_grad(lambda batch: self._decoder(batch), None, self._parameters)

    def loss(self, values: np.ndarray, samples: Sequence[Sample]) -> float:
        self._load(values)
        losses = (self._decoder(batch).asnumpy().item() for batch in passes(samples, self._plan.pass_tokens))
        return sum(losses) / count_labels(samples)

    def loss_and_gradient(
        self, values: np.ndarray, samples: Sequence[Sample], dropout: float = 0.0, seed: Sequence[int] = ()
    ) -> tuple[float, np.ndarray]:
        self._load(values)
        loss, sums = 0.0, [np.zeros(parameter.shape, np.float32) for parameter in self._parameters]
        for batch in passes(samples, self._plan.pass_tokens):
            batch.learn(dropout, seed)
            own_loss, gradients = self._differentiate(batch)
            loss += own_loss.asnumpy().item()
            for total, own in zip(sums, gradients, strict=True):
                total += own.asnumpy()
        gradient, labels = np.empty_like(values), count_labels(samples)
        pairs = self._adapter.unflatten(gradient).pairs
        for low_rank, of_a, of_b in zip(self._low_ranks, sums[::2], sums[1::2], strict=True):
            low_rank.store_gradients(of_a, of_b, pairs)
        return loss / labels, gradient / np.float32(labels)

    def _load(self, values: np.ndarray) -> None:
        pairs = self._adapter.unflatten(values).pairs
        for low_rank in self._low_ranks:
            low_rank.load(pairs)
