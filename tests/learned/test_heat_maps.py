import cv2
import literal
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import read_script_data

from dfisher import Descriptors, DfisherError
from dfisher.maths.fisher.contributions import compute_fisher_contributions, rasterise_patches
from dfisher.maths.fisher.encoder import FisherEncoder
from dfisher.maths.fisher.pooling import compute_pooled_contributions, pool_descriptors
from dfisher.maths.fisher.pyramid import Pyramid


def draw_scene(seed, count=40):
    rng = np.random.default_rng(seed)
    gmm = literal.draw_gmm(rng, 4, 5)
    return rng, gmm, literal.draw_points(rng, gmm, count).astype(np.float32), rng.random((count, 2))


def test_unnormalised_contribution_is_the_patch_gradient():
    rng, gmm, x, positions = draw_scene(0)
    encoder = FisherEncoder(gmm, Pyramid(((1, 1), (2, 1))), power=1, l2=False)
    weights = rng.standard_normal(encoder.shape).astype(np.float32)
    lower, expected = positions[:, 1] >= 0.5, []
    for point, half in zip(x, lower, strict=True):
        pooled = weights[0] / len(x) + weights[1 + half] / (lower == half).sum()
        expected.append(pooled.ravel() @ literal.compute_gradients(gmm, point[None]).ravel())
    actual = compute_fisher_contributions(encoder, x, positions, encoder(x, positions), weights)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@given(st.integers(0, 99), st.integers(1, 60), st.floats(0.2, 1), st.floats(0, 1))
def test_contributions_add_up_to_the_score(seed, count, power, per_gaussian):
    rng, gmm, x, positions = draw_scene(seed, count)
    encoder = FisherEncoder(gmm, Pyramid(((1, 1), (3, 2))), power, per_gaussian)
    vector, weights = encoder(x, positions), rng.standard_normal(encoder.shape).astype(np.float32)
    actual = compute_fisher_contributions(encoder, x, positions, vector, weights)
    assert actual.sum() == pytest.approx((vector * weights).sum(), abs=2e-3)


def test_pooling_separates_class_token_and_contributions():
    values = np.array([[0, 2], [3, 0], [0, 4]], np.float16)
    patches = np.array([[0.5, 0.5, 1, 1], [0.25, 0.5, 0.5, 1], [0.75, 0.5, 0.5, 1]])
    row = Descriptors(values, patches)
    np.testing.assert_allclose(pool_descriptors(row) * 2**0.5, [[0, 1], [0.6, 0.8]], atol=1e-6)
    contributions = compute_pooled_contributions(row, np.array([1, 2, 10, -5])) * 2**0.5
    np.testing.assert_allclose(contributions, [2, 6, -4], atol=1e-5)
    np.testing.assert_allclose(
        pool_descriptors(Descriptors(values[1:], patches[1:])), [[0.6, 0.8]], atol=1e-6
    )


def test_rasterise_patches_distributes_values_uniformly():
    patches = np.array([[0.25, 0.5, 0.5, 1], [0.5, 0.75, 0.5, 0.5], [1, 0, 0, 0]])
    raster = rasterise_patches(patches, np.array([4, -2, 7]), 2, 4)
    np.testing.assert_allclose(raster, [[1, 1, 0, 7], [1, 0, -1, 0]], atol=1e-12)


@pytest.mark.parametrize("using", [None, "a", "b+a", "b"])
def test_heat_map_sums_to_predicted_score(run, data_directory, using):
    image, model = data_directory / "test/down/2-0.jpg", run.model
    for name, score in model.predict(image, using=using).iloc[0].items():
        assert model.heat_map(image, name, using).score == pytest.approx(score, abs=5e-3)


def test_heat_map_is_positive_on_class_region(run, data_directory):
    halves = [cv2.imread(f"{data_directory}/test/{name}/2-0.jpg", 0) for name in ("down", "across")]
    heat = run.model.heat_map(np.hstack(halves), "down")
    left, right = (half.sum() for half in np.hsplit(heat.values, 2))
    assert left > 0 > right
    red, _, blue = heat.overlay()[:, :56].mean(axis=(0, 1))
    assert red > blue + 30


def test_an_image_too_small_for_a_patch_has_no_map(run):
    with pytest.raises(DfisherError, match="too small: no descriptors in 9×5"):
        run.model.heat_map(np.zeros((5, 9), np.uint8), "down")


def test_heat_map_rejects_unknown_class(run):
    with pytest.raises(DfisherError, match=r"no class 'slanted'.*down"):
        run.model.heat_map(np.zeros((40, 40), np.uint8), "slanted", using="b")


def test_report_overlays_heat_map_on_each_example(run):
    page = run.store.read_file("report.html").decode()
    photos = [*each for each in read_script_data(run.store.url.removeprefix("file://"))["classes"]]
    assert len(photos) >= 8
    assert all("heat_map" in photo for photo in photos)
    assert "pretrained" not in page
