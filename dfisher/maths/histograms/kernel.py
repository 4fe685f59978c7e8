"""The χ² pyramid kernel (equation 1), summed over channels (equation 5).

Distances come as (N, channels, levels, M): from N histograms to M others. They are most of what an
SVM holds in memory, so they are kept as uint16, in steps of ``UNIT``.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.histograms.chi_squared import HistogramTable, SparseHistograms

UNIT = 2 / 65535


def compute_distances(
    rows: Sequence[SparseHistograms], columns: Sequence[HistogramTable], channels: int
) -> np.ndarray:
    """The χ² distances (N, channels, levels, M) between two sets of pyramids, given by block."""
    shape = len(rows[0].sums), len(columns), len(columns[0].sums)
    result = np.empty(shape, np.uint16)
    for block, (histograms, table) in enumerate(zip(rows, columns, strict=True)):
        result[:, block] = table.compute_distances(histograms) / np.float32(UNIT) + 0.5
    return result.reshape(shape[0], channels, shape[1] // channels, shape[2])


def compute_level_weights(count: int) -> np.ndarray:
    """The weights (count,) of Lazebnik et al., which double from each level to the next."""
    weights = 2.0 ** np.maximum(np.arange(count) - 1, 0)
    return weights / weights.sum()


class Kernel(NamedTuple):
    """K = Σ_c ``channels[c]`` exp(-Σ_l ``levels[c, l]`` d_cl).

    The paper prints the exponent without its minus sign, which would reward distance.
    """

    channels: np.ndarray
    """(channels,): α and β of equation 5. They sum to one."""
    levels: np.ndarray
    """(channels, levels): α_l / β of equation 1."""

    @classmethod
    def from_weights(cls, channels: np.ndarray, levels: np.ndarray, means: np.ndarray) -> Self:
        """Normalise the weights, given each block's mean distance over the training images."""
        beta = np.maximum((levels * means).sum(axis=1, keepdims=True), UNIT)
        return cls(
            (channels / channels.sum()).astype(np.float32), (levels / beta).astype(np.float32)
        )

    def compute_terms(self, distances: np.ndarray) -> np.ndarray:
        """Each channel's term (N, channels, M) of the kernel."""
        exponents = (-self.levels[:, None] * np.float32(UNIT)) @ distances.astype(np.float32)
        return np.exp(exponents[:, :, 0]) * self.channels[:, None]

    def __call__(self, distances: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The kernel (len(rows), M) for some of the N histograms."""
        result = np.empty((len(rows), distances.shape[-1]), np.float32)
        step = max(1, 2**17 // math.prod(distances.shape[1:]))  # as many rows as stay in cache
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            self.compute_terms(distances[rows[part]]).sum(axis=1, out=result[part])
        return result
