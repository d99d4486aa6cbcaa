"""Which requests run together. MindFormers runs a batch to its end, and fails if the batch outgrows its KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar


class Row(Protocol):
    @property
    def end(self) -> int:
        """The most tokens, prompt and answer together, that the row will hold."""


R = TypeVar("R", bound=Row)


@dataclass(frozen=True)
class Capacity:
    context_length: int
    batch_size: int
    num_blocks: int
    block_size: int

    def next_batch(self, waiting: Sequence[R]) -> list[R]:
        """The oldest row, so that none waits for ever, with those nearest to it in length that fit."""
        batch: list[R] = []
        free = self.num_blocks
        for row in sorted(waiting, key=lambda row: abs(row.end - waiting[0].end)):
            blocks = -(-row.end // self.block_size)
            if blocks <= free and len(batch) < self.batch_size:
                batch.append(row)
                free -= blocks
        return batch
