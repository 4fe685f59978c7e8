"""Manifests: a table file or a DataFrame, with a row for each image and label."""

import logging
import os
import posixpath
import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError
from dfisher.sources.class_directories import infer_classes
from dfisher.sources.columns import append_columns, parse_annotations, parse_paths
from dfisher.sources.containers.parquet import (
    append_file_names,
    find_image_column,
    format_row_indices,
)
from dfisher.sources.files import redact_urls, stat_files
from dfisher.sources.formats import embedded
from dfisher.sources.labels import wrap_in_lists
from dfisher.sources.memory import build_records
from dfisher.sources.metadata import match_paths
from dfisher.sources.source import Records, Source
from dfisher.sources.splits import ALL_SPLITS, find_splits, get_directories
from dfisher.sources.tables import TABLE_PATTERN, convert_frame, parse_table
from dfisher.storage.filesystems import (
    PASSWORD_PATTERN,
    URL_PATTERN,
    is_web,
    normalise_url,
    read_bytes,
)

_ROOTED = "^(/|~/|[A-Za-z]:/)"
_MEMBER = r"(?i)^(?P<container>.*?\.(?:tar|zip|parquet|pq)(?:\?[^#]*)?)#[^#]"
_PROBE_COUNT = 16

_log = logging.getLogger(__name__)


def list_records(source: Source) -> Records | None:
    if source.frame is not None:
        table, directory = convert_frame(source.frame), normalise_url(os.curdir)
        if (records := _list_in_memory(source, table)) is not None:
            return Records(records)
    elif source.path_type == "file" and re.search(TABLE_PATTERN, source.name):
        table = parse_table(read_bytes(source.url, source.storage_options), source.name)
        directory = source.root
    else:
        return None
    table, paths = parse_paths(table, source.name)
    if source.labelled and table.num_columns == 1:
        table = _label_by_directories(table, paths)
    columns = parse_annotations(table, source.name, source.labelled)
    # Paths may predate the manifest's own split, so they select one only on request.
    if "split" not in columns and source.split not in (None, ALL_SPLITS):
        columns["path"] = paths
    elif "split" not in columns and not source.split and (splits := find_splits(paths)):
        names = " and ".join(sorted(splits.drop_null().unique().to_pylist())[:4])
        _log.warning("Using the images in %s of %s; '#NAME' selects one", names, source.name)
    urls = _resolve_paths(paths, directory, source.name)
    if pc.any(pc.match_substring_regex(urls, _MEMBER)).as_py():
        return Records(append_columns(_locate_members(source, urls), columns))
    if source.frame is None and (nearby := _search_directory(source, paths, urls)) is not None:
        return Records(append_columns(nearby, columns))
    return Records(pa.table({"url": urls} | columns))


def _label_by_directories(table: pa.Table, paths: pa.Array) -> pa.Table:
    """Label a bare list of relative paths by its class directories, if it has several."""
    if pc.any(pc.match_substring_regex(paths, f"{URL_PATTERN}|{_ROOTED}")).as_py():
        return table
    classes = infer_classes(get_directories(paths), in_split=True)
    if classes.null_count or len(classes.unique()) < 2:
        return table
    return table.append_column("label", wrap_in_lists(classes))


def _locate_members(source: Source, urls: pa.Array) -> pa.Table:
    """Locate files, and images named ``container#member`` as dfisher's own results name them."""
    options, containers = source.storage_options, pc.extract_regex(urls, _MEMBER)
    plain = urls.filter(containers.is_null()).unique()
    files = stat_files(plain, options).append_column("image", [plain])
    tables, indexes = [files.append_column("offset", [np.full(len(files), -1)])], []
    for number, url in enumerate(pc.struct_field(containers, 0).drop_null().unique().to_pylist()):
        container = Source(url, options, False, source.index, source.map_archives)
        if container.path_type != "file":
            continue
        if records := embedded.list_records(container):
            # Keeps the rows of a file together, or those of a window within a large one.
            windows = records.table["window"] if "window" in records.table.column_names else 0
            windows = np.full(len(records.table), number << 32) + np.asarray(windows)
            tables.append(append_columns(records.table, {"window": windows}))
        else:
            tables.append(container.entries)
            indexes.append(container.index)
    if indexes:
        source.index = pa.concat_tables(indexes)
    located = pa.concat_tables(tables, promote_options="permissive")
    names = redact_urls(pa.chunked_array([urls]))
    located = located.take(pc.index_in(names, redact_urls(located["image"])))
    defaults = {"url": urls, "offset": -1, "size": -1, "stamp": "", "window": -1}
    return pa.table(
        {"image": names}
        | {k: pc.coalesce(located[k], v) for k, v in defaults.items() if k in located.column_names}
    )


def _search_directory(source: Source, paths: pa.Array, urls: pa.Array) -> pa.Table | None:
    """If the relative paths lead nowhere, the images that they name below the manifest."""
    step = -(-len(urls) // _PROBE_COUNT)
    if (
        pc.any(pc.match_substring_regex(paths[::step], f"{URL_PATTERN}|{_ROOTED}")).as_py()
        or pc.max(stat_files(urls[::step], source.storage_options)["size"]).as_py() >= 0
    ):
        return None
    directory = Source(
        source.root or "/", source.storage_options, False, source.index, source.map_archives
    )
    if (matched := match_paths(directory, paths, "")) is None:
        return None
    source.index = directory.index
    if matched[0] != paths[0]:
        _log.info("Taking %s in %s to mean %s", paths[0], source.name, matched[0])
    return directory.locate_paths(matched).drop_columns("path")


def _list_in_memory(source: Source, table: pa.Table) -> pa.Table | None:
    """The records of a DataFrame that holds encoded images, each named by its position."""
    column = find_image_column(table.schema)
    if column is None or (contents := table.flatten()[column]).null_count:
        return None
    names = append_file_names(format_row_indices(len(table)), table, column)
    records = build_records(names, contents)
    return append_columns(records, parse_annotations(table, source.name, source.labelled))


def _resolve_paths(paths: pa.Array, directory: str, source: str) -> pa.Array:
    """Make every path absolute and canonical, so that two spellings of one file are one image."""
    has_protocol = pc.match_substring_regex(paths, URL_PATTERN)
    if pc.any(pc.match_substring_regex(paths.filter(has_protocol), PASSWORD_PATTERN)).as_py():
        raise DfisherError(
            f"URLs in {source} hold credentials, which would be written into the run's "
            "records. Take them out of the URLs and give them as storage options."
        )
    rooted = pc.or_(has_protocol, pc.match_substring_regex(paths, _ROOTED))
    paths = pc.if_else(rooted, paths, pc.utf8_replace_slice(paths, 0, 0, f"{directory}/"))
    irregular = pc.match_substring_regex(paths, r"/\.\.?/|[^:/]//|^~|^(file|local)://")
    normalised = [_normalise_path(url) for url in paths.filter(irregular).to_pylist()]
    return pc.replace_with_mask(paths, irregular, pa.array(normalised, pa.string()))


def _normalise_path(url: str) -> str:
    protocol, mark, path = url.partition("://")
    if not mark or protocol in ("file", "local"):
        return normalise_url(url)
    return url if is_web(url) else protocol + mark + posixpath.normpath(path)
