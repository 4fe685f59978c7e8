"""Parquet files with embedded images. A record's ``offset`` is its row index."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import cachetools
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dfisher.errors import BadImageError, DfisherError
from dfisher.sources.files import IMAGE_SUFFIXES, Location, open_file
from dfisher.storage.filesystems import StorageOptions

SUFFIXES = "parquet|pq"
WINDOW_BYTES = 2**26
"""Images are shuffled within windows of row groups of this size, which fit the cache."""

_IMAGE_NAMES = ("image", "img")
_BINARY_PREFIXES = (*_IMAGE_NAMES, *IMAGE_SUFFIXES)  # img2dataset names it after the encoding.
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())


@contextmanager
def open_parquet(url: str, storage_options: StorageOptions) -> Iterator[pq.ParquetFile]:
    with open_file(url, storage_options, block_size=2**16) as file:
        try:
            yield pq.ParquetFile(file)
        except (pa.ArrowInvalid, OSError) as error:
            if isinstance(error, OSError) and (error.errno or type(error) is not OSError):
                raise  # Arrow reports corrupt pages as a bare OSError. Others are the storage's.
            raise DfisherError(
                f"Cannot read {url} ({error}). Copy it again; in a Git clone, run 'git lfs pull'."
            ) from error


def find_image_column(schema: pa.Schema) -> str | None:
    """The dotted path of the column of encoded images, if there is one."""
    paths = {}
    for field in schema:
        if pa.types.is_struct(field.type) and "bytes" in field.type.names:
            paths[field.name] = f"{field.name}.bytes"
        elif field.type in _BINARY_TYPES and field.name.lower().startswith(_BINARY_PREFIXES):
            paths[field.name] = field.name
    preferred = [path for name, path in paths.items() if name.lower() in _IMAGE_NAMES]
    return next(iter(preferred or paths.values()), None)


def format_row_indices(row_count: int) -> pa.Array:
    """Zero-padded, so that names sort in the order of the rows."""
    return pc.utf8_lpad(pa.array(np.arange(row_count)).cast(pa.string()), len(str(row_count)), "0")


def append_file_names(rows: pa.Array, table: pa.Table, image_column: str) -> pa.Array:
    """Extend each row's name to ``row/file_name``, where the image column records a path."""
    flat, name = table.flatten(), image_column.removesuffix("bytes") + "path"
    if name not in flat.column_names:
        return rows
    file_names = pc.replace_substring_regex(flat[name].cast(pa.string()), r"^.*[/\\]", "")
    return pc.coalesce(pc.binary_join_element_wise(rows, file_names, "/"), rows)


def get_row_group_starts(file: pq.ParquetFile) -> np.ndarray:
    """The first row of each row group, and then the row count."""
    counts = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
    return np.cumsum([0, *counts])


def read_images(file: pq.ParquetFile, row_group: int) -> pa.ChunkedArray:
    """The encoded images of one row group."""
    column = find_image_column(file.schema_arrow)
    return file.read_row_group(row_group, [column], use_threads=False).flatten().column(0)


def read_record(location: Location, storage_options: StorageOptions) -> bytes:
    starts = _load_row_group_starts(location, storage_options)
    row_group = int(np.searchsorted(starts, location.offset, "right")) - 1
    images = _load_row_group(location, row_group, storage_options)
    if (content := images[location.offset - starts[row_group]].as_py()) is None:
        raise BadImageError("the row has no image bytes")
    return content


@cachetools.cached(
    cachetools.LRUCache(1024),
    key=lambda location, _: (location.url, location.stamp),
    condition=threading.Condition(),
)
def _load_row_group_starts(location: Location, storage_options: StorageOptions) -> np.ndarray:
    with open_parquet(location.url, storage_options) as file:
        return get_row_group_starts(file)


@cachetools.cached(
    # A row group that is larger than the cache replaces all others.
    cachetools.LRUCache(3 * WINDOW_BYTES, lambda images: min(images.nbytes, 3 * WINDOW_BYTES)),
    key=lambda location, row_group, _: (location.url, location.stamp, row_group),
    condition=threading.Condition(),
)
def _load_row_group(
    location: Location, row_group: int, storage_options: StorageOptions
) -> pa.ChunkedArray:
    with open_parquet(location.url, storage_options) as file:
        return read_images(file, row_group)
