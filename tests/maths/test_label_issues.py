from itertools import product

import numpy as np
import pytest

from dfisher.maths.statistics.label_issues import NO_CLASS, find_label_issues


def draw_problem(noise_rate, separation, image_count=2000, pairwise=False):
    """Return scores of five classes, and targets whose first rows are wrong."""
    rng = np.random.default_rng(0)
    truth = rng.integers(5, size=image_count)
    labels, count = truth.copy(), round(noise_rate * image_count)
    labels[:count] = (truth[:count] + (1 if pairwise else rng.integers(1, 5, count))) % 5
    scores = separation * (truth[:, None] == np.arange(5)) + rng.normal(size=(image_count, 5))
    targets = np.where(labels[:, None] == np.arange(5), 1, -1).astype(np.int8)
    return scores.astype(np.float32), targets, truth


@pytest.mark.parametrize("single_label", [True, False])
@pytest.mark.parametrize("separation", [1, 3])
def test_clean_labels_are_not_flagged_however_weak_the_classifier(separation, single_label):
    scores, targets, _ = draw_problem(0, separation)
    assert len(find_label_issues(scores, targets, single_label=single_label).image) <= 20


@pytest.mark.parametrize(("noise_rate", "pairwise"), [(0.1, False), (0.4, False), (0.3, True)])
def test_flagged_set_matches_the_noise_rate(noise_rate, pairwise):
    scores, targets, truth = draw_problem(noise_rate, 3, pairwise=pairwise)
    issues = find_label_issues(scores, targets, single_label=True)
    assert len(issues.image) / len(scores) == pytest.approx(noise_rate, abs=0.025)
    assert np.mean(issues.image < noise_rate * len(scores)) > 0.82
    assert np.mean(issues.suggested == truth[issues.image]) > 0.78
    assert (targets[issues.image, issues.given] == 1).all()
    assert (np.diff(issues.plausibility) >= 0).all()


def test_missing_labels_of_multi_label_images_are_suggested():
    scores, targets, truth = draw_problem(0, 5)
    targets[:200], targets[0] = -1, 0
    issues = find_label_issues(scores, targets, single_label=False)
    assert len(issues.image) == pytest.approx(200, abs=25)
    assert 0 not in issues.image
    found = issues.image < 200
    assert found.mean() > 0.9
    assert (issues.given[found] == NO_CLASS).all()
    assert (issues.suggested == truth[issues.image])[found].all()


@pytest.mark.parametrize(("shuffled", "expected"), [(False, 0), (True, 1)])
def test_images_beyond_a_weak_classifier_differ_from_random_labels(shuffled, expected):
    rng = np.random.default_rng(0)
    labels = rng.integers(30, size=3000)
    positive = labels[:, None] == np.arange(30)
    separation = np.where(rng.random((3000, 1)) < 0.06, 6, 0.3)  # Few images are recognisable.
    scores = np.float32(separation * positive + rng.normal(size=positive.shape))
    targets = np.where(rng.permutation(positive) if shuffled else positive, 1, -1).astype(np.int8)
    issues = find_label_issues(scores, targets, single_label=True)
    assert len(issues.image) / len(scores) == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("noise_rate", [0, 0.2])
def test_heavy_tailed_scores_of_many_small_classes_do_not_inflate_the_noise_rate(noise_rate):
    rng = np.random.default_rng(0)
    truth = np.arange(1500) % 100
    # As with Fisher vectors, a few images are recognised by a wide margin and many barely.
    separation = rng.exponential(3, size=(1500, 1))
    scores = np.float32(separation * np.eye(100)[truth] + rng.normal(size=(1500, 100)))
    labels = np.where(rng.random(1500) < noise_rate, rng.permutation(truth), truth)
    targets = (2 * np.eye(100, dtype=np.int8) - 1)[labels]
    issues = find_label_issues(scores, targets, single_label=True)
    assert len(issues.image) / len(scores) == pytest.approx(noise_rate, abs=0.06)


def test_unrecognised_images_are_not_taken_for_the_many_images_of_no_class():
    rng = np.random.default_rng(0)
    positive = np.arange(10_000)[:, None] % 40 == np.arange(4)
    # A third of the labelled images look like nothing, and some of the others like a class.
    separation = np.where(rng.random((10_000, 1)) < 1 / 3, 0, 5)
    resembles = positive | np.roll(positive, 4, axis=0) & (rng.random((10_000, 1)) < 0.3)
    scores = np.float32(separation * resembles + rng.normal(size=positive.shape) - 2)
    targets = np.where(positive, 1, -1).astype(np.int8)
    issues = find_label_issues(scores, targets, single_label=True)
    assert np.count_nonzero(issues.given != NO_CLASS) < 50  # of 1,000


@pytest.mark.parametrize("single_label", [True, False])
def test_degenerate_scores_and_tiny_sets_give_valid_plausibilities(single_label):
    rng = np.random.default_rng(0)
    for image_count, class_count, scale in product([1, 2, 7], [1, 2, 3], [0, 1, 1e6]):
        scores = np.float32(scale * rng.normal(size=(image_count, class_count)))
        labels = rng.integers(class_count + 1, size=(image_count, 1))  # The last is no class.
        targets = np.where(labels == np.arange(class_count), 1, -1).astype(np.int8)
        issues = find_label_issues(scores, targets, single_label=single_label)
        assert ((issues.plausibility >= 0) & (issues.plausibility < 0.75)).all()
        assert scale or not len(issues.image)
