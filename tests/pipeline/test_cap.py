"""`cap` selects images from the listing, before any is read."""

import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import stripes
from runs import open_run

from dfisher.features import reading
from dfisher.sources.capping import cap_listing
from dfisher.sources.labels import POSITIVE, Labels
from dfisher.sources.listing import Listing, list_source


def open_capped_run(output_directory, source, cap):
    return open_run(output_directory, stripes.SETTINGS, train={"a": {"source": source, "cap": cap}})


def read_present_files(run):
    corpus = run.list_images()["a"]
    names = corpus.manifest.table["image"].filter(corpus.present).to_pylist()
    return {Path(name).read_bytes() for name in names}


@pytest.fixture
def decoded(monkeypatch):
    """The bytes of every file that is decoded for sampling, planning or encoding."""
    contents, decode_image = set(), reading.decode_image

    def record_content(content, *arguments):
        contents.add(content)
        return decode_image(content, *arguments)

    monkeypatch.setattr(reading, "decode_image", record_content)
    return contents


def test_only_images_within_the_cap_are_read_and_raising_it_reads_only_more(
    train_source, decoded, tmp_path
):
    low = open_capped_run(tmp_path / "run", train_source, 5)
    assert low.plan().to_encode == {"a": 15}
    low.encode()
    assert len(decoded) == 15
    assert decoded == read_present_files(low)

    decoded.clear()
    high = open_capped_run(tmp_path / "run", train_source, 9)
    assert high.plan().to_encode == {"a": 12}
    decoded.clear()
    counts = high.evaluate().sources.loc["a", ["listed", "capped", "trained_on"]]
    assert counts.tolist() == [48, 21, 27]
    # The cost estimate decodes a few images of any corpus that has some left to encode.
    assert 12 <= len(decoded) <= 12 + 8
    fresh = open_capped_run(tmp_path / "fresh", train_source, 9)
    assert read_present_files(low) < read_present_files(high) == read_present_files(fresh)


def test_vocabulary_from_a_far_lower_cap_is_fitted_again(train_source, tmp_path):
    open_capped_run(tmp_path / "run", train_source, 2).sample()
    sample = open_capped_run(tmp_path / "run", train_source, 9).sample()["sift"]
    assert len(sample.manifests["a"]) == 27


def test_one_source_under_two_caps_and_a_decision_beyond_both(train_source, tmp_path):
    capped = cap_listing(list_source(train_source), 9, 0)[1]
    (tmp_path / "decisions.csv").write_text(f"image,decision\n{capped[0]},drop\n")
    caps = {"a": 5, "b": 9, "c": 4}
    train = {name: {"source": train_source, "cap": cap} for name, cap in caps.items()}
    settings = stripes.SETTINGS | {"decisions": str(tmp_path / "decisions.csv")}
    encoded = open_run(tmp_path / "run", settings, train=train).encode()
    assert {name: each.usable.sum() for name, each in encoded.items()} == {
        "a": 15,
        "b": 27,
        "c": 12,
    }


def test_directories_and_renamed_shards_select_the_same_files(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for size in range(1, 41):
            label = "ab"[size % 2]
            (path := tmp_path / "images" / label / f"{size}.jpg").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_bytes(bytes(size))
            shard.add(path, f"{label}/{1000 - size}.jpg")

    def select_sizes(source, seed=0):
        return set(cap_listing(list_source(source), 5, seed)[0].images["size"].to_pylist())

    assert select_sizes(tmp_path / "images") == select_sizes(tmp_path / "shard.tar")
    assert select_sizes(tmp_path / "images") != select_sizes(tmp_path / "images", seed=1)


def test_selection_is_independent_of_a_shared_size_and_avoids_missing_files():
    rows = np.arange(3000)
    images = pa.table(
        {"image": [f"{row}.bmp" for row in rows], "size": np.repeat([-1, 10, 20], 1000)}
    )
    labels = Labels.from_entries(len(rows), ["a"], rows, 0 * rows, np.full(len(rows), POSITIVE))
    sizes = cap_listing(Listing(images, labels), 400, 0)[0].images["size"].to_numpy()
    assert (sizes > 0).all()
    assert np.mean(sizes == 10) == pytest.approx(0.5, abs=0.08)
