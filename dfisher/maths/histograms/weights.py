"""Learn each class's channel and level weights on validation images (section 6.1).

A search would fit many SVMs for each class, and evaluate them on that class's few validation
images. Here cross-validation uses every image, and the objective is differentiable:

1. A least-squares SVM approximates the hinge: one factorisation fits every class, and gives the
   slope of every validation score along the logarithm of every weight.
2. The log weights then minimise a one-vs-rest logistic loss of those linearised scores.
   They are a term shared by all classes plus a per-class term, which has a narrower prior
   because it is estimated from less data.
"""

import numpy as np
lazy import scipy
lazy from scipy.linalg import cho_factor, cho_solve
lazy from scipy.special import expit

from dfisher.maths.histograms.kernel import UNIT, Kernel, compute_level_weights

_FOLDS = 4
_RIDGE = 0.02
_SHARED, _PER_CLASS = 0.2, 0.15  # the prior deviations of the two parts of a log weight
_TRUST_RADIUS = 1.5  # the largest change of a log weight for which the linearisation holds


def build_uniform_kernel(distances: np.ndarray) -> Kernel:
    """Equal channels and the standard level weights, scaled for the training ``distances``."""
    _, channels, levels, _ = distances.shape
    means = _compute_means(distances)
    return Kernel.from_weights(np.ones(channels), compute_level_weights(levels), means)


def learn_kernels(distances: np.ndarray, signs: np.ndarray) -> list[Kernel]:
    """One kernel for each class.

    ``distances`` (N, channels, levels, N) are between distinct images. ``signs`` (N, classes) are
    1 for a positive, -1 for a negative and 0 for an image that the class ignores.
    """
    uniform, means = build_uniform_kernel(distances), _compute_means(distances)
    if len(distances) < 2 * _FOLDS:
        return [uniform] * signs.shape[1]
    scores, slopes = _cross_validate(distances, signs > 0, uniform, means)
    steps = np.exp(np.clip(_optimise_steps(scores, slopes, signs), -_TRUST_RADIUS, _TRUST_RADIUS))
    steps = steps.reshape(signs.shape[1], len(uniform.channels), -1)
    channels, levels = uniform
    return [Kernel.from_weights(channels * s[:, 0], levels * s[:, 1:], means) for s in steps]


def _compute_means(distances: np.ndarray) -> np.ndarray:
    return distances[:: max(1, len(distances) // 256)].mean(axis=(0, 3)) * UNIT


def _cross_validate(
    distances: np.ndarray, positives: np.ndarray, kernel: Kernel, means: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Out-of-fold scores (classes, N), and their slopes (classes, N, channels × (1 + levels))."""
    count, classes = positives.shape
    gram = kernel(distances, np.arange(count)) + 1  # The constant models the bias.
    # Round-robin assignment in class order stratifies the folds.
    folds = np.argsort(np.argsort(positives.argmax(axis=1), kind="stable")) % _FOLDS
    fits = [folds != fold for fold in range(_FOLDS)]
    factors, duals = [], np.zeros((count, _FOLDS, classes), np.float32)
    for fold, fit in enumerate(fits):
        system = gram[np.ix_(fit, fit)] + _RIDGE * np.eye(fit.sum(), dtype=np.float32)
        factors.append(cho_factor(system, check_finite=False))
        duals[fit, fold] = cho_solve(factors[-1], positives[fit].astype(np.float32))

    moved = _multiply_kernel_slopes(duals.reshape(count, -1), distances, kernel, means)
    moved = moved.reshape(count, -1, _FOLDS, classes)
    scores = np.empty((count, classes), np.float32)
    slopes = np.empty((count, moved.shape[1], classes), np.float32)
    for fold, (fit, factor) in enumerate(zip(fits, factors, strict=True)):
        # The score k·A⁻¹y moves by dk·α - k·A⁻¹ dK α.
        scores[~fit] = gram[~fit] @ duals[:, fold]
        smoother = cho_solve(factor, gram[np.ix_(fit, ~fit)], check_finite=False)
        slopes[~fit] = moved[~fit, :, fold] - np.tensordot(smoother, moved[fit, :, fold], (0, 0))
    return scores.T, np.ascontiguousarray(slopes.transpose(2, 0, 1))


def _multiply_kernel_slopes(
    duals: np.ndarray, distances: np.ndarray, kernel: Kernel, means: np.ndarray
) -> np.ndarray:
    """dK @ ``duals`` for each log weight: (N, channels, 1 + levels, columns of duals)."""
    count, channels, levels, _ = distances.shape
    products = np.empty((count, channels, 1 + levels, duals.shape[1]), np.float32)
    for start in range(0, count, 32):
        rows = distances[start : start + 32]
        terms = kernel.compute_terms(rows)[:, :, None]
        stacked = np.concatenate([terms, terms * rows], axis=2)
        product = stacked.reshape(-1, count) @ duals
        products[start : start + 32] = product.reshape(len(rows), channels, 1 + levels, -1)
    by_channel, by_level = products[:, :, :1], products[:, :, 1:]
    by_level *= -UNIT * kernel.levels[..., None]
    # Kernel.from_weights normalises, so raising one weight lowers the others.
    by_level -= by_level.sum(axis=2, keepdims=True) * (kernel.levels * means)[..., None]
    by_channel -= by_channel.sum(axis=1, keepdims=True) * kernel.channels[:, None, None]
    return products


def _optimise_steps(scores: np.ndarray, slopes: np.ndarray, signs: np.ndarray) -> np.ndarray:
    """The changes (classes, weights) of the log weights that are most probable after validation."""
    classes, _, size = slopes.shape
    signs = signs.T.astype(np.float32)

    def get_steps(parameters: np.ndarray) -> np.ndarray:
        parts = parameters[2:].reshape(1 + classes, size)
        return (_SHARED * parts[0] + _PER_CLASS * parts[1:]).astype(np.float32)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        gain, offset = parameters[:2]
        moved = scores + (slopes @ get_steps(parameters)[..., None])[..., 0]
        margins = signs * (gain * moved + offset)
        derivatives = -signs * expit(-margins)
        projected = gain * (derivatives.astype(np.float32)[:, None] @ slopes)[:, 0]
        prior = parameters[2:]
        by_weight = np.append(_SHARED * projected.sum(axis=0), _PER_CLASS * projected) + prior
        gradient = np.append([(derivatives * moved).sum(), derivatives.sum()], by_weight)
        return np.logaddexp(0, -margins).sum() + prior @ prior / 2, gradient

    start = np.append([10.0, -5.0], np.zeros((1 + classes) * size))
    options = {"jac": True, "method": "L-BFGS-B", "options": {"maxiter": 60}}
    return get_steps(scipy.optimize.minimize(compute_loss, start, **options).x)
