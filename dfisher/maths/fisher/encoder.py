"""The improved Fisher vector of Perronnin, Sánchez and Mensink (2010)."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from dfisher.maths.fisher.mixture import Gmm
from dfisher.maths.fisher.pyramid import Pyramid
from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load, store

_LANES = 16  # The dimensions are padded to a multiple of this.


@dataclass(frozen=True, eq=False)
class FisherEncoder:
    """Encodes the points of an image as one vector, of shape :attr:`shape`."""

    gmm: Gmm
    pyramid: Pyramid = field(default_factory=Pyramid)
    power: float = 0.5
    """α of equation 15. At 1 there is no power normalisation."""
    per_gaussian: float = 0.0
    """Each Gaussian's block is then divided by its L2 norm to this power."""
    l2: bool = True
    """Each region is finally scaled to unit L2 norm (sections 3.1 and 3.3)."""

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Regions, Gaussians, the two gradients (equation 7, then 8), and dimensions."""
        gaussians, dimensions = self.gmm.means.shape
        return len(self.pyramid.members), gaussians, 2, dimensions

    def __call__(self, x: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Encode points (T, D) at positions (T, 2 or more). An empty region gives zeros."""
        members = self.pyramid.members
        cells = self.pyramid.assign_cells(positions)
        cell_counts, sums, _ = self.gmm.compute_cell_statistics(x, cells, members.shape[1])
        counts = np.einsum("rc,ck->rk", members, cell_counts)
        vector = np.zeros((*counts.shape, 2, self._parameters[1].shape[1]), np.float32)
        _compute_gradients(counts, sums, members, *self._parameters, vector)
        if self.power not in (0.5, 1):
            vector = np.copysign(np.abs(vector) ** np.float32(self.power), vector)
        blocks = vector.reshape(*counts.shape, -1)
        _normalise(blocks, counts, self.power == 0.5, float(self.per_gaussian), self.l2)
        return vector[..., : self.shape[3]]

    @cached_property
    def _parameters(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        gmm = self.gmm
        ones = _pad_dimensions(np.ones_like(gmm.means[:1]))  # zero in the padding
        means, inverse_sigmas = map(_pad_dimensions, (gmm.means, gmm.variances**-0.5))
        return gmm.weights, means, inverse_sigmas, ones


def _pad_dimensions(values: np.ndarray) -> np.ndarray:
    return np.pad(values.astype(np.float32), ((0, 0), (0, -values.shape[1] % _LANES)))


@kernel
def _compute_gradients(
    counts: np.ndarray,
    sums: np.ndarray,
    members: np.ndarray,
    weights: np.ndarray,
    means: np.ndarray,
    inverse_sigmas: np.ndarray,
    ones: np.ndarray,
    vector: np.ndarray,
) -> None:
    """Equations 7 and 8 for each region, from S0 = Σγ, S1 = Σγx and S2 = Σγx².

    ``counts`` (regions, K) is S0. ``sums`` holds S1 and S2 by cell.

    Σγ (x − μ)/σ          =  (S1 − μ S0) / σ
    Σγ [(x − μ)²/σ² − 1]  =  (S2 − 2μ S1 + μ² S0) / σ² − S0
    """
    for region in range(len(members)):
        cells, point_count = lanes.find_nonzero(members[region]), counts[region].sum()
        for i in lanes.find_nonzero(counts[region]):
            s0, scale = counts[region, i], 1 / (point_count * math.sqrt(weights[i]))
            for d in range(0, means.shape[1], _LANES):
                s1, s2 = lanes.zeros(_LANES), lanes.zeros(_LANES)
                for cell in cells:
                    s1 += load(sums, (cell, i, 0, d), _LANES)
                    s2 += load(sums, (cell, i, 1, d), _LANES)
                mu, whiten = load(means, (i, d), _LANES), load(inverse_sigmas, (i, d), _LANES)
                centred = s1 - mu * s0
                equation_7 = centred * whiten
                equation_8 = (s2 - mu * (s1 + centred)) * whiten * whiten
                equation_8 -= load(ones, (0, d), _LANES) * s0
                store(vector, (region, i, 0, d), equation_7 * scale)
                store(vector, (region, i, 1, d), equation_8 * (scale / math.sqrt(2)))


@kernel
def _normalise(
    blocks: np.ndarray, counts: np.ndarray, root: bool, per_gaussian: float, l2: bool
) -> None:
    """Normalise ``blocks`` (regions, K, 2D) in place. ``root`` is equation 15 with α = ½."""
    scales = np.empty(blocks.shape[1])
    for region in range(len(blocks)):
        energy, filled = 0.0, lanes.find_nonzero(counts[region])
        for i in filled:
            squares = lanes.zeros(_LANES)
            for d in range(0, blocks.shape[2], _LANES):
                z = load(blocks, (region, i, d), _LANES)
                if root:
                    z = lanes.copysign(lanes.sqrt(lanes.absolute(z)), z)
                    store(blocks, (region, i, d), z)
                squares += z * z
            square = lanes.reduce_sum(squares)
            scales[i] = square ** (-per_gaussian / 2) if per_gaussian and square else 1.0
            energy += square * scales[i] ** 2
        unit = 1 / math.sqrt(energy) if l2 and energy else 1.0
        for i in filled:
            for d in range(0, blocks.shape[2], _LANES):
                z = load(blocks, (region, i, d), _LANES)
                store(blocks, (region, i, d), z * (scales[i] * unit))
