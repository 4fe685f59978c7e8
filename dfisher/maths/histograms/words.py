"""Word maps: which visual words an image holds, and where."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.fisher.pyramid import Pyramid
from dfisher.maths.simd import lanes
from dfisher.maths.simd.affine import TILE, Affine, apply_to_tile
from dfisher.maths.simd.jit import REGISTER, inline, kernel
from dfisher.maths.simd.lanes import aligned_zeros, load

TILES = 32
"""Positions are quantised to one of this many tiles along each side of the image, at any size.

That is the paper's 10 pixels on a Caltech photo, and bounds the size of an integral histogram.
"""

_GRID = Pyramid(((TILES, TILES),))
_LANES = 2 * REGISTER
_MAX_WEIGHT = 2**11

EMPTY_MAP = np.empty(0, np.uint32)
"""The map of an image with no descriptors."""


class WordMaps(NamedTuple):
    """One channel's word maps for several images, concatenated."""

    entries: np.ndarray
    """uint32: from the top, 10 bits of tile (``row * TILES + column``), 10 of word, 12 of weight.

    A tile may hold a word more than once. Weights are relative to their image's maximum.
    """
    offsets: np.ndarray
    """(images + 1,): where each image's entries start."""
    size: int
    """The channel's vocabulary size: at most 1,024."""

    @classmethod
    def pack(cls, maps: Iterable[np.ndarray], size: int) -> Self:
        maps = [EMPTY_MAP, *maps]
        return cls(np.concatenate(maps), np.cumsum([len(each) for each in maps]), size)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        maps = (part.get_map(index) for part in parts for index in range(part.image_count))
        return cls.pack(maps, parts[0].size)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(arrays["entries"], arrays["offsets"], int(arrays["size"]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {name: np.asarray(value) for name, value in self._asdict().items()}

    @property
    def image_count(self) -> int:
        return len(self.offsets) - 1

    def get_map(self, index: int) -> np.ndarray:
        return self.entries[slice(*self.offsets[index : index + 2])]

    def take(self, images: Iterable[int]) -> Self:
        return self.pack(map(self.get_map, images), self.size)


@inline
def unpack_entry(entry: int) -> tuple[int, int, int, int]:
    """An entry's tile row, tile column, word and weight."""
    return (entry >> 22) // TILES, (entry >> 22) % TILES, entry >> 12 & 0x3FF, entry & 0xFFF


def _pack_entries(patches: np.ndarray, words: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Pack ``words`` and ``weights``, which broadcast to (T, n), and drop zero weights."""
    tiles = _GRID.assign_cells(patches).astype(np.uint32)[:, None]
    weights = np.rint(weights * (_MAX_WEIGHT / (weights.max(initial=0) or 1))).astype(np.uint32)
    entries = (tiles << 22 | words.astype(np.uint32) << 12 | weights).ravel()
    return entries[np.flatnonzero(entries & 0xFFF > 0)]


@dataclass(frozen=True, eq=False)
class Quantiser:
    """Assigns each descriptor to the nearest of the k-means ``centres`` (V, D).

    With more ``neighbours``, each gets half the weight of the one before. Weighting by rank gives
    soft assignment without a bandwidth to tune.
    """

    centres: np.ndarray
    neighbours: int = 1

    def __call__(self, points: np.ndarray, patches: np.ndarray) -> np.ndarray:
        """The map of ``points`` (T, D), which describe the ``patches`` (T, 4)."""
        if points.shape[1] != self.centres.shape[1]:
            raise ValueError(f"expected {self.centres.shape[1]} dimensions, got {points.shape[1]}")
        neighbours = min(self.neighbours, len(self.centres))
        words = np.zeros((len(points), neighbours), np.uint16)
        _find_nearest(np.ascontiguousarray(points, np.float32), *self._affine.arrays, words)
        words = np.minimum(words, len(self.centres) - 1)  # Overflow may have chosen the padding.
        return _pack_entries(patches, words, 0.5 ** np.arange(neighbours))

    @cached_property
    def _affine(self) -> Affine:
        """``x·c - |c|²/2`` is largest for the centre nearest to x."""
        return Affine.from_matrix(self.centres.T, -(self.centres**2).sum(axis=1) / 2)


def count_bins(values: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """The map of descriptors (T, V) that are histograms already, such as PHOG's."""
    weights = np.maximum(values, 0, dtype=np.float32)
    return _pack_entries(patches, np.arange(values.shape[1]), weights)


@kernel
def _find_nearest(x: np.ndarray, strips: np.ndarray, bias: np.ndarray, words: np.ndarray) -> None:
    tile = np.zeros((TILE, x.shape[1]), np.float32)
    scores = aligned_zeros(TILE * len(bias)).reshape(TILE, len(bias))
    for first in range(0, len(x), TILE):
        rows = min(TILE, len(x) - first)
        apply_to_tile(strips, bias, _get_tile(x, first, tile), scores)
        for rank in range(words.shape[1]):
            for row in range(rows):
                peaks = load(scores, (row, 0), _LANES)
                for word in range(_LANES, len(bias), _LANES):
                    peaks = lanes.maximum(peaks, load(scores, (row, word), _LANES))
                peak, best = lanes.reduce_max(peaks), 0
                # No early exit: it would be mispredicted nearly every time.
                for word in range(len(bias) - _LANES, -1, -_LANES):
                    bits = ~lanes.mask_positive(peak - load(scores, (row, word), _LANES))
                    lane = lanes.find_lowest_bit(bits | np.uint64(1 << _LANES))
                    best = word + lane if lane < _LANES else best
                words[first + row, rank], scores[row, best] = best, -np.inf


@inline
def _get_tile(x: np.ndarray, first: int, buffer: np.ndarray) -> np.ndarray:
    if first + TILE <= len(x):
        return x[first : first + TILE]
    for row in range(len(x) - first):
        for column in range(x.shape[1]):
            buffer[row, column] = x[first + row, column]
    return buffer
