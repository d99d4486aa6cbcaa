"""Who holds which block of the KV cache, and which blocks already hold a known prefix."""

from array import array
from collections import OrderedDict
from collections.abc import Sequence
from hashlib import blake2b

BLOCK_SIZE = 32
"""Tokens in a block."""


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def prefix_key(earlier: bytes, tokens: Sequence[int]) -> bytes:
    """Names a full block by its tokens and, through the key of the block before, by all that precede them."""
    return blake2b(earlier + array("i", tokens).tobytes(), digest_size=16).digest()


class BlockPool:
    """Hands out block numbers. The memory itself belongs to the model, and is touched only once a block is used."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders: dict[int, int] = {}
        self._untouched = iter(range(size))
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # held by no one but worth keeping, oldest first
        self._by_key: dict[bytes, int] = {}
        self._keys: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return self.size - len(self._holders)

    def allocate(self) -> int:
        block = self._blank.pop() if self._blank else None
        # Old prefixes may grow the cache by an eighth of its budget, so that a long job's memory stays flat.
        if block is None and len(self._idle) <= self.size // 8:
            block = next(self._untouched, None)
        if block is None:
            block, _ = self._idle.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self._holders[block] = 1
        return block

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix's tail is evicted before its head
            self._holders[block] -= 1
            if not self._holders[block]:
                del self._holders[block]
                if block in self._keys:
                    self._idle[block] = None
                else:
                    self._blank.append(block)

    def publish(self, block: int, key: bytes) -> None:
        if self._by_key.setdefault(key, block) == block:
            self._keys[block] = key

    def share(self, key: bytes) -> int | None:
        """Hold the block that was published under this key, if it is still there."""
        block = self._by_key.get(key)
        if block is not None:
            self._idle.pop(block, None)
            self._holders[block] = self._holders.get(block, 0) + 1
        return block
