"""Validation images, borrowed negatives and class coverage, through whole runs."""

import shutil

import numpy as np
import pytest
from runs import get_used_images, open_run
from textures import (
    ALL_STUDIES,
    ANGLES,
    draw_source,
    draw_voc,
    list_images,
    write_manifest,
    write_near_duplicate,
)

from dfisher import DfisherError
from dfisher.learners import trials
from dfisher.stages.evaluation import gather_scores


def test_validation_set_is_disjoint_from_training_and_test_images(tmp_path, test_set):
    train = {"a": draw_source(tmp_path / "a", 5, 1), "b": draw_source(tmp_path / "b", 5, 2)}
    val = draw_source(tmp_path / "val", 3, 3)
    copy = write_near_duplicate(list_images(val)[0], train["a"] / "flat" / "copy.jpg")
    run = open_run(tmp_path / "run", train=train, val=val, test=test_set)
    assert copy not in get_used_images(run, "a")
    assert run.evaluate().findings.rows["a+b"].weighting == "learned"

    test_as_validation = open_run(
        tmp_path / "run", {"audit.leaks": "off"}, train=train, val=test_set, test=test_set
    )
    assert test_as_validation.evaluate().findings.rows["a+b"].weighting == "cross-fitted"
    assert not test_as_validation.model.fusion.learned


def test_fusion_weights_use_only_images_that_no_source_trained_on(tmp_path, monkeypatch):
    root = draw_voc(tmp_path / "voc", 8)
    other = draw_source(tmp_path / "other", 4, 1)
    write_near_duplicate(root / "JPEGImages" / "valflat0.jpg", other / "flat" / "seen.jpg")
    write_near_duplicate(
        root / "JPEGImages" / "valsteep0.jpg", root / "JPEGImages" / "trainsteep0.jpg"
    )
    rows = [(path, name) for name in ANGLES for path in root.glob(f"JPEGImages/[tv][ra]*{name}*")]
    train = {
        "voc": f"{root}#trainval",
        "other": other,
        "same": write_manifest(tmp_path / "m.csv", rows),
    }
    run = open_run(tmp_path / "run", train=train, test=f"{root}#test")

    retrained, original_train = {}, trials.fit_learners
    monkeypatch.setattr(
        trials,
        "fit_learners",
        lambda c, f, e: (retrained.update({e.name: e.used.sum()}), original_train(c, f, e))[1],
    )
    validation = gather_scores(run._collect_outputs()).validation
    # One of the 24 has a duplicate in the train split, and one is in the other source.
    assert (validation.split_of, len(validation.targets)) == ("voc", 22)
    assert retrained == {"same": 25}
    assert validation.growth == {"voc": 48 / 25, "same": 48 / 25}


@pytest.mark.parametrize("by_name", [True, False])
def test_single_class_source_can_borrow_negatives(tmp_path, test_set, by_name):
    pool = draw_source(tmp_path / "pool", 5, 1)
    single_class = draw_source(tmp_path / "single", 5, 2, {"flat": 0.0})
    train = {"single": single_class, "pool": pool} if by_name else {"single": single_class}
    with pytest.raises(DfisherError, match="--set negatives="):
        open_run(tmp_path / "run", train=train, test=test_set).train()

    negatives_setting = {"negatives": "pool" if by_name else pool}
    run = open_run(tmp_path / "run", negatives_setting | ALL_STUDIES, train=train, test=test_set)
    examples = run.train()["single"].examples
    targets = examples.get_targets(np.flatnonzero(examples.used))[:, 0]
    assert [(targets == value).sum() for value in (1, 0, -1)] == [5, 5, 10]
    assert run.evaluate().table.loc["single", "flat"] > 90
    assert run.evaluate().sources["borrowed"].tolist() == [15, 0][: len(train)]


def test_unknown_negatives_source_is_rejected(tmp_path):
    with pytest.raises(DfisherError, match=r"not a training source; if it is a path, write \./b"):
        open_run(tmp_path / "run", {"negatives": "b"}, train={"a": tmp_path})


def test_uncovered_test_classes_are_reported_with_near_matches(tmp_path, test_set):
    source = draw_source(tmp_path / "a", 4, 1, {"flat": 0.0, "steeper": 1.0})
    summary = open_run(tmp_path / "run", train={"a": source}, test=test_set).evaluate().summary
    assert "'steep' (is it 'steeper'?), 'upright'" in summary.notes[0]
    shutil.move(source / "flat", source / "level")
    with pytest.raises(DfisherError, match="nothing to score"):
        open_run(tmp_path / "run", train={"a": source}, test=test_set).list_images()
