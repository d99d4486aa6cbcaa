"""Products of matrices that change with every pass, and so would not repay being packed."""

from typing import Any

from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from launcher.backends.cpu.kernels.compiler import Array, kernel, routine, thread_range
from launcher.backends.cpu.kernels.instructions import broadcast, call
from launcher.backends.cpu.kernels.vector import FLOATS, WIDTH, load, splat, store, vector

TOKENS_IN_CACHE = 32


@intrinsic
def _add_scaled(_: Any, sums: Any, factor: Any, values: Any) -> Any:
    def emit(context: Any, b: ir.IRBuilder, _: Any, arguments: Any) -> ir.Value:
        sums, factor, values = arguments
        return call(b, f"llvm.fmuladd.v{WIDTH}f32", FLOATS, broadcast(b, factor, WIDTH), values, sums)

    return vector(vector, types.float32, vector), emit


@routine
def product(left: Array, right: Array, out: Array, add: bool) -> None:
    """Write or add left @ right to `out`. `left` may have any strides; the others' rows are whole vectors.

    Four rows go at a time. Past the end, the last row stands in, and is written again with the same values.
    """
    last = len(out) - 1
    for row in range(0, len(out), 4):
        rows = row, min(row + 1, last), min(row + 2, last), min(row + 3, last)
        left0, left1, left2, left3 = left[rows[0]], left[rows[1]], left[rows[2]], left[rows[3]]
        out0, out1, out2, out3 = out[rows[0]], out[rows[1]], out[rows[2]], out[rows[3]]
        for column in range(0, out.shape[1], WIDTH):
            sum0 = sum1 = sum2 = sum3 = splat(0)
            if add:
                sum0, sum1, sum2, sum3 = load(out0, column), load(out1, column), load(out2, column), load(out3, column)
            for inner in range(len(right)):
                values = load(right[inner], column)
                sum0, sum1 = _add_scaled(sum0, left0[inner], values), _add_scaled(sum1, left1[inner], values)
                sum2, sum3 = _add_scaled(sum2, left2[inner], values), _add_scaled(sum3, left3[inner], values)
            store(out0, column, sum0)
            store(out1, column, sum1)
            store(out2, column, sum2)
            store(out3, column, sum3)


@kernel
def multiply(left: Array, right: Array, out: Array, add: bool, threads: int) -> None:
    """`product`, for a row of `left` and of `out` for each token. It reads as many columns as `right` has rows."""
    for thread in prange(threads):
        first, last = thread_range(len(out), thread, threads)
        product(left[first:last], right, out[first:last], add)


@kernel
def multiply_transposed(left: Array, right: Array, out: Array, threads: int) -> None:
    """Write left.T @ right to `out`, a sum over the tokens. It reads as many columns of `left` as `out` has rows."""
    for thread in prange(threads):
        first, last = thread_range(out.shape[1] // WIDTH, thread, threads)
        _multiply_transposed(left, right[:, first * WIDTH : last * WIDTH], out[:, first * WIDTH : last * WIDTH])


@routine
def _multiply_transposed(left: Array, right: Array, out: Array) -> None:
    for start in range(0, len(left), TOKENS_IN_CACHE):
        end = start + TOKENS_IN_CACHE
        product(left[start:end].T, right[start:end], out, start > 0)
