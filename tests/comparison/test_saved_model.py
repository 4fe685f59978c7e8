"""What plain `predict` uses, its reported figures, and its probabilities."""

import json

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from pixel_vectors import LENGTH, build_settings, write_source
from runs import open_run

import dfisher
from dfisher import DfisherError
from dfisher.cli import main

CLASSES = np.array(["a", "b", "c"])
SETTINGS = build_settings("x") | {"fusion.standardise": True}


def draw_source(root, counts, seed, separation=40, shift=0, shuffle=False):
    """Class i is Gaussian (σ = 20) around axis i. `shift` moves every image towards class a."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(3), counts)
    vectors = rng.normal(0, 20, (len(labels), LENGTH)) + separation * np.eye(LENGTH)[labels]
    vectors[:, :3] += shift * np.array([1, -0.5, -0.5])
    return write_source(root, CLASSES[rng.permutation(labels) if shuffle else labels], vectors)


def measure_recall(scores):
    labels = scores.index.str.split("/").str[-2]
    return 100 * (scores.idxmax(axis=1) == labels).groupby(labels).mean()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    train = {name: draw_source(root / name, 20, seed) for seed, name in enumerate(["p", "q"])}
    train["random"] = draw_source(root / "random", 30, 2, shuffle=True)
    return {"train": train, "test": draw_source(root / "test", 100, 3)}


@pytest.fixture(scope="module")
def run(sources, tmp_path_factory):
    return open_run(tmp_path_factory.mktemp("run"), SETTINGS, **sources)


def test_reported_accuracy_is_that_of_predict(run, sources):
    results = run.evaluate()
    saved = json.loads(run.store.read_file("results.json"))["model"]
    scores = run.model.predict(sources["test"])
    assert saved["using"] == "union:p+q"
    assert saved["accuracy"] == pytest.approx(measure_recall(scores).mean())
    assert results.model.recall == pytest.approx(measure_recall(scores).to_dict())
    assert f"{saved['accuracy']:.1f}" in results.verdict.split(". ")[1]
    pd.testing.assert_frame_equal(run.model.predict(sources["test"], using="union:p+q"), scores)
    fused = measure_recall(run.model.predict(sources["test"], using="p+q+random")).mean()
    assert fused == pytest.approx(results.findings.rows["p+q+random (equal)"].accuracy.value)
    assert saved["accuracy"] > fused


def test_source_with_random_labels_does_not_change_the_model(run, sources, tmp_path):
    train = {name: sources["train"][name] for name in "pq"}
    expected = open_run(tmp_path, SETTINGS, train=train).model.predict(sources["test"])
    pd.testing.assert_frame_equal(run.model.predict(sources["test"]), expected)
    assert run.evaluate().model.at_chance == ("random",)


def test_confusion_file_counts_the_predictions(run, sources):
    scores = run.model.predict(sources["test"])
    pairs = zip(scores.index.str.split("/").str[-2], scores.idxmax(axis=1), strict=True)
    actual = pd.read_csv(f"{run.store.url}/confusion.csv", index_col=["label", "predicted_label"])
    assert actual["image_count"].to_dict() == pd.Series(list(pairs)).value_counts().to_dict()


def test_top_k_writes_calibrated_probabilities_in_order(run, sources, tmp_path):
    run.model.save(tmp_path / "model")
    arguments = [tmp_path / "model", sources["test"], "--out", tmp_path / "top.csv", "--top-k", 2]
    assert CliRunner().invoke(main, ["predict", *map(str, arguments)]).exit_code == 0
    top = pd.read_csv(tmp_path / "top.csv", index_col="image")
    probabilities = run.model.predict_proba(sources["test"])
    assert list(top) == ["label", "probability", "label_2", "probability_2"]
    assert top["label"].tolist() == probabilities.idxmax(axis=1).tolist()
    expected = np.sort(probabilities)[:, :0:-1]
    np.testing.assert_allclose(top[["probability", "probability_2"]], expected, rtol=1e-5)
    assert 100 * top["probability"].mean() == pytest.approx(run.evaluate().model.accuracy, abs=12)
    with pytest.raises(DfisherError, match="Only the default model"):
        run.model.predict_labels(sources["test"], using="p")


def test_validation_images_reject_a_source_of_other_labels(sources, tmp_path):
    swapped = draw_source(tmp_path / "swapped", 60, 4)
    for old, new in ("a", "x"), ("b", "a"), ("c", "b"), ("x", "c"):
        (swapped / old).rename(swapped / new)
    train, val = {"p": sources["train"]["p"], "swapped": swapped}, sources["train"]["q"]
    results = open_run(
        tmp_path / "run", SETTINGS, train=train, val=val, test=sources["test"]
    ).evaluate()
    assert results.model.using in ("p", "p+swapped")
    assert results.model.accuracy > results.findings.rows["p"].accuracy.value - 2


@pytest.mark.parametrize("standardise", [True, False])
def test_collapse_is_reported_and_validation_images_correct_it(tmp_path, standardise):
    settings = SETTINGS | {"fusion.standardise": standardise}
    shifted = {"separation": 60, "shift": 45}
    sources = {"train": {"p": draw_source(tmp_path / "p", 40, 0, 60)}}
    sources["test"] = draw_source(tmp_path / "test", 30, 1, **shifted)
    before = open_run(tmp_path / "run", settings, **sources).evaluate()
    assert "collapse onto one class" in before.summary.notes[0]
    assert "'a'" in before.summary.notes[0]
    val = draw_source(tmp_path / "val", 6, 2, **shifted)
    after = open_run(tmp_path / "run", settings, val=val, **sources).evaluate()
    assert before.model.accuracy < 65 < 80 < after.model.accuracy
    assert not any("collapse" in note for note in after.summary.notes)


def test_run_without_a_test_set_is_measured_in_folds(sources, tmp_path):
    run = open_run(tmp_path, SETTINGS, train={"p": sources["test"]})
    summary, fresh = run.evaluate().model, run.model.predict(draw_source(tmp_path / "new", 100, 9))
    assert (summary.measured_on, summary.image_count) == ("held-out", 300)
    assert summary.intervals["accuracy"].low < measure_recall(fresh).mean()
    assert measure_recall(fresh).mean() < summary.intervals["accuracy"].high


def test_test_set_of_one_class_has_accuracy_and_no_ap(sources, tmp_path):
    test = draw_source(tmp_path / "test", [22, 0, 0], 5, separation=120)
    results = open_run(tmp_path / "run", SETTINGS, train=sources["train"], test=test).evaluate()
    assert (results.model.mAP, results.model.accuracy) == (None, 100)
    assert 75 < results.model.intervals["accuracy"].low < 88  # Clopper and Pearson give 84.6.
    assert dfisher.Results.load(tmp_path / "run").model == results.model


def test_figures_do_not_depend_on_an_earlier_command(study_run, tmp_path):
    _, sources, expected = study_run
    open_run(tmp_path, train={"small": sources["train"]["small"]}).fit_vocabularies()
    actual = open_run(tmp_path, **sources)
    assert (
        actual.fit_vocabularies()["sift"].checksum == expected.fit_vocabularies()["sift"].checksum
    )
