"""A run never reuses stored work that was made from other settings or other files."""

import numpy as np
import pixel_vectors
import pytest
from runs import get_mean_ap, open_run

from dfisher.errors import BadImageError
from dfisher.features import reading

SETTINGS = pixel_vectors.build_settings("signal")


@pytest.fixture
def source(tmp_path):
    labels, vectors = pixel_vectors.draw_vectors(per_class=20, separation=40, seed=0)
    return pixel_vectors.write_source(tmp_path / "a", labels, vectors)


@pytest.mark.parametrize(
    "change",
    [
        {"classifier.loss": "logistic"},
        {"classifier.rule": "primal"},
        {"classifier.c": 1},
        {"classifier.partitions": 2},
        {"images.mirror": True},
        {"train.a.cap": 9},
        {"seed": 1},
    ],
    ids=lambda change: next(iter(change)),
)
def test_changed_setting_gives_the_scores_of_a_fresh_run(source, tmp_path, change):
    def predict(name, settings):
        return open_run(tmp_path / name, settings, train={"a": source}).model.predict(source)

    original, reused = predict("run", SETTINGS), predict("run", SETTINGS | change)
    np.testing.assert_array_equal(reused, predict("fresh", SETTINGS | change))
    assert not reused.equals(original)


def test_image_rewritten_at_the_same_size_is_encoded_again(source, tmp_path):
    labels, vectors = pixel_vectors.draw_vectors(per_class=10, separation=80, seed=1)
    test = pixel_vectors.write_source(tmp_path / "test", labels, vectors)
    sizes = {path: path.stat().st_size for path in test.rglob("*.png")}
    assert get_mean_ap(open_run(tmp_path / "run", SETTINGS, train={"a": source}, test=test)) > 95

    pixel_vectors.write_source(test, labels, -vectors)
    assert {path: path.stat().st_size for path in sizes} == sizes
    assert get_mean_ap(open_run(tmp_path / "run", SETTINGS, train={"a": source}, test=test)) < 55


def test_format_that_the_first_release_skipped_is_read_again(source, tmp_path, monkeypatch):
    content, decode_image = (source / "negative" / "0.png").read_bytes(), reading.decode_image

    def reject_one_file(other, *arguments):
        if other == content:
            raise BadImageError("not an image of a known format, or its header is damaged")
        return decode_image(other, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(reading, "decode_image", reject_one_file)
        before = open_run(tmp_path / "run", SETTINGS, train={"a": source}).encode()["a"]
    after = open_run(tmp_path / "run", SETTINGS, train={"a": source}).encode()["a"]
    assert (len(before.skipped), len(after.skipped), after.digests.all()) == (1, 0, True)
