"""The label, learning-curve and equal-size studies, through whole runs."""

import pixel_vectors
from runs import open_run
from textures import (
    draw_source,
)

VECTOR_SETTINGS = pixel_vectors.build_settings("signal")


def test_label_study_scores_each_image_with_a_model_that_excludes_it(tmp_path):
    # With fewer images than dimensions, a model fits every label that it is trained on.
    labels, vectors = pixel_vectors.draw_vectors(per_class=12, separation=80, seed=0)
    labels[[0, -1]] = labels[[-1, 0]]
    source = pixel_vectors.write_source(tmp_path / "a", labels, vectors)
    settings = VECTOR_SETTINGS | {"study.labels": True, "classifier.c": 256}
    suspects = open_run(tmp_path / "run", settings, train={"a": source}).evaluate().suspect_labels
    assert set(suspects["image"][:2]) == {f"{source}/positive/0.png", f"{source}/negative/23.png"}


def test_equal_size_study_removes_the_advantage_of_the_larger_source(tmp_path):
    large, small, test = (
        pixel_vectors.write_source(
            tmp_path / str(seed), *pixel_vectors.draw_vectors(per_class, separation=25, seed=seed)
        )
        for seed, per_class in enumerate([100, 3, 60])
    )
    settings = VECTOR_SETTINGS | {"study.equal_size": True, "classifier.c": 1}
    run = open_run(tmp_path / "run", settings, train={"large": large, "small": small}, test=test)
    full_size, equal_size = run.evaluate().means["mAP"], run.evaluate().equal_size["mAP"]
    assert equal_size["large"] < full_size["large"] - 10
    assert abs(equal_size["small"] - full_size["small"]) < 3


def test_studies_find_the_wrong_label_and_equalise_source_sizes(study_run):
    root, _, run = study_run
    results = run.evaluate()
    top = results.suspect_labels.query("source == 'small'").iloc[0]
    assert top[["label", "suggested"]].tolist() == ["flat", "steep"]
    assert top["image"] == str(root / "small" / "flat" / "wrong.jpg")
    curve = results.learning_curves.loc["big"]
    assert curve["images"].tolist() == [9, 18, 36]
    assert curve["mAP"].iloc[-1] == results.findings.rows["big"].mAP_shared.value
    assert results.summary.equal_size.positives == {"flat": 9, "steep": 8}
    assert results.equal_size["mAP"].min() > 60
    assert len(list((root / "run" / "model" / "classifiers").iterdir())) == 3  # with the union


def test_repeated_seeds_keep_the_model_and_are_noted_in_the_verdict(tmp_path, test_set):
    sources = {"train": {"a": draw_source(tmp_path / "a", 5, 1)}, "test": test_set}
    single_seed_model = open_run(tmp_path / "run", **sources).model
    run = open_run(tmp_path / "run", {"study.seeds": 2}, **sources)
    assert "2 seeds" in run.evaluate().findings.verdict.notes[0]
    assert run.model.pieces == single_seed_model.pieces
    assert len(list((tmp_path / "run" / "model" / "vocabularies").iterdir())) == 2
