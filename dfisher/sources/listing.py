"""Listing a source: from any format's records to validated images and labels."""

import logging
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from dfisher.errors import DfisherError, MissingLabelsError
from dfisher.sources.archive_index import ArchiveMapper, map_in_threads
from dfisher.sources.class_directories import infer_classes
from dfisher.sources.fetch import choose_control_urls
from dfisher.sources.files import redact_urls, stat_files
from dfisher.sources.formats import list_records
from dfisher.sources.labels import NEGATIVE, POSITIVE, Labels, encode_sorted, wrap_in_lists
from dfisher.sources.source import Records, Source
from dfisher.sources.splits import ALL_SPLITS, select_split
from dfisher.storage.filesystems import StorageOptions

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listing:
    """The images of a source, one row each, sorted by name."""

    images: pa.Table
    """The columns are

    - ``image``: the name shown to users, a path or ``container#member``;
    - ``url``: the absolute path or URL of the file to read, with any query redacted;
    - ``offset``: the record's address in a container, as its format defines it; -1 for a file;
    - ``size``: in bytes; -1 for a missing file, and 0 if it is unknown;
    - ``stamp``: text that changes when the content does.

    These are present only where needed, and are never stored:

    - ``request_url``, ``control_urls`` and ``content``: see ``Location``;
    - ``window``: images with the same value are cheaper to read together.
    """
    labels: Labels
    holdout: np.ndarray | None = None
    """(images,) bool: the source's own validation split."""
    collection: str | None = None
    """Equal for sources that are splits of one VOC collection."""
    index: pa.Table | None = None
    """A cache of archive contents, to pass to the next listing of the same source."""
    display_names: Mapping[str, str] = field(default_factory=dict)
    """Readable names for labels that are identifiers."""
    ignored_files: Mapping[str, int] = field(default_factory=dict)
    """How many files were used neither as images nor as annotations, by extension."""


def list_source(
    source: str | os.PathLike[str] | pd.DataFrame,
    storage_options: StorageOptions = None,
    *,
    labelled: bool = True,
    index: pa.Table | None = None,
    map_archives: ArchiveMapper = map_in_threads,
) -> Listing:
    """List a source's images, with labels if ``labelled``. ``index`` is an earlier listing's."""
    parsed = Source(source, storage_options, labelled, index, map_archives)
    records, table = _select_records(parsed)
    unique, rows = _find_unique_images(table)
    labels = Labels.create_empty(len(unique))
    if labelled:
        labels = _build_labels(parsed.name, table, rows, pa.array(records.classes, pa.string()))
    return Listing(
        locate_images(unique, parsed.name, storage_options),
        labels,
        unique["holdout"].to_numpy() if "holdout" in unique.column_names else None,
        records.collection,
        parsed.index,
        records.display_names,
        _count_extensions(records.ignored_paths),
    )


def list_source_images(
    source: str | os.PathLike[str] | pd.DataFrame,
    storage_options: StorageOptions,
    map_archives: ArchiveMapper = map_in_threads,
) -> pa.Table:
    """Return only ``Listing.images``, of a source that needs no labels."""
    _, table = _select_records(parsed := Source(source, storage_options, False, None, map_archives))
    return locate_images(_find_unique_images(table)[0], parsed.name, storage_options)


def locate_images(table: pa.Table, source_name: str, storage_options: StorageOptions) -> pa.Table:
    """Build ``Listing.images`` from one record for each image."""
    found = dict(zip(table.column_names, table.columns, strict=True))
    if "size" not in found:
        files = stat_files(table["url"].combine_chunks(), storage_options)
        found |= dict(zip(files.column_names, files.columns, strict=True))
        found["offset"] = np.full(len(table), -1)
    if pc.max(found["size"]).as_py() < 0:
        raise DfisherError(
            f"None of the files of {source_name} exists, for example {table['image'][0]}. Unpack "
            "the images there. Paths in a manifest must be absolute, or relative to its directory."
        )
    urls, found["url"] = found["url"], redact_urls(found["url"])
    if not urls.equals(found["url"]):
        found["request_url"] = urls
    if pc.max(found["offset"]).as_py() < 0 and (controls := choose_control_urls(urls)):
        found["control_urls"] = controls
    names = ["image", "url", "offset", "size", "stamp"]
    names += ["request_url", "control_urls", "content", "window"]
    return pa.table({name: found[name] for name in names if name in found})


