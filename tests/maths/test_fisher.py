import literal
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from skimage.feature import fisher_vector
from sklearn.mixture import GaussianMixture

from dfisher.features.encoders import PackedFisherEncoder
from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.fisher.em import StepwiseEm
from dfisher.maths.fisher.encoder import FisherEncoder
from dfisher.maths.fisher.pca import Moments, Projection
from dfisher.maths.fisher.pyramid import Pyramid
from dfisher.maths.linear.codes import Packed

PAPER = ((1, 1), (3, 1), (2, 2))


def make_image(gaussians, dimensions, points, seed=0):
    rng = np.random.default_rng(seed)
    gmm = literal.draw_gmm(rng, gaussians, dimensions)
    x = literal.draw_points(rng, gmm, points) + np.float32(0.2)
    return gmm, x, rng.random((points, 2), np.float32)


@pytest.mark.parametrize("l2", [False, True])
@pytest.mark.parametrize(("power", "per_gaussian"), [(1, 0), (0.5, 0), (0.3, 0), (0.5, 0.5)])
@pytest.mark.parametrize("dimensions", [5, 16])
def test_vectors_follow_the_equations(dimensions, power, per_gaussian, l2):
    gmm, x, positions = make_image(7, dimensions, 900)
    vector = FisherEncoder(gmm, Pyramid(PAPER), power, per_gaussian, l2)(x, positions)
    expected = literal.compute_fisher_vector(gmm, x, positions, PAPER, power, per_gaussian, l2)
    assert literal.compute_cosine(vector, expected) > 0.9999
    assert np.linalg.norm(vector) == pytest.approx(np.linalg.norm(expected), rel=1e-3)


def test_vectors_agree_with_scikit_image():
    gmm, x, positions = make_image(12, 20, 700)
    reference = GaussianMixture(12, covariance_type="diag")
    reference.weights_, reference.means_ = gmm.weights, gmm.means
    reference.covariances_ = gmm.variances
    reference.precisions_cholesky_ = gmm.variances**-0.5
    # It puts the weights' gradients first, and has equation 8 with the opposite sign.
    mean, sigma = fisher_vector(x.astype(float), reference, improved=True)[12:].reshape(2, 12, 20)
    actual = FisherEncoder(gmm)(x, positions)
    assert literal.compute_cosine(actual, np.stack([mean, -sigma], 1)) > 0.9999


@pytest.mark.parametrize("is_grey", [False, True])
def test_vectors_of_bytes_match_those_of_the_float32_projection(is_grey):
    rng = np.random.default_rng(0)
    values = rng.integers(256, size=(600, 24), dtype=np.uint8)
    if is_grey:  # Equal channels leave most axes with no variance.
        values = values[:, :8].repeat(3, axis=1)
    row = Descriptors(values, rng.random((600, 4), np.float32))
    projection, em = Projection.fit(Moments.from_values(values), 16), StepwiseEm(4)
    fisher = FisherEncoder(em.build_gmm(em.initialise(projection(row), seed=0)))
    row = Descriptors(row.values[:300], row.patches[:300])
    actual = PackedFisherEncoder(projection, fisher, "4bit").compute_vector(row)
    expected = fisher(projection(row), row.patches)
    assert literal.compute_cosine(actual, expected) > 0.9999
    assert np.array_equal(actual, expected) == is_grey


def test_an_empty_region_and_an_empty_image_give_zeros():
    gmm, x, positions = make_image(4, 3, 50)
    encoder = FisherEncoder(gmm, Pyramid(PAPER), per_gaussian=0.5)
    lengths = np.linalg.norm(encoder(x, positions * 0.3).reshape(8, -1), axis=1)
    assert_allclose(lengths, [1, 1, 0, 0, 1, 0, 0, 0], atol=1e-6)
    assert_array_equal(encoder(x[:0], positions[:0]), np.zeros((8, 4, 2, 3)))


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=3))
def test_any_pyramid_pools_the_points_of_each_region(grids):
    gmm, x, positions = make_image(2, 2, 300)
    vector = FisherEncoder(gmm, Pyramid(tuple(grids)), power=1, l2=False)(x, positions)
    expected = literal.compute_fisher_vector(gmm, x, positions, grids, power=1, l2=False)
    assert_allclose(vector, expected, atol=2e-3)


@given(st.integers(1, 600), st.integers(-40, 40))
def test_quantisation_error_is_half_a_step_at_any_scale(length, exponent):
    vectors = (np.random.default_rng(0).normal(size=(3, length)) * 2.0**exponent).astype("f")
    for kind, error in {"4bit": 1 / 14, "8bit": 1 / 254, "float16": 1e-3, "float32": 0}.items():
        stored = Packed.from_vectors(vectors, 3, length, kind).to_arrays()
        restored = Packed.from_arrays(stored).unpack()
        assert np.abs(restored[:, :length] - vectors).max() <= 1.001 * error * abs(vectors).max()
        assert not restored[:, length:].any()


def test_one_bit_codes_are_signs_times_block_mean_magnitude():
    blocks = np.random.default_rng(0).normal(size=(6, 128)).astype("f")
    restored = Packed.from_vectors(blocks.reshape(2, -1), 2, 384, "1bit").unpack().reshape(6, 128)
    assert_allclose(restored, np.sign(blocks) * abs(blocks).mean(1)[:, None], rtol=1e-5)


def test_an_empty_block_costs_one_bit():
    vector = np.zeros((800, 128), "f")
    vector[[3, 500]] = 7
    packed = Packed.from_vectors([vector], 1, vector.size, "4bit")
    assert sum(a.nbytes for a in packed.to_arrays().values()) == 8 + 800 // 8 + 2 * (4 + 64)
    assert_array_equal(packed.unpack()[0], vector.ravel())
