"""Equal inputs give equal results, and complete work is not repeated."""

import json
import tarfile

from runs import open_run
from stripes import get_modification_times
from textures import ALL_STUDIES, ANGLES, draw_source, list_images, write_manifest

from dfisher import Results


def test_shard_is_reindexed_only_if_modified(tmp_path, monkeypatch):
    source, opened, open_tar = draw_source(tmp_path / "a", 3, 1), [], tarfile.open
    (shards := tmp_path / "shards").mkdir()

    def write_shard(name):
        with open_tar(shards / f"{name}.tar", "w") as tar:
            tar.add(source / name, ".")

    def record_open(fileobj, **options):
        opened.append(fileobj.name)
        return open_tar(fileobj=fileobj, **options)

    def count_images():
        opened.clear()
        run = open_run(tmp_path / "run", train={"a": shards})
        return run.list_images()["a"].labels.counts.tolist()

    for name in ANGLES:
        write_shard(name)
    monkeypatch.setattr(tarfile, "open", record_open)
    assert (count_images(), len(opened)) == ([3, 3, 3], 3)
    [index_path] = tmp_path.glob("run/manifests/index-*")
    written = index_path.stat().st_mtime_ns
    assert (count_images(), opened, index_path.stat().st_mtime_ns) == ([3, 3, 3], [], written)
    list_images(source / "flat")[0].unlink()
    write_shard("flat")
    assert (count_images(), opened) == ([2, 3, 3], [str(shards / "flat.tar")])


def test_complete_run_is_not_rewritten_and_a_deleted_report_is_restored(study_run):
    root, sources, run = study_run
    before = get_modification_times(root / "run")
    report = (root / "run" / "report.html").read_bytes()
    reopened = open_run(root / "run", ALL_STUDIES, **sources)
    reopened.context.executor.submit = reopened.context.executor.map_ordered = None
    assert reopened.evaluate() == run.evaluate() == Results.load(root / "run")
    assert get_modification_times(root / "run") == before
    (root / "run" / "report.html").unlink()
    open_run(root / "run", ALL_STUDIES, **sources).evaluate()
    assert (root / "run" / "report.html").read_bytes() == report


def test_directories_manifests_and_shards_give_equal_results(tmp_path, study_run):
    root, sources, _ = study_run
    manifest_path = write_manifest(
        tmp_path / "big.csv", [(p, p.parent.name) for p in list_images(root / "big")][::-1]
    )
    (shards := tmp_path / "shards").mkdir()
    for directory in (root / "small").iterdir():
        with tarfile.open(shards / f"{directory.name}.tar", "w") as shard:
            for path in list_images(directory):
                shard.add(path, path.name)
    train = {"big": manifest_path, "small": shards}
    open_run(tmp_path / "run", ALL_STUDIES, train=train, test=sources["test"]).evaluate()
    first, second = (json.loads((p / "run" / "results.json").read_text()) for p in (root, tmp_path))
    assert first == second
