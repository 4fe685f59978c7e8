import pickle

import cv2
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from skimage.feature import fisher_vector
from sklearn.base import clone
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from dfisher import Descriptors, DfisherError, Sift
from dfisher.estimators import DenseSift, FisherTransformer, LinearClassifier
from dfisher.sources.decoding import DecodedImage

rng = np.random.default_rng(0)
BAGS = [
    (rng.normal(128, 20, (size, 10)) + rng.choice([-25, 25], (size, 1))).astype(np.uint8)
    for size in (200, 150, 90)
]


def make_stripes(upright, seed):
    noise = np.random.default_rng(seed).normal(0, 25, (48, 48))
    pixels = (128 + 60 * np.sin(np.arange(48) / 1.5 + seed) + noise).clip(0, 255).astype(np.uint8)
    return pixels if upright else pixels.T


def make_transformer(**parameters):
    return FisherTransformer(**{"n_components": 3, "random_state": 0, **parameters})


def test_a_pipeline_from_pixels_can_be_searched_and_pickled():
    labels = np.arange(24) % 2
    images = [make_stripes(label, seed) for seed, label in enumerate(labels)]
    transformer = make_transformer(pyramid=("1x1", "2x1"), xy=True)
    pipeline = make_pipeline(DenseSift(patch=16, step=8), transformer, LinearClassifier())
    grid = {"densesift__root": [False, True], "fishertransformer__n_dimensions": [8, None]}
    search = GridSearchCV(clone(pipeline), grid, cv=2, error_score="raise").fit(images, labels)
    best = pickle.loads(pickle.dumps(search.best_estimator_))
    assert best.predict([make_stripes(1, 100), make_stripes(0, 101)]).tolist() == [1, 0]


def test_every_form_of_an_image_gives_the_descriptors_of_a_run(tmp_path):
    grey = make_stripes(True, 0)
    cv2.imwrite(str(tmp_path / "a.png"), grey)
    forms = [grey, grey / 255, grey.astype(int), np.dstack([grey] * 3), tmp_path / "a.png"]
    forms.append(Image.fromarray(grey).convert("P"))
    [expected] = Sift(patch=16, root=True).describe([DecodedImage.from_array(grey)])
    for actual in DenseSift(patch=16, root=True, n_jobs=2).transform(forms):
        assert_array_equal(actual.values, expected.values)
        assert_array_equal(actual.patches, expected.patches)


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ("a.png", "sequence"),
        (np.zeros((40, 40, 3), np.uint8), "sequence"),
        ([np.zeros((3, 40, 40))], r"Image 0.*shape \(3, 40, 40\)"),
        ([np.zeros((40, 40)), np.zeros((0, 40))], "Image 1.*empty"),
        (["no-such-file.png"], "no-such-file"),
    ],
)
def test_error_names_the_invalid_image(images, message):
    with pytest.raises(DfisherError, match=message):
        DenseSift().transform(images)


def test_gradients_match_scikit_image():
    gmm = GaussianMixture(3, covariance_type="diag", random_state=0).fit(np.vstack(BAGS) / 1)
    [actual] = FisherTransformer.from_gmm(gmm, power=1, l2=False).transform(BAGS[:1])
    # scikit-image gives K weight terms, then all the means, then all the deviations negated.
    means, deviations = fisher_vector(BAGS[0] / 1, gmm)[3:].reshape(2, 3, 10)
    assert_allclose(actual, np.hstack([means, -deviations]).ravel(), atol=2e-4)


@pytest.mark.parametrize("dimensions", [6, None])
def test_vectors_are_independent_of_descriptor_dtype(dimensions):
    expected = make_transformer(n_dimensions=dimensions).fit_transform(BAGS)
    assert_allclose(np.linalg.norm(expected, axis=1), 1, rtol=1e-5)
    for dtype in np.float16, np.float32, np.float64, np.int64:
        bags = [bag.astype(dtype) for bag in BAGS]
        actual = make_transformer(n_dimensions=dimensions).fit_transform(bags)
        assert_array_equal(actual, expected)


@pytest.mark.parametrize("dimensions", [6, None])
def test_vectors_are_invariant_to_offset_and_scale(dimensions):
    encoder = make_transformer(n_dimensions=dimensions, power=1)
    shifted = encoder.fit_transform([(bag + 1e10) * 1e20 for bag in BAGS])
    assert_allclose(shifted, encoder.fit_transform(BAGS), atol=1e-3)


def test_a_region_holds_only_its_own_descriptors_and_none_give_zeros():
    def add_positions(values):
        patches = np.full((len(values), 4), 0.25)
        patches[50:, 1] = 0.75
        return Descriptors(values, patches)

    encoder = make_transformer(pyramid=("2x1",), n_jobs=2).fit(map(add_positions, BAGS))
    whole, top, empty = encoder.transform([add_positions(BAGS[0]), add_positions(BAGS[0][:50]), []])
    half = len(whole) // 2
    assert_array_equal(whole[:half], top[:half])
    assert whole[half:].any()
    assert not top[half:].any()
    assert not empty.any()


def test_a_mixture_too_narrow_for_float32_warns():
    x = np.vstack([*BAGS, np.zeros((100, 10))])
    with pytest.warns(UserWarning, match="reg_covar"):
        FisherTransformer.from_gmm(
            GaussianMixture(3, covariance_type="diag", random_state=0).fit(x)
        )


@pytest.mark.parametrize(
    ("parameters", "images", "message"),
    [
        ({}, BAGS[0], "one such array for each image"),
        ({}, [BAGS[0], BAGS[1][:, :5]], r"Image 1.*\(T, 10\)"),
        ({}, [BAGS[0][:5]], "too few"),
        ({}, [BAGS[0] * np.nan], "NaN"),
        ({"pyramid": ("2x2",)}, BAGS, "positions"),
        ({"pyramid": ("2",)}, BAGS, "rows x columns"),
        ({"power": 0}, BAGS, "power=0"),
    ],
)
def test_error_names_invalid_descriptors_and_parameters(parameters, images, message):
    with pytest.raises(ValueError, match=message):
        make_transformer(**parameters).fit(images)


@pytest.mark.parametrize("dimensions", [6, None])
def test_transform_rejects_nan(dimensions):
    invalid = BAGS[0] / 1
    invalid[7, 3] = np.nan
    with pytest.raises(DfisherError, match=r"Image 1.*NaN"):
        make_transformer(n_dimensions=dimensions).fit(BAGS).transform([BAGS[0], invalid])
