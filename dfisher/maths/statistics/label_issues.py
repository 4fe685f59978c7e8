"""Estimating the rate of wrong labels, and which they are, from out-of-fold scores.

The true class is latent: a softmax of the scores gives its probability. A fraction of the labels
are not that class but a guess, which may favour the classes that the image resembles. A
classifier's own errors are rare where it is confident, and guesses are not, so maximum likelihood
tells the two apart.
"""

from typing import NamedTuple

import numpy as np
import scipy
from scipy.special import expit, softmax

from dfisher.maths.statistics.fusion import fit_standardisation

NO_CLASS = -1

MAX_FITTED_SCORES, _MAX_FITTED_IMAGES = 2_000_000, 20_000
_BLOCK_ROWS = 4096
_EM_STEPS = 20
_SLOPE_FRACTION = 0.5  # of the slope that the clusters imply; real scores have heavier tails
_MIN_SLOPE = 1e-3
_MIN_LOGIT = -60  # Subnormal numbers are slow.
_PRIOR_SLOPE = 1.5  # of a multi-label class's curve, in deviations of a negative's score
_LOG_SLOPE_SPREAD = 0.3  # the standard deviation of the prior on the slope's logarithm
_MAX_GUESS_SKILL = 0.25  # Better guesses cannot be told from a weak classifier's errors.
_MIN_EVIDENCE = 2.0  # the log-likelihood that noise must gain, or else its rate is taken as zero
_MAX_PLAUSIBILITY = 0.75  # of a flagged label


class LabelIssues(NamedTuple):
    """The images whose labels are taken to be wrong, least plausible first."""

    image: np.ndarray

    given: np.ndarray
    """The class in question; NO_CLASS if a label is missing."""

    suggested: np.ndarray
    """The likeliest other class, or NO_CLASS."""

    plausibility: np.ndarray
    """The posterior probability that the label is right."""


def find_label_issues(
    scores: np.ndarray, targets: np.ndarray, *, single_label: bool
) -> LabelIssues:
    """Judge ``targets`` by out-of-fold ``scores``. Both are (images, classes), and scores finite.

    With single labels the classes compete. For images of none of them, that is one more class.
    Otherwise each class is judged alone, and an image by its least plausible label.
    """
    if not len(scores):
        return LabelIssues(*(np.empty(0, dtype) for dtype in (np.intp, np.intp, np.intp, float)))
    judge = _judge_exclusive if single_label else _judge_independent
    given, suggested, plausibility, guess_skill = judge(scores, targets)
    # The better the guesses, the more of them the model takes for the classifier's own errors.
    wrong_count = round(float(np.sum(1 - plausibility) * (1 + 2 * guess_skill)))
    flagged_count = min(wrong_count, np.count_nonzero(plausibility < _MAX_PLAUSIBILITY))
    flagged = np.argsort(plausibility, kind="stable")[:flagged_count]
    return LabelIssues(flagged, given[flagged], suggested[flagged], plausibility[flagged])


class _Judgement(NamedTuple):
    """The fields of :class:`LabelIssues` for every image, and the noise model's ``guess_skill``."""

    given: np.ndarray
    suggested: np.ndarray
    plausibility: np.ndarray
    guess_skill: float = 0.0


