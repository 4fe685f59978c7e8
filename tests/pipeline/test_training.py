"""Which images a classifier learns from, and how C and the channel weights are chosen."""

import json
import re

import numpy as np
import pixel_vectors
import pytest
import textures

import dfisher

LABELS = np.repeat(["negative", "positive"], 100)
SIGNS = np.where(LABELS == "positive", 1, -1)
SHAPE = len(LABELS), pixel_vectors.LENGTH


@pytest.fixture
def open_run(client, tmp_path):
    def open_run(settings, **sources):
        options = {"preset": "paper", "client": client, "progress": False}
        return dfisher.Run(tmp_path / "run", settings=settings, **sources, **options)

    return open_run


def read_source_model(run, source="a"):
    run.evaluate()
    with open(f"{run.store.url}/model/model.json") as file:
        return json.load(file)["sources"][source]


def get_mean_ap(run, source="a"):
    return run.evaluate().findings.rows[source].mAP.value


def test_held_out_labels_affect_the_final_model_but_not_the_held_out_scores(open_run, tmp_path):
    root = textures.draw_voc(tmp_path / "voc", 6)  # The val split is the one held out.

    def train_model():
        run = open_run(textures.SETTINGS, train={"a": f"{root}#trainval"})
        return run.train()["a"].held_out_scores, run.model.predict(f"{root}#test")

    held_out_scores, test_scores = train_model()
    for path in root.glob("ImageSets/Main/*_trainval.txt"):
        inverted = re.sub(
            r"(?m)^(val\w+) (-?1)$", lambda m: f"{m[1]} {-int(m[2])}", path.read_text()
        )
        path.write_text(inverted)
    new_held_out_scores, new_test_scores = train_model()

    assert held_out_scores.shape == (18, 3)
    np.testing.assert_array_equal(new_held_out_scores, held_out_scores)
    assert np.abs(new_test_scores - test_scores).to_numpy().mean() > 0.3


def test_search_raises_c_when_the_default_underfits(open_run, tmp_path):
    def write_source(name, seed):
        # The class is the small difference of two features that share a large noise term.
        angles = np.random.default_rng(seed).uniform(0, 2 * np.pi, len(LABELS))
        vectors = np.zeros(SHAPE)
        vectors[:, :2] = 80 * np.cos(angles)[:, None]
        vectors[:, 2] = 113 * np.sin(angles)
        vectors[:, 0] += 3 * SIGNS
        return pixel_vectors.write_source(tmp_path / name, LABELS, vectors)

    sources = {"train": {"a": write_source("a", 0)}, "test": write_source("test", 1)}
    run = open_run(pixel_vectors.build_settings("signal"), **sources)
    [classifier] = read_source_model(run)["classifiers"]
    assert classifier["c"] > 4
    assert get_mean_ap(run) > 99
    assert get_mean_ap(run.vary({"classifier.c": 4})) < 90


def test_blending_gives_little_weight_to_an_uninformative_channel(open_run, tmp_path):
    def write_source(name, seed):
        signal, noise = np.random.default_rng(seed).normal(0, 20, (2, *SHAPE))
        signal[:, 0] += 30 * SIGNS
        return pixel_vectors.write_source(tmp_path / name, LABELS, signal, noise)

    sources = {"train": {"a": write_source("a", 0)}, "test": write_source("test", 1)}
    settings = pixel_vectors.build_settings("signal", "noise") | {"classifier.c": 16}
    run = open_run(settings | {"fusion.standardise": True}, **sources)
    model = read_source_model(run)
    channels = [classifier["channels"][0] for classifier in model["classifiers"]]
    weights = dict(zip(channels, model["weights"], strict=True))
    averaged = run.vary({"fusion.standardise": False})
    assert weights["signal"] > 2 * weights["noise"]
    assert read_source_model(averaged)["weights"] == [0.5, 0.5]
    assert get_mean_ap(run) > get_mean_ap(averaged) + 1


def test_cap_limits_the_training_images_of_each_class(open_run, tmp_path):
    source = textures.draw_source(tmp_path / "a", 3, 1)
    textures.draw_source(source, 6, 2, {"flat": 0.0, "steep": 1.0})
    run = open_run(textures.SETTINGS, train={"a": {"source": source, "cap": 5}})
    counts = run.evaluate().sources.loc["a", ["listed", "capped", "trained_on"]]
    assert counts.tolist() == [9 + 9 + 3, 4 + 4, 5 + 5 + 3]


def test_validation_images_are_not_lent_as_negatives(open_run, tmp_path):
    root = textures.draw_voc(tmp_path / "voc", 5)
    train = {"voc": f"{root}#trainval", "web": textures.draw_source(tmp_path / "web", 4, 1)}
    run = open_run(textures.SETTINGS | {"negatives": "voc"}, train=train, test=f"{root}#test")
    results = run.evaluate()
    assert results.sources["borrowed"].to_dict() == {"voc": 0, "web": 15}  # The train split only.
    assert "on 15 validation images held out of voc" in results.findings.verdict.notes[0]
