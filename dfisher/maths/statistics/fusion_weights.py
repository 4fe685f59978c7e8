"""Per-class fusion weights of the sources' scores.

Each class has a logistic regression on the sources' standardised scores. A few dozen positives
determine its weights poorly, so the classes are pooled as in a random-effects meta-analysis: a
source's weights are drawn from a normal distribution whose mean and spread are estimated from all
its classes. A source that is noise everywhere then gets a weight near zero, while one that
is excellent for some classes and useless for others keeps that difference.
"""

from typing import NamedTuple, Self

import numpy as np
lazy import scipy
lazy from scipy.special import expit

from dfisher.maths.statistics.fusion import normalise_weights

_RIDGE = 0.5  # keeps the weights finite where validation data is perfectly separable
_NEWTON_STEPS = 30
_POOLING_STEPS = 30
_MIN_SPREAD = 0.05  # in log-odds per standard deviation, as are the weights
_SAMPLED_SCORES = 400_000  # per source; bounds the cost of a fit, whatever the classes and images


class ValidationSample(NamedTuple):
    """The held-out images that each class's weights are fitted on."""

    scores: np.ndarray
    """(classes, sources, rows) float32, standardised; zero where a source lacks the class."""

    positive: np.ndarray
    """(classes, rows) bool."""

    mass: np.ndarray
    """(classes, rows) float32: how many images each row represents; zero for padding."""

    image: np.ndarray
    """(classes, rows): each row's image index."""

    covered: np.ndarray
    """(classes, sources) bool."""

    def select_sources(self, rows: list[int]) -> Self:
        """The same images, scored by some of the sources."""
        return self._replace(scores=self.scores[:, rows], covered=self.covered[:, rows])

    def select_images(self, keep: np.ndarray) -> Self:
        """Only the images where the (images,) mask is true."""
        return self._replace(mass=self.mass * keep[self.image])


