"""Manifests that name images inside containers, as a curated list may."""

import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq

from dfisher.errors import BadImageError
from dfisher.sources.fetch import read_files
from dfisher.sources.listing import list_source


def test_manifest_reads_members_of_each_container_beside_plain_files(tmp_path):
    (tmp_path / "plain.jpg").write_bytes(b"plain")
    with tarfile.open(tmp_path / "a.tar", "w") as archive:
        archive.add(tmp_path / "plain.jpg", "cat/1.jpg")
    with zipfile.ZipFile(tmp_path / "b.zip", "w") as archive:
        archive.writestr("train/dog/2.jpg", b"zipped")
        archive.writestr("test/dog/3.jpg", b"unlisted")
    images = [{"bytes": content, "path": None} for content in (b"first", b"second")]
    pq.write_table(pa.table({"image": images, "label": ["x", "y"]}), tmp_path / "c.parquet")
    names = [
        "a.tar#cat/1.jpg",
        "a.tar#gone.jpg",
        "b.zip#train/dog/2.jpg",
        "c.parquet#1",
        "plain.jpg",
    ]
    lines = [f"{name},class{index}" for index, name in enumerate(names)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label", *lines[::-1]]))

    listing = list_source(tmp_path / "list.csv")
    assert listing.images["image"].to_pylist() == [f"{tmp_path}/{name}" for name in names]
    assert listing.labels.states.indices.tolist() == [0, 1, 2, 3, 4]
    contents = list(read_files(listing.images))
    assert isinstance(contents.pop(1), BadImageError)
    assert contents == [b"plain", b"zipped", b"second", b"plain"]
    assert list_source(tmp_path / "list.csv", index=listing.index).images == listing.images
