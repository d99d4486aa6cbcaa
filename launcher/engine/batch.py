"""What the engine asks of a model: one pass over the new tokens of several sequences, with no padding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens of one sequence. The keys and values of those before them are in the cache."""

    tokens: Sequence[int]
    start: int
    """The position of the first token."""
    block_table: Sequence[int]
    """The sequence's cache blocks, in order, with room for these tokens."""
    logit_rows: int
    """How many of the last tokens need logits."""


class Batch:
    """Spans laid end to end, a row for each token."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for span in spans:
            tokens += span.tokens
            positions += range(span.start, span.start + len(span.tokens))
            wanted += range(len(tokens) - span.logit_rows, len(tokens))
        self.tokens = np.array(tokens, np.int64)
        self.positions = np.array(positions, np.int64)
        self.logit_rows = np.array(wanted, np.int64)


class Model(Protocol):
    free_rows: int
    """How many rows of arithmetic take as long as reading the weights once."""

    def forward(self, batch: Batch) -> np.ndarray:
        """Cache every row's keys and values, and return the wanted rows' logits, which the next call may overwrite.

        Each layer caches all rows before any row attends, so a span may read blocks that another span is filling.
        """
