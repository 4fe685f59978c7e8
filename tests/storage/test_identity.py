"""An image is identified by its content, wherever its file is."""

import os
import re
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pixel_vectors
import pyarrow as pa
import pytest
import stripes
import xxhash
from runs import open_run

import dfisher
from dfisher.maths.linear.codes import Packed
from dfisher.sources import files, identity
from dfisher.sources.identity import ImageMatcher, StoredContent
from dfisher.sources.manifest import Manifest

POOLED = pixel_vectors.build_settings("signal")
FISHER = stripes.SETTINGS
ENCODED = "samples", "model/vocabularies", "vectors"


@pytest.fixture
def source(tmp_path):
    """Two classes whose files have the same names, sizes and modification times."""
    labels, vectors = pixel_vectors.draw_vectors(per_class=20, separation=60, seed=0)
    for rows in slice(20), slice(20, 40):
        pixel_vectors.write_source(tmp_path / "data/a", labels[rows], vectors[rows])
    for path in tmp_path.glob("data/a/*/*"):
        os.utime(path, ns=(0, 10**18))
    return tmp_path / "data/a"


@pytest.fixture
def photos(tmp_path):
    return stripes.draw_source(tmp_path / "data/a", 12, seed=0)


@pytest.fixture
def hashed(monkeypatch):
    """The names of the images that are read in order to be hashed."""
    names, read_files = [], identity.read_files

    def record_reads(images, storage_options):
        names.extend(images["image"].to_pylist())
        return read_files(images, storage_options)

    monkeypatch.setattr(identity, "read_files", record_reads)
    return names


def read_vectors(directory, source, settings=POOLED):
    """Encode `source`, and return each image's class and vector by its name."""
    run = open_run(directory, settings, train={"a": source})
    corpus, encoded = run.list_images()["a"], run.encode()["a"]
    [artifacts], found = encoded.pieces.values(), {}
    targets = corpus.labels.to_targets(np.arange(len(encoded)), corpus.labels.classes)
    for row in np.flatnonzero(encoded.usable):
        chunk = corpus.manifest.table["chunk"][row].as_py()
        vectors = Packed.from_arrays(run.store.read(artifacts[chunk])).unpack()
        found[corpus.manifest.table["image"][row].as_py()] = (
            corpus.labels.classes[targets[row].argmax()],
            vectors[row - corpus.manifest.starts[chunk]].tolist(),
        )
    return found


def get_encoding_times(directory):
    times = stripes.get_modification_times(directory, *ENCODED)
    return {path.relative_to(directory): time for path, time in times.items()}


def swap_classes(source):
    for old, new in ("negative", "x"), ("positive", "negative"), ("x", "positive"):
        (source / old).rename(source / new)


def rename_files(source):
    for path in list(source.glob("*/*")):
        path.rename(path.with_stem(f"renamed-{path.stem[::-1]}"))


def copy_source(source):
    copy = shutil.copytree(source, source.with_name("copy"), copy_function=shutil.copy)
    shutil.rmtree(source)
    return copy


def pack_source(source):
    with tarfile.open(source.with_suffix(".tar"), "w") as archive:
        for directory in source.iterdir():
            archive.add(directory, directory.name)
    return source.with_suffix(".tar")


@pytest.mark.parametrize("change", [swap_classes, rename_files, copy_source, pack_source])
def test_moved_images_keep_their_vectors_and_are_hashed_at_most_once(
    source, tmp_path, hashed, change
):
    read_vectors(tmp_path / "run", source)
    before, source = get_encoding_times(tmp_path / "run"), change(source) or source
    expected = read_vectors(tmp_path / "fresh", source)
    for _ in range(2):
        assert read_vectors(tmp_path / "run", source) == expected
    assert get_encoding_times(tmp_path / "run") == before
    assert len(hashed) == (0 if change is swap_classes else 40)


