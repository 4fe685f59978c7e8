"""``x @ matrix + bias`` for a small matrix and many rows, a cache-sized tile of rows at a time.

PCA and the Gaussians' log-likelihoods are both of this form, and they are most of the arithmetic in
a Fisher vector. Unlike BLAS, :func:`apply_to_tile` can be fused with the kernel that consumes its
result, starts no threads, and gives a row the same bits at any index in a batch.
"""

from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import aligned_zeros, load, store
from dfisher.maths.simd.layout import StripMatrix

TILE = 48
"""Rows handled at once: a multiple of six."""

_STRIP = StripMatrix.WIDTH


class Affine(NamedTuple):
    """An affine map, laid out in strips of columns."""

    matrix: StripMatrix
    bias: StripMatrix  # one row

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, bias: np.ndarray) -> Self:
        """Lay out ``matrix`` (inputs, outputs). Padding columns give minus infinity."""
        return cls(StripMatrix.from_matrix(matrix), StripMatrix.from_matrix(bias[None], -np.inf))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The ``strips`` and ``bias`` arguments of :func:`apply_to_tile`."""
        return self.matrix.values, self.bias.values.ravel()

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Map the rows of ``x`` (N, inputs), of any real type, to float32 (N, outputs)."""
        strips, bias = self.arrays
        if x.ndim != 2 or x.shape[1] != strips.shape[1]:
            raise ValueError(f"expected rows of {strips.shape[1]} values, got shape {x.shape}")
        x = np.ascontiguousarray(x, np.uint8 if x.dtype == np.uint8 else np.float32)
        result = np.empty((len(x), self.matrix.columns), np.float32)
        _apply_to_rows(strips, bias, x, result)
        return result


@kernel
def _apply_to_rows(strips: np.ndarray, bias: np.ndarray, x: np.ndarray, result: np.ndarray) -> None:
    tile = np.zeros((TILE, x.shape[1]), np.float32)
    mapped = aligned_zeros(TILE * len(bias)).reshape(TILE, len(bias))
    for first in range(0, len(x), TILE):
        rows, results = x[first : first + TILE], result[first : first + TILE]
        for row in range(len(rows)):
            for column in range(x.shape[1]):
                tile[row, column] = rows[row, column]
        apply_to_tile(strips, bias, tile, mapped)
        for row in range(len(rows)):
            for column in range(result.shape[1]):
                results[row, column] = mapped[row, column]


@kernel
def apply_to_tile(strips: np.ndarray, bias: np.ndarray, x: np.ndarray, result: np.ndarray) -> None:
    """Map ``x`` (rows, inputs) into ``result`` (rows, len(bias)), both float32.

    Both must have memory for the rows rounded up to a multiple of six.

    Six rows of one strip are twelve registers of sums: enough to saturate the multipliers.
    """
    for strip in range(len(strips)):
        column = strip * _STRIP
        for row in range(0, len(x), 6):
            a = b = c = d = e = f = load(bias, column, _STRIP)
            for i in range(strips.shape[1]):
                weights = load(strips, (strip, i, 0), _STRIP)
                a += weights * x[row, i]
                b += weights * x[row + 1, i]
                c += weights * x[row + 2, i]
                d += weights * x[row + 3, i]
                e += weights * x[row + 4, i]
                f += weights * x[row + 5, i]
            store(result, (row, column), a)
            store(result, (row + 1, column), b)
            store(result, (row + 2, column), c)
            store(result, (row + 3, column), d)
            store(result, (row + 4, column), e)
            store(result, (row + 5, column), f)
