import numpy as np
import pytest
from scipy.special import expit, softmax

from dfisher.maths.statistics.calibration import Calibration, fit_class_offsets
from dfisher.maths.statistics.chance import _compute_rank_z, beats_chance


def draw_scores(labels, separation, seed=0):
    """Unit Gaussian scores, for which the true log-odds are `separation` times the score."""
    positive = labels[:, None] == np.arange(labels.max() + 1)
    scores = np.random.default_rng(seed).normal(size=positive.shape) + separation * positive
    return scores.astype(np.float32), np.where(positive, 1, -1).astype(np.int8)


def test_single_label_probabilities_are_the_true_posterior():
    scores, targets = draw_scores(np.arange(4000) % 4, 1.5)
    calibration = Calibration.from_json(
        Calibration.fit(7 * scores, targets, single_label=True).to_json()
    )
    actual = calibration.compute_probabilities(7 * scores)
    np.testing.assert_allclose(actual, softmax(1.5 * scores, axis=1), atol=0.03)


def test_multi_label_probabilities_are_the_posterior_and_thresholds_maximise_f1():
    scores, targets = draw_scores(np.arange(8000) % 8, 2)
    calibration = Calibration.fit(scores - 5, targets, single_label=False)
    actual = calibration.compute_probabilities(scores - 5)
    assert np.abs(actual - expit(2 * scores - 2 - np.log(7))).mean() < 0.01

    def compute_f1(thresholds):
        predicted, positive = actual >= thresholds, targets > 0
        return np.mean(2 * (predicted & positive).sum(0) / (predicted.sum(0) + positive.sum(0)))

    assert compute_f1(calibration.thresholds) > max(map(compute_f1, np.arange(1, 10) / 10)) - 0.005


def test_offsets_undo_a_shift_of_each_class():
    scores, targets = draw_scores(np.arange(3000) % 3, 2)
    shift = np.array([3, 0, -1])
    offsets = fit_class_offsets(scores + shift, targets, np.ones(3), per_class=True)
    assert np.ptp(offsets + shift) < 0.15


def test_shared_offset_raises_rare_classes_and_leaves_balanced_ones():
    scores, targets = draw_scores(np.repeat([0, 1, 2], [500, 500, 50]), 2)
    scores[:, 2] -= 2
    offsets = fit_class_offsets(scores, targets, np.array([100, 100, 2]), per_class=False)
    assert offsets[2] - offsets[0] == pytest.approx(2, abs=0.3)
    np.testing.assert_allclose(
        fit_class_offsets(scores, targets, np.full(3, 9), per_class=False), 0, atol=1e-9
    )


def test_rank_statistic_is_standard_over_permutations():
    scores, targets = draw_scores(np.repeat([0, 1, 2], [20, 7, 3]), 1)
    scores[:, 1] += scores[:, 0]
    rng = np.random.default_rng(0)
    values = [_compute_rank_z(scores, rng.permutation(targets > 0) * 1.0) for _ in range(1000)]
    assert (np.mean(values), np.std(values)) == pytest.approx((0, 1), abs=0.08)


@pytest.mark.parametrize(
    ("count", "separation", "expected"), [(200, 1, True), (200, 0, False), (6, 0, None)]
)
def test_chance_needs_enough_images_to_be_declared(count, separation, expected):
    assert beats_chance(*draw_scores(np.arange(count) % 3, separation)) is expected