def test_image_rewritten_with_the_same_size_and_mtime_is_encoded_again(source, tmp_path, hashed):
    before, path = read_vectors(tmp_path / "run", source), source / "negative/3.png"
    path.write_bytes((source / "positive/4.png").read_bytes())
    os.utime(path, ns=(0, 10**18))
    vector = before[str(source / "positive/4.png")][1]
    assert read_vectors(tmp_path / "run", source) == before | {str(path): ("negative", vector)}
    assert hashed == [str(path)]


@pytest.mark.parametrize("replacement", [None, "positive/4.png"], ids=["removed", "overwritten"])
def test_restored_image_is_used_in_vectors_encoded_during_its_absence(
    source, tmp_path, replacement
):
    other, path = POOLED | {"images.max_side": 64}, source / "negative/3.png"
    expected, content = read_vectors(tmp_path / "run", source), path.read_bytes()
    path.unlink()
    if replacement:
        shutil.copy(source / replacement, path)
    read_vectors(tmp_path / "run", source, other)
    path.write_bytes(content)
    before = get_encoding_times(tmp_path / "run")
    assert read_vectors(tmp_path / "run", source) == expected
    assert get_encoding_times(tmp_path / "run") == before
    assert read_vectors(tmp_path / "run", source, other) == expected


def test_copy_and_its_original_do_not_share_artifacts_in_one_command(source, tmp_path):
    read_vectors(tmp_path / "run", source)
    copy = shutil.copytree(source, source.with_name("copy"))
    read_vectors(tmp_path / "run", copy)
    encoded = open_run(tmp_path / "run", POOLED, train={"b": copy, "a": source}).encode()
    assert encoded["a"].directories != encoded["b"].directories


