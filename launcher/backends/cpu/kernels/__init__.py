"""Numba kernels. Every sum runs in an order that depends on its own row alone, never on the batch or the threads.

Numba knows no 16-bit floats, so an array's integer type stands for them: uint16 for bfloat16 and int16 for float16.
An int32 in turn stands for two 16-bit integers, and a uint8 for two 4-bit weights.
"""
