"""Centring and scaling of inputs, so that their squares and sums are accurate in float32."""

from typing import Any, NamedTuple, Self

import numpy as np

from dfisher.maths.fisher.mixture import Gmm
from dfisher.maths.simd.jit import kernel

_MAX_OFFSET = 4  # an offset of this many deviations costs a square four of its 24 bits
_MAX_SCALE = 1e6
_MIN_DEVIATION = 1e-3  # the minimum deviation of a standardised feature, relative to the largest


class Standardiser(NamedTuple):
    """The map ``(x − centre) / scale``, feature by feature."""

    centre: np.ndarray
    scale: np.ndarray

    @classmethod
    def from_moments(cls, mean: np.ndarray, variance: np.ndarray) -> Self:
        """Centre every feature. Their relative sizes, on which k-means depends, change little."""
        deviation = np.sqrt(variance)
        largest = deviation.max() or 1.0
        varies = deviation > 1e-12 * np.abs(mean)  # A constant has a variance of rounding errors.
        return cls(mean, np.where(varies, np.minimum(deviation / _MIN_DEVIATION, largest), largest))

    @classmethod
    def from_sample(cls, sample: np.ndarray) -> Self:
        """Preserve angles, and sparsity unless the offset or scale of ``sample`` is extreme."""
        mean = sample.mean(axis=0, dtype=np.float64)
        deviation = np.sqrt(sample.var(axis=0, dtype=np.float64).mean())
        is_offset = np.sqrt(np.mean(mean**2)) > _MAX_OFFSET * deviation
        extreme = deviation and not 1 / _MAX_SCALE < deviation < _MAX_SCALE
        return cls(mean * is_offset, np.full_like(mean, deviation if extreme else 1))

    @classmethod
    def from_mixture(cls, fitted: Any) -> tuple[Self, Gmm]:
        """The standardiser of a fitted diagonal mixture, and the standardised mixture."""
        arrays = fitted.weights_, fitted.means_, fitted.covariances_
        weights, means, variances = (np.asarray(array, np.float64) for array in arrays)
        mean = weights @ means
        standardiser = cls.from_moments(mean, weights @ (variances + (means - mean) ** 2))
        scale = standardiser.scale
        return standardiser, Gmm(weights, (means - mean) / scale, variances / scale**2)

    @property
    def changes_values(self) -> bool:
        return bool(self.centre.any() or (self.scale != 1).any())

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """``x`` (N, D) standardised, as float32. Equal values of any type give equal results."""
        result = np.empty(x.shape, np.float32)
        # One compiled version serves both writable and read-only arrays.
        x = np.ascontiguousarray(x).view()
        x.flags.writeable = False
        _standardise(x, self.centre.copy(), 1 / self.scale, result)
        return result


@kernel
def _standardise(x: np.ndarray, centre: np.ndarray, factor: np.ndarray, result: np.ndarray) -> None:
    for row in range(len(x)):
        for d in range(len(centre)):
            result[row, d] = (x[row, d] - centre[d]) * factor[d]
