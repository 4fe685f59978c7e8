"""A run of each stored format, on a file system and on object storage. Never regenerate them."""

import shutil
from pathlib import Path

import fsspec
import pytest
from stored import make
from stored.test_stored_presets import assert_released_scores

import dfisher
from dfisher.execution.executor import SerialExecutor
from dfisher.storage.artifacts import FORMAT
from dfisher.storage.records import read_run
from dfisher.storage.store import Store

ARCHIVES = {1: "presets-0.1.0.zip", 2: "presets-0.2.0.zip"}


@pytest.fixture(params=range(1, FORMAT + 1))
def stored(request, tmp_path):
    """The directory of a stored run, which is also uploaded to `memory://uploaded`."""
    shutil.unpack_archive(Path(__file__).with_name(ARCHIVES[request.param]), tmp_path)
    make.load_corpus(tmp_path / "corpus")
    (memory := fsspec.filesystem("memory")).put(f"{tmp_path}/default/run", "uploaded", True)
    assert read_run(Store("memory://uploaded"))["format"] == request.param
    yield tmp_path / "default"
    memory.rm([make.CORPUS, "uploaded"], recursive=True)


def test_run_verifies_and_predicts_from_either_storage(stored):
    for url in stored / "run", "memory://uploaded":
        inspection = dfisher.inspect(url, verify=True)
        assert (inspection.state, inspection.faults, inspection.unused) == ("complete", {}, 0)
        assert inspection.verified > 20
        assert_released_scores(dfisher.Model.load(url), stored / "scores.csv", "default")


@pytest.mark.slow
def test_run_resumes_on_object_storage_and_rewrites_only_a_corrupt_artifact(stored):
    run = dfisher.Run("memory://uploaded", **make.build_run_arguments("default"))
    run.context.executor, vectors = SerialExecutor(), run.store / "vectors"
    corrupt = min(run.store.list_complete("vectors")).removeprefix("vectors/")
    before = vectors.list_files()
    file = next(n for n in before if n in (f"{corrupt}/codes/c.0.0", f"{corrupt}/c/0"))
    vectors.write_file(file, bytes(before[file].size))
    run.evaluate()
    changed = {name for name, _ in vectors.list_files().items() - before.items()}
    assert changed == {f"{corrupt}/c/0", f"{corrupt}/zarr.json"}
    assert read_run(run.store)["format"] == FORMAT
    assert dfisher.inspect(run.store.url, verify=True).faults == {}
