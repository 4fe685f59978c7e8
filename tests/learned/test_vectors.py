import shutil

import dask.array as da
import numpy as np
import pytest
import stripes
import tiny
from click.testing import CliRunner

import dfisher
from dfisher import DfisherError, Vectors
from dfisher.api import vectors
from dfisher.cli import main
from dfisher.estimators import LinearClassifier
from dfisher.features.reading import NO_DESCRIPTORS
from dfisher.sources.loading import load_image


def test_vectors_rows_match_images_and_labels(run, data_directory, monkeypatch):
    monkeypatch.setattr(vectors, "_BLOCK_VALUES", 5000)
    actual = Vectors.load(data_directory / "run", "a")
    assert isinstance(actual.array, da.Array)
    assert actual.array.shape == (36, 128 + 8 * 5 * 2 * 9)
    assert max(actual.array.chunks[0]) == 5
    rows = actual.array.compute()
    assert rows.dtype == np.float32

    descriptor, encoder = run.model.channels["sift"]
    for row, target, (image, label) in zip(
        rows, actual.targets, actual.manifest.values, strict=True
    ):
        [descriptors] = descriptor.describe([load_image(image, 1024)])
        exact, mean = encoder.compute_vector(descriptors).ravel(), row[actual.columns["mean"]]
        np.testing.assert_allclose(row[actual.columns["sift"]], exact, atol=exact.std() / 2)
        assert np.linalg.norm(mean) == pytest.approx(1, abs=1e-3)
        assert label == image.split("/")[-2] == actual.classes[target.argmax()]
    sift_array = Vectors.load(data_directory / "run", "a", channel="sift").array
    np.testing.assert_array_equal(sift_array, rows[:, actual.columns["sift"]])


def test_estimator_fits_on_lazy_array(run):
    train, test = (Vectors.load(run.store.url, name) for name in ("a", "test"))
    model = LinearClassifier(random_state=0).fit(train.array, train.manifest["label"])
    assert model.score(test.array, test.manifest["label"]) > 0.8


def test_encode_command_matches_stored_vectors(run, data_directory, tmp_path):
    (tmp_path / "flat").mkdir()
    for file in (data_directory / "a/down").iterdir():
        shutil.copy(file, tmp_path / "flat")

    def invoke_encode(out):
        arguments = ["encode", run.store.url, str(tmp_path / "flat"), "--out", str(tmp_path / out)]
        result = CliRunner().invoke(main, arguments)
        assert result.exit_code == 0, result.output
        return result.output

    assert "broken.jpg" in invoke_encode("packed")
    before = stripes.get_modification_times(tmp_path / "packed", "vectors")
    invoke_encode("packed")
    assert stripes.get_modification_times(tmp_path / "packed", "vectors") == before
    invoke_encode("plain.npz")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["flat", "packed", "plain.npz"]

    stored, packed = Vectors.load(run.store.url, "a"), Vectors.load(tmp_path / "packed")
    expected = dict(zip(stored.manifest["image"], stored.array.compute(), strict=True))
    with np.load(tmp_path / "plain.npz") as plain:
        assert plain["images"].tolist() == packed.manifest["image"].tolist()
        names = [f"{data_directory}/a/down/{image.split('/')[-1]}" for image in plain["images"]]
        assert len(names) == 12
        np.testing.assert_array_equal(plain["vectors"], [expected[name] for name in names])
        np.testing.assert_array_equal(plain["vectors"], packed.array)


def test_corrupt_chunk_raises_and_is_reencoded(run, data_directory, tmp_path):
    actual = dfisher.encode(run.model, data_directory / "test", tmp_path / "out")
    tiny.flip_bit(tiny.find_largest_chunk(tmp_path / "out")[0])
    with pytest.raises(DfisherError, match="corrupt"):
        actual.array.compute()
    reencoded = dfisher.encode(run.model, data_directory / "test", tmp_path / "out")
    assert np.isfinite(reencoded.array.compute()).all()


def test_invalid_arguments_raise_specific_errors(run, data_directory, tmp_path):
    with pytest.raises(DfisherError, match="corpora: test, a, b"):
        Vectors.load(run.store.url)
    with pytest.raises(DfisherError, match="Choose from: mean, sift"):
        Vectors.load(run.store.url, "a", channel="colour")
    with pytest.raises(DfisherError, match="not a run"):
        Vectors.load(tmp_path)
    for occupied in data_directory / "a", run.store.url:
        with pytest.raises(DfisherError, match="Nothing was written"):
            dfisher.encode(run.model, data_directory / "test", occupied)
    with pytest.raises(DfisherError, match="format"):
        dfisher.encode(run.model, data_directory / "test", tmp_path / "vectors.csv")
    with pytest.raises(DfisherError, match="No image"):
        dfisher.encode(run.model, data_directory / "a/down/broken.jpg", tmp_path / "none")


def test_pooled_encoder_reports_length_for_empty_batch(run):
    _, encoder = run.model.channels["mean"]
    piece = encoder.finish([encoder.encode([NO_DESCRIPTORS])])
    assert (piece["length"], len(piece["codes"])) == (128, 0)
