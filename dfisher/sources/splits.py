"""Selecting ``SOURCE#split``, by a column or by the names of directories and containers."""

import logging
import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError
from dfisher.sources.labels import encode_sorted

ALL_SPLITS = "all"
CONTAINER_SUFFIX = re.compile(r"(?i)\.(tar|tgz|tar\.\w+|zip|parquet|pq)$")

_KEYWORDS = {name: name for name in ("trainval", "holdout", "unlabeled", "unlabelled", "extra")}
_KEYWORDS |= dict.fromkeys(("train", "training"), "train")
_KEYWORDS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_KEYWORDS |= dict.fromkeys(("test", "testing", "eval", "evaluation"), "test")
_KEYWORD = re.compile(rf"(?i)(?<![a-z])({'|'.join(_KEYWORDS)})(?![a-z])")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*")

_log = logging.getLogger(__name__)


def select_split(table: pa.Table, source: str, request: str | None) -> pa.Table:
    """Keep the records of the split requested, and replace ``path`` by ``directory``.

    The component that names the split is removed from ``directory``.
    """
    splits = table["split"] if "split" in table.column_names else None
    if "path" in table.column_names:
        directories = get_directories(table["path"])
        if splits is None:
            directories = _separate_class_splits(directories) or directories
            splits, directories = _parse_directories(directories, request)
        table = table.drop_columns("path").append_column("directory", directories)
    if splits is None:
        if request not in (None, ALL_SPLITS):
            raise DfisherError(
                f"{source} has no split {request!r}: it has no 'split' column, and no directory "
                f"or shard of that name. Remove '#{request}'."
            )
        return table
    mask = _match_request(splits, source, request)
    if splits.null_count and not mask.all():
        _log.warning("Ignoring %d records of %s that are in no split", splits.null_count, source)
    return table.filter(mask)


def exclude_other_splits(paths: pa.ChunkedArray, source: str, request: str | None) -> np.ndarray:
    """A mask without the paths that plainly belong to other splits, which need not be read."""
    splits = None if request == ALL_SPLITS else find_splits(paths)
    # Splits in the names of classes can be recognised only while all of them are present.
    if splits is None or _separate_class_splits(get_directories(paths)):
        return np.ones(len(paths), bool)
    return _match_request(splits, source, request) | np.asarray(splits.is_null())


