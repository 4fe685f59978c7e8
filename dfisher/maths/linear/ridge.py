"""Ridge regression with an unpenalised intercept, and its closed-form leave-group-out scores.

Both forms minimise ``‖Y − XW − b‖² + penalty · r² ‖W‖²``, where ``r²`` is the mean of
``‖x − mean‖²`` over the training rows. So ``penalty`` means the same at any scale of the vectors.
The dual form starts from a Gram matrix. The primal form starts from sums that add over chunks.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

_MIN_SPREAD = 1e-4  # of the mean squared norm: identical rows still give a definite matrix


class DualRidge(NamedTuple):
    """A ridge fitted to the Gram matrix of its training rows."""

    coefficients: np.ndarray
    """(training rows, classes)."""
    intercept: np.ndarray
    cholesky: np.ndarray
    """L, where L Lᵀ is the regularised Gram matrix A."""
    solved_ones: np.ndarray
    """A⁻¹1."""

    @classmethod
    def fit(cls, gram: np.ndarray, targets: np.ndarray, penalty: float) -> Self:
        """Fit ``targets`` (rows, classes), given their ``gram`` (rows, rows)."""
        matrix = np.array(gram, np.float64, order="F")
        mean_square = matrix.diagonal().mean()
        matrix[np.diag_indices_from(matrix)] += penalty * floor_spread(
            mean_square - matrix.mean(), mean_square
        )
        cholesky = linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
        right_sides = np.column_stack([targets, np.ones(len(targets))])
        solved = linalg.cho_solve((cholesky, True), right_sides, check_finite=False)
        intercept = solved[:, :-1].sum(axis=0) / solved[:, -1].sum()
        return cls(solved[:, :-1] - solved[:, -1:] * intercept, intercept, cholesky, solved[:, -1])

    def predict(self, products: np.ndarray) -> np.ndarray:
        """Score rows from their ``products`` (rows, training rows) with the training rows."""
        return products @ self.coefficients.astype(products.dtype) + self.intercept

    def predict_left_out(self, targets: np.ndarray, groupings: Sequence[np.ndarray]) -> np.ndarray:
        """Score each training row without its group: (groupings, rows, classes).

        With P = A⁻¹ − A⁻¹11ᵀA⁻¹ / 1ᵀA⁻¹1, a group's residuals are its block of P, inverted, times
        its coefficients.
        """
        inverse, _ = linalg.lapack.dpotri(self.cholesky, lower=True)  # the lower triangle only
        ones = self.solved_ones / np.sqrt(self.solved_ones.sum())
        residuals = np.empty((len(groupings), *targets.shape))
        for index, groups in enumerate(groupings):
            for members in _iterate_groups(groups):
                first, second = members[:, :, None], members[:, None, :]
                blocks = inverse[np.maximum(first, second), np.minimum(first, second)]
                blocks -= ones[first] * ones[second]
                residuals[index, members] = _solve_blocks(blocks, self.coefficients[members])
        return targets - residuals


class Moments(NamedTuple):
    """The sums from which a primal ridge is solved."""

    row_count: int
    vector_sum: np.ndarray
    target_sum: np.ndarray
    vector_products: np.ndarray
    """XᵀX."""
    target_products: np.ndarray
    """XᵀY."""

    @classmethod
    def from_rows(cls, vectors: np.ndarray, targets: np.ndarray) -> Self:
        vectors, targets = vectors.astype(np.float64), targets.astype(np.float64)
        sums = vectors.sum(axis=0), targets.sum(axis=0)
        return cls(len(vectors), *sums, vectors.T @ vectors, vectors.T @ targets)

    @classmethod
    def merge(cls, *parts: Self) -> Self:
        return cls._make(sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True))


class PrimalRidge(NamedTuple):
    """A ridge fitted to the moments of its training rows."""

    weights: np.ndarray
    """(values, classes)."""
    vector_mean: np.ndarray
    target_mean: np.ndarray
    cholesky: np.ndarray
    """L, where L Lᵀ is the regularised scatter matrix."""
    row_count: int

    @classmethod
    def fit(cls, moments: Moments, penalty: float) -> Self:
        count = moments.row_count
        vector_mean, target_mean = moments.vector_sum / count, moments.target_sum / count
        scatter = moments.vector_products - count * np.outer(vector_mean, vector_mean)
        spread = floor_spread(scatter.trace() / count, moments.vector_products.trace() / count)
        scatter[np.diag_indices_from(scatter)] += penalty * spread
        cholesky = linalg.cholesky(scatter, lower=True, overwrite_a=True)
        covariance = moments.target_products - count * np.outer(vector_mean, target_mean)
        weights = linalg.cho_solve((cholesky, True), covariance)
        return cls(weights, vector_mean, target_mean, cholesky, count)

    def predict(self, vectors: np.ndarray) -> np.ndarray:
        return (vectors - self.vector_mean) @ self.weights + self.target_mean

    def predict_left_out(
        self, vectors: np.ndarray, targets: np.ndarray, groups: np.ndarray
    ) -> np.ndarray:
        """Score some training rows, in whole groups, each by the ridge of the rows outside it.

        A group's residuals are its block of I − H, inverted, times its fitted residuals. H is the
        hat matrix.
        """
        centred = (vectors - self.vector_mean).T
        whitened = linalg.solve_triangular(self.cholesky, centred, lower=True).T
        residuals = targets - self.predict(vectors)
        for members in _iterate_groups(groups):
            hat = whitened[members] @ whitened[members].mT + 1 / self.row_count
            residuals[members] = _solve_blocks(np.eye(members.shape[1]) - hat, residuals[members])
        return targets - residuals


def normalise_rows(channels: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate the channels' rows, so that a product of two is the mean of their cosines."""
    units = [each / np.linalg.norm(each, axis=1, keepdims=True).clip(1e-30) for each in channels]
    return np.hstack(units) / len(channels) ** 0.5


def floor_spread(spread: float, mean_square: float) -> float:
    """Return the ``r²`` to use, which is positive even if all rows are identical."""
    return max(spread, _MIN_SPREAD * mean_square) or 1.0


def _iterate_groups(groups: np.ndarray) -> Iterator[np.ndarray]:
    """For each size of group, yield the members (groups, size) of the groups of that size."""
    order = np.argsort(groups, kind="stable")
    _, starts, sizes = np.unique(groups[order], return_index=True, return_counts=True)
    for size in np.unique(sizes):
        yield order[starts[sizes == size, None] + np.arange(size)]


def _solve_blocks(blocks: np.ndarray, right_sides: np.ndarray) -> np.ndarray:
    """A block is singular only if its group is the whole training set."""
    return np.linalg.solve(blocks + 1e-12 * np.eye(blocks.shape[-1]), right_sides)
