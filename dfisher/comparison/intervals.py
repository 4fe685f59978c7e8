"""Confidence intervals: a paired bootstrap over test images, widened by any repeats over seeds.

A plain bootstrap is overconfident in three ways, each corrected here: it counts copies of one
image as independent, it sees no variance in a class of one image or a perfect result, and it
ignores that AP is biased in small samples.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy import sparse
from scipy.special import betaincinv, ndtr, ndtri, stdtrit

from dfisher.comparison.findings import Difference, Estimate, PairwiseDifference
from dfisher.maths.statistics.metrics import (
    RECALL_STEPS,
    interpolate_precision,
    resample_average_precision,
    resample_class_accuracy,
)

LEVEL = 0.95
MARGINAL_MULTIPLIER = float(ndtri((1 + LEVEL) / 2))
_RESAMPLES = (200, 1000)
_MAX_OPERATIONS = 10**9  # scores times resamples: larger tables get fewer resamples


class Bootstrap(NamedTuple):
    """Resamples of a test set, shared by every measure so that differences are paired."""

    counts: np.ndarray
    """(images, 1 + resamples): how often each image is drawn. Column 0 is the test set itself."""

    class_sizes: np.ndarray
    """(classes,): the effective number of independent positives."""


class Measure(NamedTuple):
    """A per-class metric in percent, NaN for missing classes, with its replicates."""

    value: np.ndarray
    """(classes,)."""

    resampled: np.ndarray
    """(classes, resamples)."""

    repeated: np.ndarray
    """(classes, repeats), over further training seeds."""

    class_sizes: np.ndarray

    bias: np.ndarray
    """(2, classes): how far the value may lie above, and below, that of a much larger test set."""

    @classmethod
    def from_fractions(cls, fractions: np.ndarray, bootstrap: Bootstrap) -> Self:
        """Build from a metric under ``bootstrap.counts``, (classes, 1 + resamples)."""
        value, resampled = 100 * fractions[:, :1], 100 * fractions[:, 1:]
        # A draw may miss all of a rare class's positives; means must stay over the same classes.
        resampled = np.where(np.isnan(resampled), value, resampled)
        repeated, bias = np.empty((len(value), 0)), np.zeros((2, len(value)))
        return cls(value[:, 0], resampled, repeated, bootstrap.class_sizes, bias)

    @property
    def known(self) -> np.ndarray:
        """(classes,) bool."""
        return ~np.isnan(self.value)

    def append_repeat(self, fractions: np.ndarray) -> Self:
        """Append the same metric from another seed, (classes,)."""
        percentages = np.where(np.isnan(fractions), self.value, 100 * fractions)
        return self._replace(repeated=np.column_stack([self.repeated, percentages]))

    def subtract(self, other: Measure) -> Measure:
        """Return the paired difference, known where both are."""
        value, resampled, repeated = map(np.subtract, self[:3], other[:3], strict=True)
        return Measure(value, resampled, repeated, self.class_sizes, self.bias - other.bias)


def draw_bootstrap(targets: np.ndarray, seed: int, groups: np.ndarray | None = None) -> Bootstrap:
    """Resample the images of ``targets``. Those with equal ``groups`` are drawn together."""
    images = np.arange(len(targets))
    _, group_of = np.unique(images if groups is None else groups, return_inverse=True)
    group_count, rng = int(group_of.max()) + 1, np.random.default_rng(seed)
    resample_count = int(np.clip(_MAX_OPERATIONS // targets.size, *_RESAMPLES))
    counts = np.ones((1 + resample_count, group_count), np.uint8)
    for resample in counts[1:]:
        resample[:] = np.bincount(
            rng.integers(group_count, size=group_count), minlength=group_count
        )
    # Kish's effective sample size, with each group weighted by its number of positives.
    membership = sparse.csr_array((np.ones(len(images)), (group_of, images)))
    positives = membership @ sparse.csr_array(targets > 0)
    sizes = positives.sum(axis=0) ** 2 / np.maximum((positives**2).sum(axis=0), 1)
    return Bootstrap(np.ascontiguousarray(counts.T)[group_of], sizes)


def measure_ap(scores: np.ndarray, targets: np.ndarray, bootstrap: Bootstrap) -> Measure:
    fractions = resample_average_precision(scores, targets, bootstrap.counts)
    measure = Measure.from_fractions(fractions, bootstrap)
    # Two of AP's 11 points depend on extreme images, which no resample can invent. With more
    # images, the precision at full recall can fall to the prevalence, and at zero recall rise to 1.
    first, last = interpolate_precision(scores, targets, np.array([0, 1])).T
    prevalence = (targets > 0).sum(axis=0) / np.maximum((targets != 0).sum(axis=0), 1)
    bias = np.array([last - prevalence, 1 - first]) * 100 / (RECALL_STEPS + 1)
    # The bootstrap sees about half of the remaining bias, because redrawn images tie.
    bias[0] += 2 * (measure.resampled.mean(axis=1) - measure.value)
    return measure._replace(bias=bias)


def measure_accuracy(scores: np.ndarray, targets: np.ndarray, bootstrap: Bootstrap) -> Measure:
    fractions = resample_class_accuracy(scores, targets, bootstrap.counts)
    return Measure.from_fractions(fractions, bootstrap)


def estimate_mean(measure: Measure, classes: np.ndarray) -> Estimate | None:
    """Return the mean over the mask ``classes``; None if it is empty or the measure lacks any.

    The interval is Clopper and Pearson's, for the binomial sample that has the same standard error.
    """
    if not classes.any() or not measure.known[classes].all():
        return None
    value, error, half_width = _compute_interval(measure, classes, MARGINAL_MULTIPLIER)
    image_count, fraction = _count_images(measure, classes), min(value / 100, 1)
    smoothed = (fraction * image_count + 1) / (image_count + 2)
    trials = smoothed * (1 - smoothed) / (half_width / MARGINAL_MULTIPLIER / 100) ** 2
    hits, misses, tail = fraction * trials, (1 - fraction) * trials, (1 - LEVEL) / 2
    low = 100 * betaincinv(hits, misses + 1, tail) if hits else 0
    high = 100 * betaincinv(hits + 1, misses, 1 - tail) if misses else 100
    above, below = measure.bias[:, classes].mean(axis=1).clip(0)
    return Estimate(value=value, low=max(low - above, 0), high=min(high + below, 100), error=error)


def estimate_difference(first: Measure, second: Measure, multiplier: float) -> Difference | None:
    """Return the difference of means over the shared classes; None if there are none."""
    paired = first.subtract(second)
    if not paired.known.any():
        return None
    value, error, half_width = _compute_interval(paired, paired.known, multiplier)
    # Where the two biases differ, part of the difference vanishes on a much larger test set.
    above, below = paired.bias[:, paired.known].mean(axis=1)
    return Difference(
        value=value,
        low=value - half_width + min(below - above, 0),
        high=value + half_width + max(below - above, 0),
        error=error,
        classes=paired.known.sum(),
    )


def compare_pairs(singles: dict[str, Measure], multiplier: float) -> tuple[PairwiseDifference, ...]:
    """Return the difference of every pair of sources that has a class in common."""
    pairs = []
    for pair in combinations(singles, 2):
        for winner, loser in (pair, pair[::-1]):
            lead = estimate_difference(singles[winner], singles[loser], multiplier)
            if lead and lead.value >= 0:
                pairs.append(PairwiseDifference(winner=winner, loser=loser, lead=lead))
                break
    return tuple(pairs)


def compute_joint_multiplier(measures: Sequence[Measure]) -> float:
    """Return the multiple of the standard error that makes all pairwise intervals simultaneous.

    This is the bootstrap's quantile of the largest studentised deviation among the pairs. Whichever
    pair the results then draw attention to, such as the winner and a baseline, is covered.
    """
    largest = np.zeros(measures[0].resampled.shape[1])
    for first, second in combinations(measures, 2):
        both = first.known & second.known
        if both.any():
            deltas = both @ np.nan_to_num(first.resampled - second.resampled) / both.sum()
            if deltas.std() > 1e-9:
                largest = np.maximum(largest, np.abs(deltas - deltas.mean()) / deltas.std())
    return max(float(np.quantile(largest, LEVEL)), MARGINAL_MULTIPLIER)


def _count_images(measure: Measure, classes: np.ndarray) -> float:
    """Return the size of the balanced test set on which the mean would be as precise."""
    return float(classes.sum() ** 2 / np.sum(1 / measure.class_sizes[classes]))


def _compute_interval(
    measure: Measure, classes: np.ndarray, multiplier: float
) -> tuple[float, float, float]:
    """Return the mean over ``classes``, its standard error, and its interval's half-width."""
    value, image_count = float(measure.value[classes].mean()), _count_images(measure, classes)
    variance = measure.resampled[classes].mean(axis=0).var(ddof=1)
    # Resampling n images recovers (n − 1)/n of their variance. The rest is estimated from all.
    image_variance = variance * image_count + measure.value[classes].var()
    variance += image_variance * np.sum(measure.class_sizes[classes] ** -2) / classes.sum() ** 2
    variance += (100 / image_count) ** 2  # The next image might have been the first to differ.
    seeds = [value, *measure.repeated[classes].mean(axis=0)]
    if len(seeds) > 1 and (between := np.var(seeds, ddof=1)) > 0:
        # A few seeds estimate their variance poorly: use Student's t (Welch-Satterthwaite).
        variance += between
        multiplier = stdtrit((len(seeds) - 1) * (variance / between) ** 2, ndtr(multiplier))
    error = float(np.sqrt(variance))
    return value, error, float(multiplier) * error
