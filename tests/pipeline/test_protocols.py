import numpy as np
import pandas as pd
import pytest
import stripes

from dfisher import DfisherError, protocols
from dfisher.protocols.splits import SOURCE, draw_split


def test_splits_are_disjoint_and_exclude_the_clutter_class(open_run, train_source):
    (train_source / "slanted").rename(train_source / "BACKGROUND_Google")
    run = open_run(train={SOURCE: train_source}, test=None)
    first, second = (draw_split(run, train_images=9, test_images=4, repeat=n) for n in (0, 1))
    examples, test = first
    assert examples.classes == ("across", "down")
    assert (examples.used.sum(), examples.held_out.sum(), test.sum()) == (18, 6, 8)
    assert (examples.get_targets(np.flatnonzero(examples.used)) > 0).sum(axis=0).tolist() == [9, 9]
    assert not (examples.used & test).any()
    assert (examples.used != second.training_set.used).any()


def test_table3_reports_measured_and_published_accuracy(client, train_source, tmp_path):
    options = {"settings": stripes.SETTINGS, "client": client, "progress": False}
    table = protocols.table3(train_source, tmp_path / "run", train_images=[15], splits=2, **options)
    assert table.loc[0, "accuracy"] > 80
    assert table.loc[0, "paper (Caltech-256)"] == 34.7
    with pytest.raises(DfisherError, match="below 16"):
        protocols.table3(train_source, tmp_path / "run", **options)


def test_table3_lists_copies_of_test_images(client, train_source, tmp_path):
    for index in range(15):
        (train_source / "down" / f"0-{index}.jpg").write_bytes(
            (train_source / "down" / "0-15.jpg").read_bytes()
        )
    options = {"settings": stripes.SETTINGS, "client": client, "progress": False}
    protocols.table3(train_source, tmp_path / "run", train_images=[9], splits=1, **options)
    leaks = pd.read_csv(tmp_path / "run" / "leaks.csv")
    assert leaks[["kind", "action"]].to_numpy().tolist() == [["copy", "kept"]] * 9


def test_figure1_sparsity_increases_with_gaussian_count(client, train_source, tmp_path):
    table = protocols.figure1(
        train_source, tmp_path / "run", settings=stripes.SETTINGS, client=client, progress=False
    )
    near_zero = table["% near zero"]
    assert near_zero[2] > near_zero[0]
    assert (tmp_path / "run" / "figure1.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_ablation_normalisation_improves_map_on_real_photos(client, sample_data, tmp_path):
    settings = {"vocabulary.gaussians": 32, "sample.descriptors": 50_000, "classifier.c": 4}
    options = {"settings": settings, "client": client, "progress": False}
    table = protocols.table1(sample_data / "VOC2007", tmp_path / "run", **options)
    assert table["SIFT"].iloc[-1] > table["SIFT"].iloc[0] + 2
    before = stripes.get_modification_times(tmp_path / "run", "vectors", "model")
    rows = protocols.table2(sample_data / "VOC2007", tmp_path / "run", **options)
    assert rows["mAP"].tolist() == [*table["SIFT"].iloc[[0, -1]], table["SIFT + colour"].iloc[-1]]
    assert stripes.get_modification_times(tmp_path / "run", "vectors", "model") == before
