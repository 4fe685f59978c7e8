"""The kernels of the E-step: posteriors (equation 6), and the sums that they weight.

Points are taken in blocks that lie in one cell, with a point in each SIMD lane. The few posteriors
that are not negligible are listed by Gaussian, so that each Gaussian's sums can stay in registers.
"""

import math
from typing import NamedTuple

import numpy as np

from dfisher.maths.simd import lanes
from dfisher.maths.simd.affine import apply_to_tile
from dfisher.maths.simd.integers import transpose
from dfisher.maths.simd.jit import REGISTER, kernel
from dfisher.maths.simd.lanes import aligned_zeros, load, store
from dfisher.maths.simd.layout import StripMatrix
from dfisher.maths.simd.quantised import NORM, multiply_pair_tile

SUM_LANES = 32
"""The sums are padded to a multiple of this many dimensions: eight independent accumulators."""

_STRIP = StripMatrix.WIDTH
_TILE = 64  # points whose log-likelihoods are computed together: one bit each in a mask
_BLOCK = 7 * _TILE


class _Likelihoods(NamedTuple):
    """For each Gaussian, the points of a block where its likelihood is not negligible."""

    lengths: np.ndarray  # (K,)
    points: np.ndarray  # (K, _BLOCK): indices in the block
    ratios: np.ndarray  # (K, _BLOCK): to the point's largest likelihood; at first, the logarithm


@kernel
def accumulate_statistics(
    x: np.ndarray,
    cells: np.ndarray,
    coefficients: np.ndarray,
    quantisation: tuple[np.ndarray, np.ndarray, np.ndarray] | None,
    log_negligible: float,
    counts: np.ndarray,
    sums: np.ndarray,
) -> float:
    """Add γ to ``counts``, and γx and γx² to ``sums``, by cell. Return the log-likelihood.

    ``coefficients`` and ``quantisation`` are as in ``mixture.Coefficients``.
    """
    gaussians, dimensions = counts.shape[1], x.shape[1]
    block = aligned_zeros(_BLOCK * sums.shape[3]).reshape(_BLOCK, -1)
    columns = aligned_zeros(dimensions * _TILE).reshape(dimensions, _TILE)
    log_joint = aligned_zeros(len(coefficients) * _TILE).reshape(-1, _TILE)
    peaks, shape = np.empty(_BLOCK, np.float32), (gaussians, _BLOCK)
    likelihoods = _Likelihoods(
        np.zeros(gaussians, np.uint32), np.empty(shape, np.uint32), np.empty(shape, np.float32)
    )
    log_likelihood = 0.0
    for cell in range(len(counts)):
        members = lanes.find_nonzero(cells == cell)
        for start in range(0, len(members), _BLOCK):
            size = min(_BLOCK, len(members) - start)
            for first in range(0, size, _TILE):
                count = min(_TILE, size - first)
                _copy_points(x, members[start + first :][:count], block[first:], columns)
                if quantisation is None:
                    _compute_log_joint(columns, count, coefficients, log_joint)
                else:
                    _compute_log_joint_int16(columns, count, coefficients, *quantisation, log_joint)
                _list_likelihoods(log_joint, first, count, log_negligible, peaks, likelihoods)
            totals = _sum_likelihoods(likelihoods, size)
            for point in range(size):
                log_likelihood += peaks[point] + math.log(totals[point])
            _add_block(block, likelihoods, np.float32(1) / totals, counts[cell], sums[cell])
            likelihoods.lengths.fill(0)
    return log_likelihood