def _select_records(source: Source) -> tuple[Records, pa.Table]:
    """Return all of a source's records, and the table of those in its split."""
    if not source.labelled and source.split is None:
        source.split = ALL_SPLITS
    records = list_records(source)
    table = select_split(records.table, source.name, source.split)
    if source.labelled:
        table = _resolve_labels(source, table)
    if "image" not in table.column_names:
        table = table.append_column("image", redact_urls(table["url"]))
    return records, table


def _find_unique_images(table: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Return the first record of each image, and the image index of each record."""
    rows = encode_sorted(table["image"])[1]
    return table.take(np.unique(rows, return_index=True)[1]), rows


def _resolve_labels(source: Source, table: pa.Table) -> pa.Table:
    """Use annotations if there are any, and otherwise class directories."""
    if "labels" in table.column_names:
        missing = table.filter(table["labels"].is_null())
        if not len(missing):
            return table
        if len(missing) < len(table):
            raise DfisherError(
                f"{len(missing)} images have no readable label file where others do, such as "
                f"{missing['image'][0]}. Add one; an empty .cls file means no class."
            )
        table = table.drop_columns("labels")
    classes = infer_classes(table["directory"], in_split=source.split is not None)
    loose = table["image"].filter(classes.is_null())
    if len(loose) == len(table):
        tables = source.find_entries(r"(?i)\.(csv|tsv|jsonl)$")["image"]
        raise MissingLabelsError(
            f"{loose[0]} has no label: {source.name} has no class directories, no metadata.csv "
            "with 'file_name' and 'label' columns, and no .cls file or .json file with a 'label' "
            "beside each image. "
            + (f"If {tables[0]} holds the labels, give it as the source. " if len(tables) else "")
            + "If the file names hold them, list each image's 'path' and 'label' in a manifest."
        )
    if len(classes.drop_null().unique()) == 1 and len(table["directory"].unique()) > 2:
        _log.warning(
            "Every image of %s has the class %r, its only top-level directory. If the classes are "
            "the directories within that, give it as the source.",
            source.name,
            classes.drop_null()[0].as_py(),
        )
    if len(loose):
        _log.warning("Ignoring %d images in no class directory, such as %s", len(loose), loose[0])
    return table.filter(classes.is_valid()).append_column(
        "labels", wrap_in_lists(classes.drop_null())
    )


def _build_labels(source: str, table: pa.Table, rows: np.ndarray, declared: pa.Array) -> Labels:
    """``rows`` holds the image index of each record, and ``declared`` is ``Records.classes``."""
    cells = table["labels"].combine_chunks()
    parents, names = pc.list_parent_indices(cells).to_numpy(), cells.flatten()
    states = np.full(len(table), POSITIVE) if "state" not in table.column_names else table["state"]
    states = np.asarray(states)[parents]
    is_entry = (states != NEGATIVE) & np.asarray(pc.not_equal(names, ""))
    classes, columns = encode_sorted(pa.chunked_array([declared, names.filter(is_entry)]))
    if not len(classes):
        raise MissingLabelsError(
            f"No image of {source} has a label. Choose another split, or add them."
        )
    if len(invalid := classes.filter(pc.match_substring_regex(classes, r"[\r\n\t\x00]"))):
        raise DfisherError(
            f"The label {invalid[0].as_py()[:60]!r} in {source} contains a line break or "
            "another control character. Remove it, or look for a stray quote."
        )
    image_count, rows = rows.max() + 1, rows[parents]
    if count := image_count - len(np.unique(rows[is_entry | (states == NEGATIVE)])):
        _log.warning("%d images of %s have no label: they count as negatives", count, source)
    entries = rows[is_entry], columns[len(declared) :], states[is_entry]
    return Labels.from_entries(image_count, classes.to_pylist(), *entries)


def _count_extensions(paths: pa.ChunkedArray | None) -> dict[str, int]:
    if paths is None:
        return {}
    extensions = pc.utf8_lower(pc.replace_substring_regex(paths, r"(?s)^.*?(\.[^./]+)?$", r"\1"))
    counts = {row["values"]: row["counts"] for row in extensions.value_counts().to_pylist()}
    return dict(Counter(counts).most_common())
