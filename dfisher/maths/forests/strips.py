"""Products of histograms with a large matrix, which skip the empty bins: most are empty."""

import numpy as np

from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import REGISTER, kernel
from dfisher.maths.simd.lanes import aligned_zeros, load, prefetch, store
from dfisher.maths.simd.layout import StripMatrix

WIDTH = 8 * REGISTER
"""The columns in a strip."""

_TILE_BINS = 64  # the part of a strip that stays in the L1 cache across all rows
_PREFETCH_ROWS = 8  # The row stride is too large for the hardware prefetcher.


class Strips(StripMatrix):
    """A matrix (bins, columns), laid out to multiply sparse histograms."""

    WIDTH = WIDTH

    def __call__(self, histograms: np.ndarray, root: bool = False) -> np.ndarray:
        """``histograms @ matrix``, or that of their square ``root``. No bin may be negative."""
        if histograms.shape[1] != self.values.shape[1]:
            raise ValueError(f"expected {self.values.shape[1]} bins, got {histograms.shape[1]}")
        rows, width = len(histograms), len(self.values) * WIDTH
        products = aligned_zeros(rows * width).reshape(rows, width)
        _multiply_sparse(np.ascontiguousarray(histograms, np.float32), root, self.values, products)
        return products[:, : self.columns]


@kernel
def _multiply_sparse(
    histograms: np.ndarray, root: bool, strips: np.ndarray, products: np.ndarray
) -> None:
    rows, bins = histograms.shape
    values = aligned_zeros(_TILE_BINS)
    for strip in range(len(strips)):
        for first in range(0, bins, _TILE_BINS):
            for row in range(rows):
                prefetch(histograms, (row + _PREFETCH_ROWS, first), 5)
                prefetch(strips, (strip, first + _TILE_BINS, 32 * row), 2)  # the next tile
                if first + _TILE_BINS <= bins:
                    tile = load(histograms, (row, first), _TILE_BINS)
                else:
                    for i in range(_TILE_BINS):
                        values[i] = histograms[row, first + i] if first + i < bins else 0
                    tile = load(values, 0, _TILE_BINS)
                store(values, 0, lanes.sqrt(tile) if root else tile)
                nonzero = lanes.mask_positive(tile)
                sums = load(products, (row, strip * WIDTH), WIDTH)
                while nonzero:
                    index = np.uint64(lanes.find_lowest_bit(nonzero))
                    weights = load(strips, (strip, np.uint64(first) + index, 0), WIDTH)
                    sums += weights * values[index]
                    nonzero &= nonzero - np.uint64(1)
                store(products, (row, strip * WIDTH), sums)
