"""Parquet files with the encoded images in a column, as Hugging Face data sets are published."""

import logging
import posixpath
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError
from dfisher.maths.statistics.splits import hash_keys
from dfisher.sources.class_labels import ClassNames, get_schema_class_names, read_parquet_columns
from dfisher.sources.columns import append_columns, find_annotation_columns, parse_annotations
from dfisher.sources.containers import ARCHIVE_PATTERN, parquet
from dfisher.sources.dataset_cards import read_card_class_names
from dfisher.sources.source import Records, Source, filter_paths
from dfisher.sources.splits import get_keyword
from dfisher.storage.filesystems import REMOTE_REQUESTS, is_local, retry_storage_errors

_DOWNLOAD_COLUMNS = {"key", "status", "error_message"}

_log = logging.getLogger(__name__)


def list_records(source: Source) -> Records | None:
    if source.frame is not None:
        return None
    files = source.find_containers(rf"(?i)\.({parquet.SUFFIXES})$").to_pylist()
    total_bytes = sum(file["size"] for file in files)
    # img2dataset writes a small Parquet index beside each tar.
    archive_bytes = pc.sum(filter_paths(source.files, ARCHIVE_PATTERN)["size"]).as_py() or 0
    if not files or total_bytes < archive_bytes or not _has_images(source, files[0]["url"]):
        return None
    _check_single_configuration(source, [file["path"] for file in files])
    # Sizes decide the stored order, but measuring them reads every image on the client.
    measure = total_bytes <= parquet.WINDOW_BYTES
    list_file = partial(_list_file, source, measure, _read_card_names(source, files[0]))
    with ThreadPoolExecutor(1 if is_local(source.url) else REMOTE_REQUESTS) as pool:
        tables = list(pool.map(list_file, files))
    table = pa.concat_tables(tables, promote_options="permissive")
    if not len(table):
        raise DfisherError(f"The Parquet files of {source.name} have no rows. Check the path.")
    if not measure:
        table = table.append_column("window", [_assign_windows(table)])
    return Records(_drop_failed_downloads(source, table))


@retry_storage_errors
def _has_images(source: Source, url: str) -> bool:
    with parquet.open_parquet(url, source.storage_options) as file:
        column = parquet.find_image_column(file.schema_arrow)
        if column is None or not file.num_row_groups:
            return column is not None
        # Dataset.to_parquet leaves the bytes null, and the file is then a manifest of paths.
        row_count = file.metadata.num_rows
        index = [leaf.path for leaf in file.schema].index(column)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        statistics = [group.column(index).statistics for group in groups]
        return not (all(statistics) and sum(s.null_count for s in statistics) == row_count > 0)


def _check_single_configuration(source: Source, paths: list[str]) -> None:
    """A Hub repository has a directory for each configuration, with the same file names."""
    directories = sorted({name for name in map(_get_configuration, paths) if name is not None})
    if len({*map(posixpath.basename, paths)}) < len(paths) and len(directories) > 1:
        raise DfisherError(
            f"{source.name} has several configurations: {', '.join(directories[:8])}. "
            f"Give one, such as {source.root}/{directories[0]}."
        )


def _get_configuration(path: str) -> str | None:
    """``NAME`` in ``NAME/train-00000-of-00001.parquet`` or in ``NAME/train/0000.parquet``."""
    directory = posixpath.dirname(path)
    parent, name = posixpath.split(directory)
    if parent and get_keyword(name):
        return parent
    return directory if "-of-" in path else None


@retry_storage_errors
def _read_card_names(source: Source, file: dict[str, Any]) -> ClassNames:
    if not source.labelled or "-of-" not in file["path"]:
        return {}
    with parquet.open_parquet(file["url"], source.storage_options) as reader:
        schema = reader.schema_arrow
    if get_schema_class_names(schema):
        return {}
    return read_card_class_names(file["url"], schema.names, source.storage_options)


@retry_storage_errors
def _list_file(
    source: Source, measure: bool, card_names: ClassNames, file: dict[str, Any]
) -> pa.Table:
    name = file["image"]
    with parquet.open_parquet(file["url"], source.storage_options) as reader:
        if not (image_column := parquet.find_image_column(reader.schema_arrow)):
            raise DfisherError(f"{name} has no image column, unlike the other files. Remove it.")
        selected = find_annotation_columns(reader.schema_arrow.names)
        columns = read_parquet_columns(reader, selected, name, card_names)
        annotations = parse_annotations(columns, name, source.labelled)
        starts = parquet.get_row_group_starts(reader)
        groups = range(len(starts) - 1)
        sizes = np.zeros(starts[-1], np.int64)
        for group in groups if measure else ():
            lengths = pc.binary_length(parquet.read_images(reader, group)).fill_null(0)
            sizes[starts[group] : starts[group + 1]] = lengths
        group_bytes = [reader.metadata.row_group(group).total_byte_size for group in groups]
        members = parquet.format_row_indices(starts[-1])
        if image_column.endswith(".bytes"):
            paths = reader.read([image_column.removesuffix("bytes") + "path"])
            members = parquet.append_file_names(members, paths, image_column)
        if _DOWNLOAD_COLUMNS.issubset(reader.schema_arrow.names):
            annotations["failed"] = pc.not_equal(reader.read(["status"])["status"], "success")

    # Each row group's size stands in its first row.
    row_bytes = np.bincount(starts[:-1], group_bytes, starts[-1] + 1)[:-1]
    table = pa.table(
        {"image": pc.utf8_replace_slice(members, 0, 0, f"{name}#"), "size": sizes}
        | {"offset": np.arange(starts[-1]), "row_group_bytes": row_bytes}
        | {key: pa.repeat(file[key], len(sizes)) for key in ("url", "stamp")}
        | {"path": pa.repeat(file["path"] + "/", len(sizes))}
    )
    return append_columns(table, annotations)


def _drop_failed_downloads(source: Source, table: pa.Table) -> pa.Table:
    """img2dataset writes a row without an image for each URL that failed."""
    if "failed" not in table.column_names:
        return table
    downloaded = table.filter(pc.invert(table["failed"].fill_null(False))).drop_columns("failed")
    if count := len(table) - len(downloaded):
        _log.warning("Ignoring %d rows of %s whose download failed", count, source.name)
    return downloaded


def _assign_windows(table: pa.Table) -> np.ndarray:
    """Group row groups at random into windows, since files are often sorted by class."""
    row_bytes = table["row_group_bytes"].to_numpy()
    group_bytes = row_bytes[row_bytes > 0]
    order = np.argsort(hash_keys(np.arange(len(group_bytes))))
    windows = np.empty(len(order), np.int64)
    windows[order] = np.cumsum(group_bytes[order]) // parquet.WINDOW_BYTES
    return windows[np.cumsum(row_bytes > 0) - 1]
