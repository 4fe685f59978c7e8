import math
import platform

import cv2
import literal
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dfisher import Colour, Sift
from dfisher.maths.descriptors.resizing import resize_pixels
from dfisher.sources.decoding import DecodedImage


def make_texture(height, width, seed=0):
    noise = np.random.default_rng(seed).uniform(0, 255, (height, width, 3))
    return cv2.GaussianBlur(noise, (0, 0), 1.2).astype(np.uint8)


def describe_image(descriptor, pixels):
    return next(descriptor.describe([DecodedImage.from_array(pixels)]))


@pytest.mark.parametrize(
    ("patch", "step"), [(32, 16), (24, 4), (16, 6), (12, 5), (8, 10), (48, 12)]
)
def test_sift_matches_a_histogram_of_gradient_angles(patch, step):
    grey = make_texture(80, 95)[..., 0].copy()
    sift = Sift(patch=patch, step=step, scales=1)
    values = describe_image(sift, grey).values.reshape(*sift.compute_shape(80, 95), 128)
    for row, column in (1, 1), (1, 2):
        expected = literal.compute_sift(grey, row * step, column * step, patch)
        assert literal.compute_cosine(values[row, column], expected) > 0.999
        assert np.linalg.norm(values[row, column]) == pytest.approx(512, rel=0.01)


@pytest.mark.parametrize("orientation", range(8))
def test_sift_of_a_ramp_has_one_orientation_bin(orientation):
    ys, xs = np.indices((48, 48)) - 24
    dx, dy = np.round([np.cos(orientation * np.pi / 4), np.sin(orientation * np.pi / 4)])
    ramp = (128 + 2 * (dx * xs + dy * ys)).astype(np.uint8)
    centre = describe_image(Sift(patch=16, step=16, scales=1), ramp).values[4].reshape(16, 8)
    assert np.flatnonzero(centre.sum(axis=0)).tolist() == [orientation]


@pytest.mark.parametrize("cell", [11, 12, 16])
def test_sift_of_the_strongest_gradients_does_not_overflow(cell):
    stripes = np.tile(np.uint8([0, 0, 255, 255]), (8 * cell, 2 * cell))
    for grey in stripes, stripes.T.copy():
        values = Sift(patch=4 * cell, step=cell).describe_scale(grey).reshape(5, 5, 128)
        expected = literal.compute_sift(grey, 2 * cell, 2 * cell, 4 * cell)
        assert literal.compute_cosine(values[2, 2], expected) > 0.999


@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenCV may round differently")
@given(
    st.integers(1, 90),
    st.integers(1, 90),
    st.floats(0.5, 4),
    st.sampled_from([(), (2,), (3,), (5,)]),
)
def test_resizing_equals_opencv_bit_for_bit(height, width, factor, channels):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, *channels), dtype=np.uint8)
    height, width = math.ceil(height * factor), math.ceil(width * factor)
    expected = cv2.resize(pixels, (width, height))
    np.testing.assert_array_equal(resize_pixels(pixels, height, width), expected)


def test_root_sift_is_the_root_of_the_l1_normalised_descriptor():
    pixels = make_texture(64, 64)
    unrooted = describe_image(Sift(), pixels).values.astype(float)
    expected = 512 * np.sqrt(unrooted / unrooted.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(describe_image(Sift(root=True), pixels).values, expected, atol=2)


def test_a_flat_image_gives_zeros():
    values = describe_image(Sift(), np.full((64, 64), 90, np.uint8)).values
    assert len(values)
    assert not values.any()


@pytest.mark.parametrize(("patch", "step"), [(32, 16), (24, 4), (12, 5)])
def test_colour_is_the_mean_and_deviation_of_each_cell(patch, step):
    rgb, cell = make_texture(60, 75), patch // 4
    colour = Colour(patch=patch, step=step, scales=1)
    values = describe_image(colour, rgb).values.reshape(*colour.compute_shape(60, 75), 4, 4, 6)
    cells = rgb[step:, 2 * step :][:patch, :patch].reshape(4, cell, 4, cell, 3)
    expected = np.concatenate([cells.mean(axis=(1, 3)), 2 * cells.std(axis=(1, 3))], axis=2)
    np.testing.assert_allclose(values[1, 2], expected, atol=0.51)


def test_colour_of_the_largest_cell_does_not_overflow():
    rgb = np.full((1024, 1024, 3), 255, np.uint8)
    rgb[::4, :, 1] = 0
    cell = Colour(patch=1024, step=1024).describe_scale(rgb)[0, :6]
    assert cell.tolist() == [255, 191, 255, 0, 221, 0]


def test_patches_give_centre_and_size_as_fractions():
    patches = describe_image(Sift(scales=2, scale_step=2), make_texture(64, 96)).patches
    assert len(patches) == 3 * 5 + 1 * 2
    np.testing.assert_allclose(patches[1], [32 / 96, 16 / 64, 32 / 96, 32 / 64])
    np.testing.assert_allclose(patches[-1], [32 / 48, 0.5, 32 / 48, 1])


def test_a_thumbnail_is_enlarged_to_min_side():
    assert len(describe_image(Sift(scales=1, min_side=64), make_texture(16, 16)).values) == 9


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 8), st.integers(1, 20))
def test_any_image_has_one_position_inside_it_for_each_descriptor(height, width, cell, step):
    for kind, length in (Sift, 128), (Colour, 96):
        values, patches = describe_image(
            kind(patch=4 * cell, step=step), make_texture(height, width)
        )
        assert values.shape == (len(patches), length)
        assert (len(values) > 0) == (min(height, width) >= 4 * cell)
        assert (patches[:, :2] + patches[:, 2:] / 2 <= 1 + 1e-6).all()
