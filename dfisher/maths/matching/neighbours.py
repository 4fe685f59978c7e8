"""Approximate nearest neighbours among unit vectors, by an inverted file.

Each vector is filed under its few nearest centroids, and a query reads one list. With n vectors
there are about √n lists of about √n entries, however closely the vectors cluster.
"""

from typing import Any, NamedTuple

import numpy as np

from dfisher.maths.simd.jit import inline, kernel
from dfisher.maths.simd.lanes import (
    aligned_zeros,
    find_lowest_bit,
    load,
    mask_positive,
    maximum,
    prefetch,
    store,
    zeros,
)

_MAX_EXHAUSTIVE = 1024  # vectors, up to which there is one list and the search is exact
_LISTS_PER_VECTOR = 8
_MAX_LIST_RATIO = 4  # the longest list, over the mean
_SAMPLES_PER_CENTROID = 24
_KMEANS_ITERATIONS = 4
# Six vectors against one strip of queries are twelve registers of sums.
_STRIP, _TILE = 16, 6
_STRIPS_PER_BLOCK = 8  # so that a block of queries stays in cache


class InvertedFile(NamedTuple):
    """List ``i`` is ``entries[starts[i] : starts[i + 1]]``, which are rows of ``vectors``."""

    vectors: np.ndarray
    centroids: np.ndarray
    starts: np.ndarray
    entries: np.ndarray


def build_inverted_file(vectors: np.ndarray) -> InvertedFile:
    """Index (count, dimensions) float32 unit vectors."""
    count = len(vectors)
    if count <= _MAX_EXHAUSTIVE:
        centroid = np.zeros((1, vectors.shape[1]), np.float32)
        return InvertedFile(
            vectors, centroid, np.array([0, count]), np.arange(count, dtype=np.int32)
        )
    centroids = _fit_centroids(vectors, round((count * _LISTS_PER_VECTOR) ** 0.5))
    # Nearest centroids come first, so a list that is too long loses its least typical entries.
    lists = _find_nearest(vectors, centroids, _LISTS_PER_VECTOR).T.ravel()
    order = np.argsort(lists, kind="stable")
    sizes = np.bincount(lists, minlength=len(centroids))
    max_size = _MAX_LIST_RATIO * len(lists) // len(centroids)
    rank = np.arange(len(lists)) - (sizes.cumsum() - sizes).repeat(sizes)
    starts = np.concatenate([[0], np.minimum(sizes, max_size).cumsum()])
    entries = (order[rank < max_size] % count).astype(np.int32)
    return InvertedFile(vectors, centroids, starts, entries)


class Neighbours(NamedTuple):
    """The best matches of each group of queries, nearest first: (groups, count) arrays."""

    query: np.ndarray
    vector: np.ndarray
    """A row of the index's vectors, or -1 where there are fewer matches."""
    cosine: np.ndarray

    @classmethod
    def allocate(cls, group_count: int, count: int, min_cosine: float) -> Neighbours:
        """Return lists with no matches."""
        shape = group_count, count
        rows = np.zeros(shape, np.int32), np.full(shape, -1, np.int32)
        return cls(*rows, np.full(shape, min_cosine, np.float32))


def search_inverted_file(
    index: InvertedFile, queries: np.ndarray, groups: np.ndarray, count: int, min_cosine: float
) -> Neighbours:
    """Find up to ``count`` distinct vectors for each group. ``groups`` numbers each query's."""
    found = Neighbours.allocate(groups.max(initial=-1) + 1, count, min_cosine)
    lists = _find_nearest(queries, index.centroids, 1)[:, 0]
    order = np.argsort(lists, kind="stable")
    bounds = np.searchsorted(lists[order], np.arange(len(index.centroids) + 1))
    for number in np.flatnonzero(np.diff(bounds) * np.diff(index.starts)):
        entries = index.entries[index.starts[number] : index.starts[number + 1]]
        rows = order[bounds[number] : bounds[number + 1]]
        _scan_list(index.vectors, entries, queries, rows, groups, *found)
    return found


def _fit_centroids(vectors: np.ndarray, count: int) -> np.ndarray:
    """Run spherical k-means on a sample."""
    rng = np.random.default_rng(0)
    sample = vectors[rng.permutation(len(vectors))[: count * _SAMPLES_PER_CENTROID]]
    centroids = sample[:count].copy()
    for _ in range(_KMEANS_ITERATIONS):
        np.add.at(centroids, _find_nearest(sample, centroids, 1)[:, 0], sample)
        centroids /= np.linalg.norm(centroids, axis=1, keepdims=True)
    return centroids


