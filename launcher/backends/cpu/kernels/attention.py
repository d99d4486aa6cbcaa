"""Causal attention over the paged cache: two runs of tiles with a softmax between them.

The cache is [block][slot][keys or values][group] squares of 32 tokens by 32 dimensions, with a slot for each head of
each layer. A square is a panel: its columns are tokens in the keys, and dimensions in the values.

Rope pairs each dimension in the first half of a head with one in the second, so the groups alternate between the
halves. A half that ends within a group is padded with zeros. Loading it reads on past its end, so every row of the
arrays that hold heads or halves is followed by at least a vector's width of memory.

A head or a record is addressed by its offset in a whole array, since slicing one out costs more than its arithmetic.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange

from launcher.backends.cpu.kernels.compiler import Array, kernel, routine, share
from launcher.backends.cpu.kernels.linear import FEW_ROWS, LOG2_E
from launcher.backends.cpu.kernels.tile import ROWS, STEP_BYTES, tile
from launcher.backends.cpu.kernels.vector import (
    WIDTH,
    address,
    between,
    exp2,
    finite_or_zero,
    largest,
    load,
    maximum,
    prefetch,
    splat,
    store,
    store_column,
    store_row,
    take_ticket,
    total,
)

KEYS, VALUES = 0, 1
POSITION, SPAN = 0, 1
TOKENS_AHEAD = 3
"""How early a token's keys and values are prefetched."""


class Layer(NamedTuple):
    qkv: Array
    """A row for each token: the heads of its queries, then of its keys, then of its values."""
    places: Array
    """Each token's position and span."""
    tables: Array
    """Each span's blocks."""
    rotations: Array
    """Each token's cosines and sines, padded to whole groups."""
    gains: Array
    """The RMS norms of the queries and of the keys: two rows, which are empty if there are none."""
    cache: Array
    eps: float
    head_dim: int
    heads: int
    kv_heads: int
    first_slot: int
    window: int


class Room(NamedTuple):
    """Scratch arrays, each with a part for every thread."""

    queries: Array
    scores: Array
    weights: Array
    mixed: Array
    totals: Array


@kernel
def attention(layer: tuple, room: tuple, askers: Array, tiles: Array, out: Array) -> None:
    """Cache every token's keys and values, then attend from the tokens in `askers`, each to a row of `out`.

    `layer` and `room` are the fields of a Layer and a Room, as plain tuples since Numba takes those in faster.
    The query heads that share keys are rows of one product: row r is head r % group of asker r // group.
    `tiles` has the first row and the count of each tile, whose rows are of one span.
    """
    threads, ticket = len(room[0]), np.zeros(1, np.int64)
    if len(layer[0]) <= FEW_ROWS:
        _remember(Layer(*layer), np.intp(0), np.intp(1))
    else:
        for thread in prange(threads):
            _remember(Layer(*layer), np.intp(thread), threads)
    for thread in prange(threads):
        _take_turns(Layer(*layer), Room(*room), np.intp(thread), askers, tiles, ticket, out)


