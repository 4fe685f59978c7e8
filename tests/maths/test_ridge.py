import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize

from dfisher.maths.linear.codes import Packed
from dfisher.maths.linear.cosines import compute_cosines
from dfisher.maths.linear.ridge import DualRidge, Moments, PrimalRidge

PENALTY = 0.3


@pytest.fixture(params=[(30, 8), (20, 50)], ids=["tall", "wide"])
def problem(request):
    rng = np.random.default_rng(0)
    vectors = 3 + 5 * rng.normal(size=request.param)
    targets = rng.choice([-1, 0, 1], (len(vectors), 3)).astype(np.int8)
    return vectors, targets, rng.integers(len(vectors) // 2, size=len(vectors))


def fit_reference(vectors, targets, used):
    return Ridge(PENALTY * vectors.var(axis=0).sum()).fit(vectors[used], targets[used])


def fit_both_forms(vectors, targets):
    halves = (Moments.from_rows(vectors[i::2], targets[i::2]) for i in range(2))
    primal = PrimalRidge.fit(Moments.merge(*halves), PENALTY)
    return DualRidge.fit(vectors @ vectors.T, targets, PENALTY), primal


def test_both_forms_predict_as_scikit_learn_does(problem):
    vectors, targets, _ = problem
    queries = np.random.default_rng(1).normal(size=(5, vectors.shape[1]))
    expected = fit_reference(vectors, targets, slice(None)).predict(queries)
    dual, primal = fit_both_forms(vectors, targets)
    np.testing.assert_allclose(dual.predict(queries @ vectors.T), expected, atol=1e-8)
    np.testing.assert_allclose(primal.predict(queries), expected, atol=1e-8)


def test_left_out_scores_equal_a_refit_without_each_group(problem):
    vectors, targets, groups = problem
    expected = [
        fit_reference(vectors, targets, groups != group).predict(vector[None])[0]
        for vector, group in zip(vectors, groups, strict=True)
    ]
    dual, primal = fit_both_forms(vectors, targets)
    np.testing.assert_allclose(dual.predict_left_out(targets, [groups])[0], expected, atol=1e-6)
    left_out = primal.predict_left_out(vectors, targets, groups)
    np.testing.assert_allclose(left_out, expected, atol=1e-6)


@pytest.mark.parametrize("value", [0.0, 1.0])
def test_identical_rows_predict_the_mean_target(value):
    vectors, targets = np.full((4, 3), value), np.array([[1], [1], [1], [-1]])
    dual, primal = fit_both_forms(vectors, targets)
    np.testing.assert_allclose(dual.predict(vectors @ vectors.T), 0.5, atol=1e-6)
    np.testing.assert_allclose(primal.predict(vectors), 0.5, atol=1e-6)


@pytest.mark.parametrize("codes", ["1bit", "4bit", "8bit", "float32"])
def test_cosines_equal_those_of_the_unpacked_rows(codes):
    """The sizes span several strips and slabs. Row 0 has the largest levels, and row 2 is zero."""
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(145, 70, 128)) * (rng.random((145, 70, 1)) < 0.6)
    vectors[0], vectors[2] = 1, 0
    first, second = Packed.from_vectors(vectors, 145, 70 * 128, codes).split(75)
    for other in first, second, second.truncate(40):
        right = other.unpack().astype(float)
        expected = normalize(first.unpack()[:, : right.shape[1]].astype(float)) @ normalize(right).T
        np.testing.assert_allclose(compute_cosines(first, other), expected, atol=1e-5)
