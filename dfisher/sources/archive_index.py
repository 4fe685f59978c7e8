"""The members of a source's archives. A run stores this index, since a tar has none of its own."""

import re
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from dfisher.sources.containers import ARCHIVES
from dfisher.sources.files import FileInfo, open_file
from dfisher.sources.sidecars import SIDECAR_PATTERN, parse_sidecar
from dfisher.storage.filesystems import StorageOptions, is_local, retry_storage_errors
from dfisher.storage.fingerprints import compute_fingerprint

type ArchiveMapper = Callable[[Callable[[Any], pa.Table], Sequence[Any]], Iterable[pa.Table]]
"""Maps a picklable function over remote archives, in order."""

PARALLEL_ARCHIVES = 8
"""How many remote archives one process reads at once."""

_MAX_SIDECAR_BYTES = 2**24
_SCHEMA = pa.schema(
    dict.fromkeys(("version", "member", "stamp"), pa.string())
    | dict.fromkeys(("offset", "size"), pa.int64())
    | {"labels": pa.list_(pa.field("element", pa.string()))}
)


def map_in_threads(function: Callable[[Any], pa.Table], archives: Sequence[Any]) -> list[pa.Table]:
    """The ``ArchiveMapper`` that needs no cluster."""
    with ThreadPoolExecutor(PARALLEL_ARCHIVES) as pool:
        return list(pool.map(function, archives))


def expand_archives(
    archives: pa.Table,
    index: pa.Table | None,
    labelled: bool,
    storage_options: StorageOptions,
    map_remote: ArchiveMapper,
) -> tuple[pa.Table, pa.Table]:
    """Return an entry for each member of ``archives``, and the updated ``index``.

    If ``labelled``, the entry of a sidecar file has its ``labels``.
    """
    files = [FileInfo(row["url"], row["size"], row["stamp"]) for row in archives.to_pylist()]
    versions = [compute_fingerprint(*file, labelled) for file in files]
    if index is None or index.schema != _SCHEMA:
        index = _SCHEMA.empty_table()
    # An archive without a stamp may have changed.
    stamped = [version for version, file in zip(versions, files, strict=True) if file.stamp]
    index = index.filter(pc.is_in(index["version"], pa.array(stamped, pa.string())))
    indexed = set(index["version"].unique().to_pylist())
    if pending := [item for item in zip(versions, files, strict=True) if item[0] not in indexed]:
        task = partial(_index_archive, labelled, storage_options)
        tables = map(task, pending) if is_local(files[0].url) else map_remote(task, pending)
        index = pa.concat_tables([index, *tables])

    parents = archives.take(pc.index_in(index["version"], pa.array(versions)))
    names = pc.replace_substring_regex(index["member"], r"(?i)\.tar/", "/")
    entries = index.drop_columns(["version", "member"])
    for name, column in {
        "url": parents["url"],
        "image": pc.binary_join_element_wise(parents["image"], names, "#"),
        "path": pc.binary_join_element_wise(parents["path"], index["member"], "/"),
    }.items():
        entries = entries.append_column(name, column)
    return entries, index


@retry_storage_errors
def _index_archive(
    labelled: bool, storage_options: StorageOptions, item: tuple[str, FileInfo]
) -> pa.Table:
    version, archive = item
    module = next(m for m in ARCHIVES if re.search(rf"(?i)\.({m.SUFFIXES})(\?.*)?$", archive.url))
    is_sidecar = re.compile(SIDECAR_PATTERN).search
    rows = []
    with open_file(archive.url, storage_options) as file:
        for name, offset, size, read, stamp in module.list_members(file, archive.url):
            has_labels = labelled and is_sidecar(name) and size <= _MAX_SIDECAR_BYTES
            labels = parse_sidecar(name, read()) if has_labels else None
            rows.append((version, name, stamp or archive.stamp, offset, size, labels))
    return pa.table(list(zip(*rows, strict=True)) or [()] * len(_SCHEMA), schema=_SCHEMA)
