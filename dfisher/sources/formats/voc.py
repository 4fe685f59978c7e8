"""PASCAL VOC: ``ROOT#SPLIT``, labelled by a list for each class or by XML annotations."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from xml.etree import ElementTree

import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError
from dfisher.sources.columns import append_columns
from dfisher.sources.fetch import read_files
from dfisher.sources.files import IMAGE_PATTERN
from dfisher.sources.labels import IGNORE, NEGATIVE, POSITIVE, wrap_in_lists
from dfisher.sources.metadata import match_paths
from dfisher.sources.source import Records, Source
from dfisher.sources.splits import ALL_SPLITS
from dfisher.sources.tables import parse_fields
from dfisher.storage.filesystems import is_local

_LISTS = "ImageSets/Main/"
_STATES = {"1": POSITIVE, "+1": POSITIVE, "0": IGNORE, "-1": NEGATIVE}  # VOC's 0 is "difficult"

type _Lists = dict[str, pa.Table]
"""Maps names such as ``val`` and ``cat_val`` to their entries."""


def list_records(source: Source) -> Records | None:
    files = source.find_entries(rf"(^|/){_LISTS}[^/]+\.(?i:txt)$")
    if not len(files):
        return None
    roots: dict[str, _Lists] = defaultdict(dict)
    for row, path in enumerate(files["path"].to_pylist()):
        root, _, name = path.rpartition(_LISTS)
        roots[root][name[:-4]] = files[row : row + 1]
    selected = _select_splits(source, roots)
    splits = [_read_split(source, root, split, roots[root]) for root, split in selected]
    collection = f"{source.root}/{selected[0][0]}".rstrip("/")
    return Records(
        pa.concat_tables(table for table, _ in splits),
        [*classes for _, classes in splits],
        os.path.realpath(collection) if is_local(collection) else collection,
    )


def _select_splits(source: Source, roots: dict[str, _Lists]) -> list[tuple[str, str]]:
    """The root and the list name of each split requested."""
    selected: list[tuple[str, str]] = []
    for split in (source.split or "").split("+"):
        names = (split, split.lower())
        matches = {root: name for name in names for root in roots if name in roots[root]}
        if len(matches) > 1:
            raise DfisherError(
                f"{source.name} has several VOC roots: {', '.join(matches)}. Give one."
            )
        if not matches:
            problem = f"has no split {split!r}"
            if split in ("", ALL_SPLITS):
                problem = "is a VOC root, so it needs a split"
            splits = sorted({name for lists in roots.values() for name in lists if "_" not in name})
            choices = ", ".join(f"{source.name}#{name}" for name in splits)
            raise DfisherError(f"{source.name} {problem}. Give one of: {choices or _LISTS}.")
        selected += matches.items()
    return selected


def _read_split(source: Source, root: str, split: str, lists: _Lists) -> tuple[pa.Table, list[str]]:
    """The records and the classes of one split."""
    if not (ids := _read_ids(source, lists[split])):
        raise DfisherError(f"{lists[split]['image'][0]} lists no images. Choose another split.")
    suffix = f"_{split}"
    classes = [name.removesuffix(suffix) for name in lists if name.endswith(suffix)]
    entries = [(image_id, "", NEGATIVE) for image_id in ids]
    for name in classes if source.labelled else ():
        states = _read_states(source, lists[name + suffix], ids, split)
        entries += [(image_id, name, state) for image_id, state in states if state != NEGATIVE]
    if source.labelled and not classes:
        entries += _read_objects(source, root, sorted(ids), split)

    image_ids, labels, state = map(pa.array, zip(*entries, strict=True))
    table = source.locate_paths(_find_images(source, root, image_ids)).drop_columns("path")
    columns = {"labels": wrap_in_lists(labels), "state": state}
    columns["split"] = pa.repeat(source.split, len(table))
    if source.split and source.split.lower() == "trainval" and "val" in lists:
        val_ids = pa.array(_read_ids(source, lists["val"]), pa.string())
        columns["holdout"] = pc.is_in(image_ids, val_ids)
    return append_columns(table, columns), classes


def _find_images(source: Source, root: str, image_ids: pa.Array) -> pa.Array:
    """The path of each image: ``JPEGImages/ID.jpg``, or else that with another extension."""
    stems = pc.utf8_replace_slice(image_ids, 0, 0, f"{root}JPEGImages/")
    paths = pc.binary_join_element_wise(stems, "jpg", ".")
    images = source.find_entries(IMAGE_PATTERN)["path"].combine_chunks()
    image_stems = pc.replace_substring_regex(images, IMAGE_PATTERN, "")
    rows = pc.coalesce(pc.index_in(paths, images), pc.index_in(stems, image_stems))
    paths = pc.coalesce(images.take(rows), paths)
    return match_paths(source, paths, "") or paths  # They may be in another directory.


def _read_objects(
    source: Source, root: str, ids: list[str], split: str
) -> Iterator[tuple[str, str, int]]:
    """Labels from the boxes in ``Annotations``, which are all that detection data sets have."""
    is_lower = len(source.find_entries(rf"^{re.escape(root)}annotations/"))
    directory = root + ("annotations" if is_lower else "Annotations")
    files = source.locate_paths(pa.array(f"{directory}/{image_id}.xml" for image_id in ids))
    contents = read_files(files, source.storage_options)
    for image_id, name, content in zip(ids, files["image"].to_pylist(), contents, strict=True):
        if not isinstance(content, bytes):
            raise DfisherError(
                f"{source.name} has no label files, such as {_LISTS}cat_{split}.txt, and {name} "
                f"cannot be read ({content}). Restore it, or remove {image_id} from {split}.txt."
            )
        try:
            objects = ElementTree.fromstring(content).iterfind("object")
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            raise DfisherError(f"{name} is not valid XML ({error}). Save it as UTF-8.") from error
        for box in objects:
            is_difficult = box.findtext("difficult", "").strip() == "1"
            yield image_id, box.findtext("name", "").strip(), IGNORE if is_difficult else POSITIVE


def _read_ids(source: Source, file: pa.Table) -> set[str]:
    name = file["image"][0].as_py()
    lines = parse_fields(source.read_text(file), name, "(.+)", "an image ID, such as '000005'")
    return {image_id.removesuffix(".jpg") for (image_id,) in lines}


def _read_states(
    source: Source, file: pa.Table, ids: set[str], split: str
) -> Iterator[tuple[str, int]]:
    name, expected = file["image"][0].as_py(), "an image ID and then 1, -1, or 0 for difficult"
    if not (lines := parse_fields(source.read_text(file), name, r"(.+?) ([+-]?1|0)", expected)):
        raise DfisherError(f"{name} is empty. Restore it, or delete it to omit the class.")
    for field, flag in lines:
        if (image_id := field.removesuffix(".jpg")) not in ids:
            raise DfisherError(f"{name} names {field!r}, which {split}.txt lacks. Make them agree.")
        yield image_id, _STATES[flag]
