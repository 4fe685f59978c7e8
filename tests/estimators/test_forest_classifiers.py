import dask.array as da
import numpy as np
import pytest
from sklearn.datasets import load_digits, make_moons
from sklearn.model_selection import train_test_split

from dfisher import DfisherError
from dfisher.estimators import FernsClassifier, ForestClassifier

TRAIN, TEST, LABELS, TRUTH = train_test_split(*load_digits(return_X_y=True), random_state=0)


@pytest.mark.parametrize("tests", ["random", "entropy", "learned"])
@pytest.mark.parametrize("estimator_type", [ForestClassifier, FernsClassifier])
def test_digits_are_classified_at_a_large_offset(estimator_type, tests):
    model = estimator_type(30, max_depth=8, tests=tests, multiply=True, random_state=0)
    assert model.fit(TRAIN - 1e9, LABELS).score(TEST - 1e9, TRUTH) > 0.85


def test_a_curved_boundary_is_learned():
    x, y = make_moons(600, noise=0.1, random_state=0)
    assert ForestClassifier(20, random_state=0).fit(x[:400], y[:400]).score(x[400:], y[400:]) > 0.97


def test_neither_threads_nor_dask_change_the_posteriors():
    serial, threaded = (
        FernsClassifier(10, n_jobs=jobs, random_state=0).fit(TRAIN, LABELS) for jobs in (1, 2)
    )
    lazy = threaded.predict_proba(da.from_array(TEST, 200))
    np.testing.assert_array_equal(lazy.compute(), serial.predict_proba(TEST))
    np.testing.assert_allclose(lazy.sum(axis=1), 1)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({"max_depth": 63}, "max_depth=63"), ({"tests": "learned", "max_features": 3}, "features")],
)
def test_error_names_the_invalid_parameter(parameters, message):
    with pytest.raises(DfisherError, match=message):
        ForestClassifier(**parameters).fit(TRAIN, LABELS)
