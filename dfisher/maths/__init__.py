"""Numerical methods on NumPy arrays, independent of clusters and storage."""
