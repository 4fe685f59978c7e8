"""One command's model is never paired with another's results."""

import shutil

import pandas as pd
import pixel_vectors
import pytest
from runs import open_run

import dfisher
from dfisher.errors import DfisherError
from dfisher.storage.publishing import OutputFiles, publish_outputs
from dfisher.storage.store import Store

SETTINGS = pixel_vectors.build_settings("signal") | {"audit.duplicates": True, "classifier.c": 1}
VARIANT = {"classifier.loss": "logistic", "audit.duplicates": False}
OUTPUTS = "model/model.json", "results.json", "duplicates.csv", "report.html"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    for seed, name in enumerate(["a", "test"]):
        labels, vectors = pixel_vectors.draw_vectors(per_class=12, separation=20, seed=seed)
        pixel_vectors.write_source(root / name, labels, vectors)
    original = min(root.glob("a/*/*"))
    shutil.copy(original, original.with_stem("copy"))
    return {"train": {"a": root / "a"}, "test": root / "test"}


@pytest.fixture(scope="module")
def reference_run(sources, tmp_path_factory):
    """A finished run that also holds the work of its variant."""
    run = open_run(directory := tmp_path_factory.mktemp("run"), SETTINGS, **sources)
    run.vary(VARIANT).evaluate()
    run.evaluate()
    return directory


@pytest.fixture
def run(sources, reference_run, tmp_path):
    return open_run(shutil.copytree(reference_run, tmp_path / "run"), SETTINGS, **sources)


def read_outputs(directory):
    return {name: (directory / name).read_bytes() for name in OUTPUTS}


def test_run_keeps_its_model_and_results_after_a_variant(run, sources, tmp_path):
    run.evaluate()
    expected = dfisher.Model.load(tmp_path / "run").predict(sources["test"])
    loaded, variant = dfisher.Results.load(tmp_path / "run"), run.vary(VARIANT)
    assert variant.evaluate().duplicates.empty
    assert not variant.model.predict(sources["test"]).equals(expected)
    pd.testing.assert_frame_equal(run.model.predict(sources["test"]), expected)
    assert len(run.evaluate().duplicates) == 2
    with pytest.raises(DfisherError, match=r"duplicates\.csv cannot be used"):
        _ = loaded.duplicates


@pytest.mark.slow
@pytest.mark.parametrize("interrupted_at", ["run.json", *OUTPUTS])
def test_interrupted_command_changes_nothing_or_is_detected(
    run, tmp_path, monkeypatch, interrupted_at
):
    directory, write_file = tmp_path / "run", Store.write_file
    before = read_outputs(directory)

    def write_or_interrupt(store, name, content):
        if name == interrupted_at:
            raise KeyboardInterrupt
        write_file(store, name, content)

    with monkeypatch.context() as patch:
        patch.setattr(Store, "write_file", write_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            run.vary(VARIANT).evaluate()
    inspection = dfisher.inspect(directory, verify=True)
    assert inspection.state == "unfinished"
    if interrupted_at == "run.json":
        assert (read_outputs(directory), inspection.faults) == (before, {})
    else:
        stale = {name for name, content in read_outputs(directory).items() & before.items()}
        assert stale & {*inspection.faults} == stale >= {interrupted_at}
        for name, reader in ("model/model.json", dfisher.Model), ("results.json", dfisher.Results):
            if name in stale:
                with pytest.raises(DfisherError, match="from another command"):
                    reader.load(directory)
    run.vary(VARIANT).evaluate()
    assert dfisher.inspect(directory, verify=True).faults == {}


def test_model_of_another_command_is_detected_in_a_complete_run(run, tmp_path):
    model_file = tmp_path / "run/model/model.json"
    earlier = model_file.read_bytes()
    run.vary(VARIANT).evaluate()
    model_file.write_bytes(earlier)
    assert list(dfisher.inspect(tmp_path / "run").faults) == ["model/model.json"]
    for reader in dfisher.Model, dfisher.Results:
        with pytest.raises(DfisherError, match="from another command"):
            reader.load(tmp_path / "run")


@pytest.mark.parametrize("overtaken_at", ["run.json", "a.csv", "b.csv"])
def test_concurrent_jobs_leave_the_files_of_one(tmp_path, monkeypatch, overtaken_at):
    store, write_file, pending = Store(str(tmp_path)), Store.write_file, [b"second"]

    def write_after_other_job(store, name, content):
        if name == overtaken_at and pending:
            publish_outputs(store, dict.fromkeys(["a.csv", "b.csv"], pending.pop()), {})
        write_file(store, name, content)

    monkeypatch.setattr(Store, "write_file", write_after_other_job)
    publish_outputs(store, dict.fromkeys(["a.csv", "b.csv"], b"first"), {})
    files = OutputFiles.load(store)
    assert (files.read("a.csv"), files.read("b.csv"), pending) == (b"first", b"first", [])


def test_obsolete_outputs_are_deleted_unless_edited(tmp_path):
    store = Store(str(tmp_path))
    publish_outputs(store, dict.fromkeys(["kept.csv", "edited.csv", "obsolete.csv"], b"1"), {})
    (tmp_path / "edited.csv").write_text("annotated")
    publish_outputs(store, {"kept.csv": b"2"}, {})
    assert sorted(store.list_sizes()) == ["edited.csv", "kept.csv", "run.json"]
