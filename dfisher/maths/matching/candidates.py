"""Candidate pairs of copies, from signatures alone: a search by sketch, then alignment."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dfisher.maths.matching.alignment import (
    compose_transforms,
    compute_displacements,
    compute_rotations,
    compute_similarity,
    invert_transforms,
    refine_transform,
)
from dfisher.maths.matching.neighbours import InvertedFile, search_inverted_file
from dfisher.maths.matching.signatures import HYPOTHESES, SIDE, compute_views
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load, store, zeros

MIN_SIMILARITY = 0.85

_CLOSE_COSINE = 0.95
_SHORTLIST_SIZE = 64
_ALIGNED_COUNT = 2  # of an image's shortlist
_CLOSE_ALIGNED_COUNT = 12  # of those on it that reach _CLOSE_COSINE
# At each level of alignment: the side, the blur in cells, the steps, and the least similarity.
_LEVELS = ((SIDE // 2, 1.3, 3, 0.87), (SIDE, 0.6, 2, MIN_SIMILARITY))
_MIN_OVERLAP = 0.3  # of the larger image's area
_MAX_PIXEL_DISTANCE = 3.0  # RMS grey levels between the signatures of unedited copies


class Scope(NamedTuple):
    """How far from an original a search looks."""

    hypothesis_count: int
    min_cosine: float
    max_rotation: float
    """In degrees."""


WIDE = Scope(len(HYPOTHESES), 0.8, 6.0)
NARROW = Scope(14, 0.85, 2.0)
"""For searches whose originals are as many as their images."""


class SketchIndex(NamedTuple):
    """The views of a set of originals. ``image`` and ``transform`` have a row for each vector."""

    inverted_file: InvertedFile
    image: np.ndarray
    transform: np.ndarray


class Candidates(NamedTuple):
    """Pairs of an image and an original that it may copy."""

    image: np.ndarray
    original: np.ndarray
    transform: np.ndarray
    """From the original's coordinates to the image's, (pairs, 2, 3)."""
    similarity: np.ndarray

    @classmethod
    def concatenate(cls, parts: Sequence[Candidates]) -> Candidates:
        """Join lists end to end."""
        rows, values = np.empty(0, np.intp), np.empty(0, np.float32)
        empty = cls(rows, rows, values.reshape(0, 2, 3), values)
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def take(self, entries: np.ndarray | slice) -> Candidates:
        """Return the entries that an index or a mask selects."""
        return Candidates(*(column[entries] for column in self))


def shortlist_candidates(
    signatures: np.ndarray, index: SketchIndex, scope: Scope, rows: np.ndarray | None = None
) -> Candidates:
    """Find each image's nearest originals by sketch. ``similarity`` is their cosine.

    If the images are among the originals, ``rows`` says where, and none is paired with itself.
    An image's result depends on no other image, so they can be divided among tasks in any way.
    """
    views = compute_views(signatures, scope.hypothesis_count)
    found = search_inverted_file(
        index.inverted_file, views.sketch, views.image, _SHORTLIST_SIZE, scope.min_cosine
    )
    image, rank = np.nonzero(found.vector >= 0)
    vector, cosine = found.vector[image, rank], found.cosine[image, rank]
    original = index.image[vector].astype(np.intp)
    kept = np.sort(np.unique(image << 32 | original, return_index=True)[1])
    if rows is not None:
        kept = kept[original[kept] != rows[image[kept]]]
    kept = kept[(rank_within_groups(image[kept]) < _ALIGNED_COUNT) | (cosine[kept] > _CLOSE_COSINE)]
    transform = compose_transforms(
        views.transform[found.query[image[kept], rank[kept]]],
        invert_transforms(index.transform[vector[kept]]),
    )
    return Candidates(image[kept], original[kept], transform, cosine[kept])


def align_candidates(
    shortlist: Candidates, signatures: np.ndarray, originals: np.ndarray, scope: Scope
) -> Candidates:
    """Align each pair's signatures, and keep the pairs that reach MIN_SIMILARITY.

    ``shortlist.image`` and ``shortlist.original`` index the two arrays of signatures. The result
    is sorted by image, and then from the likeliest original.
    """
    # Frames of one scene are all equally similar. Their exposure and noise tell them apart.
    nearest = _find_nearest_signatures(shortlist, signatures, originals)
    is_other = ~np.isin(_encode_pairs(shortlist), _encode_pairs(nearest))
    others = shortlist.take(is_other & (rank_within_groups(shortlist.image) < _CLOSE_ALIGNED_COUNT))
    nearest, others = (
        _align_pairs(pairs, signatures, originals, scope) for pairs in (nearest, others)
    )
    aligned = Candidates.concatenate(
        [nearest, others.take(np.argsort(-others.similarity, stable=True))]
    )
    return aligned.take(np.argsort(aligned.image, stable=True))


def _find_nearest_signatures(
    shortlist: Candidates, signatures: np.ndarray, originals: np.ndarray
) -> Candidates:
    """Return each image's original whose signature is nearly the same, or nearly its mirror."""
    close = shortlist.take(shortlist.similarity > _CLOSE_COSINE)
    distances = _compute_distances(close.image, close.original, signatures, originals)
    distance, sign = distances.min(axis=1), 1 - 2 * distances.argmin(axis=1)
    transform = np.tile(HYPOTHESES[0], (len(sign), 1, 1))
    transform[:, 0, 0] = sign
    order = np.lexsort((distance, close.image))
    is_nearest = rank_within_groups(close.image[order]) == 0
    kept = order[is_nearest & (distance[order] < _MAX_PIXEL_DISTANCE)]
    return close._replace(transform=transform).take(kept)


