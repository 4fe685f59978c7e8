"""Labels for images without annotations, from the names of their directories or archives."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np
import pyarrow as pa

from dfisher.sources.labels import encode_sorted
from dfisher.sources.splits import (
    CONTAINER_SUFFIX,
    are_splits,
    get_keyword,
    normalise_split,
    split_directory,
)

_GENERIC_NAME = re.compile(r"(?i)images?|imgs?|jpegimages|data|dataset|train(ing)?_?set")
_BATCH_NAME = re.compile(r"(?i)(batch|shard|chunk|fold|images?|imgs?)[-_ ]?\d+")
_SYNSET = re.compile(r"n\d{8}")


def infer_classes(directories: pa.ChunkedArray, in_split: bool) -> pa.ChunkedArray:
    """The class of each record, or null if it is in no class directory.

    ``in_split`` says that the directories are relative to a split, not to a path the user gave.
    """
    distinct, inverse = encode_sorted(directories)
    components = list(map(split_directory, distinct.to_pylist()))
    inner = list(map(_get_components_in_archive, components))
    in_archives = inner != components
    # Directories inside archives take precedence over the names of the archives.
    classes = _find_class_level(inner, descend=True) if in_archives else [None]
    if None in classes or len(set(classes)) < 2:
        classes = _find_class_level(components, descend=in_archives or in_split)
    if in_archives and not in_split and len(set(classes) - {None}) < 2:
        classes = [None] * len(components)
    return pa.chunked_array([classes], pa.string()).take(np.asarray(inverse))


def _get_components_in_archive(parts: list[str]) -> list[str]:
    return next((parts[i + 1 :] for i, p in enumerate(parts) if CONTAINER_SUFFIX.search(p)), parts)


def _find_class_level(components: list[list[str]], descend: bool) -> list[str | None]:
    """The names at the first level that holds classes. ``descend`` skips a common parent."""
    single_class: list[str | None] = [None] * len(components)
    for depth in range(max(map(len, components))):
        level = [parts[depth] if len(parts) > depth else None for parts in components]
        counts = Counter(name for name in level if name is not None)
        if _are_partitions(counts) or are_splits(counts):
            continue
        classes = [name and CONTAINER_SUFFIX.sub("", name) for name in level]
        if len(counts) > 1:
            return classes
        is_generic = any(map(_GENERIC_NAME.fullmatch, counts))
        is_split = any(normalise_split(name) == get_keyword(name) for name in counts)
        if not (descend or is_generic or is_split):
            return classes
        if not (descend and is_generic) and not any(single_class):
            single_class = classes
    return single_class


def _are_partitions(names: Collection[str]) -> bool:
    """Whether the names only number the parts of a data set, like ``batch0`` or ``00017.tar``."""
    if not all(map(CONTAINER_SUFFIX.search, names)):
        return all(map(_BATCH_NAME.fullmatch, names))
    stems = [CONTAINER_SUFFIX.sub("", name) for name in names]
    if all(map(_SYNSET.fullmatch, stems)):
        return False
    return all(map(get_keyword, stems)) or len({re.sub(r"\d+", "", stem) for stem in stems}) == 1