@routine
def _remember(layer: Layer, thread: int, threads: int) -> None:
    """Head by head, so that the squares being filled stay in the first-level cache."""
    size, per_word = layer.head_dim, 4 // layer.cache.itemsize
    first, last = share(len(layer.qkv), thread, threads)
    for task in range(layer.kv_heads * (last - first)):
        kv_head, token = task // (last - first), first + task % (last - first)
        span, position = layer.places[token, SPAN], layer.places[token, POSITION]
        keys, values = layer.cache[layer.tables[span, position // WIDTH], layer.first_slot + kv_head]
        key = token * layer.qkv.shape[1] + (layer.heads + kv_head) * size
        value = key + layer.kv_heads * size
        prefetch(layer.qkv, key + TOKENS_AHEAD * layer.qkv.shape[1], size)
        prefetch(layer.qkv, value + TOKENS_AHEAD * layer.qkv.shape[1], size)
        column, factor = position % WIDTH, _inverse_rms(layer, key)
        row = (column & -per_word) * WIDTH + (column & (per_word - 1))
        for start in range(0, size // 2, WIDTH):
            rotated, plain = _rotated(layer, layer.gains[1], token, key, start), _halves(layer, value, start)
            for half in range(2):
                # A block's next user weighs stale values by 0, which would not hide a NaN. The key takes it instead.
                square = (2 * start + half * WIDTH) * WIDTH
                store_column(keys, square + column * per_word, rotated[half] * factor + plain[half] * 0)
                store_row(values, square + row, finite_or_zero(plain[half]))


@routine
def _halves(layer: Layer, head: int, start: int) -> tuple[Any, Any]:
    """A vector from `start` on in each half of the head that begins at this element of qkv."""
    half = layer.head_dim // 2
    x, y = load(layer.qkv, head + start), load(layer.qkv, head + half + start)
    return between(x, 0, half - start, 0), between(y, 0, half - start, 0)


@routine
def _inverse_rms(layer: Layer, head: int) -> np.float32:
    if not layer.gains.size:
        return np.float32(1)
    squares = splat(0)
    for start in range(0, layer.head_dim // 2, WIDTH):
        x, y = _halves(layer, head, start)
        squares = squares + x * x + y * y
    return np.float32(1 / math.sqrt(total(squares) / layer.head_dim + layer.eps))


@routine
def _rotated(layer: Layer, gain: Array, token: int, head: int, start: int) -> tuple[Any, Any]:
    x, y = _halves(layer, head, start)
    if len(gain):
        x, y = x * load(gain, start), y * load(gain, layer.head_dim // 2 + start)
    cos, sin = load(layer.rotations[token, 0], start), load(layer.rotations[token, 1], start)
    return x * cos - y * sin, y * cos + x * sin


@routine
def _take_turns(layer: Layer, room: Room, thread: int, askers: Array, tiles: Array, ticket: Array, out: Array) -> None:
    """Head by head, so that the tiles of a long prompt, or of prompts that share a prefix, find its keys in cache."""
    task = take_ticket(ticket)
    while task < layer.kv_heads * len(tiles):
        kv_head, number = divmod(task, len(tiles))
        _attend(layer, room, thread, askers, kv_head, tiles[number, 0], tiles[number, 1], out)
        task = take_ticket(ticket)


@routine
def _attend(
    layer: Layer, room: Room, thread: int, askers: Array, kv_head: int, first_row: int, rows: int, out: Array
) -> None:
    queries, mixed = room.queries[thread], room.mixed[thread]
    scores, weights, totals = room.scores[thread], room.weights[thread], room.totals[thread]
    sharers, size = layer.heads // layer.kv_heads, layer.head_dim
    cache, slot = layer.cache, layer.first_slot + kv_head

    to_next_turn = len(room.queries) * ROWS // sharers * layer.qkv.shape[1]
    for row in range(rows):
        asker, sharer = divmod(first_row + row, sharers)
        head = askers[asker] * layer.qkv.shape[1] + (kv_head * sharers + sharer) * size
        prefetch(layer.qkv, head + to_next_turn, size)
        _read_query(layer, askers[asker], head, queries, row)

    earliest, latest = (
        layer.places[askers[first_row // sharers]],
        layer.places[askers[(first_row + rows - 1) // sharers]],
    )
    first_block = max(0, earliest[POSITION] + 1 - layer.window) // WIDTH
    blocks = layer.tables[latest[SPAN], first_block : latest[POSITION] // WIDTH + 1]
    for index, block in enumerate(blocks):
        ahead = cache[blocks[index + 1], slot, KEYS] if index + 1 < len(blocks) else cache[blocks[0], slot, VALUES]
        tile(queries, cache[block, slot, KEYS], scores[index], rows, False, address(ahead), STEP_BYTES)

    for row in range(rows):
        asker, sharer = divmod(first_row + row, sharers)
        prefetch(out, asker * out.shape[1] + (kv_head * sharers + sharer) * size, size)
        end = layer.places[askers[asker], POSITION] + 1 - first_block * WIDTH
        totals[row] = _softmax(scores[: len(blocks)], row, end - layer.window, end, weights)

    for index, block in enumerate(blocks):
        values, ahead = cache[block, slot, VALUES], cache[blocks[min(index + 1, len(blocks) - 1)], slot, VALUES]
        for group in range(len(values)):
            weight = weights[index : index + 1]
            tile(weight, values[group], mixed[group], rows, index > 0, address(ahead[group]), STEP_BYTES)

    for row in range(rows):
        asker, sharer = divmod(first_row + row, sharers)
        head = asker * out.shape[1] + (kv_head * sharers + sharer) * size
        _write_head(mixed, row, np.float32(1) / totals[row], out, head, size // 2)


@routine
def _read_query(layer: Layer, token: int, head: int, queries: Array, row: int) -> None:
    factor = _inverse_rms(layer, head) * np.float32(LOG2_E / math.sqrt(layer.head_dim))
    for start in range(0, layer.head_dim // 2, WIDTH):
        x, y = _rotated(layer, layer.gains[0], token, head, start)
        place = 2 * start * ROWS + row * WIDTH
        store(queries, place, x * factor)
        store(queries, place + ROWS * WIDTH, y * factor)


@routine
def _write_head(mixed: Array, row: int, factor: np.float32, out: Array, head: int, half: int) -> None:
    for group in range(len(mixed)):
        start, place = group // 2 * WIDTH, (group * ROWS + row) * WIDTH
        target = head + group % 2 * half + start
        if start + WIDTH <= half:
            store(out, target, load(mixed, place) * factor)
        else:  # a whole vector would reach into another thread's head
            for index in range(half - start):
                out.flat[target + index] = mixed.flat[place + index] * factor


@routine
def _softmax(scores: Array, row: int, start: int, end: int, weights: Array) -> np.float32:
    """Unnormalized weights and their total. Those outside start:end are exactly 0, and so change no sum."""
    peaks, sums = splat(-np.inf), splat(0)
    for block in range(len(scores)):
        seen = load(scores, (block * ROWS + row) * WIDTH)
        if block * WIDTH < start or (block + 1) * WIDTH > end:
            seen = between(seen, start - block * WIDTH, end - block * WIDTH, -np.inf)
            store(scores, (block * ROWS + row) * WIDTH, seen)
        peaks = maximum(peaks, seen)
    peak = largest(peaks)
    for block in range(len(scores)):
        weight = exp2(load(scores, (block * ROWS + row) * WIDTH) - peak)
        store(weights, (block * ROWS + row) * WIDTH, weight)
        sums = sums + weight
    return total(sums)
