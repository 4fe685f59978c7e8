import io
import json
import os
import random
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from layouts import (
    build_hub_parquet,
    build_parquet,
    build_tar,
    build_zip,
    read_contents,
    write_files,
)
from servers import serve_directory

from dfisher.errors import DfisherError
from dfisher.sources.containers import parquet
from dfisher.sources.fetch import read_files
from dfisher.sources.listing import list_source
from dfisher.sources.manifest import Manifest, compute_shuffled_order

RANDOM = random.Random(0)
FILES = {f"c{i % 2}/{i}.jpg": RANDOM.randbytes(i**3) + bytes(i % 3 * 999) for i in range(24)}


class UnseekableFile(io.BytesIO):
    def seek(self, *_):
        raise OSError


@pytest.mark.parametrize("level", [0, 1, 9])
def test_streamed_zip64_members_are_read_exactly(root, level):
    """A streamed archive has no sizes in its local headers."""
    with zipfile.ZipFile(file := UnseekableFile(), "w", 8, compresslevel=level) as archive:
        for name, content in FILES.items():
            with archive.open(name, "w", force_zip64=True) as member:
                member.write(content)
    write_files(root, {"a.zip": b"self-extracting stub" + file.getvalue()})
    assert read_contents(f"{root}/a.zip") == {v: {k[:2]: 1} for k, v in FILES.items()}


def test_a_corrupt_zip_member_is_a_bad_image(tmp_path):
    content = build_zip({"cat/a.jpg": "tom", "dog/b.jpg": "rex"}, zipfile.ZIP_STORED)
    write_files(tmp_path, {"a.zip": content.replace(b"tom", b"tim")})
    first, second = read_files(list_source(tmp_path / "a.zip").images)
    assert ("CRC" in str(first), second) == (True, b"rex")


def test_a_web_archive_is_indexed_again_only_if_last_modified_changes(tmp_path):
    write_files(tmp_path, {"a.tar": build_tar({"cat/a.jpg": "1", "dog/a.jpg": "2"})})
    with serve_directory(tmp_path) as server:
        index = list_source(f"{server.url}/a.tar").index
        server.requests.clear()
        assert list_source(f"{server.url}/a.tar", index=index).labels.classes == ("cat", "dog")
        assert server.requests == []
        write_files(tmp_path, {"a.tar": build_tar({"cat/a.jpg": "1", "owl/a.jpg": "2"})})
        os.utime(tmp_path / "a.tar", (0, 1e9))
        assert list_source(f"{server.url}/a.tar", index=index).labels.classes == ("cat", "owl")


def test_class_label_features_give_the_labels(tmp_path):
    images = {"a.jpg": b"a", "b.jpg": b"b"}
    cases = {
        "fine": {"coarse_label": (["pet"], [0, 0]), "fine_label": (["cat", "dog"], [1, -1])},
        "other": {"species": (["dog"], [0, None])},
        "list": {"labels": (["cat", "dog"], [[1], []])},
    }
    for name, columns in cases.items():
        write_files(tmp_path, {f"{name}.parquet": build_hub_parquet(images, **columns)})
        assert read_contents(tmp_path / f"{name}.parquet") == {b"a": {"dog": 1}, b"b": {}}


@pytest.mark.parametrize("column", ["label", "labels", "species"])
def test_class_label_names_are_never_split(tmp_path, column):
    names = ["crane, bird", "crane", "bird"]
    shard = build_hub_parquet(
        {name: name.encode() for name in names}, **{column: (names, [0, 1, 2])}
    )
    write_files(tmp_path, {"a.parquet": shard})
    assert read_contents(tmp_path) == {name.encode(): {name: 1} for name in names}


CARD = """---
dataset_info:
  features:
  - {name: image, dtype: image}
  - name: label
    dtype:
      class_label:
        names: {1: 007, '0': no}
---
# Pets
"""
FEATURES = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["no", "007"]}}
SHARD_PATH = "data/test-00000-of-00001-4411.parquet"
BARE_SHARD = {SHARD_PATH: build_parquet(image=[b"a", b"b"], label=[1, 0])}


@pytest.mark.parametrize(
    ("files", "names"),
    [
        ({"README.md": CARD}, ("no", "007")),
        ({"README.md": CARD.replace("\n", "\r\n")}, ("no", "007")),
        (
            {
                "README.md": "# Pets",
                "dataset_infos.json": json.dumps({"x": {"features": FEATURES}}),
            },
            ("no", "007"),
        ),
        ({"README.md": CARD.replace("name: image", "name: text")}, "01"),
        ({}, "01"),
    ],
)
def test_shards_without_class_names_take_those_of_their_card(root, files, names):
    write_files(root, BARE_SHARD | files)
    for source in (root, f"{root}/data", f"{root}/{SHARD_PATH}"):
        assert read_contents(source) == {b"a": {names[1]: 1}, b"b": {names[0]: 1}}


def test_a_corrupt_card_is_refused(tmp_path):
    write_files(tmp_path, BARE_SHARD | {"README.md": CARD.replace("no}", "no")})
    with pytest.raises(DfisherError, match=r"Cannot read .*README\.md"):
        list_source(tmp_path)


@pytest.mark.parametrize("encoding", ["jpg", "png", "webp"])
def test_img2dataset_parquet_is_read_without_its_failed_downloads(tmp_path, encoding, caplog):
    columns = {"label": ["eel", "cat", "dog"], "url": ["x", "y", "z"], "key": ["0", "1", "2"]}
    columns |= {"status": ["failed_to_download", "success", "success"]}
    columns |= {"error_message": ["404", None, None], encoding: [None, b"a", b"b"]}
    pq.write_table(pa.table(columns), tmp_path / "00000.parquet", row_group_size=1)
    assert read_contents(tmp_path) == {b"a": {"cat": 1}, b"b": {"dog": 1}}
    assert "Ignoring 1 rows" in caplog.text


def test_a_rewritten_parquet_file_is_not_read_from_the_cache(tmp_path):
    for content in b"old", b"new":
        write_files(tmp_path, {"a.parquet": build_hub_parquet({"a": content}, label=(["x"], [0]))})
        assert read_contents(tmp_path) == {content: {"x": 1}}


def test_a_large_parquet_source_is_read_by_row_group_and_only_by_workers(tmp_path, monkeypatch):
    images = {f"{i}.jpg": RANDOM.randbytes(1000) for i in range(400)}
    labels = (["cat", "dog"], [0] * 200 + [1] * 200)
    write_files(tmp_path, {"a.parquet": build_hub_parquet(images, 10, label=labels)})
    monkeypatch.setattr(parquet, "WINDOW_BYTES", 100_000)
    reads, read_row_group = [], pq.ParquetFile.read_row_group
    monkeypatch.setattr(
        pq.ParquetFile,
        "read_row_group",
        lambda file, group, *args, **kwargs: (
            reads.append(group) or read_row_group(file, group, *args, **kwargs)
        ),
    )
    listing = list_source(tmp_path / "a.parquet")
    assert reads == []

    manifest = Manifest.from_images(listing.images.take(compute_shuffled_order(listing.images)))
    rows = manifest.table["offset"].to_numpy()
    contents = [*read_files(chunk.images) for chunk in manifest.iterate_chunks()]
    assert contents == [images[f"{row}.jpg"] for row in rows]
    assert sorted(reads) == list(range(40))
    # A window has about 9 of the 40 row groups, from both classes, in scrambled order.
    assert len(np.unique(rows[:50] // 10)) <= 10
    assert 10 < np.sum(rows[:50] < 200) < 40