@pytest.mark.slow
def test_run_moved_with_its_data_keeps_its_vocabulary_and_results(photos, tmp_path):
    def open_moved(root):
        return open_run(root / "run", FISHER, train={"a": root / "a"}, test=root / "test")

    stripes.draw_source(tmp_path / "data/test", 4, seed=1)
    expected = open_moved(tmp_path / "data").evaluate().table
    before = get_encoding_times(tmp_path / "data/run")
    moved = shutil.copytree(tmp_path / "data", tmp_path / "moved")
    shutil.rmtree(tmp_path / "data")
    assert open_moved(moved).plan().to_encode == {"a": 0, "test": 0}
    assert open_moved(moved).evaluate().table.equals(expected)
    assert get_encoding_times(moved / "run") == before
    assert str(tmp_path / "data") not in (moved / "run/report.html").read_text("utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("change", ["rename", "remove"])
def test_missing_class_directory_does_not_stop_a_later_command(photos, tmp_path, change):
    stripes.draw_source(photos / "extra", 2, seed=3, classes=["down"])
    (photos / "extra/down").rename(photos / "rare")
    shutil.copy(photos / "rare/3-0.jpg", photos / "rare/copy.jpg")
    open_run(tmp_path / "run", FISHER, train={"a": photos}).encode()
    (photos / "rare").rename(photos / "scarce" if change == "rename" else tmp_path / "outside")
    changed = FISHER | {"images.max_side": 50, "audit.duplicates": True}
    model = open_run(tmp_path / "run", changed, train={"a": photos}).model
    assert set(model.classes()) == {*stripes.DIRECTIONS, *["scarce"] * (change == "rename")}


def test_sample_is_kept_until_a_tenth_changes_and_then_equals_a_new_runs(photos, tmp_path):
    def get_sample(name):
        run = open_run(tmp_path / name, FISHER, train={"a": photos})
        return run.sample()["sift"].artifacts

    original = get_sample("run")
    stripes.draw_source(photos, 1, seed=1)
    assert get_sample("run") == original
    stripes.draw_source(photos, 1, seed=2)
    assert original != get_sample("run") == get_sample("fresh")
    for path in photos.glob("*/[12]-*"):
        path.unlink()
    assert get_sample("run") == original


def test_run_with_the_stamps_of_0_1_0_is_verified_by_content(source, tmp_path, monkeypatch):
    stat_file, save = files._stat_local_file, Manifest.save

    def stat_without_inode(path):
        file = stat_file(path)
        return file._replace(stamp=re.sub(files.INODE_PATTERN, "", file.stamp))

    (source / "negative/empty.png").touch()
    with monkeypatch.context() as patch:
        patch.setattr(files, "_stat_local_file", stat_without_inode)
        patch.setattr(Manifest, "save", lambda self, *to: save(replace(self, metadata={}), *to))
        read_vectors(tmp_path / "run", source)
    before = get_encoding_times(tmp_path / "run")
    swap_classes(source)
    assert read_vectors(tmp_path / "run", source) == read_vectors(tmp_path / "fresh", source)
    assert get_encoding_times(tmp_path / "run") == before


def test_encode_follows_a_moved_source_and_notices_swapped_directories(source, tmp_path):
    model = open_run(tmp_path / "run", POOLED, train={"a": source}).model
    expected = dfisher.encode(model, source, tmp_path / "out", workers=1).array.compute()
    before, moved = get_encoding_times(tmp_path / "out"), source.rename(tmp_path / "moved")
    vectors = dfisher.encode(model, moved, tmp_path / "out", workers=1)
    assert vectors.manifest["image"][0] == str(moved / "negative/0.png")
    assert get_encoding_times(tmp_path / "out") == before
    swap_classes(moved)
    swapped = dfisher.encode(model, moved, tmp_path / "out", workers=1).array.compute()
    np.testing.assert_array_equal(swapped, np.roll(expected, 20, axis=0))


def build_images(urls, sizes, stamps):
    columns = {"image": urls, "url": urls, "offset": [-1] * len(urls)}
    return pa.table(columns | {"size": sizes, "stamp": stamps})


@pytest.mark.parametrize(
    ("size", "stamps", "expected"),
    [(9, ["a" * 32, "b" * 32, "c" * 32, "a" * 32], [1, -1]), (0, [""] * 4, [-1, -1])],
    ids=["etags", "web"],
)
def test_remote_images_are_not_downloaded_to_be_hashed(hashed, size, stamps, expected):
    urls = [f"memory://{name}.jpg" for name in ("old/1", "old/2", "new/2", "new/3")]
    manifest = Manifest.from_images(build_images(urls[:2], [size] * 2, stamps[:2]))
    content = StoredContent(np.array([1, 2], np.uint64), np.ones(2, bool))
    matcher = ImageMatcher(build_images(urls[2:], [size] * 2, stamps[2:]), None, lambda _: content)
    assert (matcher.match_rows(manifest).tolist(), hashed) == (expected, [])


@pytest.mark.parametrize("seed", range(3))
def test_matching_pairs_as_many_equal_files_as_possible(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def write_files(directory):
        directory.mkdir()
        for index in range(30):
            (directory / str(index)).write_bytes(b"%d" % rng.integers(15))
        table = files.walk_directory(str(directory), None)
        urls = table["url"].to_pylist()
        contents = [Path(url).read_bytes() for url in urls]
        return build_images(urls, table["size"], table["stamp"]), contents

    (old, old_contents), (new, new_contents) = map(write_files, [tmp_path / "a", tmp_path / "b"])
    digests = np.array(list(map(xxhash.xxh3_64_intdigest, old_contents)), np.uint64)
    matcher = ImageMatcher(new, None, lambda _: StoredContent(digests, digests > 0))
    listed = matcher.match_rows(Manifest.from_images(old))
    rows = np.flatnonzero(listed >= 0)
    assert [old_contents[row] for row in rows] == [new_contents[index] for index in listed[rows]]
    shared = sum(min(old_contents.count(c), new_contents.count(c)) for c in set(old_contents))
    assert len(set(listed[rows])) == len(rows) == shared