def find_splits(paths: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """The split of each path, if the paths name several."""
    is_container = pc.match_substring_regex(paths, CONTAINER_SUFFIX.pattern)
    return _parse_directories(pc.if_else(is_container, paths, get_directories(paths)), None)[0]


def get_directories(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    """The directory of each relative path, or an empty string."""
    parts = pc.split_pattern(
        pc.utf8_replace_slice(paths, 0, 0, "/"), "/", max_splits=1, reverse=True
    )
    return pc.utf8_slice_codeunits(pc.list_element(parts, 0), 1)


def split_directory(directory: str) -> list[str]:
    return directory.split("/") if directory else []


def get_keyword(name: str) -> str | None:
    """The canonical form of the split keyword in ``name``: ``val`` for ``valid_images``."""
    match = _KEYWORD.search(name)
    return _KEYWORDS[match[1].lower()] if match else None


def normalise_split(name: str) -> str:
    """One spelling for a typed split name, so that no row is lost to ``Train`` or ``valid``."""
    name = unicodedata.normalize("NFKC", name).casefold().strip(" .")
    keyword = _KEYWORDS.get(name, name)
    return keyword if name.startswith(keyword) else name


def are_splits(counts: Counter[str]) -> bool:
    """Whether sibling directories or containers, with these file counts, are several splits."""
    if all(map(_SHARD_NUMBER.search, counts)):
        return len(set(map(_get_split_name, counts))) > 1
    keywords = {name: keyword for name in counts if (keyword := get_keyword(name))}
    # A class list may well include 'train' and 'test', or 'bullet_train' and 'test_tube'.
    if 2 * sum(counts[name] for name in keywords) < counts.total():
        return False
    by_template = defaultdict(set)
    for name, keyword in keywords.items():
        template = "" if len(keywords) == len(counts) else _KEYWORD.sub("", _get_split_name(name))
        by_template[template].add(keyword)
    return any(len(found) > 1 for found in by_template.values())


def _get_split_name(component: str) -> str:
    if not CONTAINER_SUFFIX.search(component):
        return component
    stem = _SHARD_NUMBER.sub("", CONTAINER_SUFFIX.sub("", component))
    return re.sub(r"(?<=[^\W\d_])[-_.]?\d+$", "", stem)


def _parse_directories(
    directories: pa.ChunkedArray, request: str | None
) -> tuple[pa.ChunkedArray | None, pa.ChunkedArray]:
    """Return each record's split, if a level of the tree has splits, and the other levels."""
    distinct, inverse = encode_sorted(directories)
    components = list(map(split_directory, distinct.to_pylist()))
    file_counts = np.bincount(inverse).tolist()
    for depth in count():
        counts = Counter[str]()
        for parts, file_count in zip(components, file_counts, strict=True):
            if len(parts) > depth:
                counts[parts[depth]] += file_count
        if not counts:
            return None, directories
        names = set(map(_get_split_name, counts))
        if are_splits(counts) or (request and _find_matches(request.split("+")[0], names)):
            break
    splits = [_get_split_name(parts[depth]) if len(parts) > depth else None for parts in components]
    remainders = ["/".join(parts[:depth] + parts[depth + 1 :]) for parts in components]
    return pa.chunked_array([splits]).take(inverse), pa.chunked_array([remainders]).take(inverse)


def _separate_class_splits(directories: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Turn ``cat_test`` into ``test/cat``, if there are several classes and each is so split.

    Beside ``cat_test``, plain ``cat`` is the training split.
    """
    distinct = directories.unique()
    renamed, splits_of = [], defaultdict(set)
    for parent, name in map(posixpath.split, distinct.to_pylist()):
        split, label = get_keyword(name) or "train", _KEYWORD.sub("", name, 1).strip("-_. ")
        if CONTAINER_SUFFIX.search(name) or (name and not label):
            return None
        renamed.append(posixpath.join(parent, split, label) if name else "")
        splits_of[label].add(split)
    splits_of.pop("", None)  # files in the root
    if len(splits_of) < 2 or min(map(len, splits_of.values())) < 2:
        return None
    return pa.chunked_array([renamed]).take(pc.index_in(directories, distinct))


def _find_matches(request: str, names: Collection[str]) -> list[str]:
    """The names that equal ``request``, or else are synonyms of it, or else contain a synonym."""
    keyword = _KEYWORDS.get(request.lower())
    return (
        [name for name in names if name == request]
        or [name for name in names if name.lower() == request.lower()]
        or [name for name in names if keyword and _KEYWORDS.get(name.lower()) == keyword]
        or [name for name in names if keyword and get_keyword(name) == keyword]
    )


def _match_request(splits: pa.ChunkedArray, source: str, request: str | None) -> np.ndarray:
    names = sorted(splits.drop_null().unique().to_pylist())
    if (request is None and len(names) < 2) or (request == ALL_SPLITS and request not in names):
        return np.ones(len(splits), bool)
    choices = ", ".join(f"{source}#{name}" for name in names[:8])
    remedy = f"Give one of: {choices}. '+' joins splits, and #{ALL_SPLITS} takes every one."
    if request is None:
        raise DfisherError(f"{source} has several splits. {remedy}")
    selected = []
    for part in [request] if request in names else request.split("+"):
        if len(matches := _find_matches(part, names)) != 1:
            problem = "several splits that match" if matches else "no split"
            raise DfisherError(f"{source} has {problem} {part!r}. {remedy}")
        selected += matches
    return np.asarray(pc.is_in(splits, pa.array(selected)))
