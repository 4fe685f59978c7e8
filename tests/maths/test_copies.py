"""The matcher's maths: the index, alignment, and verification."""

import io

import cv2
import numpy as np
import pytest
from photos import EDITS, add_scratch, draw_frame, draw_photo, halve
from PIL import Image
from scipy.ndimage import map_coordinates

from dfisher.maths.matching.alignment import compute_similarity, invert_transforms, refine_transform
from dfisher.maths.matching.candidates import (
    WIDE,
    SketchIndex,
    align_candidates,
    shortlist_candidates,
)
from dfisher.maths.matching.neighbours import build_inverted_file, search_inverted_file
from dfisher.maths.matching.residuals import compute_residual
from dfisher.maths.matching.signatures import SIGNATURE_BYTES, compute_signature, compute_views
from dfisher.maths.matching.verification import (
    Edit,
    Neighbour,
    Photo,
    compare_photos,
    measure_shared_noise,
)
from dfisher.sources.decoding import decode_image
from dfisher.sources.jpeg import read_quantisation_step

IDENTITY = np.eye(2, 3, dtype=np.float32)


def compress(pixels, quality=90):
    return decode_image(
        cv2.imencode(".jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])[1].tobytes()
    )


def find_candidates(images, originals):
    signatures, known = (
        np.array([compute_signature(each.grey) for each in group]) for group in (images, originals)
    )
    views = compute_views(known)
    index = SketchIndex(build_inverted_file(views.sketch), views.image, views.transform)
    return align_candidates(shortlist_candidates(signatures, index, WIDE), signatures, known, WIDE)


def compare(image, original, transform=IDENTITY):
    return compare_photos(Photo(image, 0), Photo(original, 0), transform)


def normalise(vectors):
    return np.float32(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def warp_literally(image, transform, shape):
    """Return the coordinates of a grid, `image` on it, and the mask of the overlap off the rim."""
    y, x = np.meshgrid(*((2 * np.arange(n) + 1) / n - 1 for n in shape), indexing="ij")
    source = np.tensordot(transform, [x, y, np.ones(shape)], 1)[::-1]
    size = np.reshape(image.shape, (2, 1, 1))
    source = (source + 1) * size / 2 - 0.5
    inside = ((source >= 0) & (source <= size - 1)).all(axis=0)
    return x, y, map_coordinates(image, source, order=1), np.pad(inside[1:-1, 1:-1], 1)


@pytest.fixture(scope="module")
def photos():
    return [draw_photo(seed) for seed in range(60)]


@pytest.mark.parametrize("shape", [(1, 1), (1, 900), (375, 500)])
def test_any_size_has_a_signature(shape):
    assert compute_signature(np.full(shape, 7, np.uint8)).tolist() == [7] * SIGNATURE_BYTES


def test_small_index_returns_each_groups_exact_nearest_vectors():
    rng = np.random.default_rng(0)
    vectors, queries = normalise(rng.normal(size=(300, 8))), normalise(rng.normal(size=(60, 8)))
    found = search_inverted_file(build_inverted_file(vectors), queries, np.arange(60) // 3, 12, 0.7)
    cosines = (queries @ vectors.T).reshape(20, 3, -1).max(axis=1)
    expected = np.argsort(-cosines, axis=1)[:, :12]
    expected[np.take_along_axis(cosines, expected, axis=1) <= 0.7] = -1
    assert (expected < 0).any()
    np.testing.assert_array_equal(found.vector, expected)


def test_large_index_finds_near_vectors_in_short_lists():
    rng = np.random.default_rng(0)
    vectors = normalise(rng.normal(size=(8000, 32)))
    vectors[4000:] = vectors[-1]
    index = build_inverted_file(vectors)
    queries = normalise(vectors[:500] + rng.normal(0, 0.05, (500, 32)))
    found = search_inverted_file(index, queries, np.arange(500), 1, 0.8)
    assert np.mean(found.vector[:, 0] == np.arange(500)) > 0.98
    assert np.diff(index.starts).max() < 1100


def test_alignment_recovers_an_affine_transform_despite_a_gain(photos):
    fixed = cv2.GaussianBlur(np.float32(photos[0][:, 20:140, 1]), (0, 0), 2)
    expected = np.float32([[1.03, 0.01, -0.02], [-0.01, 0.98, 0.03]])
    matrix = np.column_stack(
        [expected[:, :2], 59.5 + 60 * expected[:, 2] - 59.5 * expected[:, :2].sum(axis=1)]
    )
    moving = 0.7 * cv2.warpAffine(fixed, matrix, (120, 120), borderMode=cv2.BORDER_REPLICATE) + 20
    found = refine_transform(fixed, moving, IDENTITY, 8)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    np.testing.assert_allclose(invert_transforms(invert_transforms(found)), found, atol=1e-6)


@pytest.mark.parametrize("shape", [(8, 8), (16, 16), (37, 53)])
def test_alignment_step_and_similarity_match_their_equations(photos, shape):
    moving = cv2.GaussianBlur(np.float32(photos[0][..., 1]), (0, 0), 4)
    fixed = cv2.resize(moving, shape[::-1]) * np.float32(0.8)
    transform = np.float32([[1.1, 0.02, 0.05], [-0.01, 0.97, -0.04]])
    x, y, warped, inside = warp_literally(moving, transform, shape)

    cross = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3)) - np.pad([[1]], 1)
    used = cv2.erode(np.uint8(inside), np.uint8(cross)) > 0
    down, across = (np.gradient(warped, axis=axis) * shape[axis] / 2 for axis in (0, 1))
    motions = [gradient * factor for gradient in (across, down) for factor in (x, y, 1)]
    design = np.array([*motions, warped - 128, np.ones(shape)])[:, used]
    gram = design @ design.T
    damping = 1e-2 + 1e-3 * (gram[2, 2] + gram[5, 5]) * (np.arange(8) < 6)
    solution = np.linalg.solve(gram + np.diag(damping), design @ (fixed[used] - 128))
    step = (solution[:6] / max(solution[6], 0.1)).clip(-0.15, 0.15).reshape(2, 3)
    expected = transform + transform[:, :2] @ step
    np.testing.assert_allclose(refine_transform(fixed, moving, transform, 1), expected, atol=1e-4)

    masks = inside[1:] & inside[:-1], inside[:, 1:] & inside[:, :-1]
    a, b = (
        np.concatenate([np.diff(image, axis=axis)[masks[axis]] for axis in (0, 1)])
        for image in (fixed, warped)
    )
    cosine = np.sum(np.sign(a * b) * np.abs(a * b) ** 0.5) / (abs(a).sum() * abs(b).sum()) ** 0.5
    assert compute_similarity(fixed, moving, transform) == pytest.approx(cosine, abs=1e-4)


@pytest.mark.parametrize("value", [1e9, -1e9, np.inf, np.nan])
def test_transform_with_no_overlap_has_no_similarity(photos, value):
    image = np.float32(photos[0][..., 1])
    assert not compute_similarity(image, image, np.full((2, 3), value, np.float32)) > 0


@pytest.mark.parametrize("mirror", [1, -1])
def test_residual_is_valid_three_pixels_inside_both_images(photos, mirror):
    original, image = photos[0], photos[0][10:, 20:][:, ::mirror]
    transform = np.float32([[mirror * 8 / 7, 0, -mirror / 7], [0, 12 / 11, -1 / 11]])
    expected = np.zeros((120, 160), bool)
    expected[13:-3, 23:-3] = True
    valid = compute_residual(compress(original), compress(image), transform).valid
    np.testing.assert_array_equal(valid, expected)


@pytest.mark.parametrize("max_quantiser", [255, 1000])
def test_quantisation_step_is_the_mean_of_the_lowest_luma_quantisers(photos, max_quantiser):
    tables = np.random.default_rng(0).integers(1, max_quantiser, (2, 8, 8))
    Image.fromarray(photos[0]).save(
        file := io.BytesIO(), "JPEG", qtables=tables.reshape(2, 64).tolist()
    )
    assert read_quantisation_step(file.getvalue()) == pytest.approx(tables[0, :3, :3].mean())
    assert read_quantisation_step(cv2.imencode(".png", photos[0])[1].tobytes()) == 0


@pytest.mark.parametrize(("neighbour_count", "expected_load_count"), [(1, 0), (3, 2)])
def test_neighbours_are_not_loaded_once_too_few_remain(
    photos, neighbour_count, expected_load_count
):
    loads = []
    neighbours = [Neighbour(lambda: loads.append(None), IDENTITY)] * neighbour_count
    original = Photo(compress(photos[0]), 0, lambda _: neighbours)
    assert compare_photos(Photo(compress(halve(photos[0])), 0), original, IDENTITY).is_copy
    assert len(loads) == expected_load_count


@pytest.mark.parametrize("name", EDITS)
def test_edited_copies_are_found_and_verified_and_other_images_are_not(photos, name):
    originals = [*map(compress, photos[:50])]
    images = [compress(EDITS[name][0](photo), 75) for photo in photos[45:]]
    found = find_candidates(images, originals)
    assert (found.image.tolist(), found.original.tolist()) == ([*range(5)], [*range(45, 50)])
    for image, original, transform, _ in zip(*found, strict=True):
        assert compare(images[image], originals[original], transform).is_copy


@pytest.mark.parametrize("name", EDITS)
def test_a_scratch_is_a_local_difference_under_any_edit(photos, name):
    originals = [*map(compress, photos[:5])]
    images = [compress(EDITS[name][0](add_scratch(photo))) for photo in photos[:5]]
    found = find_candidates(images, originals)
    assert found.original.tolist() == [*range(5)]
    for image, original, transform, _ in zip(*found, strict=True):
        assert not compare(images[image], originals[original], transform).is_copy


def test_a_faint_stain_is_a_local_difference():
    plain = cv2.GaussianBlur(draw_photo(0), (0, 0), 8)
    stained = plain.copy()
    stained[40:64, 40:64] -= 8
    assert not compare(compress(stained), compress(plain)).is_copy


def test_colour_is_an_edit_but_exposure_is_not_colour(photos):
    def find_edits(pixels):
        return compare(compress(pixels), compress(photos[0])).find_edits(check_colour=True)

    planes = cv2.cvtColor(photos[0], cv2.COLOR_BGR2YCrCb) + np.uint8([0, 18, 0])
    assert find_edits(cv2.cvtColor(planes, cv2.COLOR_YCrCb2BGR)) == Edit.RECOLOURED
    assert find_edits(np.uint8(photos[0] * 0.7)) == Edit.RETONED
    assert find_edits(halve(photos[0])) == 0


def test_blank_images_match_nothing():
    rng = np.random.default_rng(0)
    blank = [compress(rng.integers(v, v + 3, (40, 40), np.uint8)) for v in (0, 0, 250, 250)]
    assert not len(find_candidates(blank, blank).image)


def test_discs_of_other_sizes_and_positions_are_not_copies():
    first, second = (
        compress(cv2.circle(np.full((96, 96), 240, np.uint8), centre, radius, 40, -1, cv2.LINE_AA))
        for centre, radius in (((45, 50), 20), ((50, 47), 21))
    )
    [transform] = find_candidates([first], [second]).transform
    assert not compare(first, second, transform).is_copy


def test_shared_noise_is_one_for_a_copy_and_zero_for_another_exposure(photos):
    rng = np.random.default_rng(0)
    frame, neighbour, other = (draw_frame(photos[0], rng) for _ in range(3))
    copy = np.clip(frame + rng.normal(0, 3, frame.shape), 0, 255).astype(np.uint8)
    reference, to_copy, to_other = (
        compute_residual(compress(frame, 100), compress(each, 100), IDENTITY)
        for each in (neighbour, copy, other)
    )
    assert measure_shared_noise(to_copy, reference)[0] == pytest.approx(1, abs=0.15)
    assert measure_shared_noise(to_other, reference)[0] == pytest.approx(0, abs=0.1)


@pytest.mark.parametrize("shape", [(2, 2), (9, 9), (3, 700), (700, 12)])
def test_extreme_shapes_can_be_compared(photos, shape):
    assert not compare(compress(cv2.resize(photos[1], shape)), compress(photos[0])).is_copy
