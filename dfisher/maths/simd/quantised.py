"""Matrix products in int16, of which an instruction does twice as many as in float32.

Each row and column is scaled to an L2 norm of at most ``NORM`` and rounded. By Cauchy-Schwarz no
sum overflows int32, and a result's error is about 1.2e-5 of the product of the two norms. Sums of
integers are exact, so they depend on neither the batch nor the processor.
"""

import math
from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.simd.affine import TILE
from dfisher.maths.simd.integers import convert_to_float, load_integers, multiply_pairs, zero_sums
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load, store
from dfisher.maths.simd.layout import StripMatrix

NORM = 32767

_STRIP = StripMatrix.WIDTH


def quantise_rows(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int32 that each hold the int16 of two adjacent columns, and the scale of each row."""
    scales = np.linalg.norm(matrix, axis=1) / NORM
    integers = np.zeros((len(matrix), matrix.shape[1] + matrix.shape[1] % 2), np.int16)
    integers[:, : matrix.shape[1]] = np.rint(matrix / np.where(scales, scales, 1)[:, None])
    return integers.view(np.int32), scales.astype(np.float32)


def estimate_rounding_error(scales: np.ndarray, inputs: int) -> float:
    """The deviation of the worst row's product with ``inputs`` rounded values of magnitude 1."""
    return float(scales.max()) * math.sqrt(inputs / 6)


class ByteAffine(NamedTuple):
    """``x @ matrix + bias`` for rows of uint8, with the matrix rounded to int16."""

    pairs: StripMatrix
    scales: StripMatrix  # one row
    bias: StripMatrix  # one row
    inputs: int

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, bias: np.ndarray) -> Self:
        """Round and lay out ``matrix`` (inputs, outputs)."""
        pairs, scales = quantise_rows(matrix.T)
        layouts = map(StripMatrix.from_matrix, (pairs.T, scales[None], bias[None]))
        return cls._make((*layouts, len(matrix)))

    @property
    def rounding_error(self) -> float:
        """The typical error of an output."""
        return 100 * estimate_rounding_error(self.scales.values, self.inputs)

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """Map the rows of ``x`` (N, inputs) to float32 (N, outputs)."""
        if x.shape[1:] != (self.inputs,):
            raise ValueError(f"expected rows of {self.inputs} values, got shape {x.shape}")
        scales, bias = self.scales.values.ravel(), self.bias.values.ravel()
        result = _apply_to_bytes(np.ascontiguousarray(x), self.pairs.values, scales, bias)
        return result[: len(x), : self.pairs.columns]


@kernel
def _apply_to_bytes(
    x: np.ndarray, strips: np.ndarray, scales: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    tile = np.zeros((TILE, 2 * strips.shape[1]), np.int16)
    ones, zeros = np.ones(TILE, np.float32), np.zeros(TILE, np.float32)
    result = np.empty((len(x) + TILE, len(bias)), np.float32)
    for first in range(0, len(x), TILE):
        rows = x[first : first + TILE]
        for row in range(len(rows)):
            for column in range(x.shape[1]):
                tile[row, column] = rows[row, column]
        pairs = tile[: len(rows)].view(np.int32)
        multiply_pair_tile(pairs, ones, zeros, strips, scales, bias, result[first:])
    return result


@kernel
def multiply_pair_tile(
    x: np.ndarray,
    row_scales: np.ndarray,
    row_bias: np.ndarray,
    strips: np.ndarray,
    column_scales: np.ndarray,
    column_bias: np.ndarray,
    result: np.ndarray,
) -> None:
    """As ``apply_to_tile``, for pairs of int16, with a scale and a bias on each side."""
    for strip in range(len(strips)):
        column = strip * _STRIP
        for row in range(0, len(x), 6):
            a = b = c = d = e = f = zero_sums(_STRIP)
            for i in range(strips.shape[1]):
                pairs = load_integers(strips, (strip, i, 0), _STRIP)
                a += multiply_pairs(pairs, x[row, i])
                b += multiply_pairs(pairs, x[row + 1, i])
                c += multiply_pairs(pairs, x[row + 2, i])
                d += multiply_pairs(pairs, x[row + 3, i])
                e += multiply_pairs(pairs, x[row + 4, i])
                f += multiply_pairs(pairs, x[row + 5, i])
            scales, bias = load(column_scales, column, _STRIP), load(column_bias, column, _STRIP)
            for index, sums in enumerate((a, b, c, d, e, f), row):
                products = convert_to_float(sums) * row_scales[index] * scales
                store(result, (index, column), products + row_bias[index] + bias)
