import shutil

import literal
import numpy as np
import pytest
import stripes
import zarr

import dfisher
from dfisher import DfisherError
from dfisher.learners import linear
from dfisher.maths.linear.codes import Packed
from dfisher.sources.decoding import decode_image
from dfisher.stages import planning


def read_vectors(run, corpus="a", channel="sift"):
    artifacts = run.encode()[corpus].pieces[channel]
    return np.vstack([Packed.from_arrays(run.store.read(name)).unpack() for name in artifacts])


def get_mean_ap(run, row="a"):
    return run.evaluate().findings.rows[row].mAP.value


def test_stored_vectors_match_the_literal_equations(open_run):
    run = open_run({"fisher.codes": "float32", "images.mirror": True})
    vocabulary, stored = run.fit_vocabularies()["sift"], read_vectors(run)
    with open(run.list_images()["a"].manifest.table["url"][40].as_py(), "rb") as file:
        image = decode_image(file.read())
    views = run.settings.channels["sift"].build_descriptor().describe([image, image.mirror()])
    for row, view in zip((80, 81), views, strict=True):
        x, grids = vocabulary.projection(view), ((1, 1), (3, 1), (2, 2))
        expected = literal.compute_fisher_vector(vocabulary.gmm, x, view.patches, grids)
        assert literal.compute_cosine(stored[row], expected) > 0.999


def test_artifacts_open_as_plain_zarr_groups(open_run):
    run = open_run()
    artifact = run.encode()["a"].pieces["sift"][0]
    group = zarr.open_group(f"{run.store.url}/{artifact}", mode="r")
    for name, array in run.store.read(artifact).items():
        np.testing.assert_array_equal(group[name][...], array)


def test_stored_descriptors_give_equal_vectors_and_are_reused_for_a_new_vocabulary(
    open_run, tmp_path
):
    streamed, stored = open_run(), open_run({"images.store_descriptors": True}, name="stored")
    np.testing.assert_array_equal(read_vectors(stored), read_vectors(streamed))
    expected = read_vectors(streamed.vary({"vocabulary.gaussians": 3}))
    later = stored.vary({"vocabulary.gaussians": 3})
    later.list_images()
    for file in tmp_path.glob("*/*/*.jpg"):
        file.write_bytes(b"no longer an image")
    np.testing.assert_array_equal(read_vectors(later), expected)


def test_complete_run_writes_nothing_and_submits_no_tasks(open_run, tmp_path):
    first = get_mean_ap(open_run())
    assert first > 95
    before, again = stripes.get_modification_times(tmp_path / "run"), open_run()
    again.context.executor.submit = again.context.executor.map_ordered = None
    assert get_mean_ap(again) == first
    assert stripes.get_modification_times(tmp_path / "run") == before


def test_added_image_is_encoded_incrementally_and_removed_image_is_masked(
    open_run, train_source, tmp_path
):
    old = read_vectors(open_run())
    before = stripes.get_modification_times(
        tmp_path / "run", "vectors", "samples", "model/vocabularies"
    )
    stripes.draw_source(train_source, 1, seed=5, classes=["down"])
    (train_source / "across" / "0-0.jpg").unlink()
    run = open_run()
    np.testing.assert_array_equal(read_vectors(run)[:-1], old)
    assert run.train()["a"].examples.labels.counts.tolist() == [15, 17, 16]
    assert before.items() <= stripes.get_modification_times(tmp_path / "run").items()


def test_new_labels_or_pinned_sample_reuse_vectors_and_vocabulary(open_run, train_source, tmp_path):
    open_run().train()
    before = stripes.get_modification_times(tmp_path / "run", "vectors", "model/vocabularies")
    relabelled = {
        "source": train_source,
        "classes": {"straight": ["across", "down"], "slanted": "slanted"},
    }
    assert set(open_run(train={"a": relabelled}).train()["a"].model.classes) == {
        "straight",
        "slanted",
    }
    assert (
        stripes.get_modification_times(tmp_path / "run", "vectors", "model/vocabularies") == before
    )
    train = {"a": train_source, "b": stripes.draw_source(tmp_path / "b", 6, seed=2)}
    extended = open_run({"sample.sources": "a"}, train=train)
    assert extended.fit_vocabularies()["sift"].name == open_run().fit_vocabularies()["sift"].name


def test_vocabulary_is_independent_of_test_images(open_run):
    with_test, without = open_run(), open_run(name="other", test=None)
    means = [run.fit_vocabularies()["sift"].gmm.means for run in (with_test, without)]
    np.testing.assert_array_equal(*means)


def test_unreadable_image_is_listed_and_encodes_as_zeros(open_run, train_source, tmp_path):
    (train_source / "down" / "broken.jpg").write_bytes(b"<html>")
    run = open_run()
    assert get_mean_ap(run) > 95
    assert "broken.jpg" in (tmp_path / "run" / "skipped.csv").read_text()
    assert (~read_vectors(run).any(axis=1)).sum() == 1


@pytest.mark.parametrize(
    "classifier", [{"partitions": 2}, {"rule": "primal"}, {"loss": "logistic"}]
)
def test_each_solver_configuration_learns_the_classes(open_run, classifier):
    assert get_mean_ap(open_run({"classifier": {"c": 4, **classifier}})) > 95


