"""Tables that describe the images beside them, such as Hugging Face's ``metadata.csv``."""

import logging
import posixpath
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError
from dfisher.sources.columns import (
    MissingColumnError,
    append_columns,
    parse_annotations,
    parse_paths,
)
from dfisher.sources.files import IMAGE_PATTERN
from dfisher.sources.source import Source
from dfisher.sources.splits import ALL_SPLITS
from dfisher.sources.tables import parse_table

METADATA_PATTERN = r"(?i)(^|/)(metadata\.(csv|jsonl|parquet)|_classes\.csv)$"

_log = logging.getLogger(__name__)


def apply_metadata(source: Source, images: pa.Table) -> pa.Table | None:
    """The records of the metadata files that label or split ``images``, if there are any."""
    if not source.labelled and source.split == ALL_SPLITS:
        return None
    files = source.find_entries(METADATA_PATTERN)
    tables = [_read_metadata(source, files[row : row + 1], images) for row in range(len(files))]
    if not (tables := [table for table in tables if table is not None]):
        return None
    table = pa.concat_tables(tables, promote_options="permissive")
    unlisted = images["image"].filter(pc.invert(pc.is_in(images["path"], table["path"])))
    if len(unlisted):
        _log.warning("Ignoring %d images with no metadata, such as %s", len(unlisted), unlisted[0])
    return table


def match_paths(source: Source, paths: pa.Array, directory: str) -> pa.Array | None:
    """The entry paths that a table in ``directory`` means by ``paths``; None if it matches none.

    Tables often give paths from another directory, or names without a directory or an extension.
    Those are accepted only if they identify most of the table's images uniquely.
    """
    prefix = f"{directory}/" if directory else ""
    exact = pc.utf8_replace_slice(paths, 0, 0, prefix)
    if pc.any(pc.is_in(exact, source.entries["path"])).as_py():
        return exact
    images = source.find_entries(IMAGE_PATTERN)["path"].combine_chunks()
    images = images.filter(pc.starts_with(images, prefix))
    for keys, image_keys in _iterate_suffixes(paths, images):
        found = pc.index_in(keys, image_keys)
        is_unique = pc.sum(pc.is_in(image_keys, keys)).as_py() == pc.count_distinct(found).as_py()
        is_injective = pc.count_distinct(keys) == pc.count_distinct(paths)
        if is_unique and is_injective and 2 * found.null_count < len(found):
            return pc.coalesce(images.take(found), exact)
    return None


def _iterate_suffixes(paths: pa.Array, images: pa.Array) -> Iterator[tuple[pa.Array, pa.Array]]:
    """Yield both arrays cut to their last components and without extensions, longest first."""
    depth = np.max(pc.count_substring(paths, "/"))
    for count in range(min(depth, 8), -1, -1):
        pattern = rf"^(?:.*/)?((?:[^/]*/){{{count}}}[^/]*)$"
        stems = (pc.replace_substring_regex(each, IMAGE_PATTERN, "") for each in (paths, images))
        keys, image_keys = (pc.replace_substring_regex(each, pattern, r"\1") for each in stems)
        yield keys, image_keys


def _read_metadata(source: Source, file: pa.Table, images: pa.Table) -> pa.Table | None:
    name, directory = file["image"][0].as_py(), posixpath.dirname(file["path"][0].as_py())
    if not pc.any(pc.starts_with(images["path"], f"{directory}/".lstrip("/"))).as_py():
        return None
    try:
        table, paths = parse_paths(parse_table(source.read_bytes(file), name), name)
    except MissingColumnError:  # It is not about the images.
        return None
    try:
        annotations = parse_annotations(table, name, source.labelled)
    except MissingColumnError as error:  # It may hold only captions.
        if name.endswith("_classes.csv"):
            raise
        _log.warning("%s Until then, it does not label the images.", error)
        annotations = parse_annotations(table, name, labelled=False)
    if not annotations:
        return None
    if (matched := match_paths(source, paths, directory)) is None:
        raise DfisherError(
            f"{name} lists no image that exists, for example {paths[0]}. Make its paths relative "
            "to its directory."
        )
    return append_columns(source.locate_paths(matched), annotations)