@kernel
def _copy_points(x: np.ndarray, indices: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> None:
    for row in range(len(indices)):
        point = x[indices[row]]
        for d in range(len(point)):
            rows[row, d] = point[d]
    for d in range(len(columns)):
        for row in range(len(indices)):
            columns[d, row] = rows[row, d]


@kernel
def _compute_log_joint(
    x: np.ndarray, count: int, coefficients: np.ndarray, log_joint: np.ndarray
) -> None:
    """log wᵢuᵢ(x) (K, _TILE), for the first ``count`` columns of ``x`` (D, _TILE)."""
    strips, inputs = -(-count // _STRIP), coefficients.shape[1]
    powers = aligned_zeros(strips * inputs * _STRIP).reshape(strips, inputs, _STRIP)
    for strip in range(strips):
        for d in range(len(x)):
            values = load(x, (d, strip * _STRIP), _STRIP)
            store(powers, (strip, 2 * d, 0), lanes.join(values, values * values))
        powers[strip, -1] = 1
    apply_to_tile(powers, np.zeros(_TILE, np.float32), coefficients, log_joint)


@kernel
def _compute_log_joint_int16(
    x: np.ndarray,
    count: int,
    coefficients: np.ndarray,
    row_scales: np.ndarray,
    bias: np.ndarray,
    inverse_magnitudes: np.ndarray,
    log_joint: np.ndarray,
) -> None:
    """As :func:`_compute_log_joint`, with each point's powers scaled to one norm and rounded."""
    strips = -(-count // _STRIP)
    powers = aligned_zeros(strips * len(x) * _STRIP).view(np.int16).reshape(strips, len(x), -1)
    scales, zeros = np.empty(_TILE, np.float32), np.zeros(_TILE, np.float32)
    for strip in range(strips):
        energy = lanes.zeros(_STRIP)
        for d in range(len(x)):
            y = load(x, (d, strip * _STRIP), _STRIP) * inverse_magnitudes[d]
            energy += y * y * (y * y + 1)
        scale = lanes.maximum(1, lanes.sqrt(energy)) / NORM
        store(scales, strip * _STRIP, scale)
        for d in range(len(x)):
            y = load(x, (d, strip * _STRIP), _STRIP) * inverse_magnitudes[d]
            pairs = transpose(lanes.join(y / scale, y / scale * y), 2)
            store(powers, (strip, d, 0), lanes.rint(pairs))
    multiply_pair_tile(
        coefficients, row_scales, bias, powers.view(np.int32), scales, zeros, log_joint
    )


@kernel
def _list_likelihoods(
    log_joint: np.ndarray,
    first: int,
    count: int,
    log_negligible: float,
    peaks: np.ndarray,
    likelihoods: _Likelihoods,
) -> None:
    """Fill ``peaks`` and extend the lists, for the block's ``count`` points from ``first``."""
    lengths, points, ratios = likelihoods
    largest = load(log_joint, (0, 0), _TILE)
    for k in range(1, len(lengths)):
        largest = lanes.maximum(largest, load(log_joint, (k, 0), _TILE))
    store(peaks, first, largest)
    thresholds, valid = largest + log_negligible, ~np.uint64(0) >> np.uint64(_TILE - count)
    for k in range(len(lengths)):
        # NaN is listed, and so reaches the log-likelihood.
        bits = valid & ~lanes.mask_positive(thresholds - load(log_joint, (k, 0), _TILE))
        length = np.uint64(lengths[k])
        while bits:
            lane = np.uint64(lanes.find_lowest_bit(bits))
            point = np.uint64(first) + lane
            points[k, length], ratios[k, length] = point, log_joint[k, lane] - peaks[point]
            length += np.uint64(1)
            bits &= bits - np.uint64(1)
        lengths[k] = length


@kernel
def _sum_likelihoods(likelihoods: _Likelihoods, size: int) -> np.ndarray:
    """Exponentiate the ratios, and return each point's total: the denominator of equation 6."""
    lengths, points, ratios = likelihoods
    totals = np.zeros(size, np.float32)
    for k in range(len(lengths)):
        for i in range(0, lengths[k], REGISTER):
            store(ratios, (k, i), lanes.exp(load(ratios, (k, i), REGISTER)))
    for k in range(len(lengths)):
        for i in range(lengths[k]):
            totals[points[k, i]] += ratios[k, i]
    return totals


@kernel
def _add_block(
    block: np.ndarray,
    likelihoods: _Likelihoods,
    inverse_totals: np.ndarray,
    counts: np.ndarray,
    sums: np.ndarray,
) -> None:
    lengths, points, ratios = likelihoods
    for k in range(len(counts)):
        if not lengths[k]:
            continue
        for d in range(0, block.shape[1], SUM_LANES):
            count = counts[k]
            first, second = load(sums, (k, 0, d), SUM_LANES), load(sums, (k, 1, d), SUM_LANES)
            for i in range(lengths[k]):
                posterior = ratios[k, i] * inverse_totals[points[k, i]]  # equation 6
                x = load(block, (points[k, i], d), SUM_LANES)
                count += posterior
                first += x * posterior
                second += x * posterior * x
            store(sums, (k, 0, d), first)
            store(sums, (k, 1, d), second)
        counts[k] = count
