"""The diagonal Gaussian mixture, and the sufficient statistics that EM and Fisher vectors share."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.fisher.posteriors import SUM_LANES, accumulate_statistics
from dfisher.maths.simd.affine import Affine
from dfisher.maths.simd.lanes import aligned_zeros
from dfisher.maths.simd.quantised import estimate_rounding_error, quantise_rows

NEGLIGIBLE = 1e-4
"""Posteriors below this fraction of a point's largest are set to zero. About 8 of 256 remain."""

_FLOAT32_ROWS = 8160  # points summed in float32 between float64 accumulations
_MAX_ROUNDING_ERROR = 1.0  # in the log-likelihood of the narrowest Gaussian


class Statistics(NamedTuple):
    """Sums over points ``x`` of the posteriors γ (K,), of γx and γx² (K, D), and of log p(x)."""

    counts: np.ndarray
    first: np.ndarray
    second: np.ndarray
    log_likelihood: float

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """The statistics of several sets together."""
        return cls._make(sum(terms) for terms in zip(*parts, strict=True))

    @property
    def mean_log_likelihood(self) -> float:
        return self.log_likelihood / self.counts.sum()

    def scale(self, factor: float) -> Self:
        """The statistics with every point weighted by ``factor``."""
        return type(self)(*(factor * term for term in self))  # type: ignore[arg-type]


class CellStatistics(NamedTuple):
    """Statistics in float32, separately for each cell of an image."""

    counts: np.ndarray  # (cells, K)
    sums: np.ndarray  # (cells, K, 2, D rounded up): γx, then γx²
    log_likelihood: float


class Coefficients(NamedTuple):
    """The Gaussians' polynomials, for the kernels. K is rounded up to a multiple of six."""

    rows: np.ndarray
    """float32 (K, 2D + 1), or int32 (K, D) that each hold the two int16 of a dimension."""
    quantisation: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None
    """For int16: each row's scale and constant term, and each dimension's inverse magnitude."""


@dataclass(frozen=True, eq=False)
class Gmm:
    """K Gaussians in D dimensions. Points should be roughly centred: the kernels use float32."""

    weights: np.ndarray  # (K,)
    means: np.ndarray  # (K, D)
    variances: np.ndarray  # (K, D)

    def compute_log_joint(self, x: np.ndarray) -> np.ndarray:
        """log wᵢuᵢ(x), shape (N, K). Its softmax is equation 6."""
        return self._affine(_interleave_squares(x.astype(np.float32)))

    def compute_statistics(
        self, x: np.ndarray, negligible: float = NEGLIGIBLE, *, is_exact: bool = True
    ) -> Statistics:
        """The E-step over ``x`` (N, D). With ``negligible`` at 1, assignments are hard.

        Unless ``is_exact``, it has the precision of :meth:`compute_cell_statistics`.
        """
        coefficients = self._float_coefficients if is_exact else self._fast_coefficients
        dimensions = self.means.shape[1]
        counts, sums = np.zeros(len(self.weights)), np.zeros((len(self.weights), 2, dimensions))
        log_likelihood = 0.0
        for start in range(0, len(x), _FLOAT32_ROWS):
            rows = x[start : start + _FLOAT32_ROWS]
            part = self._accumulate(
                coefficients, rows, np.zeros(len(rows), np.int32), 1, negligible
            )
            counts += part.counts[0]
            sums += part.sums[0, ..., :dimensions]
            log_likelihood += part.log_likelihood
        return Statistics(counts, sums[:, 0], sums[:, 1], log_likelihood)

    def compute_cell_statistics(
        self, x: np.ndarray, cells: np.ndarray, cell_count: int
    ) -> CellStatistics:
        """The statistics of ``x`` (N, D), given the cell (N,) that each point lies in.

        Log-likelihoods are computed in int16, which moves a typical posterior by under 1%.
        """
        return self._accumulate(self._fast_coefficients, x, cells, cell_count, NEGLIGIBLE)

    def _accumulate(
        self,
        coefficients: Coefficients,
        x: np.ndarray,
        cells: np.ndarray,
        cell_count: int,
        negligible: float,
    ) -> CellStatistics:
        if x.shape != (len(cells), self.means.shape[1]):
            raise ValueError(f"expected {len(cells)} × {self.means.shape[1]} points, got {x.shape}")
        x, width = np.ascontiguousarray(x, np.float32), x.shape[1] + -x.shape[1] % SUM_LANES
        counts = np.zeros((cell_count, len(self.weights)), np.float32)
        sums = aligned_zeros(counts.size * 2 * width).reshape(*counts.shape, 2, width)
        log_likelihood = accumulate_statistics(
            x, cells, *coefficients, math.log(negligible), counts, sums
        )
        if not math.isfinite(log_likelihood):
            raise ValueError("the points hold NaN, infinity or values too large for float32")
        return CellStatistics(counts, sums, log_likelihood)

    @cached_property
    def _polynomials(self) -> np.ndarray:
        """The coefficients (K, 2D + 1) of log wᵢuᵢ(x), on [x₁, x₁², x₂, x₂², ..., 1]."""
        precisions = 1 / self.variances
        terms = np.stack([self.means * precisions, -precisions / 2], axis=2)
        constants = self.means**2 * precisions + np.log(2 * np.pi * self.variances)
        bias = np.log(self.weights) - constants.sum(axis=1) / 2
        return np.column_stack([terms.reshape(len(terms), -1), bias])

    @cached_property
    def _affine(self) -> Affine:
        return Affine.from_matrix(self._polynomials[:, :-1].T, self._polynomials[:, -1])

    @cached_property
    def _float_coefficients(self) -> Coefficients:
        padding = (0, -len(self.weights) % 6), (0, 0)
        return Coefficients(np.pad(self._polynomials.astype(np.float32), padding))

    @cached_property
    def _fast_coefficients(self) -> Coefficients:
        """In int16, unless a Gaussian is too narrow for that precision."""
        magnitudes = np.sqrt(self.weights @ (self.means**2 + self.variances))
        rows = self._float_coefficients.rows
        pairs, scales = quantise_rows(rows[:, :-1] * _interleave_squares(magnitudes))
        if not estimate_rounding_error(scales, 2 * len(magnitudes)) < _MAX_ROUNDING_ERROR:
            return self._float_coefficients
        return Coefficients(
            pairs, (scales, rows[:, -1].copy(), (1 / magnitudes).astype(np.float32))
        )


def _interleave_squares(x: np.ndarray) -> np.ndarray:
    return np.stack([x, x**2], axis=-1).reshape(*x.shape[:-1], 2 * x.shape[-1])
