"""VOC07's average precision and per-class accuracy, as measured and under resampling.

Throughout, ``scores`` is (images, classes), with NaN columns for classes that a model lacks, and
``targets`` is int8 of the same shape: +1 positive, -1 negative, 0 ignored. ``counts`` is
(images, resamples) uint8: how many times each resample draws each image. Results are fractions,
and NaN for a class with no scores or no positives. A class with no negatives has no AP either.
"""

import numpy as np
lazy from scipy import sparse
lazy from scipy.special import softmax

from dfisher.maths.simd.jit import inline, kernel

RECALL_STEPS = 10


def compute_average_precision(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """VOC07's AP, (classes,): the mean best precision at recalls of at least 0, 0.1, ..., 1.

    Images with equal scores are retrieved together, so their order never matters.
    """
    return resample_average_precision(scores, targets, _build_unit_counts(targets))[:, 0]


def compute_class_accuracy(scores: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """The fraction of each class's images that score highest for it, (classes,).

    Classes that tie for the top score share the credit.
    """
    return resample_class_accuracy(scores, targets, _build_unit_counts(targets))[:, 0]


def resample_average_precision(
    scores: np.ndarray, targets: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """The AP in each resample, (classes, resamples). Each class is sorted once."""
    result = np.full((targets.shape[1], counts.shape[1]), np.nan)
    for column in range(targets.shape[1]):
        ranking, depths, recalled = _rank_images(scores[:, column], targets[:, column])
        if len(depths) and len(ranking) > recalled[-1]:
            hits = ranking[targets[ranking, column] > 0]
            _integrate_precision(ranking, hits, depths, recalled, counts, result[column])
    return result


def resample_class_accuracy(
    scores: np.ndarray, targets: np.ndarray, counts: np.ndarray
) -> np.ndarray:
    """`compute_class_accuracy` in each resample, (classes, resamples)."""
    result = np.full((targets.shape[1], counts.shape[1]), np.nan)
    top = scores == np.fmax.reduce(scores, axis=1, keepdims=True, initial=-np.inf)
    credit = 1 / np.maximum(top.sum(axis=1), 1)
    for column in np.flatnonzero(~np.isnan(scores).all(axis=0)):
        members = np.flatnonzero(targets[:, column] > 0)
        drawn = counts[members]
        total = drawn.sum(axis=0)
        correct = (top[members, column] * credit[members]) @ drawn
        np.divide(correct, total, out=result[column], where=total > 0)
    return result


def resample_smooth_accuracy(
    scores: np.ndarray, targets: np.ndarray, counts: np.ndarray, temperature: float
) -> np.ndarray:
    """Each class's expected accuracy if Gumbel noise is added to the scores, (classes, resamples).

    That is the mean softmax probability of the true class. The noise's scale is ``temperature``
    times the scores' spread within an image, so as it falls to zero this becomes plain accuracy.
    """
    spread = max(float(np.sqrt(scores.var(axis=1).mean())), 1e-3)
    credit = softmax(scores / (temperature * spread), axis=1)
    members = sparse.csr_array(targets.T > 0).astype(np.float32)
    hits, totals = members.multiply(credit.T) @ counts, members @ counts
    return np.divide(hits, totals, out=np.full(totals.shape, np.nan), where=totals > 0)


def interpolate_precision(
    scores: np.ndarray, targets: np.ndarray, recalls: np.ndarray
) -> np.ndarray:
    """The best precision at or beyond each recall, (classes, recalls). AP samples this curve."""
    result = np.full((targets.shape[1], len(recalls)), np.nan)
    for column in range(targets.shape[1]):
        _, depths, recalled = _rank_images(scores[:, column], targets[:, column])
        if len(depths):
            best = np.maximum.accumulate((recalled / depths)[::-1])[::-1]
            result[column] = best[np.searchsorted(recalled, recalls * recalled[-1] - 1e-9)]
    return result


def _build_unit_counts(targets: np.ndarray) -> np.ndarray:
    return np.ones((len(targets), 1), np.uint8)


def _rank_images(
    scores: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rank one class's images, best first.

    Returns the ranking, and for each threshold that admits a new positive, how many images and
    how many positives it admits. Precision peaks at these thresholds alone.
    """
    scores, targets = np.ascontiguousarray(scores), np.ascontiguousarray(targets)
    labelled = np.flatnonzero((targets != 0) & ~np.isnan(scores))
    ranking = labelled[np.argsort(-scores[labelled])]
    ascending = -scores[ranking]
    thresholds, hits = np.unique(ascending[targets[ranking] > 0], return_counts=True)
    return ranking, np.searchsorted(ascending, thresholds, side="right"), np.cumsum(hits)


@kernel
def _integrate_precision(
    ranking: np.ndarray,
    hits: np.ndarray,
    depths: np.ndarray,
    recalled: np.ndarray,
    counts: np.ndarray,
    result: np.ndarray,
) -> None:
    """Raise the threshold step by step, in all resamples at once, summing precision on the way."""
    resamples = counts.shape[1]
    images = np.zeros(resamples, np.int32)
    positives = np.zeros(resamples, np.int32)
    _add_counts(images, counts, ranking, 0, depths[-1], 1)
    _add_counts(positives, counts, hits, 0, recalled[-1], 1)

    steps_per_hit = np.zeros(resamples)
    level = np.zeros(resamples)  # the highest recall step that the threshold still reaches
    best = np.zeros(resamples)
    for b in range(resamples):
        if positives[b]:
            steps_per_hit[b] = RECALL_STEPS / positives[b]
            level[b] = RECALL_STEPS
            result[b] = 0.0

    for step in range(len(depths) - 1, -1, -1):
        for b in range(resamples):
            best[b] = max(best[b], positives[b] / max(images[b], 1))
        _add_counts(images, counts, ranking, depths[step - 1] if step else 0, depths[step], -1)
        _add_counts(positives, counts, hits, recalled[step - 1] if step else 0, recalled[step], -1)
        for b in range(resamples):
            # Half a step's worth of one hit absorbs rounding: a recall of exactly 0.3 reaches 0.3.
            reached = np.floor((positives[b] + 0.5 / RECALL_STEPS) * steps_per_hit[b])
            result[b] += (level[b] - reached) * best[b]
            level[b] = reached

    for b in range(resamples):
        result[b] = (result[b] + best[b]) / (RECALL_STEPS + 1)


@inline
def _add_counts(
    totals: np.ndarray, counts: np.ndarray, rows: np.ndarray, start: int, stop: int, sign: int
) -> None:
    """Add (or subtract) the draws of ``rows[start:stop]``."""
    for index in range(start, stop):
        row = rows[index]
        for b in range(len(totals)):
            totals[b] += sign * counts[row, b]
