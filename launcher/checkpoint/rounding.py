"""Rounding weights to 16 bits without losing a fine-tune."""

import math
import zlib

import ml_dtypes
import numpy as np

VALUES_AT_ONCE = 1 << 18


def round_weights(values: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """`values` as `dtype`, by stochastic rounding. The tensor's name is the seed, so the result repeats.

    A fine-tune moves most weights by less than half a bfloat16 step, and rounding to the nearest value would move them
    back. Here a value goes up or down with the probability that keeps its mean. One that `dtype` holds is unchanged.
    """
    dropped_bits = np.finfo(np.float32).nmant - ml_dtypes.finfo(dtype).nmant
    if values.dtype == dtype or not dropped_bits:
        return values.astype(dtype, copy=False)
    random, dropped = np.random.PCG64(zlib.crc32(name.encode())), np.uint32((1 << dropped_bits) - 1)
    flat, rounded = values.ravel(), np.empty(values.size, dtype)
    for start in range(0, len(flat), VALUES_AT_ONCE):
        bits = flat[start : start + VALUES_AT_ONCE].astype(np.float32).view(np.uint32)
        bits += random.random_raw(len(bits) // 4 + 1).view(np.uint16)[: len(bits)] & dropped
        bits &= ~dropped
        rounded[start : start + VALUES_AT_ONCE] = bits.view(np.float32)
    return rounded.reshape(values.shape)


def is_near_bfloat16(values: np.ndarray) -> bool:
    """Whether the values cluster around bfloat16 numbers, as those of a small fine-tune of a bfloat16 model do.

    Only then does rounding to the nearest lose the fine-tune. Otherwise it is the better choice: its squared error is
    half as large. Take each value's place between its two neighbours as an angle. The mean cosine is 0 for an even
    spread, and about half the share of the fine-tune that would be lost.
    """
    sample = values.ravel()[:: values.size // VALUES_AT_ONCE + 1].astype(np.float32)
    angles = (sample.view(np.uint32) & 0xFFFF) * (math.tau / 0x10000)
    return bool(np.cos(angles).mean() > max(0.01, 3 / math.sqrt(len(sample))))  # the second is sampling noise
