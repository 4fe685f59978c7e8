import numpy as np
import pytest
from pixel_vectors import LENGTH, build_settings, write_source
from runs import open_run


def draw_vectors(image_count, seed):
    rng, classes = np.random.default_rng(seed), np.arange(image_count) % 3
    vectors = rng.normal(0, 10, (image_count, LENGTH)) + 50 * np.eye(LENGTH)[classes]
    vectors[:, 8:] += 20
    return np.array(["a", "b", "c"])[classes], vectors


def test_every_label_is_checked_by_default_and_outliers_are_listed(tmp_path):
    labels, vectors = draw_vectors(150, 0)
    vectors[0] *= -1
    small_labels, small_vectors = draw_vectors(30, 1)
    small_labels[:12] = np.roll(small_labels[:12], 1)
    train = {
        "large": write_source(tmp_path / "large", labels, vectors),
        "small": write_source(tmp_path / "small", small_labels, small_vectors),
    }
    run = open_run(tmp_path / "run", build_settings("x"), train=train).vary({"study.labels": None})
    results = run.evaluate()
    assert results.sources["labels_checked"].tolist() == [150, 30]
    assert results.sources["noise_rate"].tolist() == pytest.approx([0, 40], abs=1)
    flagged = results.suspect_labels.query("source == 'small'")["image"]
    assert set(flagged) == {f"{train['small']}/{small_labels[i]}/{i}.png" for i in range(12)}
    assert results.outliers["image"].tolist() == [f"{train['large']}/a/0.png"]
