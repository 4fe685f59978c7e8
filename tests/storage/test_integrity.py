"""Corruption, unrelated directories, inspection and pruning, on an in-process run."""

import json
import os
import shutil

import numpy as np
import pytest
import tiny
import zarr
from click.testing import CliRunner

import dfisher
from dfisher.cli import main
from dfisher.errors import DfisherError
from dfisher.execution.executor import SerialExecutor
from dfisher.storage.store import Store


def run_stage(corpus, output_directory, stage="evaluate", **settings):
    run = dfisher.Run(output_directory, **tiny.build_run_arguments(corpus, **settings))
    run.context.executor = SerialExecutor()
    return getattr(run, stage)()


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    return tiny.draw_corpus_subset(tmp_path_factory.mktemp("corpus"), per_class=7)


@pytest.fixture(scope="module")
def reference_run(corpus, tmp_path_factory):
    run_stage(corpus, run_copy := tmp_path_factory.mktemp("original"))
    return run_copy


@pytest.fixture
def run_copy(reference_run, tmp_path):
    return shutil.copytree(reference_run, tmp_path / "run")


def invoke_cli(*arguments, **options):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, **options)


def read_files(run_copy, directory):
    return {
        f.relative_to(run_copy): f.read_bytes()
        for f in (run_copy / directory).rglob("*")
        if f.is_file()
    }


def get_modification_times(run_copy):
    return {file: file.stat().st_mtime_ns for file in run_copy.rglob("*") if file.is_file()}


def test_complete_run_is_inspected_and_not_rewritten(corpus, run_copy):
    before = get_modification_times(run_copy)
    run_stage(corpus, run_copy)
    inspection = dfisher.inspect(run_copy, verify=True)
    assert get_modification_times(run_copy) == before
    assert (inspection.state, inspection.faults, inspection.unused) == ("complete", {}, 0)
    assert (inspection.corpora["field"]["images"], inspection.corpora["web"]["skipped"]) == (35, 1)
    assert inspection.size == sum(file.stat().st_size for file in before)
    assert "Encoding field" in invoke_cli("inspect", run_copy).output


