"""Compilation options, and vector types for numba kernels."""
