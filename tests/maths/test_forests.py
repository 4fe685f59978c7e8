"""Directions, node tests, trees and ferns, against slow and literal versions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import entropy

from dfisher.maths.forests import members
from dfisher.maths.forests.directions import draw_directions, learn_directions
from dfisher.maths.forests.growth import GrowthOptions, _split_rows
from dfisher.maths.forests.splits import Candidates, TrainingSample, select_split
from dfisher.maths.forests.strips import Strips

CLASSES = 5


def make_sample(count=200, seed=0, channels=2):
    """Noisy class scores, as learned directions give."""
    labels = np.arange(count) % CLASSES
    noise = np.random.default_rng(seed).normal(0, 0.35, (count, channels, CLASSES))
    return TrainingSample(np.float32(np.eye(CLASSES)[labels, None] + noise), labels, CLASSES)


def grow_forest(data, size, **settings):
    grower = GrowthOptions(**settings).build_grower(data, np.arange(len(data.labels)), 0)
    return [grower(index) for index in range(size)]


def trace_path(member, x):
    """The test outcomes of one row, from the root to its leaf."""
    starts, columns, weights, thresholds = member.tests

    def apply_test(test):
        terms = slice(starts[test], starts[test + 1])
        return int(weights[terms] @ x.ravel()[columns[terms]] > thresholds[test])

    if isinstance(member, members.Fern):
        return tuple(map(apply_test, range(len(thresholds))))
    node, outcomes = 0, ()
    while node >= 0:
        outcomes, node = (*outcomes, apply_test(node)), member.children[node, apply_test(node)]
    return outcomes


@given(st.integers(0, 5), st.integers(1, 700), st.integers(1, 140))
def test_skipping_empty_bins_leaves_the_product_unchanged(rows, bins, columns):
    rng = np.random.default_rng(bins)
    x, matrix = np.float32(rng.poisson(0.3, (rows, bins))), rng.normal(size=(bins, columns))
    assert_allclose(Strips.from_matrix(matrix)(x), x @ matrix, atol=1e-3)


def test_corrected_responses_are_those_of_ridge_regression_without_the_image():
    rng = np.random.default_rng(0)
    levels = [np.float32(rng.dirichlet(np.ones(bins), 30)) for bins in (6, 24)]
    positives = np.eye(3, dtype=bool)[np.arange(30) % 3]
    directions, corrections = learn_directions([np.sqrt(level) for level in levels], positives)
    x = np.column_stack([np.sqrt(np.hstack(levels) / 2), np.ones(30)])

    def fit_ridge(rows):
        targets = positives[rows] - positives.mean(axis=0)
        return np.linalg.solve(x[rows].T @ x[rows] + 0.1 * np.eye(31), x[rows].T @ targets)

    intercept = fit_ridge(np.arange(30))[-1]
    expected = [x[i] @ fit_ridge(np.arange(30) != i) for i in range(30)]
    assert_allclose(directions(levels) + corrections + intercept, expected, atol=1e-3)


def test_random_directions_have_the_requested_nonzero_count():
    fixed, drawn = (draw_directions([4, 64], n, np.random.default_rng(0)) for n in (6, 0))
    assert [set(np.count_nonzero(m, axis=0)) for m in fixed.matrices] == [{4}, {6}]
    assert set(np.count_nonzero(drawn.matrices[0], axis=0)) == {1, 2, 3, 4}
    assert 0.99 < abs(drawn.matrices[1]).max() <= 1


def test_the_chosen_test_has_the_most_information_gain():
    data, rows = make_sample(), np.arange(0, 200, 3)
    flat, labels = data.responses.reshape(200, -1)[rows], data.labels[rows]

    def compute_gain(test):
        passed = flat[:, test[0]] @ test[1] > test[2]
        return -sum(side.mean() * entropy(np.bincount(labels[side])) for side in (passed, ~passed))

    rng = np.random.default_rng(0)
    single, many = (Candidates(count, np.arange(2), False, 0) for count in (1, 50))
    each = [select_split(data, rows, single, rng) for _ in range(50)]
    best = select_split(data, rows, many, np.random.default_rng(0))
    assert compute_gain(best) == max(map(compute_gain, each))


@pytest.mark.parametrize("multiply", [False, True])
@pytest.mark.parametrize(
    ("ferns", "tests"), [(False, "random"), (False, "learned"), (True, "random")]
)
def test_scores_are_equation_4_over_the_training_rows_in_each_leaf(ferns, tests, multiply):
    data, unseen = make_sample(100), make_sample(37, seed=1).responses
    forest = grow_forest(data, 3, ferns=ferns, tests=tests, depth=7, multiply=multiply)
    expected = np.zeros((37, CLASSES))
    for member in forest:
        paths = [trace_path(member, x) for x in data.responses]
        for row, x in enumerate(unseen):
            leaf_labels = data.labels[[each == trace_path(member, x) for each in paths]]
            posterior = np.bincount(leaf_labels, minlength=CLASSES) / max(len(leaf_labels), 1)
            expected[row] += np.log(1 + CLASSES * posterior) if multiply else posterior
    stored = members.from_arrays(members.to_arrays(forest))
    assert_allclose(members.classify(stored, unseen, CLASSES), expected / 3, atol=1e-5)


@pytest.mark.parametrize("ferns", [False, True])
@pytest.mark.parametrize("tests", ["random", "entropy", "learned"])
def test_every_forest_type_classifies_unseen_rows(ferns, tests):
    unseen = make_sample(seed=1)
    forest = grow_forest(make_sample(), 40, ferns=ferns, tests=tests, depth=5)
    scores = members.classify(forest, unseen.responses, CLASSES)
    assert np.mean(scores.argmax(1) == unseen.labels) > 0.85


def test_a_fern_of_62_tests_stores_only_the_leaves_that_were_reached():
    [fern] = grow_forest(make_sample(), 1, ferns=True, tests="random", depth=62)
    assert len(fern.codes) <= 200
    assert fern.codes.min() >= 0
    assert sum(array.nbytes for array in members.to_arrays([fern]).values()) < 10_000


def test_channels_merge_within_trees_or_between_them():
    def list_channels(merge):
        forest = grow_forest(make_sample(channels=3), 3, merge=merge)
        return [set(tree.tests.columns // CLASSES) for tree in forest]

    assert list_channels("forests") == [{0}, {1}, {2}]
    assert list_channels("tests") == [{0, 1, 2}] * 3


def test_split_rows_takes_a_third_of_each_class_grouped_by_image():
    images = np.arange(18).repeat(4)
    split_rows, leaf_rows = _split_rows(images % 3, images, np.random.default_rng(0))
    assert np.bincount(images[split_rows] % 3).tolist() == [8, 8, 8]
    assert len(leaf_rows) == 48
    assert not set(images[split_rows]) & set(images[leaf_rows])


@pytest.mark.parametrize("ferns", [False, True])
def test_inseparable_rows_give_the_balanced_class_prior(ferns):
    labels = np.array([0] * 30 + [1] * 3 + [2] * 9)  # The last are of no class.
    data = TrainingSample(np.zeros((42, 1, 2), np.float32), labels, 2)
    forest = grow_forest(data, 2, ferns=ferns)
    assert_allclose(members.classify(forest, data.responses, 2), 1 / 3)
