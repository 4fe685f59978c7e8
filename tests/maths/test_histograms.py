"""PHOW, PHOG, pyramids, windows and regions, against slow and literal versions."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dfisher.maths.descriptors.sift import Sift
from dfisher.maths.histograms.phog import Phog, detect_edges
from dfisher.maths.histograms.phow import Phow
from dfisher.maths.histograms.pyramids import build_pyramids
from dfisher.maths.histograms.regions import select_regions
from dfisher.maths.histograms.windows import (
    FULL_WINDOW,
    jitter_window,
    list_sliding_windows,
    mirror_windows,
)
from dfisher.maths.histograms.words import EMPTY_MAP, TILES, Quantiser, WordMaps, count_bins
from dfisher.sources.decoding import DecodedImage

CENTRES = (np.indices((TILES, TILES))[::-1].reshape(2, -1).T + 0.5) / TILES


def build_maps(*images):
    """From weights (TILES, TILES, words)."""
    size = images[0].shape[2]
    return WordMaps.pack((count_bins(each.reshape(-1, size), CENTRES) for each in images), size)


def make_image(seed=0, shape=(70, 90, 3)):
    noise = np.random.default_rng(seed).integers(0, 256, shape, np.uint8)
    return DecodedImage.from_array(cv2.GaussianBlur(noise, (0, 0), 1.5))


def test_colour_phow_is_sift_of_each_hsv_plane_at_each_size():
    image = make_image()
    [(values, patches)] = Phow(colour=True).describe([image])
    planes = cv2.split(cv2.cvtColor(image.rgb, cv2.COLOR_RGB2HSV_FULL))
    expected = [
        np.hstack([Sift(patch=patch, step=10).describe_scale(plane) for plane in planes])
        for patch in (8, 16, 24, 32)
    ]
    assert_array_equal(values, np.vstack(expected))
    sides = np.repeat([8, 16, 24, 32], [len(each) for each in expected])
    assert_allclose(patches[:, 2] * 90, sides, rtol=1e-5)


@pytest.mark.parametrize(("degrees", "bins", "weighted"), [(180, 20, True), (360, 40, False)])
def test_phog_bins_the_sobel_angles_of_the_edges(degrees, bins, weighted):
    image = make_image()
    [(actual, _)] = Phog(degrees=degrees, bins=bins, weighted=weighted).describe([image])
    dx, dy = (
        cv2.Sobel(image.grey, cv2.CV_64F, *order, borderType=cv2.BORDER_REPLICATE)
        for order in ((1, 0), (0, 1))
    )
    expected = np.zeros((TILES, TILES, bins))
    for y, x in np.argwhere((detect_edges(image.grey) > 0) & (np.hypot(dx, dy) > 0)):
        offsets = np.degrees(np.arctan2(dy[y, x], dx[y, x])) - np.arange(bins) * degrees / bins
        votes = np.maximum(1 - abs((offsets + degrees / 2) % degrees - degrees / 2) / 9, 0)
        tile = int((y + 0.5) / 70 * TILES), int((x + 0.5) / 90 * TILES)
        expected[tile] += votes * (np.hypot(dx[y, x], dy[y, x]) if weighted else 1)
    assert expected.sum() > 500
    assert_allclose(actual, expected.reshape(-1, bins), atol=2e-3)


def test_phog_of_a_step_has_one_orientation_signed_only_over_360_degrees():
    step = np.repeat(np.uint8([[0, 200]]), 20, axis=1).repeat(30, axis=0)
    images = [DecodedImage.from_array(step), DecodedImage.from_array(200 - step)]
    for phog, expected in (Phog(), [0, 0]), (Phog(degrees=360, bins=40), [0, 20]):
        totals = [values.sum(axis=0) for values, _ in phog.describe(images)]
        assert [np.flatnonzero(each > 0.1).tolist() for each in totals] == [[k] for k in expected]


@pytest.mark.parametrize("shape", [(1, 1, 3), (2, 300, 3), (40, 40, 3)])
def test_blank_and_tiny_images_give_zeros(shape):
    [(values, patches)] = Phog().describe([DecodedImage.from_array(np.full(shape, 7, np.uint8))])
    maps = WordMaps.pack([count_bins(values, patches), EMPTY_MAP], 20)
    assert not np.hstack(
        build_pyramids([maps], np.arange(2), np.tile(FULL_WINDOW, (2, 1)), 3)
    ).any()


@given(st.integers(0, 130), st.integers(2, 70), st.integers(1, 4))
def test_quantiser_assigns_the_nearest_words(points, words, neighbours):
    rng = np.random.default_rng(points)
    x, centres = rng.normal(size=(points, 5)), rng.normal(size=(words, 5))
    patches = rng.random((points, 4))
    maps = WordMaps.pack([Quantiser(centres, neighbours)(x, patches)], words)
    expected = np.zeros((2, 2, words))
    for point, (left, top, *_) in zip(x, patches, strict=True):
        for rank, word in enumerate(np.argsort(((centres - point) ** 2).sum(1))[:neighbours]):
            expected[int(2 * top), int(2 * left), word] += 0.5**rank
    actual = build_pyramids([maps], np.zeros(1, int), FULL_WINDOW[None], 1)[1][0]
    assert_allclose(actual, expected.ravel() / (expected.sum() or 1), atol=1e-5)


@given(st.integers(0, 1000), st.sampled_from([3, 16, 21]))
def test_pyramids_of_any_window_equal_a_direct_count(seed, words):
    rng = np.random.default_rng(seed)
    images = rng.integers(0, 3, (2, TILES, TILES, words)) * (rng.random((2, TILES, TILES, 1)) < 0.4)
    corners = rng.uniform(0, 0.4, (3, 2))
    windows = np.vstack(
        [FULL_WINDOW, np.hstack([corners, corners + rng.uniform(0.3, 0.6, (3, 2))])]
    )
    indices = np.array([0, 1, 1, 0])
    for level, actual in enumerate(build_pyramids([build_maps(*images)], indices, windows, 3)):
        for row, (left, top, right, bottom) in enumerate(windows):
            # How much of each tile lies in each cell, along each axis.
            overlap_y, overlap_x = (
                np.diff(np.clip(TILES * np.linspace(*ends, 2**level + 1) - np.c_[:TILES], 0, 1))
                for ends in ((top, bottom), (left, right))
            )
            cells = np.einsum(
                "yi,xj,yxw->ijw", overlap_y, overlap_x, images[indices[row]], optimize=True
            )
            assert_allclose(actual[row], cells.ravel() / cells.sum(), atol=2e-5)
            assert not actual[row][cells.ravel() == 0].any()


def test_jitter_is_within_the_published_ranges():
    copies = jitter_window(np.float32([0.3, 0.2, 0.7, 0.8]), 500, np.random.default_rng(0))
    scales = (copies[:, 2:] - copies[:, :2]) / [0.4, 0.6]
    shifts = 300 * ((copies[:, 2:] + copies[:, :2]) / 2 - 0.5)
    assert_allclose(scales[:, 0], scales[:, 1], rtol=1e-5)
    assert_allclose([scales.min(), scales.max()], [0.8, 1.2], atol=0.01)
    assert_allclose([shifts.min(), shifts.max()], [-20, 20], atol=0.5)
    assert_allclose(mirror_windows(np.array([0.1, 0.2, 0.5, 0.9])), [0.5, 0.2, 0.9, 0.9])


def test_sliding_windows_start_with_the_image_and_stay_inside_it():
    assert [len(list_sliding_windows(scales)) for scales in range(4)] == [1, 8, 17, 33]
    windows = list_sliding_windows(6)
    assert (windows[0] == FULL_WINDOW).all()
    assert (windows.min(), windows.max()) == (0, 1)


def test_regions_find_a_pattern_planted_in_clutter():
    rng, side = np.random.default_rng(0), 18
    pattern = np.eye(24)[rng.integers(16, 24, (3, 3)).repeat(6, axis=0).repeat(6, axis=1)]
    images, truth = [], []
    for y, x in rng.integers(0, TILES - side + 1, (10, 2)):
        clutter = rng.integers(0, 16, (4, 4)).repeat(8, axis=0).repeat(8, axis=1)
        images.append(np.eye(24)[clutter])
        images[-1][y : y + side, x : x + side] = pattern
        truth.append(np.array([x, y, x + side, y + side]) / TILES)
    actual = select_regions([build_maps(*images)], similar=3, tightness=0.1)
    assert abs(actual - truth).mean() < 0.6 * abs(FULL_WINDOW - truth).mean()
    assert (select_regions([build_maps(images[0])], similar=3) == FULL_WINDOW).all()
