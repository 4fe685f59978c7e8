"""A run that release 0.1.0 made. If a test fails, fix the reader; never regenerate the run."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dfisher


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    shutil.unpack_archive(Path(__file__).with_name("run.zip"), directory)
    return directory


def test_stored_run_verifies_and_its_results_open(stored):
    inspection = dfisher.inspect(stored / "run", verify=True)
    assert (inspection.state, inspection.faults, inspection.corpora["field"]["images"]) == (
        "complete",
        {},
        12,
    )
    table = dfisher.Results.load(stored / "run").table
    assert list(table.loc["studio"].dropna().index) == ["fish", "flower"]


def test_stored_model_predicts_the_same_scores(stored):
    expected = pd.read_csv(stored / "scores.csv", index_col="image")
    actual = dfisher.Model.load(stored / "run").predict(stored / "images")
    assert list(actual.columns) == list(expected.columns) == ["boat", "fish", "flower"]
    # Another processor may round a value to the next 4-bit code.
    np.testing.assert_allclose(actual, expected, atol=0.05 * expected.to_numpy().std())


def test_predict_command_imports_only_what_it_uses(stored, tmp_path):
    photo = min((stored / "images").rglob("*.jpg"))
    expected = dfisher.Model.load(stored / "run").predict(photo)  # This compiles the kernels.
    code = "import sys, dfisher.cli; dfisher.cli.main(standalone_mode=False); print(*sys.modules)"
    arguments = ["predict", stored / "run", photo, "--out", tmp_path / "scores.csv"]
    modules = subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split()
    slow = {"dask", "jinja2", "pandas", "scipy.sparse", "scipy.special", "zarr"}
    assert not slow.intersection(modules)
    actual = pd.read_csv(tmp_path / "scores.csv", index_col="image")
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