def _find_nearest(vectors: np.ndarray, centroids: np.ndarray, count: int) -> np.ndarray:
    """Return each vector's nearest centroids in order, (vectors, count)."""
    found, rows = Neighbours.allocate(len(vectors), count, -2), np.arange(len(vectors))
    _scan_list(centroids, np.arange(len(centroids), dtype=np.int32), vectors, rows, rows, *found)
    return found.vector.astype(np.uint16)  # NumPy sorts 16-bit integers by radix, in linear time.


@kernel
def _scan_list(
    vectors: np.ndarray,
    entries: np.ndarray,
    queries: np.ndarray,
    rows: np.ndarray,
    groups: np.ndarray,
    best_query: np.ndarray,
    best_vector: np.ndarray,
    best_cosine: np.ndarray,
) -> None:
    """Compare ``queries[rows]`` with ``vectors[entries]``, and update each group's matches."""
    size, last = _STRIPS_PER_BLOCK * _STRIP, len(entries) - 1
    strips = aligned_zeros(size * queries.shape[1]).reshape(_STRIPS_PER_BLOCK, -1, _STRIP)
    thresholds, cosines = np.empty(size, np.float32), np.empty((_TILE, _STRIP), np.float32)
    tile = np.empty(_TILE, np.int32)
    for start in range(0, len(rows), size):
        block = rows[start : start + size]
        thresholds[len(block) :] = np.inf
        for k, query in enumerate(block):
            thresholds[k] = best_cosine[groups[query], -1]
            for i in range(queries.shape[1]):
                strips[k // _STRIP, i, k % _STRIP] = queries[query, i]
        for first in range(0, len(entries), _TILE):
            for j in range(_TILE):
                tile[j] = entries[min(first + j, last)]
                prefetch(vectors, (entries[min(first + j + 2 * _TILE, last)], 0), 3)
            for offset in range(0, len(block), _STRIP):
                largest = _multiply_tile(vectors, tile, strips, offset // _STRIP, cosines)
                lanes = mask_positive(largest - load(thresholds, offset, _STRIP))
                while lanes:  # Few tiles have any match.
                    lane = find_lowest_bit(lanes)
                    lanes &= lanes - np.uint64(1)
                    query = block[offset + lane]
                    group = groups[query]
                    for j in range(_TILE):
                        if cosines[j, lane] > best_cosine[group, -1]:
                            _insert_match(
                                query,
                                tile[j],
                                cosines[j, lane],
                                group,
                                best_query,
                                best_vector,
                                best_cosine,
                            )
                    thresholds[offset + lane] = best_cosine[group, -1]


@inline
def _multiply_tile(
    vectors: np.ndarray, tile: np.ndarray, strips: np.ndarray, strip: int, cosines: np.ndarray
) -> Any:
    """Fill ``cosines`` for ``vectors[tile]`` and a strip, and return each query's largest."""
    a = b = c = d = e = f = zeros(_STRIP)
    for i in range(vectors.shape[1]):
        queries = load(strips, (strip, i, 0), _STRIP)
        a += queries * vectors[tile[0], i]
        b += queries * vectors[tile[1], i]
        c += queries * vectors[tile[2], i]
        d += queries * vectors[tile[3], i]
        e += queries * vectors[tile[4], i]
        f += queries * vectors[tile[5], i]
    store(cosines, (0, 0), a)
    store(cosines, (1, 0), b)
    store(cosines, (2, 0), c)
    store(cosines, (3, 0), d)
    store(cosines, (4, 0), e)
    store(cosines, (5, 0), f)
    return maximum(maximum(maximum(a, b), maximum(c, d)), maximum(e, f))


@inline
def _insert_match(
    query: int,
    vector: int,
    cosine: float,
    group: int,
    best_query: np.ndarray,
    best_vector: np.ndarray,
    best_cosine: np.ndarray,
) -> None:
    """Insert a match into the sorted list of ``group``, which has ``vector`` at most once."""
    slot = 0
    while slot < best_vector.shape[1] - 1 and 0 <= best_vector[group, slot] != vector:
        slot += 1
    if cosine <= best_cosine[group, slot]:
        return
    while slot and cosine > best_cosine[group, slot - 1]:
        best_query[group, slot] = best_query[group, slot - 1]
        best_vector[group, slot] = best_vector[group, slot - 1]
        best_cosine[group, slot] = best_cosine[group, slot - 1]
        slot -= 1
    best_query[group, slot], best_vector[group, slot] = query, vector
    best_cosine[group, slot] = cosine
