"""The samples of one pass through the model, laid end to end with no padding."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from launcher.data.rows import IGNORED


class Sample(NamedTuple):
    ids: np.ndarray
    labels: np.ndarray
    """For each id, the one to predict from it, or IGNORED."""


class Pass:
    def __init__(self, samples: Sequence[Sample], first: int) -> None:
        """`first` is the number of the first sample within its step."""
        self._lengths = [len(sample.ids) for sample in samples]
        self._numbers = range(first, first + len(samples))
        self.bounds = np.cumsum([0, *self._lengths], dtype=np.int64)
        self.tokens = np.concatenate([sample.ids for sample in samples])
        self.positions = np.concatenate([np.arange(length) for length in self._lengths])
        labels = np.concatenate([sample.labels for sample in samples]).astype(np.int64)
        self.logit_rows = np.flatnonzero(labels != IGNORED)
        self.labels = labels[self.logit_rows]
        self.learns, self._dropout = False, 0.0

    def learn(self, dropout: float, seed: Sequence[int]) -> None:
        """Say that a backward pass follows."""
        self.learns, self._dropout, self.kept_gain = True, dropout, np.float32(1 / (1 - dropout))
        # With a stream for each sample, the masks do not depend on how a step is split into passes.
        self._streams = [np.random.SFC64([*seed, number]) for number in self._numbers if dropout]

    def draw_mask(self, rows: int, size: int) -> np.ndarray | None:
        """Which inputs dropout keeps, in a row for each token or, in the top layer, for each wanted one."""
        if not self._dropout:
            return None
        counts = self._lengths if rows == len(self.tokens) else np.diff(np.searchsorted(self.logit_rows, self.bounds))
        draws = [
            stream.random_raw(count * math.ceil(size / 4)).view(np.uint16).reshape(count, -1)[:, :size]
            for stream, count in zip(self._streams, counts, strict=True)
        ]
        return np.concatenate(draws) >= int(self._dropout * 2**16)


def passes(samples: Sequence[Sample], most_tokens: int) -> Iterator[Pass]:
    """The samples in order, as many at a time as fit. One that is longer than `most_tokens` goes alone."""
    first = tokens = 0
    for number, sample in enumerate(samples):
        if tokens and tokens + len(sample.ids) > most_tokens:
            yield Pass(samples[first:number], first)
            first, tokens = number, 0
        tokens += len(sample.ids)
    yield Pass(samples[first:], first)


def count_labels(samples: Sequence[Sample]) -> int:
    return sum(int(np.count_nonzero(sample.labels != IGNORED)) for sample in samples)
