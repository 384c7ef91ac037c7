"""Vectors, half types and rows of memory for Numba: what the kernels are written in."""
