"""Packed vectors, and the solver that trains linear classifiers on them."""
