"""Causal attention within each sample of a pass, and its gradient.

Queries go a block at a time. The backward pass works their probabilities out again, so memory grows with a sample's
length and not with its square.
"""

from typing import NamedTuple

import numpy as np
from numba import prange

from launcher.backends.cpu.kernels.compiler import Array, kernel, routine, share
from launcher.backends.cpu.kernels.vector import WIDTH, load, splat, store, take_ticket, total
from launcher.backends.cpu.training.kernels.products import product
from launcher.backends.cpu.training.kernels.rows import norm_row, norm_row_backward, softmax

QUERIES, KEYS, VALUES = 0, 1, 2


class Layer(NamedTuple):
    qkv: Array
    """A row for each token: the heads of its queries, then of its keys, then of its values."""
    bounds: Array
    """Where each sample starts, and then where the last ends."""
    rotations: Array
    """Each token's cosines and sines."""
    gains: Array
    """The RMS norms of the queries and of the keys: two rows, which are empty if there are none."""
    eps: float
    heads: int
    kv_heads: int
    window: int


class Room(NamedTuple):
    """Scratch arrays, in which a head is padded to whole vectors."""

    heads: Array
    """[head][token]: `qkv`, normed and rotated."""
    gradients: Array
    """[queries, keys or values][query head][token]. Query heads that share keys do not share a sum."""
    columns: Array
    """[thread][keys or values][dimension][position]: a sample's, transposed."""
    scores: Array
    """[thread][probabilities or their gradients][query in the block][position]."""
    block: Array
    """[thread][query in the block]: the result, or its gradient."""


@kernel
def attention(layer: tuple, room: tuple, out: Array) -> None:
    """`layer` and `room` are the fields of a Layer and a Room, as plain tuples since Numba takes those in faster."""
    threads, ticket = len(room[-1]), np.zeros(1, np.int64)
    for thread in prange(threads):
        _split_heads(Layer(*layer), Room(*room), np.intp(thread), threads)
    for thread in prange(threads):
        _take_turns(Layer(*layer), Room(*room), np.intp(thread), ticket, out, np.bool_(False))


@kernel
def attention_backward(layer: tuple, room: tuple, gradient: Array) -> None:
    """Replace `qkv` with its gradient, given that of the result."""
    threads, ticket = len(room[-1]), np.zeros(1, np.int64)
    for thread in prange(threads):
        _split_heads(Layer(*layer), Room(*room), np.intp(thread), threads)
    for thread in prange(threads):
        _take_turns(Layer(*layer), Room(*room), np.intp(thread), ticket, gradient, np.bool_(True))
    for thread in prange(threads):
        _join_heads(Layer(*layer), Room(*room), np.intp(thread), threads)


@routine
def _split_heads(layer: Layer, room: Room, thread: int, threads: int) -> None:
    size = 2 * layer.rotations.shape[2]
    first, last = share(len(layer.qkv), thread, threads)
    for token in range(first, last):
        for number in range(len(room.heads)):
            head = room.heads[number, token]
            _copy(layer.qkv[token, number * size :], head, size)
            if number < layer.heads + layer.kv_heads:
                if layer.gains.size:
                    norm_row(head, layer.gains[int(number >= layer.heads)], size, layer.eps, head)
                _rotate(head, layer.rotations[token], np.float32(1))


@routine
def _join_heads(layer: Layer, room: Room, thread: int, threads: int) -> None:
    size, sharers = 2 * layer.rotations.shape[2], layer.heads // layer.kv_heads
    first, last = share(len(layer.qkv), thread, threads)
    for token in range(first, last):
        for number in range(len(room.heads)):
            kind, source, count = QUERIES, number, 1
            if number >= layer.heads:
                kind, kv_head = divmod(number - layer.heads + layer.kv_heads, layer.kv_heads)
                source, count = kv_head * sharers, sharers
            gradient, place = room.gradients[kind, source, token], layer.qkv[token, number * size :]
            for other in range(source + 1, source + count):
                for start in range(0, len(gradient), WIDTH):
                    store(gradient, start, load(gradient, start) + load(room.gradients[kind, other, token], start))
            if kind != VALUES:
                _rotate(gradient, layer.rotations[token], np.float32(-1))
                if layer.gains.size:
                    _copy(place, room.heads[number, token], size)
                    norm_row_backward(room.heads[number, token], layer.gains[kind], size, layer.eps, gradient)
            _copy(gradient, place, size)


