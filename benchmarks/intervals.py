"""How often the 95% intervals cover the truth, on simulated test sets.

python benchmarks/intervals.py [TRIALS]
"""

import sys
from itertools import product

import numpy as np

from dfisher.comparison import intervals
from dfisher.maths.statistics.metrics import compute_average_precision, compute_class_accuracy

METRICS = {
    "mAP": (intervals.measure_ap, compute_average_precision),
    "accuracy": (intervals.measure_accuracy, compute_class_accuracy),
}


def draw_test_set(rng, image_count, class_count, separation, copy_count=1):
    """Return the targets, two correlated models' scores, and the duplicate groups."""
    labels = np.r_[:class_count, rng.integers(class_count, size=image_count - class_count)]
    positive = labels[:, None] == np.arange(class_count)
    signal = positive * separation * np.linspace(0.7, 1.3, class_count)
    shared, own = rng.normal(size=(2, *positive.shape))
    scores = np.float32([signal + shared, 0.85 * signal + 0.8 * shared + 0.6 * own])
    groups = np.arange(image_count).repeat(copy_count)
    return np.where(positive, 1, -1).astype(np.int8)[groups], scores[:, groups], groups


def measure_coverage(trial_count, image_count, class_count, separation, copy_count):
    """Return, by metric, the percentage of intervals that hold the true mean and difference."""
    rng = np.random.default_rng(1)
    targets, scores, _ = draw_test_set(rng, 200_000, class_count, separation)
    truth = {k: [100 * f(each, targets).mean() for each in scores] for k, (_, f) in METRICS.items()}
    covered = {name: np.zeros(2) for name in METRICS}
    for seed in range(trial_count):
        targets, scores, groups = draw_test_set(
            rng, image_count, class_count, separation, copy_count
        )
        bootstrap = intervals.draw_bootstrap(targets, seed, groups)
        for name, (measure, _) in METRICS.items():
            first, second = (measure(each, targets, bootstrap) for each in scores)
            mean = intervals.estimate_mean(first, first.known)
            gap = intervals.estimate_difference(first, second, intervals.MARGINAL_MULTIPLIER)
            expected, expected_gap = truth[name][0], truth[name][0] - truth[name][1]
            covered[name] += mean.low <= expected <= mean.high, gap.low <= expected_gap <= gap.high
    return {name: (100 * count / trial_count).round(1).tolist() for name, count in covered.items()}


def main(trial_count=500):
    print("images, classes, separation, copies: coverage of [mean, difference]")
    cases = [*product((20, 200, 2000), (2, 7, 20), (1, 2.5, 4), [1]), (200, 100, 3, 1)]
    for case in [*cases, (20, 2, 2.5, 10), (200, 7, 2.5, 10)]:
        print(*case, measure_coverage(trial_count, *case), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
