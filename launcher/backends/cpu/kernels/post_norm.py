"""The RMS norm of a block's output, which Gemma and GLM4 apply before adding it to the residual stream."""

from numba import prange

from launcher.backends.cpu.kernels.compiler import Array, kernel, routine
from launcher.backends.cpu.kernels.linear import FEW_ROWS, inverse_rms
from launcher.backends.cpu.kernels.vector import WIDTH, load, store


@kernel
def add_normed(x: Array, gain: Array, size: int, eps: float, residual: Array) -> None:
    """Rows and `gain` are padded with zeros past `size`."""
    if len(x) <= FEW_ROWS:
        for row in range(len(x)):
            _add_row(x[row], gain, size, eps, residual[row])
    else:
        for row in prange(len(x)):
            _add_row(x[row], gain, size, eps, residual[row])


@routine
def _add_row(x: Array, gain: Array, size: int, eps: float, residual: Array) -> None:
    factor = inverse_rms(x, size, eps)
    for start in range(0, len(x), WIDTH):
        store(residual, start, load(x, start) * factor * load(gain, start) + load(residual, start))
