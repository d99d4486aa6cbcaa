"""What this machine can do at most: stream memory, and multiply with everything in the first-level cache."""

import time

import numpy as np
from numba import njit, prange

from launcher.backends.cpu.kernels.tile import ROWS, tile
from launcher.backends.cpu.kernels.vector import WIDTH, address
from launcher.backends.cpu.matrix import NARROW, RECORDS
from launcher.backends.cpu.memory import Arena

REPEATS = 100_000


@njit(parallel=True)
def read(words, totals):
    for thread in prange(len(words)):
        for word in words[thread]:
            totals[thread, 0] += word


@njit(parallel=True)
def multiply(inputs, panel, sums):
    for thread in prange(len(sums)):
        for _ in range(REPEATS):
            tile(inputs, panel, sums[thread], ROWS, False, address(panel), 0)


def fastest(function, *arguments):
    seconds = []
    for _ in range(6):
        start = time.perf_counter()
        function(*arguments)
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def machine_limits(threads):
    zeros = Arena().zeros
    words = zeros((threads, 2**27 // threads), np.int64)
    words[:] = 1
    limits = {"GB/s": words.nbytes / fastest(read, words, zeros((threads, 64), np.int64)) / 1e9}
    for precision, activations in (("16-bit", NARROW or "float32"), ("int8", "int8")):
        values, element, count = RECORDS[activations]
        inputs = zeros((256 // values, ROWS, count), element)
        panel = zeros((256, WIDTH), np.uint16 if activations == "float32" else element)
        seconds = fastest(multiply, inputs, panel, zeros((threads, 64, WIDTH), np.float32))
        limits[precision] = 2 * 256 * ROWS * WIDTH * REPEATS * threads / seconds / 1e9
    return limits | {"int4": limits["int8"]}