def test_verify_detects_corruption_with_unchanged_size_and_mtime(corpus, reference_run, run_copy):
    file, artifact = tiny.find_largest_chunk(run_copy)
    status = file.stat()
    tiny.flip_bit(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert invoke_cli("inspect", run_copy).exit_code == 0
    for arguments in ["--verify"], []:
        result = invoke_cli("inspect", run_copy, *arguments)
        assert (result.exit_code, artifact in result.output) == (1, True)
    run_stage(corpus, run_copy)
    assert read_files(run_copy, "vectors") == read_files(reference_run, "vectors")
    assert invoke_cli("inspect", run_copy, "--verify").exit_code == 0


@pytest.mark.parametrize("kind", ["samples", "model/vocabularies", "model/classifiers", "scores"])
def test_only_the_corrupt_artifact_is_logged_and_recomputed(
    corpus, reference_run, run_copy, kind, caplog
):
    file, artifact = tiny.find_largest_chunk(run_copy, kind)
    before = tiny.get_artifact_stamps(run_copy)
    tiny.flip_bit(file)
    run_stage(corpus, run_copy)
    assert f"{artifact} is corrupt" in caplog.text
    assert {name for name, _ in before.items() - tiny.get_artifact_stamps(run_copy).items()} == {
        artifact
    }
    assert read_files(run_copy, kind) == read_files(reference_run, kind)


def test_changed_vocabulary_invalidates_vectors(corpus, run_copy):
    vocabulary = run_stage(corpus, run_copy, "fit_vocabularies")["sift"]
    before = run_stage(corpus, run_copy, "encode")["test"].directories
    vocabulary.gmm.means[0] += 1  # as another machine might have fitted it
    vocabulary.save(dfisher.Model.load(run_copy).store)
    assert run_stage(corpus, run_copy, "encode")["test"].directories != before


def test_truncated_records_are_rebuilt(corpus, reference_run, run_copy):
    for file in [
        *run_copy.glob("stages/*.json"),
        *run_copy.glob("manifests/*"),
        run_copy / "results.json",
    ]:
        file.write_bytes(file.read_bytes()[:-20])
    (run_copy / "run.json").write_text("")
    run_stage(corpus, run_copy)
    assert dfisher.inspect(run_copy, verify=True).faults == {}
    assert (run_copy / "results.json").read_text() == (reference_run / "results.json").read_text()


def test_model_record_with_wrong_checksum_is_rejected(run_copy):
    record = json.loads((run_copy / "model/model.json").read_text())
    record["sources"]["web"]["weights"][0] += 1
    (run_copy / "model/model.json").write_text(json.dumps(record))
    with pytest.raises(DfisherError, match=r"model\.json is corrupt"):
        dfisher.Model.load(run_copy)


@pytest.mark.parametrize("content", ["{not JSON", '{"someone": "else"}'])
def test_unrelated_directory_with_run_json_is_not_modified(corpus, tmp_path, content):
    (tmp_path / "run.json").write_text(content)
    with pytest.raises(DfisherError, match="not a dfisher run"):
        run_stage(corpus, tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == [content]


def test_prune_requires_a_complete_run_and_keeps_used_and_user_files(corpus, run_copy):
    old, other = tiny.find_largest_chunk(run_copy)[0], {"fisher.pyramid": ["1x1"]}
    (notes := old.parents[2] / "notes.txt").write_text("user data")
    run_stage(corpus, run_copy, "encode", **other)
    assert dfisher.inspect(run_copy).state == "unfinished"
    assert "unfinished" in invoke_cli("prune", run_copy, "--yes").output

    run_stage(corpus, run_copy, **other)
    assert invoke_cli("prune", run_copy, input="n").exit_code == 1
    assert old.exists()
    assert dfisher.inspect(run_copy).unused == dfisher.prune(run_copy) > 0
    assert list(old.parents[2].iterdir()) == [notes]
    before = get_modification_times(run_copy)
    run_stage(corpus, run_copy, **other)
    assert get_modification_times(run_copy) == before


@pytest.mark.parametrize(
    "pattern",
    [
        "scratch/trials/{0}/classifiers/{0}",
        "trials/{0}-scratch-{0}/classifiers/{0}",
        "checkpoints/vocabularies/{0}/000001",
        "vectors/{0}/{0}",
    ],
)
def test_prune_deletes_the_artifacts_of_interrupted_stages(run_copy, pattern):
    before, name = read_files(run_copy, ""), pattern.format("0123456789abcdef")
    Store(str(run_copy)).write(name, {"values": np.arange(3)})
    assert dfisher.prune(run_copy) > 0
    assert read_files(run_copy, "") == before


def test_prune_and_verify_keep_user_files_that_are_named_like_artifacts(run_copy):
    key, vectors = "2027010422150000", min(run_copy.glob("vectors/*"))
    for name in [
        f"predictions/{key}/scores.csv",
        f"vectors/{key}/notes.txt",
        f"scratch/mine/{key}/notes.txt",
        f"checkpoints/torch/{key}/weights.pt",
        f"trials/{key}-scratch/notes.txt",
        f"stages/mine-{key}.json",
        "manifests/mine.parquet",
    ]:
        (run_copy / name).parent.mkdir(parents=True, exist_ok=True)
        (run_copy / name).write_text("{}")
    zarr.open_group(run_copy / f"scores/{key}").create_array("mine", data=np.arange(3))
    shutil.copytree(vectors, run_copy / "backup" / key)
    dfisher.Model.load(run_copy).save(run_copy / "exports" / key)
    before = read_files(run_copy, "")
    assert dfisher.inspect(run_copy, verify=True).faults == {}
    assert dfisher.prune(run_copy) == 0
    assert read_files(run_copy, "") == before


def test_exported_model_can_be_inspected(run_copy, tmp_path):
    dfisher.Model.load(run_copy).save(tmp_path / "model")
    inspection = dfisher.inspect(tmp_path / "model", verify=True)
    assert (inspection.state, inspection.verified, inspection.corpora["web"]) == (
        "model",
        3,
        {"classes": 4},
    )
    file, artifact = tiny.find_largest_chunk(tmp_path / "model", "classifiers")
    shutil.rmtree(file.parents[1])
    assert list(dfisher.inspect(tmp_path / "model").faults) == [artifact]
    assert "is not a run" in invoke_cli("inspect", tmp_path).output


def test_skipped_test_images_are_reported_in_results(corpus, tmp_path):
    broken = shutil.copytree(corpus, tmp_path / "corpus")
    (broken / "test/boat/001.jpg").write_bytes(b"")
    run_stage(broken, tmp_path / "run")
    for name in "results.json", "report.html":
        assert "1 of the 35 test images were skipped" in (tmp_path / "run" / name).read_text(
            "utf-8"
        )


def test_mostly_unreadable_source_stops_the_run(corpus, tmp_path):
    broken = shutil.copytree(corpus, tmp_path / "corpus")
    for index, file in enumerate(sorted(broken.glob("test/*/*.jpg"))[:18]):
        file.write_bytes(np.arange(index).tobytes())
    with pytest.raises(DfisherError, match="18 of the 35 images of test are unusable"):
        run_stage(broken, tmp_path / "other")