@kernel
def _compute_distances(
    image: np.ndarray, original: np.ndarray, signatures: np.ndarray, originals: np.ndarray
) -> np.ndarray:
    """Return each pair's RMS difference as it is, and with one image mirrored, (pairs, 2)."""
    distances = np.empty((len(image), 2), np.float32)
    for pair in range(len(image)):
        first, second = signatures[image[pair]], originals[original[pair]]
        direct = mirrored = np.int32(0)
        for i in range(SIDE * SIDE):
            direct += (np.int32(first[i]) - np.int32(second[i])) ** 2
            mirrored += (np.int32(first[i]) - np.int32(second[i ^ (SIDE - 1)])) ** 2
        distances[pair, 0], distances[pair, 1] = direct**0.5 / SIDE, mirrored**0.5 / SIDE
    return distances


def _align_pairs(
    pairs: Candidates, signatures: np.ndarray, originals: np.ndarray, scope: Scope
) -> Candidates:
    """Align from coarse to fine, and drop the pairs that fail at either level."""
    for side, blur, step_count, min_similarity in _LEVELS:
        inverses = invert_transforms(pairs.transform)
        transform, similarity = _align_level(
            *pairs[:3], inverses, signatures, originals, side, blur, step_count
        )
        pairs = pairs._replace(transform=transform, similarity=similarity)
        is_plausible = (_compute_overlaps(pairs.transform) >= _MIN_OVERLAP) & (
            compute_rotations(pairs.transform) <= scope.max_rotation
        )
        pairs = pairs.take(is_plausible & (pairs.similarity >= min_similarity))
    return pairs


def _encode_pairs(pairs: Candidates) -> np.ndarray:
    return pairs.image << 32 | pairs.original


def select_upright(candidates: Candidates) -> Candidates:
    """Keep the pairs whose rotation is zero, within the error of its estimate."""
    is_in_place = compute_displacements(candidates.transform) < 0.05
    tolerance = np.maximum(0.2 + 0.6 * is_in_place, 20 * (0.975 - candidates.similarity))
    return candidates.take(compute_rotations(candidates.transform) < tolerance)