def sample_validation_scores(
    scores: list[np.ndarray], targets: np.ndarray, rng: np.random.Generator
) -> ValidationSample:
    """Gather each source's standardised (images, classes) scores by class, sampling large sets.

    A sample favours the rows that decide a logistic fit, the positives and the negatives that some
    source scores highly, and weights each row by its inverse probability.
    """
    images, classes = targets.shape
    rows = min(images, max(_SAMPLED_SCORES // classes, 400))
    sample = ValidationSample(
        scores=np.zeros((classes, len(scores), rows), np.float32),
        positive=np.zeros((classes, rows), bool),
        mass=np.zeros((classes, rows), np.float32),
        image=np.zeros((classes, rows), np.intp),
        covered=np.array([~np.isnan(source[0]) for source in scores]).T,
    )
    for column in range(classes):
        values = np.nan_to_num(np.stack([source[:, column] for source in scores]))
        target = np.ascontiguousarray(targets[:, column])
        positives, negatives = np.flatnonzero(target > 0), np.flatnonzero(target < 0)
        hard = min(rows // 3, len(negatives))
        if hard:
            negatives = negatives[np.argpartition(-values.max(axis=0)[negatives], hard - 1)]
        strata = sorted([positives, negatives[:hard], negatives[hard:]], key=len)
        start = 0
        for index, stratum in enumerate(strata):  # Unused quota passes to the larger strata.
            count = min(len(stratum), (rows - start) // (len(strata) - index))
            indices, span = rng.choice(stratum, count, replace=False), slice(start, start + count)
            sample.scores[column, :, span] = values[:, indices]
            sample.positive[column, span] = target[indices] > 0
            sample.mass[column, span] = len(stratum) / max(count, 1)
            sample.image[column, span] = indices
            start += count
    return sample


def fit_weights(sample: ValidationSample, growth: np.ndarray | float = 1.0) -> np.ndarray:
    """Non-negative weights, (sources, classes), under which fused negatives have unit variance.

    A class without held-out positives gets the sources' pooled weights from other classes.

    ``growth``, (sources,), is for models that are refitted on that many times more images after
    validation. As with a prior, the other sources' weights fall in proportion to that factor.
    """
    estimate, _, precision = fit_logistic(sample)
    mean, spread = _pool_estimates(estimate, precision, sample.covered)
    information = np.matvec(precision, estimate) + mean / spread**2
    precision = precision + np.diag(spread**-2)

    weights = np.zeros_like(estimate)
    for column, covered in enumerate(sample.covered):
        if covered.any():
            root = np.linalg.cholesky(precision[column][np.ix_(covered, covered)])
            weights[column, covered] = scipy.optimize.nnls(
                root.T, np.linalg.solve(root, information[column, covered])
            )[0]
    is_zero = ~weights.any(axis=1)
    weights[is_zero] = sample.covered[is_zero]
    return _normalise_variance(normalise_weights((weights * growth).T).T, sample).T


def fit_logistic(sample: ValidationSample) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit all classes' regressions together, by damped Newton steps.

    Returns the weights, (classes, sources); the intercepts, (classes,); and the weights' precision
    with the intercept integrated out, (classes, sources, sources). All are zero for a class that
    lacks positives or negatives.
    """
    classes, sources, rows = sample.scores.shape
    x = np.concatenate([sample.scores, np.ones((classes, 1, rows), np.float32)], axis=1)
    positives = (sample.mass * sample.positive).sum(axis=1)
    negatives = (sample.mass * ~sample.positive).sum(axis=1)
    has_both = (positives > 0) & (negatives > 0)
    mass = sample.mass * has_both[:, None]
    sign = np.where(sample.positive, np.float32(1), np.float32(-1))
    ridge = np.array([_RIDGE] * sources + [1e-3])

    def compute_loss(theta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        likelihood = expit(sign * (theta[:, None].astype(np.float32) @ x)[:, 0])
        log_likelihood = (mass * np.log(likelihood + 1e-30)).sum(1, dtype=float)
        return likelihood, theta**2 @ ridge / 2 - log_likelihood

    theta = np.zeros((classes, sources + 1))
    theta[has_both, -1] = np.log(positives[has_both] / negatives[has_both])
    likelihood, loss = compute_loss(theta)
    length = np.ones(classes)
    for _ in range(_NEWTON_STEPS):
        descent = np.matvec(x, mass * sign * (1 - likelihood)) - ridge * theta
        hessian = (x * (mass * likelihood * (1 - likelihood))[:, None]) @ x.mT + np.diag(ridge)
        step = np.linalg.solve(hessian, descent[..., None])[..., 0]
        if (step * descent).sum(axis=1).max() < 0.01:  # within a tenth of a standard error
            break
        trial = theta + length[:, None] * step
        trial_likelihood, trial_loss = compute_loss(trial)
        better = trial_loss <= loss + 1e-3
        theta[better], likelihood[better] = trial[better], trial_likelihood[better]
        loss[better] = trial_loss[better]
        length = np.where(better, np.minimum(2 * length, 1), length / 4)

    block, cross = hessian[:, :-1, :-1], hessian[:, :-1, -1:]
    known = sample.covered & has_both[:, None]
    schur = block - cross @ cross.mT / hessian[:, -1:, -1:]
    precision = schur * known[:, None] * known[..., None]
    return theta[:, :-1], theta[:, -1], precision


def _pool_estimates(
    estimate: np.ndarray, precision: np.ndarray, covered: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean and spread of each source's weight over the classes, each (sources,), by EM."""
    known = covered & (np.diagonal(precision, axis1=1, axis2=2) > 0)
    count = np.maximum(known.sum(axis=0), 1)
    mean = (estimate * known).sum(axis=0) / count
    spread = np.full(len(mean), 0.5)
    evidence = np.matvec(precision, estimate)
    for _ in range(_POOLING_STEPS):
        covariance = np.linalg.inv(precision + np.diag(spread**-2))
        weights = np.matvec(covariance, evidence + mean / spread**2)
        mean = np.maximum((weights * known).sum(axis=0) / count, 0)
        scatter = (weights - mean) ** 2 + np.diagonal(covariance, axis1=1, axis2=2)
        spread = np.maximum(np.sqrt((scatter * known).sum(axis=0) / count), _MIN_SPREAD)
    return mean, spread


def _normalise_variance(weights: np.ndarray, sample: ValidationSample) -> np.ndarray:
    """Undo the shrinkage of averaging, so that classes with more sources stay comparable."""
    mass = (sample.mass * ~sample.positive)[:, None]
    total = np.maximum(mass.sum(axis=2, keepdims=True), 1)
    centred = sample.scores - (sample.scores * mass).sum(axis=2, keepdims=True) / total
    covariance = ((centred * mass) @ centred.mT).astype(float) + 1e-6
    deviation = np.sqrt(np.diagonal(covariance, axis1=1, axis2=2))
    correlation = np.clip(covariance / deviation[:, None] / deviation[..., None], 0, 1)
    variance = (weights * np.matvec(correlation, weights)).sum(axis=1, keepdims=True)
    return weights / np.sqrt(np.where(variance > 0, variance, 1))
