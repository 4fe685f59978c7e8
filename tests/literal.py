"""The papers' equations, transcribed literally, in float64 and unoptimised."""

import numpy as np
from scipy.special import softmax
from scipy.stats import norm

from dfisher.maths.fisher.mixture import Gmm


def draw_gmm(rng, gaussians, dimensions):
    weights, shape = rng.dirichlet(np.full(gaussians, 5.0)), (gaussians, dimensions)
    return Gmm(weights, rng.normal(size=shape), rng.uniform(0.5, 2, shape))


def draw_points(rng, gmm, count):
    indices = rng.choice(len(gmm.weights), count, p=gmm.weights)
    return rng.normal(gmm.means[indices], np.sqrt(gmm.variances[indices])).astype(np.float32)


def compute_log_joint(gmm, x):
    densities = norm.logpdf(x[:, None], gmm.means, np.sqrt(gmm.variances))
    return np.log(gmm.weights) + densities.sum(axis=2)


def compute_gradients(gmm, x):
    """Equations 6 to 8, as (K, 2, D)."""
    result = np.zeros((len(gmm.weights), 2, gmm.means.shape[1]))
    if len(x):
        gamma = softmax(compute_log_joint(gmm, x), axis=1)
        for i, w in enumerate(gmm.weights):
            z = (x - gmm.means[i]) / np.sqrt(gmm.variances[i])
            result[i, 0] = gamma[:, i] @ z / (len(x) * np.sqrt(w))
            result[i, 1] = gamma[:, i] @ (z**2 - 1) / (len(x) * np.sqrt(2 * w))
    return result


def compute_fisher_vector(gmm, x, positions, grids, power=0.5, per_gaussian=0.0, l2=True):
    regions = []
    for rows, columns in grids:
        index = np.floor(positions[:, 1] * rows) * columns + np.floor(positions[:, 0] * columns)
        for region in range(rows * columns):
            vector = compute_gradients(gmm, x[index == region])
            vector = np.sign(vector) * np.abs(vector) ** power
            for block in vector:
                block /= np.linalg.norm(block) ** per_gaussian or 1
            regions.append(vector / ((l2 and np.linalg.norm(vector)) or 1))
    return np.array(regions)


def compute_sift(grey, top, left, patch):
    """One descriptor, from the angle and length of every pixel's gradient."""
    dy, dx = np.gradient(grey.astype(float))
    length, angle = np.hypot(dx, dy), np.arctan2(dy, dx) / (np.pi / 4)
    cell, histogram = patch // 4, np.zeros((4, 4, 8))
    ys, xs = np.indices(grey.shape)

    def compute_window(index):
        offsets = np.arange(1 - cell, cell) + (index - 1.5) * cell
        return np.exp(-0.5 * (offsets / (2 * cell)) ** 2).mean()

    for row, column, orientation in np.ndindex(histogram.shape):
        wy = np.maximum(1 - abs(ys - (top + cell // 2 + row * cell)) / cell, 0)
        wx = np.maximum(1 - abs(xs - (left + cell // 2 + column * cell)) / cell, 0)
        fraction = np.maximum(1 - abs((angle - orientation + 4) % 8 - 4), 0)
        weight = compute_window(row) * compute_window(column)
        histogram[row, column, orientation] = weight * (length * wy * wx * fraction).sum()
    clipped = np.minimum(histogram.ravel() / np.linalg.norm(histogram), 0.2)
    return clipped / np.linalg.norm(clipped)


def compute_cosine(a, b):
    a, b = np.ravel(a).astype(float), np.ravel(b).astype(float)
    return a @ b / np.linalg.norm(a) / np.linalg.norm(b)
