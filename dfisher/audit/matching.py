"""The one matcher behind leaks, validation copies and duplicates: search, then verify."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from dfisher.audit.search import find_candidates
from dfisher.audit.verification import NOT_A_COPY, verify_candidates
from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import CacheKey, Context
from dfisher.maths.matching.alignment import has_unit_scale
from dfisher.maths.matching.candidates import (
    NARROW,
    WIDE,
    Candidates,
    rank_within_groups,
    select_upright,
)
from dfisher.maths.matching.verification import Edit
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint

_MAX_VERIFIED_COUNT = 3  # candidate duplicates of one image
_MAX_NEIGHBOUR_COUNT = 5
_LAYOUT_NEIGHBOUR_COUNT = 3
_LAYOUT_MARGIN = 0.05  # of similarity


class Matches(NamedTuple):
    """Pairs of rows of the image table."""

    image: np.ndarray
    original: np.ndarray
    similarity: np.ndarray
    edits: np.ndarray
    """`Edit` flags, or NOT_A_COPY for a suspect: a resemblance that verification rejected."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        rows = np.empty(0, np.intp)
        empty = cls(rows, rows, np.empty(0, np.float32), np.empty(0, np.int8))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    @property
    def is_copy(self) -> np.ndarray:
        return self.edits != NOT_A_COPY

    def take(self, entries: np.ndarray) -> Self:
        return type(self)(*(column[entries] for column in self))


def match_images(
    context: Context,
    source: str,
    table: ImageTable,
    images: np.ndarray,
    originals: np.ndarray,
    *,
    suspects: bool = False,
    duplicates: bool = False,
) -> Matches:
    """Find, for each of ``images``, one of the ``originals`` that it copies. Both are masks.

    With ``suspects``, an image that copies none is paired with one that it resembles. With
    ``duplicates``, the search is narrower, and recoloured copies are flagged.
    """
    label, rows = f"Auditing {source}", np.flatnonzero(images)
    if not originals.any():
        return Matches.concatenate([])
    # Identical files are copies even if they are too blank to recognise.
    twins = find_identical_files(table, rows, originals)
    identical = _link_identical_files(rows[twins >= 0], twins[twins >= 0])
    rows = rows[twins < 0]
    distinct, known = (_select_distinct(table, m) for m in (table.select_rows(rows), originals))
    candidates = find_candidates(
        context, label, table, distinct, known, NARROW if duplicates else WIDE
    )
    if duplicates:
        candidates = _select_first(select_upright(candidates))
    neighbours = _find_neighbours(context, table, np.union1d(*candidates[:2]))
    found = _verify(context, label, table, candidates, candidates.image, neighbours, duplicates)

    is_suspect = suspects and ~_is_usual_similarity(found, neighbours)
    found = found.take(found.is_copy | is_suspect)
    found = found.take(np.lexsort((found.edits & Edit.RECOLOURED, ~found.is_copy, found.image)))
    entries = _find_first(found.image, find_identical_files(table, rows, distinct))
    expanded = found.take(entries[entries >= 0])._replace(image=rows[entries >= 0])
    return Matches.concatenate([identical, expanded])


def link_copies(context: Context, table: ImageTable, source: str) -> Matches:
    """Find enough pairs of copies within ``source`` to connect each group."""
    rows = np.flatnonzero(mask := table.select_sources(source))
    twins = find_identical_files(table, rows, mask)
    neighbours = _find_neighbours(context, table, np.unique(twins))
    candidates = select_upright(neighbours)
    # Linking each image to one earlier copy makes a spanning tree, at one verification an image.
    is_earlier = candidates.original < candidates.image
    earlier = _select_first(candidates.take(is_earlier))
    # Among frames of one scene, only the degraded copy can tell which frame is nearest.
    later = candidates.take(~is_earlier & (rank_within_groups(candidates.image) == 0))
    first_earlier = _find_first(earlier.image, later.original)
    later = later.take(np.append(earlier.original, -1)[first_earlier] != later.image)

    pairs = Candidates.concatenate([earlier, later])
    queues = np.concatenate([earlier.image, len(table) + later.image])
    found = _verify(context, f"Auditing {source}", table, pairs, queues, neighbours, True)
    identical = _link_identical_files(rows[twins != rows], twins[twins != rows])
    return Matches.concatenate([identical, found.take(found.is_copy)])