class _NoiseModel(NamedTuple):
    """P(label) = (1 − guess_rate) P(true class) + guess_rate P(guess)."""

    guess_rate: float
    guess_skill: float
    """The slope of the guesses' softmax, as a fraction of ``slope``. At 0 they ignore the image."""
    slope: float
    curvature: float
    """At 1 only high scores count, as where the classifier recognises only some of the images."""
    typical_top_score: float
    biases: np.ndarray
    log_frequencies: np.ndarray
    """Of the labels. They are the biases of the guesses."""

    def compute_probabilities(self, bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return P(true class) and P(guess), each (images, classes), from ``_compute_bases``."""
        slopes = np.array([self.slope, self.slope * self.curvature], bases.dtype)
        logits = np.tensordot(slopes, bases, 1)
        if self.guess_skill:
            guess = _compute_softmax(self.guess_skill * logits, self.log_frequencies)
        else:
            guess = np.tile(np.exp(self.log_frequencies), (len(logits), 1))
        return _compute_softmax(logits, self.biases), guess


def _compute_bases(features: np.ndarray, typical_top_score: float) -> np.ndarray:
    """Return the scores, and what turns them into a parabola that is flat below zero.

    Both are relative to their value at the image's top score, so that no logit is positive.
    """
    bases = np.stack([features, features.clip(0) ** 2 / typical_top_score - features])
    return bases - np.take_along_axis(bases, features.argmax(axis=1)[None, :, None], axis=2)


def _compute_softmax(logits: np.ndarray, biases: np.ndarray) -> np.ndarray:
    """Overwrite ``logits``, of which each row's largest is zero. This is the fit's inner loop."""
    logits += biases - biases.max()
    weights = np.exp(np.maximum(logits, _MIN_LOGIT, out=logits), out=logits)
    weights *= 1 / (weights @ np.ones_like(biases))[:, None]
    return weights


def _judge_exclusive(scores: np.ndarray, targets: np.ndarray) -> _Judgement:
    class_count = scores.shape[1]
    labels = np.where((targets > 0).any(axis=1), targets.argmax(axis=1), class_count)
    # The column for "no class" competes at the threshold of a one-vs-rest score.
    features = np.pad(scores, ((0, 0), (0, int((labels == class_count).any()))))
    features /= (features - features.mean(axis=0)).std() + 1e-12
    features -= features.mean(axis=0)
    step = 1 + max(scores.size // MAX_FITTED_SCORES, len(scores) // _MAX_FITTED_IMAGES)
    sample = slice(None, None, step)
    model = _fit_noise_model(features[sample], labels[sample])

    suggested, plausibility = np.empty(len(labels), np.intp), np.empty(len(labels))
    for start in range(0, len(labels), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        bases = _compute_bases(features[rows], model.typical_top_score)
        truth, guess = model.compute_probabilities(bases)
        own = np.arange(len(truth)), labels[rows]
        guessed, known = model.guess_rate * guess[own], (1 - model.guess_rate) * truth[own]
        # A guess may still be right.
        plausibility[rows] = 1 - (1 - truth[own]) * guessed / (guessed + known + 1e-30)
        truth[own] = -1
        suggested[rows] = truth.argmax(axis=1)
    plausibility[(targets > 0).sum(axis=1) > 1] = 1
    given, suggested = (np.where(c == class_count, NO_CLASS, c) for c in (labels, suggested))
    labelled = labels < class_count
    if class_count == 1 or labelled.all() or not labelled.any():
        return _Judgement(given, suggested, plausibility, model.guess_skill)
    # Beside many images of no class, any that is hard to recognise would seem to be one of them.
    among_classes = _judge_exclusive(scores[labelled], targets[labelled])
    _, suggested[labelled], plausibility[labelled], guess_skill = among_classes
    return _Judgement(given, suggested, plausibility, guess_skill)


def _fit_noise_model(features: np.ndarray, labels: np.ndarray) -> _NoiseModel:
    """Maximise the posterior. The rate is zero unless blind guesses explain the labels better."""
    class_count, own = features.shape[1], (np.arange(len(labels)), labels)
    counts = np.bincount(labels, minlength=class_count) + 1
    log_frequencies = np.log(counts / counts.sum()).astype(features.dtype)
    top_score = max(float(features.max(axis=1).mean()), 1)
    bases = _compute_bases(features, top_score)
    own_bases = bases[:, *own]
    expected_slope = max(_SLOPE_FRACTION * _estimate_cluster_slope(features), _MIN_SLOPE)

    def build_model(parameters: np.ndarray) -> _NoiseModel:
        rate, skill, slope, curvature = parameters[:4].tolist()
        biases = parameters[4:].astype(features.dtype)
        return _NoiseModel(rate, skill, slope, curvature, top_score, biases, log_frequencies)

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        rate, skill, slope, curvature, _, biases, _ = model = build_model(parameters)
        truth, guess = model.compute_probabilities(bases)
        likelihood = (1 - rate) * truth[own].astype(float) + rate * guess[own] + 1e-30
        guessed = rate * guess[own] / likelihood
        by_rate = np.sum((truth[own] - guess[own]) / likelihood)
        by_truth = (np.vecdot(truth, bases) - own_bases) @ (1 - guessed)
        by_guess = (np.vecdot(guess, bases) - own_bases) @ guessed
        by_logits = by_truth + skill * by_guess
        expected_counts = (1 - guessed).astype(truth.dtype) @ truth
        by_biases = expected_counts - np.bincount(labels, 1 - guessed, class_count)
        # A few labels cannot tell noise from a low slope, so the prior decides; many overrule it.
        shortfall = min(np.log(slope / expected_slope), 0) / _LOG_SLOPE_SPREAD
        penalty = (shortfall**2 + slope**2 / 100 + biases @ biases) / 2
        by_slope = by_logits @ (1, curvature) + shortfall / _LOG_SLOPE_SPREAD / slope + slope / 100
        by_skill, by_curvature = slope * by_guess @ (1, curvature), slope * by_logits[1]
        gradient = np.r_[by_rate, by_skill, by_slope, by_curvature, by_biases + biases]
        return penalty - np.log(likelihood).sum(), gradient

    def minimise(
        start: np.ndarray, max_rate: float, max_skill: float
    ) -> scipy.optimize.OptimizeResult:
        bounds = [(1e-3, max_rate), (0, max_skill), (_MIN_SLOPE, np.inf), (0, 1)]
        bounds += [(-np.inf, np.inf)] * class_count
        options = {"jac": True, "bounds": bounds, "options": {"maxiter": 60}}
        return scipy.optimize.minimize(compute_loss, start, **options)

    clean = minimise(np.r_[1e-3, 0, 1, 0, np.zeros(class_count)], 1e-3, 0)
    noisy = minimise(np.r_[0.1, clean.x[1:]], 0.999, 0)
    if clean.fun - noisy.fun < _MIN_EVIDENCE:
        return build_model(clean.x)._replace(guess_rate=0)
    return build_model(minimise(noisy.x, 0.999, _MAX_GUESS_SKILL).x)


def _estimate_cluster_slope(features: np.ndarray) -> float:
    """Return the softmax slope that the scores imply without labels, as a mixture of Gaussians.

    Where the classes form tight clusters, labels alone cannot tell noise from a low slope.
    """
    centred, class_count = features - features.mean(axis=1, keepdims=True), features.shape[1]
    square, slope = np.vecdot(centred, centred).mean(), 2.0
    for _ in range(_EM_STEPS * (class_count > 1)):
        top = np.vecdot(softmax(slope * centred, axis=1), centred).mean()
        separation = top * class_count / (class_count - 1)
        slope = separation * (class_count - 1) / max(square - separation * top, 1e-3)
    return slope


def _judge_independent(scores: np.ndarray, targets: np.ndarray) -> _Judgement:
    """Fit a logistic curve for each class, with shared rates of missing and spurious labels."""
    offset, scale = fit_standardisation(scores, targets)
    features = ((scores - offset) / scale).astype(np.float32)
    sample = slice(None, None, 1 + scores.size // MAX_FITTED_SCORES)
    x, y = features[sample], targets[sample]

    def compute_joint(
        parameters: np.ndarray, x: np.ndarray, y: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return P(positive), and the probabilities of the label together with each truth."""
        missing, spurious = parameters[:2]
        slope, intercept = parameters[2:].reshape(2, -1)
        prior = expit(slope * x + intercept)
        if_positive, if_negative = (
            np.where(y > 0, 1 - missing, missing),
            np.where(y > 0, spurious, 1 - spurious),
        )
        return prior, prior * if_positive + 1e-30, (1 - prior) * if_negative + 1e-30

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        prior, positive, negative = compute_joint(parameters, x, y)
        likelihood, known = positive + negative, y != 0
        residuals, by_rate = (prior - positive / likelihood) * known, y / likelihood
        shift = parameters - start
        shift[:2] = 0
        rates = np.sum(by_rate * prior), -np.sum(by_rate * (1 - prior))
        gradient = np.r_[rates, (residuals * x).sum(axis=0), residuals.sum(axis=0)] + shift / 4
        return shift @ shift / 8 - np.log(likelihood[known]).sum(), gradient

    class_count = scores.shape[1]
    # The prior's curves cross the classes' odds halfway to their mean positive score.
    positive_counts, negative_counts = (y > 0).sum(axis=0) + 1, (y < 0).sum(axis=0) + 1
    midpoints = (x * (y > 0)).sum(axis=0) / positive_counts / 2
    intercepts = np.log(positive_counts / negative_counts) - _PRIOR_SLOPE * midpoints
    start = np.r_[0.01, 0.001, np.full(class_count, _PRIOR_SLOPE), intercepts]
    clean, noisy = (
        scipy.optimize.minimize(
            compute_loss, start, jac=True, bounds=[rates] * 2 + [(None, None)] * 2 * class_count
        )
        for rates in ((1e-9, 1e-9), (1e-6, 0.5))
    )
    best = noisy if clean.fun - noisy.fun > _MIN_EVIDENCE else clean
    _, positive, negative = compute_joint(best.x, features, targets)
    right = np.select([targets > 0, targets < 0], [positive, negative], positive + negative) / (
        positive + negative
    )
    column, rows = right.argmin(axis=1), np.arange(len(scores))
    is_given = targets[rows, column] > 0
    return _Judgement(
        np.where(is_given, column, NO_CLASS),
        np.where(is_given, NO_CLASS, column),
        right[rows, column],
    )
