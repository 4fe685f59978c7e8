import numpy as np
import pytest

from dfisher.comparison import intervals
from dfisher.maths.statistics.metrics import compute_average_precision, compute_class_accuracy


def draw_test_set(image_count, class_count, separation, seed):
    positive = np.arange(image_count)[:, None] % class_count == np.arange(class_count)
    scores = np.random.default_rng(seed).normal(size=positive.shape) + separation * positive
    return scores.astype(np.float32), np.where(positive, 1, -1).astype(np.int8)


def estimate(measure, scores, targets, groups=None):
    measured = measure(scores, targets, intervals.draw_bootstrap(targets, 0, groups))
    return intervals.estimate_mean(measured, measured.known)


@pytest.mark.parametrize("measure", [intervals.measure_ap, intervals.measure_accuracy])
def test_copies_of_test_images_do_not_narrow_the_interval(measure):
    scores, targets = draw_test_set(60, 3, 1.5, 0)
    groups = np.arange(60).repeat(10)
    repeated = estimate(measure, scores[groups], targets[groups], groups)
    assert dict(repeated) == pytest.approx(dict(estimate(measure, scores, targets)))


@pytest.mark.parametrize(
    ("measure", "metric"),
    [
        (intervals.measure_ap, compute_average_precision),
        (intervals.measure_accuracy, compute_class_accuracy),
    ],
)
@pytest.mark.parametrize(("class_count", "separation"), [(2, 4), (10, 2.5)])
def test_intervals_cover_the_truth_with_twenty_images(
    measure, metric, class_count, separation, monkeypatch
):
    monkeypatch.setattr(intervals, "_RESAMPLES", (100, 100))
    truth = 100 * metric(*draw_test_set(50_000, class_count, separation, 99)).mean()
    found = [
        estimate(measure, *draw_test_set(20, class_count, separation, seed)) for seed in range(60)
    ]
    assert np.mean([each.low <= truth <= each.high for each in found]) >= 0.93
    assert np.mean([each.high - each.low for each in found]) < 55


def test_interval_of_a_difference_allows_for_the_end_points_of_ap(monkeypatch):
    """The precision at full recall separates two good models only while the test set is small."""
    monkeypatch.setattr(intervals, "_RESAMPLES", (100, 100))

    def draw_scores(image_count, seed):
        scores, targets = draw_test_set(image_count, 10, 4, seed)
        return (scores, scores - np.float32(0.6) * (targets > 0)), targets

    (first, second), targets = draw_scores(200_000, 99)
    first, second = (compute_average_precision(each, targets).mean() for each in (first, second))
    expected, covered = 100 * (first - second), []
    for seed in range(20):
        scores, targets = draw_scores(1000, seed)
        bootstrap = intervals.draw_bootstrap(targets, 0)
        measures = (intervals.measure_ap(each, targets, bootstrap) for each in scores)
        gap = intervals.estimate_difference(*measures, intervals.MARGINAL_MULTIPLIER)
        covered.append(gap.low <= expected <= gap.high and 0 < gap.low < gap.high < 8)
    assert sum(covered) >= 18


def test_class_without_negatives_has_no_ap():
    targets = np.array([[1, 1], [1, -1], [0, -1]], np.int8)
    np.testing.assert_array_equal(compute_average_precision(targets * 1.0, targets), [np.nan, 1])
