import warnings
from functools import partial

import literal
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp, softmax
from sklearn.decomposition import PCA
from sklearn.mixture import GaussianMixture

from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.fisher.em import EmState, StepwiseEm
from dfisher.maths.fisher.mixture import Gmm, Statistics
from dfisher.maths.fisher.pca import Moments, Projection
from dfisher.maths.simd.affine import Affine
from dfisher.maths.simd.quantised import ByteAffine


def fit_gmm(x, held_out, gaussians, start=None):
    em = StepwiseEm(gaussians)
    *_, last = em.iterate_rounds(
        start or em.initialise(x, seed=0), len(x), partial(em.run_e_step, x, held_out)
    )
    return em.build_gmm(last)


def test_warm_up_equals_the_small_batch_rounds_of_a_full_fit():
    rng, em = np.random.default_rng(0), StepwiseEm(4)
    x, held_out = np.split(literal.draw_points(rng, literal.draw_gmm(rng, 9, 5), 21_000), [20_000])
    warm = em.warm_up(x, held_out, seed=0)
    assert (warm.doublings, warm.done) == (5, False)  # batches of 1,024 points for each Gaussian
    assert_array_equal(fit_gmm(x, held_out, 4, warm).means, fit_gmm(x, held_out, 4).means)


@given(st.integers(0, 110), st.integers(1, 40), st.integers(1, 70))
def test_the_affine_kernel_is_a_matrix_product(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    x, matrix, bias = (rng.normal(size=s) for s in ((rows, inputs), (inputs, outputs), outputs))
    assert_allclose(Affine.from_matrix(matrix, bias)(x), x @ matrix + bias, atol=1e-4)


@given(st.integers(0, 110), st.integers(1, 140), st.integers(1, 70))
def test_the_int16_product_of_bytes_is_within_its_rounding_error(rows, inputs, outputs):
    rng = np.random.default_rng(0)
    matrix, bias = rng.normal(size=(inputs, outputs)), rng.normal(size=outputs)
    x = rng.integers(256, size=(rows, inputs), dtype=np.uint8)
    affine = ByteAffine.from_matrix(matrix, bias)
    assert_allclose(affine(x), x @ matrix + bias, atol=10 * affine.rounding_error)


def test_pca_from_pooled_moments_matches_scikit_learn():
    rng = np.random.default_rng(0)
    values = (
        (100 + rng.normal(size=(900, 12)) @ rng.normal(0, 8, (12, 12))).clip(0, 255).astype("u1")
    )
    patches = rng.random((900, 4), np.float32)
    moments = Moments.merge(Moments.from_values(part) for part in np.array_split(values, 7))
    points = Projection.fit(moments, 7, xy=True)(Descriptors(values, patches))
    assert_allclose(points[:, :5], PCA(5).fit_transform(values), atol=1e-3)
    assert_array_equal(points[:, 5:], patches[:, :2] - 0.5)


@given(st.integers(1, 40), st.integers(1, 35))
def test_log_likelihoods_are_the_literal_ones(gaussians, dimensions):
    rng = np.random.default_rng(1)
    gmm = literal.draw_gmm(rng, gaussians, dimensions)
    x = literal.draw_points(rng, gmm, 100)
    expected = literal.compute_log_joint(gmm, x)
    assert_allclose(gmm.compute_log_joint(x), expected, rtol=1e-4, atol=1e-4)
    assert gmm.compute_statistics(x).log_likelihood == pytest.approx(
        logsumexp(expected, 1).sum(), rel=1e-4
    )


@pytest.mark.parametrize(("gaussians", "dimensions"), [(3, 2), (70, 40), (256, 64)])
@pytest.mark.parametrize("narrowing", [1, 1e-6], ids=["int16", "float32"])
def test_cell_statistics_are_the_literal_ones(gaussians, dimensions, narrowing):
    rng = np.random.default_rng(6)
    gmm, units = literal.draw_gmm(rng, gaussians, dimensions), np.geomspace(100, 0.1, dimensions)
    gmm.means[:2], gmm.variances[:2] = 0, gmm.variances[:2] * narrowing  # two that overlap
    gmm = Gmm(gmm.weights, gmm.means * units / 3, gmm.variances * units**2)
    x, cells = literal.draw_points(rng, gmm, 1100), rng.choice([0, 2], 1100).astype(np.int32)
    counts, sums, _ = gmm.compute_cell_statistics(x, cells, 3)
    posteriors = softmax(literal.compute_log_joint(gmm, x), axis=1)
    for cell in range(3):
        gamma, y = posteriors[cells == cell], x[cells == cell] / units
        assert_allclose(counts[cell], gamma.sum(axis=0), rtol=1e-3, atol=0.02)
        for power in 1, 2:
            actual = sums[cell, :, power - 1, :dimensions] / units**power
            assert_allclose(actual, gamma.T @ y**power, rtol=1e-3, atol=0.1)


@pytest.mark.parametrize("partitions", [1, 7])
def test_a_full_batch_step_matches_scikit_learn(partitions):
    rng = np.random.default_rng(2)
    gmm = literal.draw_gmm(rng, 6, 5)
    x = literal.draw_points(rng, literal.draw_gmm(rng, 9, 5), 20_000)
    start = {"weights_init": gmm.weights, "means_init": gmm.means}
    start["precisions_init"] = 1 / gmm.variances
    reference = GaussianMixture(
        6, covariance_type="diag", max_iter=1, reg_covar=0, init_params="random", **start
    )
    with warnings.catch_warnings(action="ignore"):
        reference.fit(x.astype(float))

    statistics = Statistics.merge(
        gmm.compute_statistics(part) for part in np.array_split(x, partitions)
    )
    em = StepwiseEm(6)
    actual = em.build_gmm(em.step(EmState(statistics, x.var(axis=0)), statistics, step_size=1))
    assert_allclose(actual.weights, reference.weights_, atol=1e-5)
    assert_allclose(actual.means, reference.means_, atol=5e-4)
    assert_allclose(actual.variances, reference.covariances_, rtol=1e-3)


def test_stepwise_em_reaches_the_likelihood_of_the_true_mixture():
    rng = np.random.default_rng(3)
    truth = literal.draw_gmm(rng, 8, 6)
    x, held_out = literal.draw_points(rng, truth, 30_000), literal.draw_points(rng, truth, 5000)
    actual = fit_gmm(x, held_out, 8).compute_statistics(held_out).log_likelihood
    assert actual / 5000 > truth.compute_statistics(held_out).log_likelihood / 5000 - 0.05


def test_one_repeated_point_stops_at_the_variance_floor():
    rng = np.random.default_rng(4)
    x = rng.permutation(np.vstack([np.full((500, 3), 5.0), rng.normal(size=(1500, 3))])).astype("f")
    gmm = fit_gmm(x, x[:200], 4)
    assert_allclose(gmm.variances.min(axis=0), 0.01 * x.var(axis=0), rtol=0.2)


def test_an_empty_gaussian_is_reinitialised_by_splitting_the_widest():
    rng = np.random.default_rng(5)
    x = rng.normal(np.repeat([[-3.0, 0], [3, 0]], 500, axis=0)).astype("f")
    initial = Gmm(np.array([0.5, 0.5]), np.array([[0.0, 0], [90, 90]]), np.ones((2, 2)))
    em, statistics = StepwiseEm(2), initial.compute_statistics(x)
    assert statistics.counts[1] == 0
    state = em.step(EmState(statistics, x.var(axis=0)), statistics, step_size=1)
    for _ in range(20):
        state = em.step(state, em.build_gmm(state).compute_statistics(x), step_size=1)
    assert_allclose(np.sort(em.build_gmm(state).means[:, 0]), [-3, 3], atol=0.2)


def test_identical_points_give_a_finite_mixture():
    gmm = fit_gmm(np.zeros((300, 4), "f"), np.zeros((9, 4), "f"), 5)
    assert not gmm.means.any()
    assert (gmm.variances > 0).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_non_finite_points_raise_value_error(value):
    gmm = literal.draw_gmm(np.random.default_rng(0), 5, 3)
    with pytest.raises(ValueError, match="NaN, infinity"):
        gmm.compute_statistics(np.array([[0, value, 0]], "f"))
    with pytest.raises(ValueError, match="NaN, infinity"):
        gmm.compute_cell_statistics(np.array([[0, value, 0]], "f"), np.zeros(1, np.int32), 1)