def rank_within_groups(groups: np.ndarray) -> np.ndarray:
    """Return each entry's position among the equal values of a sorted array."""
    return np.arange(len(groups)) - np.searchsorted(groups, groups)


def _compute_overlaps(transforms: np.ndarray) -> np.ndarray:
    """Return the area that each pair shares, over that of the larger image, ignoring rotation."""
    scale, centre = np.abs(transforms[:, (0, 1), (0, 1)]), transforms[:, :, 2]
    sides = (np.minimum(centre + scale, 1) - np.maximum(centre - scale, -1)).clip(0) / 2
    return sides.prod(axis=1) / np.maximum(scale.prod(axis=1), 1)


@kernel
def _align_level(
    image: np.ndarray,
    original: np.ndarray,
    transforms: np.ndarray,
    inverses: np.ndarray,
    signatures: np.ndarray,
    originals: np.ndarray,
    side: int,
    blur: float,
    step_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each pair's refined transform, and its similarity under that."""
    refined, similarities = np.empty_like(transforms), np.empty(len(image), np.float32)
    for pair in range(len(image)):
        fixed = _resample_signature(originals[original[pair]], inverses[pair], side, blur)
        moving = _resample_signature(signatures[image[pair]], transforms[pair], side, blur)
        transform = refine_transform(fixed, moving, transforms[pair], step_count)
        similarities[pair] = compute_similarity(fixed, moving, transform)
        for row, column in np.ndindex(2, 3):
            refined[pair, row, column] = transform[row, column]
    return refined, similarities


@kernel
def _resample_signature(
    signature: np.ndarray, transform: np.ndarray, side: int, blur: float
) -> np.ndarray:
    """Return a (side, side) float32 thumbnail, under a Gaussian of ``blur`` cells.

    ``transform`` maps the partner into the signature. The blur grows to match a partner of lower
    resolution, and takes little from beyond the partner's extent, which may be padding.
    """
    pixels = np.empty((SIDE, SIDE), np.float32)
    for row in range(SIDE):
        store(pixels, (row, 0), load(signature, row * SIDE, SIDE))
    transposed = np.zeros((SIDE, SIDE), np.float32)
    thumbnail = np.empty((side, side), np.float32)
    _resample_columns(pixels, transform[1, 1], transform[1, 2], side, blur, transposed)
    _resample_columns(transposed, transform[0, 0], transform[0, 2], side, blur, thumbnail)
    return thumbnail


@kernel
def _resample_columns(
    pixels: np.ndarray, scale: float, centre: float, side: int, blur: float, result: np.ndarray
) -> None:
    """Blur and shrink the columns of ``pixels`` to ``side`` values, as the rows of ``result``."""
    sigma, stride = blur * max(abs(scale), 1.0) ** 1.5, SIDE // side
    radius = int(min(SIDE, 4.5 * sigma))
    buffer = np.empty(5 * SIDE, np.float32)
    resampled, coverage, gaussian = buffer[:SIDE], buffer[SIDE : 2 * SIDE], buffer[2 * SIDE :]
    for tap in range(2 * radius + stride):
        gaussian[tap] = np.exp(np.float32(-0.5 * ((tap - radius - (stride - 1) / 2) / sigma) ** 2))
    for j in range(SIDE):
        coverage[j] = 1 if abs((2 * j + 1) / SIDE - 1 - centre) < abs(scale) - 0.5 / SIDE else 0.01
    for i in range(side):
        first, total, sums = i * stride - radius, np.float32(0), zeros(SIDE)
        for j in range(max(first, 0), min(first + 2 * radius + stride, SIDE)):
            weight = gaussian[np.uintp(j - first)] * coverage[np.uintp(j)]
            sums += load(pixels, (j, 0), SIDE) * weight
            total += weight
        store(resampled, 0, sums * (1 / total))
        for column in range(len(result)):
            result[column, i] = resampled[column]
