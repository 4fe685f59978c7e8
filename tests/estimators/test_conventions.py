"""scikit-learn's own checks of the estimators whose input is a matrix."""

import pytest
from sklearn.utils.estimator_checks import check_estimator

from dfisher.estimators import FernsClassifier, ForestClassifier, LinearClassifier, MiniBatchGmm

ESTIMATORS = [
    MiniBatchGmm(2),
    LinearClassifier(),
    LinearClassifier(loss="logistic"),
    ForestClassifier(5, max_depth=4),
    FernsClassifier(10, max_depth=4, tests="learned", multiply=True),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_check_estimator_passes(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert sum(r["status"] == "passed" for r in results) >= 35