def find_identical_files(table: ImageTable, rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return, for each of ``rows``, the first row of the mask ``among`` with its bytes, or −1."""
    known = np.flatnonzero(among)
    return np.append(known, -1)[_find_first(table.digests[known], table.digests[rows])]


def _find_first(values: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Return the index of each key's first occurrence in ``values``, or −1."""
    if not len(values):
        return np.full(len(keys), -1)
    distinct, first = np.unique(values, return_index=True)
    position = np.searchsorted(distinct, keys).clip(max=len(distinct) - 1)
    return np.where(distinct[position] == keys, first[position], -1)


def _link_identical_files(images: np.ndarray, originals: np.ndarray) -> Matches:
    count = len(images)
    return Matches(images, originals, np.ones(count, np.float32), np.zeros(count, np.int8))


def _select_distinct(table: ImageTable, mask: np.ndarray) -> np.ndarray:
    """Return the mask of the first image with each digest."""
    return table.select_rows(find_identical_files(table, np.flatnonzero(mask), mask))


def _select_first(candidates: Candidates, count: int = _MAX_VERIFIED_COUNT) -> Candidates:
    return candidates.take(rank_within_groups(candidates.image) < count)


def _find_neighbours(context: Context, table: ImageTable, rows: np.ndarray) -> Candidates:
    """Pair each of the sorted ``rows`` with the distinct images of its corpus that it resembles."""
    parts = []
    for source in dict.fromkeys(table.get_source_names(rows)):
        mask = table.select_sources(source)
        distinct = _select_distinct(table, mask)
        found = find_candidates(context, f"Auditing {source}", table, distinct, distinct, NARROW)
        own = rows[mask[rows]]
        twins = find_identical_files(table, own, mask)
        starts, stops = np.searchsorted(found.image, [twins, twins + 1])
        images = own.repeat(stops - starts)
        entries = starts.repeat(stops - starts) + rank_within_groups(images)
        parts.append(found.take(entries)._replace(image=images))
    return Candidates.concatenate(parts)


def _is_usual_similarity(matches: Matches, neighbours: Candidates) -> np.ndarray:
    """Whether each original has several neighbours about as similar, as under a fixed layout."""
    last = neighbours.take(rank_within_groups(neighbours.image) == _LAYOUT_NEIGHBOUR_COUNT - 1)
    usual = np.append(last.similarity, 0)[_find_first(last.image, matches.original)]
    return matches.similarity < usual + _LAYOUT_MARGIN


def _verify(
    context: Context,
    label: str,
    table: ImageTable,
    candidates: Candidates,
    queues: np.ndarray,
    neighbours: Candidates,
    duplicates: bool,
) -> Matches:
    """Verify ``candidates``, unless the result is stored."""
    if not len(queues):
        return Matches.concatenate([])
    # In a symmetric layout, another frame may match best when it is mirrored.
    nearest = _select_first(
        neighbours.take(has_unit_scale(np.abs(neighbours.transform))), _MAX_NEIGHBOUR_COUNT
    )

    def verify() -> Arrays:
        arguments = context, label, table, candidates, queues, nearest
        return {"edits": verify_candidates(*arguments, duplicates=duplicates)}

    contents = (table.digests[rows] for rows in (*candidates[:2], *nearest[:2]))
    fingerprint = compute_fingerprint(*contents, candidates.transform, np.diff(queues) > 0)
    key = CacheKey("audits", {"verified": fingerprint, "duplicates": duplicates})
    edits = context.cache_arrays(label, key, verify)["edits"]
    return Matches(candidates.image, candidates.original, candidates.similarity, edits)
