"""Attribution of a linear score to the patches that a Fisher vector was pooled from.

Equations 7 and 8 are sums over patches, so without normalisation ``w·z`` splits exactly. The
normalisations are not sums. They are linearised for this image: each Gaussian's block
``z`` became ``v``, which is taken as ``a z`` with the gain ``a`` of least squared error. The
residual of the block's score, ``w·(v − a z)``, goes to its patches, weighted by their posteriors.
So the contributions add up to ``w·v``, but do not say exactly what removing a patch would do.
"""

import math
from dataclasses import replace

import numpy as np

from dfisher.maths.fisher.encoder import FisherEncoder
from dfisher.maths.fisher.mixture import NEGLIGIBLE, Gmm
from dfisher.maths.simd.jit import kernel


def compute_fisher_contributions(
    encoder: FisherEncoder,
    x: np.ndarray,
    positions: np.ndarray,
    vector: np.ndarray,
    weights: np.ndarray,
) -> np.ndarray:
    """The part (T,) of ``weights · vector`` that is due to each of the points ``x`` (T, D).

    ``vector`` is their normalised vector. It and ``weights`` have the encoder's shape.
    """
    gmm, members = encoder.gmm, encoder.pyramid.members.astype(np.float32)
    cells, gaussians = encoder.pyramid.assign_cells(positions), len(gmm.weights)
    point, gaussian, posterior = _compute_posteriors(gmm, x)
    by_cell = np.bincount(
        cells[point] * gaussians + gaussian, posterior, members[0].size * gaussians
    )
    counts = members @ by_cell.reshape(-1, gaussians)  # (regions, K)

    def dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.einsum("rkgd,rkgd->rk", a, b)

    raw = replace(encoder, power=1, per_gaussian=0, l2=False)(x, positions)
    gain = _divide_or_zero(dot(vector, raw), dot(raw, raw))
    residual = _divide_or_zero(dot(weights, vector) - gain * dot(weights, raw), counts)

    # With y = (x − μ)/σ, a point adds γ (slope₀·y + slope₁·y² + intercept) per enclosing region.
    factor = _divide_or_zero(gain, counts.sum(axis=1, keepdims=True) * np.sqrt(gmm.weights))
    slopes = weights * (factor[..., None] * [1, 1 / math.sqrt(2)])[..., None].astype(np.float32)
    intercepts = residual - slopes[:, :, 1].sum(axis=2)
    means, inverse_sigmas = gmm.means.astype(np.float32), (gmm.variances**-0.5).astype(np.float32)
    cell_slopes = np.tensordot(members.T, slopes, axes=1)
    terms = _evaluate_quadratics(x, cells, point, gaussian, means, inverse_sigmas, cell_slopes)
    terms += (members.T @ intercepts)[cells[point], gaussian]
    return np.bincount(point, posterior * terms, len(x))


def rasterise_patches(
    patches: np.ndarray, values: np.ndarray, height: int, width: int
) -> np.ndarray:
    """Distribute each value (T,) evenly over the pixels of its patch (T, 4). The sum is kept."""
    size = np.array([width, height])
    first = np.rint((patches[:, :2] - patches[:, 2:] / 2) * size).astype(int).clip(0, size - 1)
    last = np.rint((patches[:, :2] + patches[:, 2:] / 2) * size).astype(int).clip(first + 1, size)
    density = values / (last - first).prod(axis=1)
    # A rectangle is the 2-D cumulative sum of four signed impulses at its corners.
    (left, top), (right, bottom) = first.T, last.T
    rows, columns = np.hstack([top, top, bottom, bottom]), np.hstack([left, right, left, right])
    signed = np.hstack([density, -density, -density, density])
    corners = np.bincount(rows * (width + 1) + columns, signed, (height + 1) * (width + 1))
    return corners.reshape(height + 1, width + 1).cumsum(axis=0).cumsum(axis=1)[:-1, :-1]


def _compute_posteriors(gmm: Gmm, x: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The point, the Gaussian and the value of each posterior that the encoder retains."""
    log_joint = gmm.compute_log_joint(x)
    peaks = log_joint.max(axis=1)
    retained = np.flatnonzero(log_joint >= (peaks + np.float32(math.log(NEGLIGIBLE)))[:, None])
    point, gaussian = np.divmod(retained, log_joint.shape[1])
    likelihoods = np.exp(log_joint[point, gaussian] - peaks[point])
    return point, gaussian, likelihoods / np.bincount(point, likelihoods)[point]


def _divide_or_zero(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide elementwise, with zero for empty blocks."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


@kernel
def _evaluate_quadratics(
    x: np.ndarray,
    cells: np.ndarray,
    point: np.ndarray,
    gaussian: np.ndarray,
    means: np.ndarray,
    inverse_sigmas: np.ndarray,
    slopes: np.ndarray,
) -> np.ndarray:
    """slope₀·y + slope₁·y² for each pair of a point and a Gaussian, by the point's cell."""
    values = np.empty(len(point))
    for pair in range(len(point)):
        t, k = point[pair], gaussian[pair]
        cell, value = cells[t], np.float32(0)
        for d in range(x.shape[1]):
            y = (x[t, d] - means[k, d]) * inverse_sigmas[k, d]
            value += y * (slopes[cell, k, 0, d] + y * slopes[cell, k, 1, d])
        values[pair] = value
    return values
