"""The bound by which the output matrix is screened."""

from numba import prange

from launcher.backends.cpu.kernels.compiler import Array, kernel
from launcher.backends.cpu.kernels.vector import WIDTH, largest, load


@kernel
def panel_peaks(logits: Array, lengths: Array, margins: Array, peaks: Array) -> None:
    """The most that any logit of a panel could be: each may be short by its row's length times its token's margin."""
    for panel in prange(peaks.shape[1]):
        for row in range(len(peaks)):
            start = panel * WIDTH
            peaks[row, panel] = largest(load(logits[row], start) + load(margins, start) * lengths[row])
