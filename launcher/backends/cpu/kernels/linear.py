"""Matrix products, with RMS norm before them and bias, gate or residual after."""

import math
from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import overload

from launcher.backends.cpu.kernels.compiler import kernel, routine
from launcher.backends.cpu.kernels.instructions import CPU
from launcher.backends.cpu.kernels.tile import INT8_GROUP, ROWS, STEP_BYTES, tile
from launcher.backends.cpu.kernels.vector import (
    WIDTH,
    absolute,
    address,
    exp2,
    largest,
    load,
    maximum,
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


@kernel
def linear(
    x: Array,
    gain: Array,
    eps: float,
    inputs: Array,
    panels: Array,
    affine: Array,
    gated: bool,
    add: bool,
    sums: Array,
    out: Array,
) -> None:
    """Write or `add` to `out` the product of x, normed unless `gain` is empty, and a packed matrix.

    `affine` is each column's scale and bias. With `gated`, panels alternate between gate and up.
    `inputs` is room for x as tiles, and `sums` holds one tile of results for each thread.
    """
    threads = len(sums)
    if len(x) <= FEW_ROWS:
        _stage(x, gain, eps, inputs, np.intp(0), np.intp(1))
    else:
        for thread in prange(threads):
            _stage(x, gain, eps, inputs, np.intp(thread), threads)
    for thread in prange(threads):
        _multiply(inputs, panels, affine, gated, add, sums[thread], out, np.intp(thread), threads)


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
def _stage(x: Array, gain: Array, eps: float, inputs: Array, thread: int, threads: int) -> None:
    first, last = share(len(x), thread, threads)
    for row in range(first, last):
        factor = inverse_rms(x[row], len(gain), eps) if len(gain) else np.float32(1)
        for group in range(inputs.shape[1]):
            _write_record(inputs[row // ROWS, group, row % ROWS], x[row], group, gain, factor)


@routine
def _normed(values: Array, start: int, gain: Array, factor: float) -> Any:
    """Past the end of `gain`, which is followed by zeros, values are padding and zero as well."""
    return load(values, start) * factor * load(gain, start) if len(gain) else load(values, start)


def _write_record(record: Array, values: Array, group: int, gain: Array, factor: float) -> None:
    store(record, 0, _normed(values, group * WIDTH, gain, factor))


def _write_int8_record(record: Array, values: Array, group: int, gain: Array, factor: float) -> None:
    low = _normed(values, group * INT8_GROUP, gain, factor)
    high = _normed(values, group * INT8_GROUP + WIDTH, gain, factor)
    scale = (largest(maximum(absolute(low), absolute(high))) + np.float32(1e-30)) / np.float32(127)
    low, high = rounded(low * (1 / scale)), rounded(high * (1 / scale))
    store(record, 0, low)
    store(record, WIDTH, high)
    record[INT8_GROUP:].view(np.float32)[0] = scale
    record[INT8_GROUP:].view(np.int32)[1] = -INT8_OFFSET * np.int32(total(low + high))


@overload(_write_record, strict=False, jit_options={"_nrt": False, "error_model": "numpy"})
def _choose_record(record: Any, values: Any, group: Any, gain: Any, factor: Any) -> Any:
    return _write_int8_record if record.dtype == types.int8 else _write_record


@routine
def _multiply(
    inputs: Array,
    panels: Array,
    affine: Array,
    gated: bool,
    add: bool,
    sums: Array,
    out: Array,
    thread: int,
    threads: int,
) -> None:
    """Each panel is read from memory once and stays in cache for all the rows, which meanwhile fetch the next."""
    rows, parts, panel_bytes = len(out), 1 + gated, panels.strides[0]
    tiles = (rows + ROWS - 1) // ROWS
    first, last = share(len(panels) // parts, thread, threads)
    for panel in range(first * parts, last * parts):
        column = panel // parts * WIDTH
        for number in range(tiles):
            count = min(ROWS, rows - number * ROWS)
            ahead = READ_AHEAD if tiles == 1 else panel_bytes + number * panel_bytes // tiles
            pace = (STEP_BYTES + tiles - 1) // tiles
            tile(inputs[number], panels[panel], sums, count, False, address(panels[panel]) + ahead, pace)
            scale, bias = load(affine[0], panel * WIDTH), load(affine[1], panel * WIDTH)
            for row in range(count):
                target = out[number * ROWS + row]
                result = load(sums[row], 0) * scale + bias
                if add:
                    result = result + load(target, column)
                elif panel % parts:
                    gate = load(target, column)
                    result = result * gate / (exp2(gate * -LOG2_E) + 1)
                store(target, column, result)


@kernel
def pack(words: Array, panels: Array) -> None:
    """Lay out a matrix of [output][step] words as [panel][step][column]."""
    for panel in prange(len(panels)):
        for step in range(words.shape[1]):
            for column in range(WIDTH):
                panels[panel, step, column] = words[panel * WIDTH + column, step]


@kernel
def quantize(matrix: Array, integers: Array, scales: Array) -> None:
    """Round each row to int8, under a scale of its own."""
    for row in prange(len(matrix)):
        scales[row] = _quantize_row(matrix[row], integers[row])


@routine
def _quantize_row(values: Array, integers: Array) -> np.float32:
    peak = splat(1e-30)
    for start in range(0, len(values), WIDTH):
        peak = maximum(peak, absolute(load(values, start)))
    scale = largest(peak) / np.float32(127)
    for start in range(0, len(values), WIDTH):
        store(integers, start, rounded(load(values, start) * (1 / scale)) + INT8_OFFSET)
    return scale
