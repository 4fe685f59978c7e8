"""Images in which no patch fits."""

from dataclasses import dataclass

import cv2
import numpy as np
import pandas as pd
import pytest

import dfisher
from dfisher.features.reading import describe_images
from dfisher.maths.histograms.phow import Phow
from dfisher.sources.decoding import DecodedImage


def draw_noise(width, height):
    return np.random.default_rng(0).integers(256, size=(height, width), dtype=np.uint8)


@dataclass(frozen=True)
class ColumnDescriptor:
    """One descriptor for each pixel beyond the column `margin`."""

    ENCODING = "pooled"
    margin: int = 40

    def describe(self, images):
        for image in images:
            values = image.rgb[:, self.margin :].reshape(-1, 3)
            yield dfisher.Descriptors(values, np.full((len(values), 4), 0.5))


@pytest.mark.parametrize(
    "descriptor", [dfisher.Sift(), dfisher.Colour(), Phow(patches=(32,)), ColumnDescriptor()]
)
def test_only_an_image_without_descriptors_is_enlarged(descriptor):
    small, large = draw_noise(24, 24), draw_noise(48, 48)
    images = [*map(DecodedImage.from_array, [small, large, draw_noise(7, 7)]), None]
    actual = describe_images(descriptor, images)
    expected = descriptor.describe(
        [DecodedImage.from_array(cv2.resize(small, (192, 192))), images[1]]
    )
    for row, expected_row in zip(actual, expected, strict=False):
        assert len(row.values)
        np.testing.assert_array_equal(row.values, expected_row.values)
    assert [len(row.values) for row in actual[2:]] == [0, 0]


def test_image_without_descriptors_is_skipped_by_run_predict_score_and_encode(
    open_run, train_source, test_source, tmp_path
):
    pixels = {"dot": draw_noise(1, 1), "strip": draw_noise(4000, 12), "small": draw_noise(12, 12)}
    paths = [str(train_source / "down" / f"{name}.png") for name in pixels]
    for path, each in zip(paths, pixels.values(), strict=True):
        cv2.imwrite(path, each)
    # The channel "any" comes first, and describes the strip.
    run = open_run({"channels.any": ColumnDescriptor(0)})
    model = run.model

    skipped = pd.read_csv(tmp_path / "run" / "skipped.csv", index_col="image")["reason"]
    assert skipped.to_dict() == {
        paths[0]: "too small: no descriptors in 1×1 pixels",
        paths[1]: "too small: no descriptors in 1024×3 pixels",
    }
    predicted = model.predict(train_source)
    assert list(predicted.index[predicted.isna().any(axis=1)]) == paths[:2]
    np.testing.assert_allclose(model.score([*pixels.values()]), predicted.loc[paths], atol=1e-5)
    for vectors in (
        dfisher.encode(model, train_source, tmp_path / "vectors"),
        dfisher.Vectors.load(tmp_path / "run", "a", channel="any"),
    ):
        assert set(vectors.manifest["image"]) == set(predicted.dropna().index)


def test_images_smaller_than_a_patch_are_classified(open_run):
    run = open_run({"channels.sift.patch": 64, "channels.sift.step": 32})
    assert not run.encode()["test"].skipped
    assert run.evaluate().findings.rows["a"].mAP.value > 90
