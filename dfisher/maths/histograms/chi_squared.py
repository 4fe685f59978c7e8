"""The χ² distance between normalised histograms, Σ (x - y)² / (x + y).

It equals Σx + Σy - 4 Σ 1 / (1/x + 1/y), and the last sum runs only over bins nonzero in both.
So one side is kept as a list of nonzero bins, and the other as a dense table of reciprocals with
the histograms along the lanes.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load, store
from dfisher.maths.simd.layout import StripMatrix

WIDTH = StripMatrix.WIDTH
"""The number of a table's histograms that are compared at once."""

_EPSILON = 1e-12  # An empty bin counts as this, so that a product of two reciprocals stays finite.

_MAX_BINS = 2**16


class SparseHistograms(NamedTuple):
    """The nonzero bins of N histograms, concatenated. Each has an even number of entries."""

    bins: np.ndarray  # uint16
    reciprocals: np.ndarray  # float32
    sizes: np.ndarray  # (N,): each histogram's entry count
    sums: np.ndarray  # (N,)

    @classmethod
    def from_dense(cls, histograms: np.ndarray) -> Self:
        if histograms.shape[1] > _MAX_BINS:
            raise ValueError(f"expected at most {_MAX_BINS} bins, got {histograms.shape[1]}")
        bins, values, sizes = _list_nonzero(histograms)
        return cls(bins.copy(), 1 / values, sizes, histograms.sum(axis=1))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))

    def take(self, rows: np.ndarray) -> Self:
        """The histograms where the mask ``rows`` (N,) is true."""
        mask = np.repeat(rows, self.sizes)
        entries = self.bins[mask], self.reciprocals[mask]
        return type(self)(*entries, self.sizes[rows], self.sums[rows])


class HistogramTable(NamedTuple):
    """M histograms, laid out to be compared with many others."""

    reciprocals: StripMatrix
    """(bins, M)"""
    sums: np.ndarray
    """(M,)"""

    @classmethod
    def from_dense(cls, histograms: np.ndarray) -> Self:
        table = cls(StripMatrix(*histograms.shape[::-1]), np.empty(len(histograms), np.float32))
        table.set_rows(0, histograms)
        return table

    def set_rows(self, first: int, histograms: np.ndarray) -> None:
        """Replace the histograms from index ``first`` on."""
        _store_reciprocals(histograms, first, self.reciprocals.values)
        self.sums[first : first + len(histograms)] = histograms.sum(axis=1)

    def compute_distances(self, histograms: SparseHistograms) -> np.ndarray:
        """The distances (N, M) from N ``histograms``: float32, from 0 to 2."""
        table = self.reciprocals.values
        overlaps = np.empty((len(histograms.sums), len(table) * WIDTH), np.float32)
        _sum_overlaps(*histograms[:3], table, overlaps)
        sums = histograms.sums[:, None] + self.sums
        return np.clip(sums - 4 * overlaps[:, : len(self.sums)], 0, 2)


@kernel
def _list_nonzero(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    rows, size = histograms.shape
    bins, values = np.empty(rows * (size + 1), np.uint16), np.empty(rows * (size + 1), np.float32)
    sizes, end = np.empty(rows, np.int64), np.uint64(0)
    for row in range(rows):
        start = end
        for index in range(size):
            value = histograms[row, index]
            bins[end], values[end] = index, value
            end += np.uint64(value > np.float32(_EPSILON))
        bins[end], values[end] = 0, _EPSILON
        end += end & np.uint64(1)
        sizes[row] = end - start
    return bins[:end], values[:end], sizes


@kernel
def _store_reciprocals(histograms: np.ndarray, first: int, table: np.ndarray) -> None:
    for start in range(0, histograms.shape[1], 128):  # a tile of the table that stays in cache
        for row in range(len(histograms)):
            group, lane = divmod(first + row, WIDTH)
            for index in range(start, min(start + 128, histograms.shape[1])):
                table[group, index, lane] = 1 / max(histograms[row, index], np.float32(_EPSILON))


@kernel
def _sum_overlaps(
    bins: np.ndarray, inv_x: np.ndarray, sizes: np.ndarray, table: np.ndarray, overlaps: np.ndarray
) -> None:
    """Fill ``overlaps`` (N, groups × WIDTH) with Σ 1 / (1/x + 1/y)."""
    one = np.uint64(1)
    for group in range(len(table)):
        entry = np.uint64(0)
        for row in range(len(overlaps)):
            sums = lanes.zeros(WIDTH)
            for _ in range(sizes[row] // 2):
                first = load(table, (group, bins[entry], 0), WIDTH) + inv_x[entry]
                second = load(table, (group, bins[entry + one], 0), WIDTH) + inv_x[entry + one]
                sums += (first + second) / (first * second)  # 1/a + 1/b, with one division
                entry += one + one
            store(overlaps, (row, group * WIDTH), sums)
