import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.svm import LinearSVC

from dfisher import DfisherError
from dfisher.estimators import LinearClassifier

rng = np.random.default_rng(0)
LABELS = rng.integers(3, size=150)
X = rng.standard_normal((150, 200)) + 0.3 * rng.standard_normal((3, 200))[LABELS]
NAMES = np.array(["cat", "dog", "eel"])[LABELS]


def fit_classifier(x=X, y=NAMES, **parameters):
    return LinearClassifier(random_state=0, **parameters).fit(x, y)


@pytest.mark.parametrize("loss", ["hinge", "logistic"])
def test_optimum_matches_scikit_learn(loss):
    centred = X - X.mean(axis=0)
    spread = (centred**2).sum(axis=1).mean()
    # The bias is regularised, so the reference learns it as the weight of a constant feature.
    rows = np.column_stack([centred, np.full(len(X), np.sqrt(0.05 * spread))])
    options = {"fit_intercept": False, "tol": 1e-6, "max_iter": 100_000}
    reference = {
        "hinge": LinearSVC(C=4 / spread, loss="hinge", **options),
        "logistic": LogisticRegression(alpha=spread / 4, **options),
    }[loss].fit(rows, LABELS == 1)
    scores = fit_classifier(y=LABELS == 1, loss=loss, tol=1e-6).decision_function(X)
    np.testing.assert_allclose(scores, reference.decision_function(rows), atol=0.01)


@given(st.integers(-25, 25), st.sampled_from([0, 3, 1e3, -1e9]))
def test_scores_are_the_same_at_any_scale_and_offset(exponent, offset):
    shifted = (X + offset) * 10.0**exponent
    scores = fit_classifier(shifted).decision_function(shifted)
    np.testing.assert_allclose(scores, fit_classifier().decision_function(X), atol=0.01)


@pytest.mark.parametrize("convert", [sparse.csr_array, lambda x: da.from_array(x, (40, 64))])
def test_sparse_and_dask_arrays_give_the_same_classifier(convert):
    model = fit_classifier(convert(X))
    np.testing.assert_allclose(model.coef_, fit_classifier().coef_, atol=1e-5)
    np.testing.assert_array_equal(np.asarray(model.predict(convert(X))), NAMES)


def test_four_bit_codes_give_nearly_the_same_weights():
    exact, packed = fit_classifier().coef_, fit_classifier(codes="4bit").coef_
    assert 0 < np.linalg.norm(packed - exact) < 0.25 * np.linalg.norm(exact)


def test_label_matrix_matches_label_column_and_sets_prediction_format():
    indicator = np.eye(3, dtype=int)[LABELS]
    for y in indicator, 2 * indicator - 1:
        model = fit_classifier(y=y)
        np.testing.assert_array_equal(model.coef_, fit_classifier().coef_)
        np.testing.assert_array_equal(model.predict(X), y)


def test_ignored_rows_do_not_affect_the_weights():
    targets = 2 * np.eye(3, dtype=int)[LABELS] - 1
    targets[100:] = 0
    model = fit_classifier(y=targets)
    np.testing.assert_allclose(model.coef_, fit_classifier(X[:100], targets[:100]).coef_, atol=1e-5)


def test_reaching_max_passes_warns():
    with pytest.warns(ConvergenceWarning, match="lower C"):
        fit_classifier(X[:, :2], C=1e4, tol=1e-9)


@pytest.mark.parametrize("parameters", [{"C": 0}, {"C": None}, {"loss": "l2"}, {"codes": "2bit"}])
def test_error_names_the_invalid_parameter(parameters):
    with pytest.raises(DfisherError, match=f"{next(iter(parameters))}="):
        fit_classifier(**parameters)
