"""From scores to decisions: per-class offsets, probabilities and thresholds.

``scores`` is (images, classes) and finite, and ``targets`` is int8: +1, −1, or 0 to ignore.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
lazy import scipy
lazy from scipy.special import expit, log_softmax, softmax

from dfisher.maths.statistics.fusion import fit_standardisation
from dfisher.maths.statistics.fusion_weights import fit_logistic, sample_validation_scores

_MAX_SCORES = 2_000_000  # A fit samples the images beyond this.
# The standard deviations of the priors. Offsets are in deviations of a negative's score.
_OFFSET_SPREAD = 0.5
_RARITY_SPREAD = 2.0
_LOG_SLOPE_SPREAD = 1.0
_POWER_SPREAD = 0.3


@dataclass(frozen=True, eq=False)
class Calibration:
    """A probability for each class, from ``slope * score + intercept``."""

    slope: np.ndarray
    intercept: np.ndarray
    thresholds: np.ndarray | None = None
    """For independent classes: the probability from which each is predicted."""
    sharpness: np.ndarray | None = None
    """For exclusive classes: the two parameters of each image's softmax temperature."""

    @classmethod
    def fit(cls, scores: np.ndarray, targets: np.ndarray, *, single_label: bool) -> Self:
        """Fit on images that the model was not trained on."""
        offset, scale = fit_standardisation(scores, targets)
        if single_label:  # One transform for all classes keeps their order.
            rows, labels = _sample_labelled(targets)
            centre, spread, ones = np.median(offset), np.median(scale), np.ones(len(scale))
            sharpness = _fit_sharpness((scores[rows] - centre) / spread, labels)
            return cls(ones / spread, -ones * centre / spread, sharpness=sharpness)
        standard = ((scores - offset) / scale).astype(np.float32)
        sample = sample_validation_scores([standard], targets, np.random.default_rng(0))
        slopes, intercept, _ = fit_logistic(sample)
        slope = slopes[:, 0]
        if not (fitted := slope > 0).all():  # These have too few positives, and take the median.
            slope[~fitted] = np.median(slope[fitted]) if fitted.any() else 1
            intercept[~fitted] = np.median(intercept[fitted]) if fitted.any() else -2
        thresholds = _choose_thresholds(expit(standard * slope + intercept))
        return cls(slope / scale, intercept - slope * offset / scale, thresholds)

    def compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        logits = (scores * self.slope + self.intercept).astype(np.float32)
        if self.sharpness is None:
            return expit(logits)
        return softmax(_sharpen_logits(logits, self.sharpness), axis=1)

    def to_json(self) -> dict[str, Any]:
        return {name: None if each is None else each.tolist() for name, each in vars(self).items()}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        arrays = {name: np.array(each, float) for name, each in saved.items() if each is not None}
        return cls(**arrays)


def is_single_label(targets: np.ndarray) -> bool:
    """Whether no image has two classes, and none is ignored."""
    return bool(targets.all() and ((targets > 0).sum(axis=1) <= 1).all())


def fit_class_offsets(
    scores: np.ndarray, targets: np.ndarray, training_counts: np.ndarray, *, per_class: bool
) -> np.ndarray:
    """Return what to add to each class's score to maximise the mean per-class accuracy.

    A class with few training images scores low, so one shared parameter raises classes by their
    rarity. With ``per_class``, for images of another domain, each also gets an offset of its own.
    """
    rows, labels = _sample_labelled(targets)
    centre, scale = fit_standardisation(scores, targets)
    centre, spread = centre * per_class, np.median(scale)
    rarity = np.log(training_counts).mean() - np.log(training_counts)
    basis = np.vstack(
        [
            _RARITY_SPREAD * rarity,
            *(_OFFSET_SPREAD * np.eye(len(rarity)))[: len(rarity) * per_class],
        ]
    )
    # Classes count equally, and all together as much as a balanced sample of equal precision.
    weights = 1 / np.bincount(labels)[labels]
    weights *= weights.sum() / max(weights @ weights, 1e-12)
    offsets = _fit_offsets((scores[rows] - centre) / spread, labels, weights, basis)
    return offsets * spread - centre


def _sample_labelled(targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    rows = np.flatnonzero((targets > 0).any(axis=1))[:: 1 + targets.size // _MAX_SCORES]
    return rows, targets[rows].argmax(axis=1)


def _sharpen_logits(standard: np.ndarray, sharpness: np.ndarray) -> np.ndarray:
    """Scale each row by a power of its top score.

    One temperature is overconfident where the top score is high, and underconfident elsewhere.
    """
    top = np.log1p(standard.max(axis=1, keepdims=True).clip(0))
    return standard * np.exp(sharpness[0] + sharpness[1] * top).astype(standard.dtype)


def _fit_sharpness(standard: np.ndarray, labels: np.ndarray) -> np.ndarray:
    prior_mean = np.array([np.log(2), 0])
    prior_spread = np.array([_LOG_SLOPE_SPREAD, _POWER_SPREAD])

    def compute_loss(sharpness: np.ndarray) -> float:
        log_probabilities = log_softmax(_sharpen_logits(standard.astype(float), sharpness), axis=1)
        penalty = np.sum(((sharpness - prior_mean) / prior_spread) ** 2) / 2
        return penalty - log_probabilities[np.arange(len(labels)), labels].sum()

    return scipy.optimize.minimize(compute_loss, prior_mean, bounds=[(-8, 4), (-1, 1)]).x


def _fit_offsets(
    scores: np.ndarray, labels: np.ndarray, weights: np.ndarray, basis: np.ndarray
) -> np.ndarray:
    """Fit ``softmax(slope * (scores + theta @ basis))``, with a unit normal prior on theta.

    Returns the offsets ``theta @ basis``.
    """
    indices = np.arange(len(labels))

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        slope = 2 * np.exp(parameters[0] * _LOG_SLOPE_SPREAD)
        logits = slope * (scores + parameters[1:] @ basis)
        log_probabilities = log_softmax(logits, axis=1)
        residuals = np.exp(log_probabilities) * weights[:, None]
        residuals[indices, labels] -= weights
        by_slope = np.vdot(residuals, logits) * _LOG_SLOPE_SPREAD
        loss = parameters @ parameters / 2 - weights @ log_probabilities[indices, labels]
        return loss, np.append(by_slope, slope * basis @ residuals.sum(axis=0)) + parameters

    bounds = [(-8, 4)] + [(None, None)] * len(basis)
    found = scipy.optimize.minimize(compute_loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    return found[1:] @ basis


def _choose_thresholds(probabilities: np.ndarray) -> np.ndarray:
    """Return half of each class's best expected F1, which is the threshold that attains it."""
    hits = np.sort(probabilities, axis=0)[::-1].cumsum(axis=0)
    predicted_counts = np.arange(1, len(hits) + 1)[:, None]
    return (hits / (predicted_counts + hits[-1])).max(axis=0)
