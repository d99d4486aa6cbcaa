"""Matrix products, with RMS norm before them and bias, gate or residual after."""

import math
from typing import NamedTuple

import numpy as np
from numba import prange

from launcher.backends.cpu.kernels.compiler import kernel, routine
from launcher.backends.cpu.kernels.instructions import CPU
from launcher.backends.cpu.kernels.tile import INT8_GROUP, ROWS, STEP_BYTES, tile
from launcher.backends.cpu.kernels.vector import (
    WIDTH,
    absolute,
    address,
    exp2,
    hadamard,
    largest,
    load,
    maximum,
    prefetch,
    rounded,
    splat,
    store,
    total,
)

Array = np.ndarray
INT8_OFFSET = CPU.int8_offset
LOG2_E = math.log2(math.e)
FEW_ROWS = 8
"""Up to here, waking the other threads costs more than a pass over the rows."""
READ_AHEAD = 4096
BAND_BYTES, BAND_ROWS = 400_000, 96
"""The activations of a band fit in a second-level cache, unless it would be too low to hide reading the weights."""


class Packed(NamedTuple):
    panels: Array
    affine: Array
    """A row of the columns' scales, and one of their biases."""
    gain: Array
    """Of the RMS norm before the product. It is empty if there is none, and else followed by zeros up to x's width."""
    eps: float
    gated: bool
    """Whether the panels alternate between gate and up."""


class Room(NamedTuple):
    inputs: Array
    """The activations, as tiles."""
    rescaling: Array
    """For each row, what to subtract from its sums and what to multiply them by."""
    row: Array
    """For each thread, one row of activations on its way to `inputs`."""
    sums: Array
    """For each thread, one tile of results."""


@kernel
def linear(x: Array, matrix: tuple, room: tuple, add: bool, out: Array) -> None:
    """Write or `add` to `out` the product of x and a matrix.

    `matrix` and `room` are the fields of a Packed and a Room, as plain tuples since Numba takes those in faster.
    """
    threads = len(room[-1])
    if len(x) <= FEW_ROWS:
        _stage(x, Packed(*matrix), Room(*room), np.intp(0), np.intp(1))
    else:
        for thread in prange(threads):
            _stage(x, Packed(*matrix), Room(*room), np.intp(thread), threads)
    for thread in prange(threads):
        _multiply(Packed(*matrix), Room(*room), add, out, np.intp(thread), threads)


@routine
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    return count * thread // threads, count * (thread + 1) // threads


@routine
def inverse_rms(padded: Array, size: int, eps: float) -> np.float32:
    squares = splat(0)
    for start in range(0, len(padded), WIDTH):
        squares = squares + load(padded, start) * load(padded, start)
    return np.float32(1 / math.sqrt(total(squares) / size + eps))


@routine
def _stage(x: Array, matrix: Packed, room: Room, thread: int, threads: int) -> None:
    gain, spare = matrix.gain, room.row[thread]
    first, last = share(len(x), thread, threads)
    for row in range(first, last):
        values, records = x[row], room.inputs[row // ROWS, :, row % ROWS]
        if len(gain):
            factor = inverse_rms(values, len(gain), matrix.eps)
            for start in range(0, len(values), WIDTH):
                store(spare, start, load(values, start) * factor * load(gain, start))
            values = spare
        if records.itemsize == 1:
            scale, level = _quantize_row(values, spare, records, 0)
            room.rescaling[row, 0], room.rescaling[row, 1] = INT8_OFFSET * level, scale
        else:
            for group in range(len(records)):
                store(records[group], 0, load(values, group * WIDTH))
            room.rescaling[row, 0], room.rescaling[row, 1] = 0, 1


@routine
def _quantize_row(values: Array, spare: Array, groups: Array, offset: int) -> tuple[np.float32, np.float32]:
    """Round to int8 under one scale, and return the scale and the total of the integers.

    One large value would cost all the others their precision, so each group is first rotated to spread it over 64.
    Weights and activations get the same rotation, which leaves their products as they were.
    """
    peak, level = splat(1e-30), splat(0)
    for start in range(0, len(values), INT8_GROUP):
        low, high = hadamard(load(values, start)), hadamard(load(values, start + WIDTH))
        store(spare, start, low + high)
        store(spare, start + WIDTH, low - high)
        peak = maximum(peak, absolute(low) + absolute(high))
    step = largest(peak) / np.float32(127)
    for start in range(0, len(values), WIDTH):
        integers = rounded(load(spare, start) * (1 / step))
        store(groups[start // INT8_GROUP], start % INT8_GROUP, integers + offset)
        level = level + integers
    return step / np.float32(math.sqrt(INT8_GROUP)), total(level)


@routine
def _multiply(matrix: Packed, room: Room, add: bool, out: Array, thread: int, threads: int) -> None:
    """A thread takes its own panels through one band of rows after another, so that both stay in its cache."""
    parts, tiles = 1 + matrix.gated, (len(out) + ROWS - 1) // ROWS
    first, last = share(len(matrix.panels) // parts, thread, threads)
    bands = 1 + tiles // max(BAND_ROWS // ROWS, BAND_BYTES // room.inputs.strides[0])
    for band in range(bands):
        start, end = share(tiles, band, bands)
        for panel in range(first * parts, last * parts):
            _multiply_panel(matrix, room, room.sums[thread], add, out, panel, start, end)


@routine
def _multiply_panel(
    matrix: Packed, room: Room, sums: Array, add: bool, out: Array, panel: int, start: int, end: int
) -> None:
    """The tiles from start to end share the work of fetching the next panel."""
    weights, size, tiles = matrix.panels[panel], matrix.panels.strides[0], end - start
    column, is_up = panel // (1 + matrix.gated) * WIDTH, matrix.gated and panel % 2 == 1
    for number in range(start, end):
        first, rows = number * ROWS, min(ROWS, len(out) - number * ROWS)
        for row in range(first, first + rows):
            prefetch(out[row], column, WIDTH)
        ahead = READ_AHEAD if tiles == 1 else size + (number - start) * size // tiles
        tile(room.inputs[number], weights, sums, rows, False, address(weights) + ahead, -(-STEP_BYTES // tiles))
        scale, bias = load(matrix.affine[0], panel * WIDTH), load(matrix.affine[1], panel * WIDTH)
        for row in range(first, first + rows):
            result = (load(sums[row - first], 0) - room.rescaling[row, 0]) * room.rescaling[row, 1] * scale + bias
            if add:
                result = result + load(out[row], column)
            elif is_up:
                gate = load(out[row], column)
                result = result * gate / (exp2(gate * -LOG2_E) + 1)
            store(out[row], column, result)


@kernel
def pack(words: Array, panels: Array) -> None:
    """Lay out a matrix of [output][step] words as [panel][step][column]."""
    for panel in prange(len(panels)):
        for step in range(words.shape[1]):
            for column in range(WIDTH):
                panels[panel, step, column] = words[panel * WIDTH + column, step]


@kernel
def quantize(matrix: Array, spare: Array, integers: Array, scales: Array) -> None:
    """Round a matrix to [row][group] int8 values, with a scale for each row. `spare` has a row for each thread."""
    for thread in prange(len(spare)):
        first, last = share(len(matrix), np.intp(thread), len(spare))
        for row in range(first, last):
            scales[row], _ = _quantize_row(matrix[row], spare[thread], integers[row], np.intp(INT8_OFFSET))
