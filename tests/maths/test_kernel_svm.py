"""The χ² pyramid kernel and its SVMs, against the equations and scikit-learn."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.svm import SVC

from dfisher.maths.histograms import weights
from dfisher.maths.histograms.chi_squared import HistogramTable, SparseHistograms
from dfisher.maths.histograms.kernel import UNIT, Kernel, compute_distances
from dfisher.maths.histograms.svm import KernelSvm, fit_binary_svm
from dfisher.maths.histograms.weights import build_uniform_kernel, learn_kernels


def normalise_rows(counts):
    return np.float32(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1))


def compute_chi_squared(x, y):
    x, y = x[:, None].astype(float), y[None]
    return ((x - y) ** 2 / np.where(x + y > 0, x + y, 1)).sum(axis=2)


def make_problem(count, seed=0, contrast=0.5):
    """Two channels of two levels. Only the last level of the first depends on the class."""
    rng, labels = np.random.default_rng(seed), np.arange(count) % 3
    rates = np.ones((4, count, 12))
    rates[1] += contrast * (np.arange(12) % 3 == labels[:, None])
    signs = np.where(labels[:, None] == np.arange(3), 1, -1)
    return [normalise_rows(rng.poisson(4 * each)) for each in rates], signs


def compute_block_distances(rows, columns):
    tables = [*map(HistogramTable.from_dense, columns)]
    return compute_distances([*map(SparseHistograms.from_dense, rows)], tables, channels=2)


@given(st.integers(1, 9), st.integers(1, 70), st.integers(1, 150), st.floats(0.01, 3))
def test_chi_squared_equals_its_definition(rows, columns, bins, rate):
    rng = np.random.default_rng(bins)
    x, y = (normalise_rows(rng.poisson(rate, (count, bins))) for count in (rows, columns))
    actual = HistogramTable.from_dense(y).compute_distances(SparseHistograms.from_dense(x))
    assert_allclose(actual, compute_chi_squared(x, y), atol=1e-5)


def test_the_kernel_is_equations_1_and_5():
    blocks, _ = make_problem(20)
    literal = np.array([compute_chi_squared(block, block) for block in blocks]).reshape(
        2, 2, 20, 20
    )
    channels, levels = np.array([0.7, 0.3]), np.array([[1.0, 3.0], [2.0, 0.5]])
    expected = 0
    for weight, alpha, d in zip(channels, levels, literal, strict=True):
        exponent = np.tensordot(alpha, d, 1)
        expected += weight * np.exp(-exponent / exponent.mean())
    kernel = Kernel.from_weights(channels, levels, literal.mean(axis=(2, 3)))
    assert_allclose(
        kernel(compute_block_distances(blocks, blocks), np.arange(20)), expected, atol=2e-4
    )


def test_working_set_svm_matches_the_full_svm_after_serialisation():
    (blocks, signs), (unseen, _) = make_problem(700, contrast=1.5), make_problem(40, seed=1)
    signs[30:, 0] = np.where(signs[30:, 0] > 0, 0, -1)  # few positives, and many rows ignored
    square, known = compute_block_distances(blocks, blocks), np.flatnonzero(signs[:, 0])
    kernel = build_uniform_kernel(square)
    exact = SVC(C=10, kernel="precomputed").fit(kernel(square, known)[:, known], signs[known, 0])
    expected = exact.decision_function(kernel(compute_block_distances(blocks, unseen), known).T)

    machines = [
        fit_binary_svm(square, column, kernel, 10) for column in (signs[:, 0], -abs(signs[:, 0]))
    ]
    parts = [
        [SparseHistograms.from_dense(block[rows]) for block in blocks] for rows in np.s_[:100, 100:]
    ]
    svm = KernelSvm.from_arrays(KernelSvm.from_machines(machines, parts).to_arrays())
    assert len(svm.support[0].sums) < 300
    assert_allclose(svm.score(unseen)[:, 0], expected, atol=0.03)
    assert (svm.score(unseen)[:, 1] == -1).all()


@pytest.mark.parametrize("weight", range(6))
def test_slopes_of_validation_scores_match_finite_differences(weight):
    blocks, signs = make_problem(40)
    square = compute_block_distances(blocks, blocks)
    uniform, means = build_uniform_kernel(square), square.mean(axis=(0, 3)) * UNIT

    def compute_scores(step):
        factors = np.exp(step * (np.arange(6) == weight)).reshape(2, 3)
        kernel = Kernel.from_weights(
            uniform.channels * factors[:, 0], uniform.levels * factors[:, 1:], means
        )
        return weights._cross_validate(square, signs > 0, kernel, means)[0]

    slopes = weights._cross_validate(square, signs > 0, uniform, means)[1][..., weight]
    assert abs(slopes).max() > 0.05
    assert_allclose(slopes, (compute_scores(0.03) - compute_scores(-0.03)) / 0.06, atol=3e-3)


def test_learn_kernels_upweights_the_informative_channel_and_level():
    blocks, signs = make_problem(240, contrast=0.3)
    kernels = learn_kernels(compute_block_distances(blocks, blocks), signs)
    for kernel in kernels:
        assert kernel.channels[0] > 0.53
        assert kernel.levels[0, 1] > 1.6 * kernel.levels[0, 0]
    assert len({kernel.channels[0] for kernel in kernels}) == 3
