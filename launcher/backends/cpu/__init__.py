"""The decoder as MindSpore Cells, and the two operator sets that do its arithmetic."""

import os

# By default an idle OpenMP thread spins for milliseconds, which on a busy machine starves the thread that it waits for.
# This many spins still bridge the gap between two kernels. It must be set before MindSpore or Numba loads OpenMP.
os.environ.setdefault("GOMP_SPINCOUNT", "6000")
