"""The Numba kernels that only training needs. They work in float32, on rows that are padded with zeros."""
