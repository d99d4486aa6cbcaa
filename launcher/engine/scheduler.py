"""Which tokens go into the next pass: continuous batching, chunked prefill, prefix reuse and preemption."""

from collections import deque
from dataclasses import dataclass, field

from launcher.engine.batch import Span
from launcher.engine.blocks import BLOCK_SIZE, BlockPool, blocks_for, prefix_key
from launcher.engine.sampler import Sampler
from launcher.engine.speculation import Guesser
from launcher.engine.types import Request


@dataclass(frozen=True)
class Limits:
    context_length: int
    blocks: int
    max_num_seqs: int = 64
    max_num_batched_tokens: int = 512
    prefix_caching: bool = True
    speculation: bool = True


@dataclass(eq=False, slots=True)
class Sequence:
    """A request in progress."""

    request: Request
    tokens: list[int]
    """The prompt and the answer so far."""
    end: int
    """The length at which the answer is cut."""
    sampler: Sampler
    guesser: Guesser | None
    cached: int = 0
    """How many of the tokens have their keys and values in `blocks`."""
    blocks: list[int] = field(default_factory=list)
    keys: list[bytes] = field(default_factory=list)
    """The prefix keys of the blocks that have been shared or published."""

    def forget_blocks(self) -> None:
        self.blocks, self.keys, self.cached = [], [], 0

    def next_key(self) -> bytes:
        start = len(self.keys) * BLOCK_SIZE
        return prefix_key(self.keys[-1] if self.keys else b"", self.tokens[start : start + BLOCK_SIZE])


class Scheduler:
    """First come, first served. When blocks run out, the youngest sequence gives up its own and starts over later."""

    def __init__(self, limits: Limits, free_rows: int) -> None:
        self._limits, self._free_rows = limits, free_rows
        self.pool = BlockPool(limits.blocks)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []

    def schedule(self) -> dict[Sequence, Span]:
        """Plan a pass, and count its tokens as cached."""
        spans: dict[Sequence, Span] = {}
        budget = self._limits.max_num_batched_tokens
        while budget and (len(spans) < len(self.running) or self._admit()):
            sequence = self.running[len(spans)]
            count = min(len(sequence.tokens) - sequence.cached, budget)
            if not self._make_room(sequence, sequence.cached + count):
                break
            spans[sequence] = span = self._span(sequence, count, budget - count - len(self.running) + len(spans) + 1)
            budget -= len(span.tokens)
            self.advance(sequence, count)
        return spans

    def advance(self, sequence: Sequence, count: int) -> None:
        """Count more tokens as cached, and offer the blocks that they complete to other sequences."""
        sequence.cached += count
        while self._limits.prefix_caching and len(sequence.keys) < sequence.cached // BLOCK_SIZE:
            key = sequence.next_key()
            self.pool.publish(sequence.blocks[len(sequence.keys)], key)
            sequence.keys.append(key)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence in self.running else self.waiting).remove(sequence)
        self._release(sequence)

    def preempt_all(self) -> None:
        while self.running:
            self._preempt()

    def forget_cache(self) -> None:
        """For after a pass that broke off: the blocks that it should have filled cannot be trusted."""
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        for sequence in self.waiting:
            sequence.forget_blocks()
        self.pool = BlockPool(self._limits.blocks)

    def _admit(self) -> bool:
        if not self.waiting or len(self.running) >= self._limits.max_num_seqs:
            return False
        sequence = self.waiting[0]
        # The last token always goes through the model, since its logits are not cached.
        while self._limits.prefix_caching and sequence.cached + BLOCK_SIZE < len(sequence.tokens):
            key = sequence.next_key()
            if (block := self.pool.share(key)) is None:
                break
            sequence.blocks.append(block)
            sequence.keys.append(key)
            sequence.cached += BLOCK_SIZE
        # A spare block for each running sequence keeps the newcomer from being preempted at once.
        if blocks_for(len(sequence.tokens)) - len(sequence.blocks) + len(self.running) > self.pool.free:
            self._release(sequence)
            return False
        self.running.append(self.waiting.popleft())
        return True

    def _span(self, sequence: Sequence, count: int, spare: int) -> Span:
        tokens = sequence.tokens[sequence.cached : sequence.cached + count]
        if sequence.cached + count < len(sequence.tokens):
            return Span(tokens, sequence.cached, sequence.blocks, logit_rows=0)
        guesses = []
        if sequence.guesser:
            room = min(sequence.end - 1, (len(sequence.blocks) + self.pool.free) * BLOCK_SIZE) - len(sequence.tokens)
            # A pass costs about free_rows + rows. One more row pays if its chance beats a row's share of that.
            worthwhile = len(self.running) / (self._free_rows + len(self.running))
            guesses = sequence.guesser.guess(min(room, spare), worthwhile)
            self._make_room(sequence, len(sequence.tokens) + len(guesses))
        return Span(tokens + guesses, sequence.cached, sequence.blocks, logit_rows=1 + len(guesses))

    def _make_room(self, sequence: Sequence, tokens: int) -> bool:
        """Give the sequence blocks for this many tokens. False if it was the youngest and had to give way itself."""
        while len(sequence.blocks) < blocks_for(tokens):
            if self.pool.free:
                sequence.blocks.append(self.pool.allocate())
            elif self._preempt() is sequence:
                return False
        return True

    def _preempt(self) -> Sequence:
        sequence = self.running.pop()
        self._release(sequence)
        self.waiting.appendleft(sequence)
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.forget_blocks()
