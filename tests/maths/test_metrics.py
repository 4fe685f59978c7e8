from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from dfisher.maths.statistics import fusion, metrics


def compute_literal_ap(scores, targets):
    labelled = [(s, t > 0) for s, t in zip(scores, targets, strict=True) if t]
    positives = sum(int(hit) for _, hit in labelled)
    if not positives:
        return np.nan
    curve = []
    for threshold in {s for s, _ in labelled}:
        retrieved = [int(hit) for s, hit in labelled if s >= threshold]
        curve.append((Fraction(sum(retrieved), positives), sum(retrieved) / len(retrieved)))
    return np.mean([max(p for r, p in curve if r >= Fraction(step, 10)) for step in range(11)])


def compute_ap(scores, targets):
    return metrics.compute_average_precision(np.float32([scores]).T, np.int8([targets]).T)[0]


def test_hit_miss_hit_scores_as_in_the_voc_kit():
    assert compute_ap([3, 2, 1], [1, -1, 1]) == pytest.approx((6 + 5 * 2 / 3) / 11)


def test_a_recall_of_exactly_three_tenths_counts():
    targets = [1] * 3 + [-1] * 10 + [1] * 7
    assert compute_ap(range(20, 0, -1), targets) == pytest.approx((4 + 7 * 0.5) / 11)


def test_constant_scores_give_the_prevalence_in_any_order():
    for targets in [1, -1, -1, -1], [-1, -1, -1, 1]:
        assert compute_ap([0] * 4, targets) == pytest.approx(0.25)


def test_classes_without_positives_or_scores_are_nan():
    for scores, targets in ([1, 2], [-1, 0]), ([np.nan] * 2, [1, -1]), ([], []):
        assert np.isnan(compute_ap(scores, targets))


@given(st.integers(0, 2**32), st.integers(1, 60), st.integers(1, 80))
def test_each_resample_equals_the_literal_ap_of_the_images_drawn(seed, images, levels):
    rng = np.random.default_rng(seed)
    scores = rng.integers(levels, size=(images, 2)).astype(np.float32)
    targets = rng.integers(-1, 2, (images, 2)).astype(np.int8)
    counts = rng.poisson(1, (images, 3)).astype(np.uint8)
    expected = [
        [compute_literal_ap(scores[:, c].repeat(n), targets[:, c].repeat(n)) for n in counts.T]
        for c in range(2)
    ]
    defined = np.where((targets < 0).any(axis=0), 1, np.nan)  # AP needs a negative in the set.
    actual = metrics.resample_average_precision(scores, targets, counts)
    assert_allclose(actual, defined[:, None] * expected)
    curve = metrics.interpolate_precision(scores, targets, np.linspace(0, 1, 11))
    assert_allclose(
        defined * curve.mean(axis=1), metrics.compute_average_precision(scores, targets)
    )


def test_accuracy_splits_ties_and_skips_missing_classes():
    nan = np.nan
    scores = np.float32([[2, 1, nan, 0], [1, 1, nan, 0], [3, 1, nan, 0], [0, 1, nan, 0]])
    targets = np.where(np.arange(4) == np.c_[[0, 0, 1, 2]], 1, -1).astype(np.int8)
    assert_allclose(metrics.compute_class_accuracy(scores, targets), [0.75, 0, nan, nan])
    drawn = metrics.resample_class_accuracy(scores, targets, np.uint8([[3], [1], [0], [1]]))
    assert_allclose(drawn[:, 0], [3.5 / 4, nan, nan, nan])


def test_standardisation_on_few_negatives_keeps_a_clear_top_class():
    # A forest's votes. By chance, the four negatives of class 0 have no variance.
    votes = [[0.9, 1, 0, 0, 0, 0], [0, 0, 1, 1, 0.01, 0], [0.4, 0.1, 0.1, 0.3, 1, 1]]
    held_out = np.float32(votes).T
    offset, scale = fusion.fit_standardisation(held_out, 2 * np.eye(3).repeat(2, axis=0) - 1)
    assert ((np.array([0.17, 0, 1]) - offset) / scale).argmax() == 2


def test_standardisation_on_many_negatives_gives_each_class_its_own_deviation():
    scores = np.float32(np.random.default_rng(0).normal([-1, 3], [1, 4], (2000, 2)))
    actual = fusion.fit_standardisation(scores, np.full(scores.shape, -1))
    assert_allclose(actual, [scores.mean(axis=0), scores.std(axis=0)], rtol=0.01)
