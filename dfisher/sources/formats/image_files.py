"""Image files in directories or archives, labelled by whatever annotations lie beside them."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError, MissingLabelsError
from dfisher.sources import imagenet
from dfisher.sources.class_directories import infer_classes
from dfisher.sources.fetch import read_files
from dfisher.sources.files import IMAGE_PATTERN, IMAGE_SUFFIXES
from dfisher.sources.metadata import METADATA_PATTERN, apply_metadata
from dfisher.sources.sidecars import (
    SIDECAR_PATTERN,
    find_primary_images,
    match_sidecars,
    parse_sidecar,
)
from dfisher.sources.source import Records, Source, filter_paths
from dfisher.sources.splits import (
    ALL_SPLITS,
    exclude_other_splits,
    get_directories,
    split_directory,
)

_PROBE_COUNT = 32


def list_records(source: Source) -> Records:
    entries = source.entries
    is_image = np.asarray(pc.match_substring_regex(entries["path"], IMAGE_PATTERN))
    if not is_image.any():
        raise DfisherError(f"There are no images in {source.name}. {_suggest_remedy(source)}")
    images, others = _exclude_other_splits(
        source, entries.filter(is_image), entries.filter(~is_image)
    )
    sidecars = filter_paths(others, SIDECAR_PATTERN).sort_by("path")  # .cls precedes .json
    images = images.select(["image", "url", "offset", "size", "stamp", "path"])
    table = images.filter(find_primary_images(images["path"], sidecars["path"]))
    used_pattern, display_names = METADATA_PATTERN, {}
    if (annotated := apply_metadata(source, table)) is not None:
        table = annotated
    elif not source.labelled:
        used_pattern += f"|{SIDECAR_PATTERN}"
    elif (labels := _read_sidecars(source, table, sidecars)) is not None:
        table, used_pattern = table.append_column("labels", labels), SIDECAR_PATTERN
    else:
        table, used_pattern = imagenet.annotate_images(source, table), imagenet.ANNOTATION_PATTERN
        display_names = imagenet.read_synset_names(source, table["path"])

    ignored = others.filter(~pc.match_substring_regex(pc.field("path"), used_pattern))["path"]
    if table is annotated or len(table) < len(images):
        unused = images["path"].filter(pc.invert(pc.is_in(images["path"], table["path"])))
        ignored = pa.chunked_array(ignored.chunks + unused.chunks, pa.string())
    return Records(table, display_names=display_names, ignored_paths=ignored)


def _exclude_other_splits(
    source: Source, images: pa.Table, others: pa.Table
) -> tuple[pa.Table, pa.Table]:
    """Drop the images of other splits, and the other files in their directories."""
    in_split = exclude_other_splits(images["path"], source.name, source.split or ALL_SPLITS)
    if in_split.all():
        return images, others
    excluded = _list_ancestors(images) - _list_ancestors(images.filter(in_split))
    is_excluded = pc.is_in(get_directories(others["path"]), pa.array(excluded, pa.string()))
    return images.filter(in_split), others.filter(pc.invert(is_excluded))


def _list_ancestors(files: pa.Table) -> set[str]:
    """Every directory that has any of ``files`` beneath it."""
    directories = map(split_directory, get_directories(files["path"]).unique().to_pylist())
    return {"/".join(parts[:depth]) for parts in directories for depth in range(len(parts) + 1)}


def _read_sidecars(source: Source, images: pa.Table, sidecars: pa.Table) -> pa.ChunkedArray | None:
    """Each image's labels from its sidecar file, unless no sidecar has any."""
    if not len(sidecars):
        return None
    matches = match_sidecars(images["path"], sidecars["path"])
    used = matches.drop_null().unique()
    if not len(used):
        return None

    def read_labels(files: pa.Table) -> pa.ChunkedArray:
        if "labels" in files.column_names:  # from the archive index
            return files["labels"]
        contents = read_files(files, source.storage_options)
        labels = [
            parse_sidecar(name, content) if isinstance(content, bytes) else None
            for name, content in zip(files["path"].to_pylist(), contents, strict=True)
        ]
        return pa.chunked_array([labels], pa.list_(pa.string()))

    # Photo exports have a JSON file without labels beside each image, so test a sample first.
    probes = used if "labels" in sidecars.column_names else used[:: -(-len(used) // _PROBE_COUNT)]
    if read_labels(sidecars.take(probes)).null_count < len(probes):
        return read_labels(sidecars.take(used)).take(pc.index_in(matches, used))
    classes = infer_classes(get_directories(images["path"]), in_split=True).unique().to_pylist()
    if all(re.fullmatch(r"\d{5}", name or "00000") for name in classes):
        raise MissingLabelsError(
            f"{sidecars['image'][used[0].as_py()]} has no label. Its JSON needs a 'label' key; "
            "for img2dataset, pass --save_additional_columns '[\"label\"]'."
        )
    return None


def _suggest_remedy(source: Source) -> str:
    if len(source.find_entries(r"(?i)\.(7z|rar)$")):
        return "Unpack the archive first: only zip and plain tar files are read in place."
    if len(source.find_entries(r"(?i)\.arrow$")):
        return "Arrow files are not read: write each split with Dataset.to_parquet."
    if len(tables := source.find_entries(r"(?i)\.(csv|tsv|jsonl|parquet)$")):
        return f"If {tables['image'][0]} is its manifest, give that as the source."
    if len(source.find_entries(r"(?i)\.(xlsx?|ods)$")):
        return "To use a spreadsheet as a manifest, save it as CSV in UTF-8."
    if len(source.entries):
        return f"The names of images end in {', '.join(IMAGE_SUFFIXES)}."
    return "It is empty: check the path, and that its storage is mounted."
