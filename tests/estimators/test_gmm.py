import dask.array as da
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from scipy.stats import norm

from dfisher import DfisherError
from dfisher.estimators import MiniBatchGmm

WEIGHTS = np.array([0.1, 0.2, 0.3, 0.4])
MEANS = np.array([[-30, 5, 0], [-10, -20, 8], [10, 20, -8], [30, 0, 3]], float)
DEVIATIONS = np.array([[1, 2, 1], [2, 1, 1], [1, 1, 3], [3, 2, 1]], float)


def draw_points(size, seed=0):
    """Points sorted by Gaussian, as files of one class after another would give them."""
    rng = np.random.default_rng(seed)
    labels = np.sort(rng.choice(4, size, p=WEIGHTS))
    return MEANS[labels] + DEVIATIONS[labels] * rng.standard_normal((size, 3))


def assert_recovered(gmm, tolerance, scale=1.0, offset=0.0):
    order = gmm.means_[:, 0].argsort()
    assert_allclose(gmm.weights_[order], WEIGHTS, atol=tolerance / 4)
    assert_allclose((gmm.means_[order] - offset) / scale, MEANS, atol=3 * tolerance)
    assert_allclose(gmm.covariances_[order] ** 0.5 / scale, DEVIATIONS, rtol=tolerance)


@pytest.mark.parametrize(("size", "tolerance"), [(2000, 0.15), (100_000, 0.03)])
def test_fit_recovers_a_sorted_mixture(size, tolerance):
    assert_recovered(MiniBatchGmm(4, random_state=0).fit(draw_points(size)), tolerance)


@given(st.integers(-25, 25), st.sampled_from([0, 1e3, -1e9]), st.integers(0, 99))
def test_fit_is_invariant_to_scale_and_offset(exponent, offset, seed):
    scale = 10.0**exponent
    gmm = MiniBatchGmm(4, random_state=seed).fit((draw_points(2000) + offset) * scale)
    assert_recovered(gmm, 0.15, scale, offset * scale)


def test_features_may_have_very_different_scales():
    scale = np.array([1e6, 1, 1e-6])
    assert_recovered(MiniBatchGmm(4, random_state=0).fit(draw_points(2000) * scale), 0.15, scale)


def test_repeated_points_and_a_constant_feature_give_a_finite_mixture():
    x = np.repeat([[0.1, 1.0], [0.1, 2.0]], 50, axis=0)
    gmm = MiniBatchGmm(5, random_state=0).fit(x)
    assert gmm.covariances_.min() > 0
    assert np.isfinite(gmm.score(x))


def test_scores_and_posteriors_are_those_of_the_density():
    x = draw_points(300) + 1e6
    gmm = MiniBatchGmm(6, random_state=0).fit(x)
    joint = norm.logpdf(x[:, None], gmm.means_, gmm.covariances_**0.5).sum(2) + np.log(gmm.weights_)
    total = logsumexp(joint, axis=1)
    assert_allclose(gmm.score_samples(x), total, atol=2e-3)
    assert_allclose(gmm.predict_proba(x), softmax(joint, axis=1), atol=1e-3)
    assert_array_equal(gmm.predict(x), joint.argmax(axis=1))
    assert gmm.bic(x) == pytest.approx(41 * np.log(300) - 2 * total.sum(), abs=0.1)
    assert gmm.aic(x) == pytest.approx(82 - 2 * total.sum(), abs=0.1)


@pytest.mark.parametrize("batch", [20, 1000])
def test_partial_fit_converges_at_any_batch_size(batch):
    x = np.random.default_rng(0).permutation(draw_points(10_000))
    gmm = MiniBatchGmm(4, random_state=0)
    for rows in np.split(x, range(100, len(x), batch)):
        gmm.partial_fit(rows)
    assert_recovered(gmm, 0.2)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
def test_dask_input_matches_numpy_input(method):
    x = draw_points(70_000)
    lazy = da.from_array(x, chunks=((30_000, 0, 39_999, 1), 2))
    actual, expected = (
        getattr(MiniBatchGmm(4, random_state=0), method)(each) for each in (lazy, x)
    )
    assert_allclose(actual.means_, expected.means_, atol=1e-3)
    posteriors = actual.predict_proba(lazy)
    assert isinstance(posteriors, da.Array)
    assert_array_equal(posteriors.compute(), actual.predict_proba(x))
    assert_array_equal(actual.predict(lazy).compute(), actual.predict(x))
    assert actual.score(lazy[lazy[:, 0] > 0]) == pytest.approx(actual.score(x[x[:, 0] > 0]))


def test_nan_in_a_dask_block_raises_value_error():
    x = draw_points(100)
    x[77, 1] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        MiniBatchGmm().fit(da.from_array(x, chunks=30))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_components": 0}, "n_components=0"),
        ({"n_components": 11}, "too few"),
        ({"tol": 0}, "tol"),
    ],
)
def test_error_names_the_invalid_parameter(parameters, message):
    with pytest.raises(DfisherError, match=message):
        MiniBatchGmm(**parameters).fit(draw_points(10))
