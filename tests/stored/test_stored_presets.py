"""Runs and exported models that release 0.1.0 made with `make.py`. Never regenerate them."""

import shutil
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
from stored import make

import dfisher
from dfisher.storage.inventory import INVENTORY
from dfisher.storage.records import read_run, write_record
from dfisher.storage.store import Store

pytestmark = pytest.mark.parametrize("preset", make.SETTINGS_BY_PRESET)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).with_name("presets-0.1.0.zip"), directory)
    make.load_corpus(directory / "corpus")
    yield directory
    fsspec.filesystem("memory").rm(make.CORPUS, recursive=True)


def assert_released_scores(model, expected_path, preset):
    expected = pd.read_csv(expected_path, index_col="image")
    actual = make.predict_scores(model, preset)
    assert list(actual.index) == list(expected.index)
    assert list(actual.columns) == list(expected.columns)
    # Another processor may round a value to the next 4-bit code, or to another visual word.
    np.testing.assert_allclose(actual, expected, atol=0.05 * expected.to_numpy().std())


def list_encoding_files(run):
    """Return the modification time of each file whose computation reads images."""
    paths = (*(run / name).rglob("*") for name in ("samples", "model/vocabularies", "vectors"))
    return {path: path.stat().st_mtime_ns for path in paths if path.is_file()}


def test_released_run_verifies_and_has_the_same_results(archive, preset):
    inspection = dfisher.inspect(archive / preset / "run", verify=True)
    assert (inspection.state, inspection.version, inspection.faults) == ("complete", "0.1.0", {})
    expected = pd.read_csv(archive / preset / "table.csv", index_col="row")
    pd.testing.assert_frame_equal(dfisher.Results.load(archive / preset / "run").table, expected)


@pytest.mark.parametrize("kind", ["run", "model"])
def test_released_model_predicts_the_same_scores(archive, preset, kind):
    model = dfisher.Model.load(archive / preset / kind)
    assert_released_scores(model, archive / preset / "scores.csv", preset)


def test_released_model_can_be_exported_again(archive, preset, tmp_path):
    dfisher.Model.load(archive / preset / "run").save(tmp_path / "model")
    model = dfisher.Model.load(tmp_path / "model")
    assert_released_scores(model, archive / preset / "scores.csv", preset)


@pytest.mark.slow
def test_rerun_of_released_run_encodes_no_image(archive, preset, client, tmp_path):
    run = shutil.copytree(archive / preset / "run", tmp_path / "run")
    expected = list_encoding_files(run)
    assert any("vectors" in path.relative_to(run).parts for path in expected)
    results = dfisher.run(run, client=client, **make.build_run_arguments(preset))
    assert list_encoding_files(run) == expected
    assert list(results.sources["listed"]) == [15, 10]
    assert dfisher.inspect(run, verify=True).faults == {}


@pytest.mark.slow
def test_released_run_follows_its_moved_sources(archive, preset, client, tmp_path):
    run = shutil.copytree(archive / preset / "run", tmp_path / "run")
    expected, arguments = list_encoding_files(run), make.build_run_arguments(preset)
    arguments["train"] = {name: archive / "corpus" / name for name in arguments["train"]}
    arguments |= {name: archive / "corpus" / name for name in ("val", "test") if arguments[name]}
    with dfisher.Run(run, client=client, **arguments) as moved:
        moved.encode()
    assert list_encoding_files(run) == expected


def test_prune_recognises_every_cached_file_of_a_released_run(archive, preset, tmp_path):
    run = shutil.copytree(archive / preset / "run", tmp_path / "run")
    assert dfisher.prune(run) == 0
    store = Store(str(run))
    write_record(store, "run.json", read_run(store) | {"folders": []})
    (run / "model/model.json").unlink()
    dfisher.prune(run)
    remaining = {name for name in store.list_sizes() if "/" in name}
    assert {name for name in remaining if not name.startswith("manifests/")} == {INVENTORY}
