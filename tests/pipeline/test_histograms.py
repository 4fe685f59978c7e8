"""The histogram learners of Bosch et al., through the whole pipeline."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import stripes
from runs import read_script_data

import dfisher
from dfisher import DfisherError, protocols
from dfisher.execution.executor import SerialExecutor
from dfisher.learners.histograms import forest, kernel_svm
from dfisher.learners.histograms.rows import augment_windows, find_regions
from dfisher.learners.protocol import EncodedChunk
from dfisher.maths.histograms.windows import list_sliding_windows, mirror_windows

SMALL = {"words.count": 8, "vocabulary.dimensions": 8, "sample.descriptors": 3000}
FOREST = {"histograms.classifier": "forest", "forest.tests": "learned", "forest.size": 12}


@pytest.fixture(scope="module")
def source_paths(tmp_path_factory):
    root = tmp_path_factory.mktemp("stripes")
    train = stripes.draw_source(root / "train", 12, seed=0)
    return train, stripes.draw_source(root / "test", 4, seed=1)


@pytest.fixture
def open_run(source_paths, tmp_path):
    def open_run(settings=(), name="run", client=None, train=source_paths[0]):
        sources = {"train": {"a": train}, "test": source_paths[1], "preset": "bosch"}
        settings = SMALL | {"channels.phow_hsv": False, "channels.phog_360": False} | dict(settings)
        run = dfisher.Run(
            tmp_path / name, **sources, settings=settings, client=client, progress=False
        )
        if client is None:
            run.context.executor = SerialExecutor()
        return run

    return open_run


def get_accuracy(run):
    return run.evaluate().findings.rows["a"].accuracy.value


@pytest.mark.parametrize("settings", [{}, FOREST], ids=["svm", "forest"])
def test_scores_are_independent_of_workers_and_exported_model_returns_windows(
    open_run, settings, client, source_paths, tmp_path
):
    in_process, distributed = open_run(settings), open_run(settings, "distributed", client)
    assert get_accuracy(distributed) == 100
    np.testing.assert_array_equal(
        *(run.train()["a"].held_out_scores for run in (in_process, distributed))
    )
    photos = [*each for each in read_script_data(tmp_path / "distributed")["classes"]]
    assert {len(photo["window"]) for photo in photos} == {4}

    distributed.model.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "distributed")
    model = dfisher.Model.load(tmp_path / "model")
    scores, located = model.predict(source_paths[1]), model.predict(source_paths[1], windows=True)
    assert all(f"/{top}/" in image for image, top in scores.idxmax(axis=1).items())
    np.testing.assert_array_equal(located[scores.columns], scores)
    windows = located[["window left", "window top", "window right", "window bottom"]].to_numpy()
    assert (windows[:, None] == list_sliding_windows(1)).all(axis=2).any(axis=1).all()


def test_best_window_contains_the_class(open_run, source_paths):
    run = open_run(FOREST | {"histograms.windows": 4, "histograms.levels": 0})
    left, right = (
        dfisher.sources.decoding.decode_image(
            next((source_paths[1] / name).iterdir()).read_bytes()
        ).grey
        for name in ("across", "down")
    )
    model, image = (
        run.model,
        dfisher.sources.decoding.DecodedImage.from_array(np.hstack([left, right])),
    )
    vectors = model.reader.encode([image], model.channels).arrays
    source = model.sources["a"]
    [windows] = source.predict(model.store, EncodedChunk(vectors, model.settings.views)).windows
    across, down = (windows[source.classes.index(name)] for name in ("across", "down"))
    assert across[[0, 2]].mean() < 0.5 < down[[0, 2]].mean()


def test_only_the_missing_tree_batch_is_retrained(open_run, tmp_path):
    [classifier] = open_run(FOREST).train()["a"].model.classifiers
    artifacts = [tmp_path / "run/model" / name / "zarr.json" for name in classifier.pieces]
    deleted_record = artifacts[-1].read_bytes()
    before = [artifact.stat().st_mtime_ns for artifact in artifacts[:-1]]
    artifacts[-1].unlink()
    open_run(FOREST).train()
    assert artifacts[-1].read_bytes() == deleted_record
    assert [artifact.stat().st_mtime_ns for artifact in artifacts[:-1]] == before


def test_forest_too_large_for_one_task_subsamples_its_images(open_run, monkeypatch):
    monkeypatch.setattr(forest, "SAMPLE_BYTES", 1000)
    monkeypatch.setattr(forest, "RIDGE_IMAGES", 18)
    assert get_accuracy(open_run(FOREST | {"histograms.jitter": 1, "images.turn": False})) == 100


def test_regions_are_mirrored_and_jittered_into_every_view(open_run):
    settings = {"histograms": {"regions": 2, "tightness": 0.1, "jitter": 3}, "images.mirror": True}
    run = open_run(FOREST | settings)
    assert get_accuracy(run) == 100
    rows = find_regions(run.context, run.train()["a"].examples, run.settings.histogram_channels)
    unjittered, jittered = augment_windows(rows, 0, seed=0), augment_windows(rows, 3, seed=0)
    assert (rows.windows[:, :2] > 0).any()
    np.testing.assert_array_equal(unjittered.windows[1::2], mirror_windows(rows.windows))
    assert (np.bincount(jittered.images) == 5).all()
    assert (set(unjittered.views), set(jittered.views)) == ({0, 1}, {0, 1, 2, 3})


def test_region_of_one_class_is_ignored_for_other_classes_of_the_image(
    open_run, source_paths, tmp_path
):
    files = sorted(source_paths[0].rglob("*.*"))
    lines = [f"{file},{file.parent.name}" for file in files] + [f"{files[0]},down"]
    (manifest := tmp_path / "two.csv").write_text("\n".join(["path,label", *lines]))
    run = open_run(train=manifest)
    rows = find_regions(run.context, run.train()["a"].examples, run.settings.histogram_channels)
    rows = rows.take(rows.images == np.bincount(rows.images).argmax())
    assert kernel_svm._assign_signs(rows)[1][0].tolist() == [1, 1, -1]
    windows = rows.windows.copy()
    windows[1, 0] = 0.5
    signs = kernel_svm._assign_signs(replace(rows, windows=windows))[1]
    assert signs.tolist() == [[1, 0, -1], [0, 1, -1]]


def test_histogram_channels_blend_with_fisher_channels(open_run):
    run = open_run({"channels.sift": True, "vocabulary.gaussians": 2, "classifier.c": 4})
    assert get_accuracy(run) == 100
    model = run.train()["a"].model
    assert [each.channels for each in model.classifiers] == [("sift",), ("phog_180", "phow_grey")]
    assert min(model.weights) > 0.05


def test_svm_row_limit_is_checked_before_reading_images(open_run, monkeypatch, tmp_path):
    monkeypatch.setattr(kernel_svm, "MAX_ROWS", 50)
    with pytest.raises(DfisherError, match=r"72 rows.*bosch-forest.*jitter"):
        open_run({"histograms.jitter": 1}).evaluate()
    assert not (tmp_path / "run/samples").exists()


def test_svm_row_limit_applies_to_the_splits_of_a_protocol(
    client, source_paths, monkeypatch, tmp_path
):
    monkeypatch.setattr(kernel_svm, "MAX_ROWS", 30)  # The source has 36 images, and a split 27.
    settings = SMALL | {"channels.phow_hsv": False, "channels.phog_360": False}
    options = {"preset": "bosch", "settings": settings, "client": client, "progress": False}
    table = protocols.table3(source_paths[0], tmp_path, train_images=[9], splits=1, **options)
    assert table.loc[0, "accuracy"] == 100


def test_plan_includes_svm_distance_matrix_memory(open_run):
    without_jitter, with_jitter = (
        open_run({"histograms.jitter": n}).plan().memory for n in (0, 99)
    )
    distances = (36 * 100) ** 2 * 2 * 4 * np.dtype(np.uint16).itemsize  # 2 channels, 4 levels
    assert distances < with_jitter - without_jitter < 2 * distances


def test_ineffective_settings_are_rejected(open_run, source_paths, tmp_path):
    with pytest.raises(DfisherError, match="no effect"):
        open_run({"forest.ferns": True})
    with pytest.raises(DfisherError, match="preset bosch"):
        dfisher.Run(tmp_path, train={"a": source_paths[0]}, settings={"histograms.regions": 3})


@pytest.mark.slow
def test_bosch_protocol_returns_every_table_and_figure(client, source_paths, tmp_path):
    settings = SMALL | {"channels.phow_hsv": False, "channels.phog_360": False}
    options = {"settings": settings, "client": client, "progress": False}
    tables = protocols.bosch(
        source_paths[0], tmp_path, train_images=[9], splits=1, jitter=2, **options
    )
    assert [len(table) for table in tables.values()] == [5, 6, 7, 25, 14, 12]
    assert tables["table3"]["accuracy"].min() > 80
    assert {"phog_180", "phow_grey", "all"} < set(tables["table2"].columns)
    assert (tmp_path / "bosch-figure6.png").read_bytes().startswith(b"\x89PNG")
    assert not list(tmp_path.rglob("classifiers/*/*"))
