"""Causal attention over the paged cache: two runs of tiles with a softmax between them.

The cache is [block][slot][keys or values][group] squares of 32 tokens by 32 dimensions, with a slot for each head of
each layer. A square is a panel: its columns are tokens in the keys, and dimensions in the values.
"""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from launcher.backends.cpu.kernels.compiler import kernel, routine
from launcher.backends.cpu.kernels.linear import FEW_ROWS, LOG2_E, Array, inverse_rms, share
from launcher.backends.cpu.kernels.tile import STEP_BYTES, tile
from launcher.backends.cpu.kernels.vector import (
    WIDTH,
    address,
    exp2,
    largest,
    load,
    maximum,
    splat,
    store,
    take_ticket,
    total,
)

KEYS, VALUES = 0, 1
POSITION, SPAN = 0, 1


class Layer(NamedTuple):
    qkv: Array
    """A row for each token: the heads of its queries, then of its keys, then of its values."""
    places: Array
    """Each token's position and span."""
    tables: Array
    """Each span's blocks."""
    rotations: Array
    """Each token's cosines and sines."""
    gains: Array
    """The RMS norms of the queries and of the keys: two rows, which are empty if there are none."""
    cache: Array
    eps: float
    heads: int
    kv_heads: int
    first_slot: int
    window: int


class Room(NamedTuple):
    """Scratch arrays, each with a part for every thread."""

    head: Array
    """One head in float32, padded to whole groups."""
    staged: Array
    """The same in the cache's type."""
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
        _remember(Layer(*layer), Room(*room), np.intp(0), np.intp(1))
    else:
        for thread in prange(threads):
            _remember(Layer(*layer), Room(*room), np.intp(thread), threads)
    for thread in prange(threads):
        _take_turns(Layer(*layer), Room(*room), np.intp(thread), askers, tiles, ticket, out)


@routine
def _remember(layer: Layer, room: Room, thread: int, threads: int) -> None:
    head, staged = room.head[thread], room.staged[thread]
    paired = 4 // staged.itemsize - 1  # 1 where a word holds two inputs
    first, last = share(len(layer.qkv), thread, threads)
    for token in range(first, last):
        position = layer.places[token, POSITION]
        block, row = layer.tables[layer.places[token, SPAN], position // WIDTH], position % WIDTH
        for number in range(2 * layer.kv_heads):
            kind = number // layer.kv_heads
            _read_head(layer, token, layer.heads + number, head)
            for group, square in enumerate(layer.cache[block, layer.first_slot + number % layer.kv_heads, kind]):
                store(staged, 0, load(head, group * WIDTH))
                for dimension in range(WIDTH):
                    k, column = (dimension, row) if kind == KEYS else (row, dimension)
                    square[np.uintp((k & ~paired) * WIDTH + (column << paired) + (k & paired))] = staged[dimension]


@routine
def _read_head(layer: Layer, token: int, number: int, head: Array) -> None:
    """Copy out one head of a token. Queries and keys are normed and rotated."""
    half = layer.rotations.shape[2]
    source = layer.qkv[token, number * 2 * half :]
    for index in range(2 * half):
        head[index] = source[index]
    if number >= layer.heads + layer.kv_heads:
        return
    gain = layer.gains[0 if number < layer.heads else 1]
    if len(gain):
        factor = inverse_rms(head, len(gain), layer.eps)
        for index in range(len(gain)):
            head[index] *= factor * gain[index]
    cos, sin, upper = layer.rotations[token, 0], layer.rotations[token, 1], head[half:]
    for index in range(half):
        x, y = head[index], upper[index]
        head[index], upper[index] = x * cos[index] - y * sin[index], y * cos[index] + x * sin[index]


@routine
def _take_turns(layer: Layer, room: Room, thread: int, askers: Array, tiles: Array, ticket: Array, out: Array) -> None:
    """Head by head, so that the tiles of a long prompt, or of prompts that share a prefix, find its keys in cache."""
    task = take_ticket(ticket)
    while task < layer.kv_heads * len(tiles):
        first_row, rows = tiles[task % len(tiles), 0], tiles[task % len(tiles), 1]
        _attend(layer, room, thread, askers, task // len(tiles), first_row, rows, out)
        task = take_ticket(ticket)


@routine
def _attend(
    layer: Layer, room: Room, thread: int, askers: Array, kv_head: int, first_row: int, rows: int, out: Array
) -> None:
    head, queries, mixed = room.head[thread], room.queries[thread], room.mixed[thread]
    scores, weights, totals = room.scores[thread], room.weights[thread], room.totals[thread]
    sharers, size = layer.heads // layer.kv_heads, 2 * layer.rotations.shape[2]
    cache, slot = layer.cache, layer.first_slot + kv_head

    for row in range(rows):
        asker, sharer = divmod(first_row + row, sharers)
        _read_head(layer, askers[asker], kv_head * sharers + sharer, head)
        for group in range(len(queries)):
            store(queries[group, row], 0, load(head, group * WIDTH) * (LOG2_E / math.sqrt(size)))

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
        end = layer.places[askers[(first_row + row) // sharers], POSITION] + 1 - first_block * WIDTH
        totals[row] = _softmax(scores[: len(blocks)], row, end - layer.window, end, weights)

    for index, block in enumerate(blocks):
        values, ahead = cache[block, slot, VALUES], cache[blocks[min(index + 1, len(blocks) - 1)], slot, VALUES]
        for group in range(len(values)):
            weight = weights[index : index + 1]
            tile(weight, values[group], mixed[group], rows, index > 0, address(ahead[group]), STEP_BYTES)

    for row in range(rows):
        asker, sharer = divmod(first_row + row, sharers)
        for group in range(len(mixed)):
            store(head, group * WIDTH, load(mixed[group, row], 0) * (1 / totals[row]))
        target = out[asker, (kv_head * sharers + sharer) * size :]
        for index in range(size):
            target[index] = head[index]


@routine
def _softmax(scores: Array, row: int, start: int, end: int, weights: Array) -> np.float32:
    """Unnormalized weights and their total. Those outside start:end are exactly 0, and so change no sum."""
    for index in range(start):
        scores[index // WIDTH, row, index % WIDTH] = -np.inf
    for index in range(end, len(scores) * WIDTH):
        scores[index // WIDTH, row, index % WIDTH] = -np.inf
    peaks, sums = splat(-np.inf), splat(0)
    for block in range(len(scores)):
        peaks = maximum(peaks, load(scores[block, row], 0))
    peak = largest(peaks)
    for block in range(len(scores)):
        weight = exp2(load(scores[block, row], 0) - peak)
        store(weights[block, row], 0, weight)
        sums = sums + weight
    return total(sums)