@routine
def _copy(source: Array, target: Array, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@routine
def _rotate(head: Array, rotation: Array, direction: np.float32) -> None:
    cos, sin, upper = rotation[0], rotation[1], head[rotation.shape[1] :]
    for index in range(len(cos)):
        x, y, turn = head[index], upper[index], sin[index] * direction
        head[index], upper[index] = x * cos[index] - y * turn, y * cos[index] + x * turn


@routine
def _take_turns(layer: Layer, room: Room, thread: int, ticket: Array, rows: Array, backward: bool) -> None:
    """`rows` takes the result or, going backward, gives its gradient."""
    task = take_ticket(ticket)
    while task < (len(layer.bounds) - 1) * layer.heads:
        sample, head = divmod(task, layer.heads)
        _attend(layer, room, thread, head, layer.bounds[sample], layer.bounds[sample + 1], rows, backward)
        task = take_ticket(ticket)


@routine
def _attend(
    layer: Layer, room: Room, thread: int, head: int, start: int, end: int, rows: Array, backward: bool
) -> None:
    size, length = 2 * layer.rotations.shape[2], end - start
    kv_head = layer.heads + head // (layer.heads // layer.kv_heads)
    queries, keys = room.heads[head, start:end], room.heads[kv_head, start:end]
    values, gradients = room.heads[kv_head + layer.kv_heads, start:end], room.gradients[:, head, start:end]
    key_columns, value_columns = room.columns[thread, 0, :size], room.columns[thread, 1, :size]
    _transpose(keys, key_columns)
    if backward:
        _transpose(values, value_columns)
        _clear(room.gradients[KEYS, head, start:end])
        _clear(room.gradients[VALUES, head, start:end])

    for first in range(0, length, WIDTH):
        count = min(WIDTH, length - first)
        oldest = max(0, first + 1 - layer.window) // WIDTH * WIDTH
        asking, seen, padded = slice(first, first + count), slice(oldest, first + count), slice(oldest, first + WIDTH)
        weights, block = room.scores[thread, 0, :count], room.block[thread, :count]
        product(queries[asking], key_columns[:, padded], weights[:, padded], np.bool_(False))
        for row in range(count):
            _hide(weights[row], oldest, first + row + 1 - layer.window)
            _hide(weights[row], first + row + 1, first + WIDTH)
            softmax(weights[row : row + 1, padded], size**-0.5)
        if not backward:
            product(weights[:, seen], values[seen], block, np.bool_(False))
            for row in range(count):
                _copy(block[row], rows[start + first + row, head * size :], size)
            continue

        for row in range(count):
            _copy(rows[start + first + row, head * size :], block[row], size)
        slopes = room.scores[thread, 1, :count]
        product(block, value_columns[:, padded], slopes[:, padded], np.bool_(False))
        for row in range(count):
            _softmax_backward(weights[row, padded], slopes[row, padded], size**-0.5)
        product(slopes[:, seen], keys[seen], gradients[QUERIES, asking], np.bool_(False))
        product(slopes[:, seen].T, queries[asking], gradients[KEYS, seen], np.bool_(True))
        product(weights[:, seen].T, block, gradients[VALUES, seen], np.bool_(True))


@routine
def _transpose(rows: Array, columns: Array) -> None:
    for position in range(len(rows)):
        for dimension in range(len(columns)):
            columns[dimension, position] = rows[position, dimension]


@routine
def _clear(rows: Array) -> None:
    for start in range(0, rows.size, WIDTH):
        store(rows, start, splat(0))


@routine
def _hide(scores: Array, start: int, end: int) -> None:
    for position in range(start, end):
        scores[position] = -np.inf


@routine
def _softmax_backward(weights: Array, slopes: Array, scale: float) -> None:
    sums = splat(0)
    for start in range(0, len(weights), WIDTH):
        sums = sums + load(weights, start) * load(slopes, start)
    mean = total(sums)
    for start in range(0, len(weights), WIDTH):
        store(slopes, start, (load(slopes, start) - mean) * load(weights, start) * scale)
