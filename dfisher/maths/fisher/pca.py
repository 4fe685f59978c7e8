"""Principal components, from moments that can be summed over workers."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.float16 import widen_float16
from dfisher.maths.simd.affine import Affine
from dfisher.maths.simd.quantised import ByteAffine

_BATCH_ROWS = 4096


class Moments(NamedTuple):
    """The size, sum (D,) and sum of outer products (D, D) of a set of descriptors, in float64."""

    size: int
    first: np.ndarray
    second: np.ndarray

    @classmethod
    def from_values(cls, values: np.ndarray) -> Self:
        """The moments of ``values`` (N, D)."""
        second = np.zeros((values.shape[1],) * 2)
        for start in range(0, len(values), _BATCH_ROWS):
            rows = values[start : start + _BATCH_ROWS].astype(np.float64)
            second += rows.T @ rows
        return cls(len(values), values.sum(axis=0, dtype=np.float64), second)

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """The moments of several sets together."""
        return cls._make(sum(terms) for terms in zip(*parts, strict=True))


@dataclass(frozen=True, eq=False)
class Projection:
    """Centres descriptors, reduces them, and may append each patch's position."""

    mean: np.ndarray  # (D,)
    axes: np.ndarray  # (D, reduced D)
    xy: bool = False

    @classmethod
    def fit(cls, moments: Moments, dimensions: int, *, xy: bool = False) -> Self:
        """PCA to at most ``dimensions`` values, of which the position takes two."""
        mean = moments.first / moments.size
        _, axes = np.linalg.eigh(moments.second / moments.size - np.outer(mean, mean))
        axes = axes[:, ::-1][:, : dimensions - 2 * xy]
        # An eigenvector's sign is arbitrary, and differs between LAPACK builds.
        largest = axes[np.abs(axes).argmax(axis=0), np.arange(axes.shape[1])]
        return cls(mean, axes * np.sign(largest), xy)

    def __call__(self, descriptors: Descriptors, tolerance: float = 0) -> np.ndarray:
        """The points (T, dimensions), float32, that the mixture models.

        Bytes are projected in int16, which is faster, if its typical error is within ``tolerance``.
        """
        is_bytes = descriptors.values.dtype == np.uint8
        if is_bytes and tolerance and tolerance > self._byte_affine.rounding_error:
            points = self._byte_affine(descriptors.values)
        else:
            points = self._affine(widen_float16(descriptors.values))
        if self.xy:
            points[:, -2:] = descriptors.patches[:, :2] - 0.5
        return points

    def _compute_coefficients(self) -> tuple[np.ndarray, np.ndarray]:
        axes = np.pad(self.axes, ((0, 0), (0, 2 * self.xy)))
        return axes, -self.mean @ axes

    @cached_property
    def _affine(self) -> Affine:
        return Affine.from_matrix(*self._compute_coefficients())

    @cached_property
    def _byte_affine(self) -> ByteAffine:
        return ByteAffine.from_matrix(*self._compute_coefficients())
