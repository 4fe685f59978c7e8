"""Images and embeddings that are held in memory."""

import numpy as np
import pandas as pd
import pytest
import stripes
from click.testing import CliRunner
from PIL import Image

import dfisher
from dfisher import DfisherError
from dfisher.cli.inference import predict
from dfisher.execution.executor import SerialExecutor
from dfisher.execution.preflight import get_example_url
from dfisher.sources.unlabelled import list_images


def open_run(output_directory, settings=(), **sources):
    run = dfisher.Run(
        output_directory, preset="paper", settings=stripes.SETTINGS, progress=False, **sources
    ).vary(dict(settings))
    run.context.executor = SerialExecutor()
    return run


def list_files(directory):
    return sorted(directory.rglob("*.jpg"))


def read_pixels(file):
    with Image.open(file) as image:
        return np.asarray(image)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return list_files(stripes.draw_source(tmp_path_factory.mktemp("images"), 8, seed=0))


@pytest.fixture(scope="module")
def model(files, tmp_path_factory):
    """A model trained on a DataFrame of arrays and Pillow images."""
    images = [
        Image.fromarray(read_pixels(f)) if i % 2 else read_pixels(f) for i, f in enumerate(files)
    ]
    frame = pd.DataFrame({"image": images, "label": [file.parent.name for file in files]})
    return open_run(tmp_path_factory.mktemp("run"), train={"a": frame}).model


def test_list_gives_the_rows_of_its_files_in_its_own_order(model, files, tmp_path):
    chosen = [files[index] for index in (20, 3, 11, 3, 0, 9)]
    pixels = list(map(read_pixels, chosen))
    images = [chosen[0], pixels[1], Image.fromarray(pixels[2]), str(chosen[3]), pixels[4] / 255]
    images.append(chosen[5].read_bytes())
    names, directory = list(map(str, chosen)), files[0].parents[1]
    expected = model.predict(directory).loc[names]
    assert list(expected.idxmax(axis=1)) == [file.parent.name for file in chosen]

    actual = model.predict(images)
    assert list(actual.index) == [names[0], "1", "2", names[3], "4", "5"]
    for scores in actual, model.score(images), model.score(np.stack(pixels)), model.predict(chosen):
        np.testing.assert_allclose(scores, expected, atol=1e-5)
    np.testing.assert_allclose(model.predict(pixels[0]), expected[:1], atol=1e-5)

    whole = dfisher.encode(model, directory, tmp_path / "whole").array.compute()
    for step in 1, -1:  # The second call finds the first one's vectors in the directory.
        vectors = dfisher.encode(model, images[::step], tmp_path / "list").array.compute()
        np.testing.assert_array_equal(vectors[::step], whole[list(map(files.index, chosen))])


def test_missing_file_in_a_list_has_no_scores(model, files):
    assert np.isnan(model.score(["missing.jpg", files[0]])).all(axis=1).tolist() == [True, False]
    assert model.score([]).shape == (0, 3)


@pytest.mark.parametrize(
    "images",
    [None, 3, {"a": 1}, [None], [3], [object()], [["a"]], np.array(1), np.zeros((2, 3, 9, 9))],
)
def test_wrong_type_raises_dfisher_error(model, images, tmp_path):
    for function in model.predict, model.score, lambda x: dfisher.encode(model, x, tmp_path):
        with pytest.raises(DfisherError):
            function(images)


def test_workers_need_no_file_for_an_image_in_memory(files):
    pixels = read_pixels(files[0])
    assert get_example_url(list_images([pixels], None, 512, map)) == ""
    assert get_example_url(list_images([pixels, files[0]], None, 512, map)) == str(files[0])


def draw_embeddings(files, seed):
    """One-hot vectors of each file's class, with noise."""
    labels = pd.get_dummies([file.parent.name for file in files]).set_axis(files)
    return labels + np.random.default_rng(seed).normal(0, 0.05, labels.shape)


def test_embeddings_are_a_channel_for_run_and_predict(files, tmp_path):
    table = draw_embeddings(files, 0)
    channel = dfisher.Embeddings.write(tmp_path / "train.npz", table[1:])
    settings = {"channels": {"sift": False, "clip": channel}}
    run = open_run(tmp_path / "run", settings, train={"a": files[0].parents[1]})
    run.evaluate()
    assert list(run.encode()["a"].skipped.values()) == [f"no embedding in {channel.file}"]
    vectors = dfisher.Vectors.load(tmp_path / "run")
    expected = table.rename(index=str).loc[vectors.manifest["image"]].to_numpy()
    expected = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose(vectors.array.compute(), expected, atol=1e-3)

    # Relative names, whose vectors contradict the pixels.
    others = list_files(stripes.draw_source(tmp_path / "new", 1, seed=1))
    names = [str(file.relative_to(tmp_path)) for file in others]
    np.savez(tmp_path / "new.npz", images=names, vectors=np.eye(3)[::-1])
    model = dfisher.Model.load(tmp_path / "run")
    with pytest.raises(DfisherError, match="no embedding in"):
        model.predict(others)
    with pytest.raises(DfisherError, match="have 2 values"):
        model.replace_embeddings(dfisher.Embeddings.write(tmp_path / "2.npz", {"a.jpg": [0, 1]}))
    dfisher.Embeddings.write(channel.file, table)
    with pytest.raises(DfisherError, match="has changed"):
        model.predict(files)

    (tmp_path / "train.npz").unlink()
    arguments = [tmp_path / "run", tmp_path / "new", "--out", tmp_path / "scores.csv"]
    arguments += ["--embeddings", tmp_path / "new.npz"]
    CliRunner().invoke(predict, list(map(str, arguments)), catch_exceptions=False)
    scores = pd.read_csv(tmp_path / "scores.csv", index_col="image")
    assert list(scores.idxmax(axis=1)) == ["slanted", "down", "across"]


@pytest.mark.parametrize(
    ("vectors", "message"),
    [
        (np.eye(2), "must be a DataFrame"),
        (pd.DataFrame(np.eye(2)), "indexed by image path"),
        ({"a.jpg": [1], "b.jpg": [1, 2]}, "one length"),
        ({"a.jpg": 1}, r"\(N, length\)"),
        ({"a.jpg": [np.nan]}, "a.jpg has NaN"),
        ({"a.jpg": [1], "./a.jpg": [2]}, "two different vectors"),
    ],
)
def test_invalid_embeddings_are_rejected(vectors, message, tmp_path):
    with pytest.raises(DfisherError, match=message):
        dfisher.Embeddings.write(tmp_path / "embeddings.npz", vectors)