def test_single_class_chunks_train_as_accurately_as_mixed_chunks(open_run, tmp_path):
    directory, settings = tmp_path / "sorted", {"classifier": {"c": 4, "partitions": 3}}
    for seed, name in enumerate(stripes.DIRECTIONS, 10):
        stripes.draw_source(directory, 30, seed, [name], noise=90)
        open_run(train={"a": directory}).list_images()
    by_class, mixed = (
        open_run(settings, output_directory, train={"a": directory})
        for output_directory in ("run", "mixed")
    )
    assert np.diff(by_class.list_images()["a"].manifest.starts).tolist() == [30, 30, 30]
    assert get_mean_ap(by_class) >= get_mean_ap(mixed) - 1 > 70  # chance is about 40


def test_scores_are_independent_of_class_block_size(open_run, test_source, monkeypatch):
    whole = open_run({"classifier.c": 1}).model.predict(test_source)
    monkeypatch.setattr(linear, "CLASS_BLOCK", 2)
    model = open_run({"classifier.c": 1}, name="blocks").model
    assert len(model.sources["a"].classifiers[0].pieces) == 2
    np.testing.assert_allclose(model.predict(test_source), whole, atol=1e-5)


@pytest.mark.parametrize(
    ("peak", "positives", "expected"), [(4, 500, 4), (0.25, 500, 0.25), (64, 500, 64), (0.25, 9, 4)]
)
def test_c_search_finds_the_optimum_unless_the_gain_is_insignificant(peak, positives, expected):
    def measure_quality(*candidates):
        return {c: np.full(3, -0.02 * abs(np.log(c / peak))) for c in candidates}

    assert linear.search_regularisation(measure_quality, positives) == expected


@pytest.mark.parametrize(("scatter", "expected"), [(0.001, 1), (0.02, 4)])
def test_c_search_ignores_a_gain_that_the_classes_scatter_explains(scatter, expected):
    gains = 0.005 + scatter * np.tile([-1, 1], 10)

    def measure_quality(*candidates):
        return {c: gains * (c == 1) for c in candidates}

    assert linear.search_regularisation(measure_quality, 5000) == expected


def test_exported_model_reproduces_the_stored_test_scores(open_run, test_source, tmp_path):
    run = open_run({"channels.colour": {"patch": 16, "step": 8}})
    run.model.save(tmp_path / "copy")
    [artifact] = run.store.list_complete("scores")
    stored_scores = run.store.read(artifact)["scores"]
    names = run.list_images()["test"].manifest.table["image"].to_pylist()
    shutil.rmtree(tmp_path / "run")
    (test_source / "down" / "broken.jpg").touch()

    model = dfisher.Model.load(tmp_path / "copy")
    predicted = model.predict(test_source)
    assert list(predicted) == ["across", "down", "slanted"]
    np.testing.assert_allclose(predicted.loc[names], stored_scores, atol=1e-6)
    assert predicted.loc[str(test_source / "down" / "broken.jpg")].isna().all()
    with open(names[0], "rb") as file:
        np.testing.assert_allclose(
            model.score([decode_image(file.read()).grey]), stored_scores[:1], atol=1e-6
        )


def test_custom_descriptor_is_recorded_by_import_path_and_settings(open_run, test_source, tmp_path):
    run = open_run({"channels": {"sift": False, "custom": stripes.GradientDescriptor(step=3)}})
    assert get_mean_ap(run) > 95
    model = dfisher.Model.load(tmp_path / "run")
    assert model.channels["custom"][0] == stripes.GradientDescriptor(step=3)
    assert (model.predict(test_source / "down").idxmax(axis=1) == "down").all()


def test_single_class_source_is_rejected_before_any_image_is_read(open_run, tmp_path):
    single_class = stripes.draw_source(tmp_path / "lone", 9, seed=3, classes=["down"])
    with pytest.raises(DfisherError, match="no negatives"):
        open_run(train={"lone": single_class}).train()
    assert not (tmp_path / "run" / "samples").exists()


def test_images_far_smaller_than_a_patch_raise_an_error_naming_min_side(open_run):
    with pytest.raises(DfisherError, match=r"0 sift descriptors.*min_side"):
        open_run({"channels.sift.patch": 512}).fit_vocabularies()


def test_plan_writes_nothing_and_estimates_vector_size(open_run, tmp_path):
    run = open_run({"fisher.codes": "float32", "vocabulary.dimensions": 64})
    plan = run.plan()
    assert not (tmp_path / "run").exists()
    assert plan.to_encode == {"test": 24, "a": 48}
    run.encode()
    stored = sum(
        sum(run.store.list_sizes(directory).values()) for directory in ("vectors", "facts")
    )
    assert plan.disk["vectors"] == pytest.approx(stored, rel=0.2)
    assert run.plan().to_encode == {"test": 0, "a": 0}


def test_plan_times_the_stages_that_are_left(open_run, train_source, test_source):
    settings = {"study.labels": True, "study.curves": True}
    run = open_run(settings, train={"a": train_source, "b": test_source})
    later = ["audit", "training", "labels and outliers", "studies", "recommendations", "report"]
    assert list(run.plan().seconds) == ["start-up", "vocabulary", "encoding", *later]
    run = open_run(settings)
    run.encode()
    later.remove("recommendations")
    assert list(run.plan().seconds) == ["start-up", *later]
    run.evaluate()
    assert list(run.plan().seconds) == ["start-up"]


def test_insufficient_disk_or_memory_is_rejected_before_encoding(open_run, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(planning, "_get_free_disk", lambda _: 1000)
        with pytest.raises(DfisherError, match=r"disk.*images\.store_descriptors=false"):
            open_run({"images.store_descriptors": True}).encode()
    monkeypatch.setattr(planning, "get_memory_limit", lambda: 10**8)
    with pytest.raises(DfisherError, match=r"memory.*fewer --workers"):
        open_run().encode()
    assert not (tmp_path / "run" / "vectors").exists()
