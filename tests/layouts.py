"""Writing sources in each format, and reading them back."""

import io
import json
import tarfile
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq

from dfisher.sources.fetch import read_files
from dfisher.sources.listing import list_source


def write_files(root, files):
    for name, content in files.items():
        with fsspec.open(f"{root}/{name}", "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)


def build_tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as tar:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def build_parquet(**columns):
    buffer = io.BytesIO()
    pq.write_table(pa.table(columns), buffer)
    return buffer.getvalue()


def build_zip(files, compression=zipfile.ZIP_DEFLATED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_hub_parquet(images, row_group_size=2, **columns):
    """`images` maps names to bytes. Each column is (class names, indices)."""
    features = {"img": {"_type": "Image"}}
    cells = [{"bytes": content, "path": name} for name, content in images.items()]
    table = {"img": pa.array(cells, pa.struct({"bytes": pa.binary(), "path": pa.string()}))}
    for column, (names, indices) in columns.items():
        feature = {"_type": "ClassLabel", "names": names}
        is_list = isinstance(indices[0], list)
        features[column] = {"_type": "List", "feature": feature} if is_list else feature
        table[column] = indices
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    buffer = io.BytesIO()
    pq.write_table(pa.table(table, metadata=metadata), buffer, row_group_size)
    return buffer.getvalue()


def read_contents(source, **options):
    """Map the bytes of each image to its states."""
    listing = list_source(source, **options)
    names = listing.images["image"].to_pylist()
    assert len(set(names)) == len(names)
    return {
        content: {c: s for c, s in zip(listing.labels.classes, states, strict=True) if s}
        for content, states in zip(
            read_files(listing.images), listing.labels.states.toarray(), strict=True
        )
    }
