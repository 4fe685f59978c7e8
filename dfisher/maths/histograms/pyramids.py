"""The pyramid histograms of any rectangle of an image, through its integral histogram.

A window is (left, top, right, bottom), as fractions of the image. A tile's words are treated as
uniform over the tile, so the integral at any point is interpolated between the four nearest
corners, and a cell that covers part of a tile gets that fraction of its words.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dfisher.maths.histograms.words import TILES, WordMaps, unpack_entry
from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import REGISTER, inline, kernel
from dfisher.maths.simd.lanes import aligned_zeros, load, store

Blocks = list[np.ndarray]
"""Histograms (windows, 4^level × words) for each channel in turn and, within it, each level.

Each row of a block is ordered by cell row, cell column and word. It sums to one, or to zero where
the window is empty.
"""

# A cell is a difference of large sums. Subtracting their rounding error keeps empty bins zero.
_ROUNDING = 1e-6


def build_pyramids(
    channels: Sequence[WordMaps], images: np.ndarray, windows: np.ndarray, levels: int
) -> Blocks:
    """Levels 0 to ``levels`` of the ``windows`` (N, 4), each in its one of the ``images`` (N,).

    Neighbouring windows of one image share an integral histogram.
    """
    starts = np.flatnonzero(np.diff(images, prepend=-1))
    blocks = []
    for maps in channels:
        outputs = _allocate_blocks(len(windows), maps.size, levels)
        for start, stop in pairwise([*starts, len(images)]):
            sums = compute_integral(maps.get_map(images[start]), maps.size)
            _fill_blocks(sums, windows[start:stop], tuple(block[start:stop] for block in outputs))
        blocks += outputs
    return blocks


def compute_integral(entries: np.ndarray, size: int) -> np.ndarray:
    """The weight (TILES + 1, TILES + 1, size padded) of each word above and left of each corner."""
    padded = -(-size // REGISTER) * REGISTER
    sums = aligned_zeros((TILES + 1) ** 2 * padded).reshape(TILES + 1, TILES + 1, padded)
    _integrate(entries, sums)
    return sums


def compute_pyramids(sums: np.ndarray, size: int, windows: np.ndarray, levels: int) -> Blocks:
    """The pyramids of ``windows`` (N, 4) in the image whose integral histogram is ``sums``."""
    blocks = _allocate_blocks(len(windows), size, levels)
    _fill_blocks(sums, windows, tuple(blocks))
    return blocks


def _allocate_blocks(rows: int, size: int, levels: int) -> Blocks:
    return [np.empty((rows, size * 4**level), np.float32) for level in range(levels + 1)]


def _fill_blocks(sums: np.ndarray, windows: np.ndarray, blocks: tuple[np.ndarray, ...]) -> None:
    # One level at a time, so that one compiled kernel serves pyramids of every height.
    windows = np.ascontiguousarray(np.clip(windows, 0, 1), np.float32)
    for level, block in enumerate(blocks):
        _fill_level(sums, windows, 2**level, block)


@kernel
def _integrate(entries: np.ndarray, sums: np.ndarray) -> None:
    for entry in entries:
        y, x, word, weight = unpack_entry(entry)
        sums[y + 1, x + 1, word] += weight
    for y in range(1, TILES + 1):
        for word in range(0, sums.shape[2], REGISTER):
            row_sum = lanes.zeros(REGISTER)
            for x in range(1, TILES + 1):
                row_sum += load(sums, (y, x, word), REGISTER)
                store(sums, (y, x, word), row_sum + load(sums, (y - 1, x, word), REGISTER))


@inline
def _interpolate_row(sums: np.ndarray, y: int, x: int, word: int, grid_x: float) -> Any:
    left = load(sums, (y, x, word), REGISTER)
    return left + (load(sums, (y, x + 1, word), REGISTER) - left) * grid_x


@kernel
def _fill_level(sums: np.ndarray, windows: np.ndarray, side: int, histograms: np.ndarray) -> None:
    """Fill the normalised ``histograms`` (N, side² × words) of ``side`` × ``side`` cells."""
    padded, size = sums.shape[2], histograms.shape[1] // side**2
    corners = np.empty((side + 1, side + 1, padded), np.float32)
    cells = np.empty(histograms.shape[1] + padded, np.float32)
    for row in range(len(windows)):
        left, top, right, bottom = windows[row]
        for i in range(side + 1):
            grid_y = (top + (bottom - top) * i / side) * TILES
            y = min(int(grid_y), TILES - 1)
            for j in range(side + 1):
                grid_x = (left + (right - left) * j / side) * TILES
                x = min(int(grid_x), TILES - 1)
                for word in range(0, padded, REGISTER):
                    above = _interpolate_row(sums, y, x, word, grid_x - x)
                    below = _interpolate_row(sums, y + 1, x, word, grid_x - x)
                    store(corners, (i, j, word), above + (below - above) * (grid_y - y))
        mass = lanes.zeros(REGISTER)
        for i in range(side):
            for j in range(side):
                # A cell's padding is zero, and the next cell overwrites it.
                for word in range(0, padded, REGISTER):
                    cell = load(corners, (i + 1, j + 1, word), REGISTER) * (1 - _ROUNDING)
                    cell -= load(corners, (i + 1, j, word), REGISTER)
                    cell -= load(corners, (i, j + 1, word), REGISTER)
                    cell = lanes.maximum(cell + load(corners, (i, j, word), REGISTER), 0)
                    store(cells, (i * side + j) * size + word, cell)
                    mass += cell
        scale = np.float32(1 / max(lanes.reduce_sum(mass), 1e-12))
        for index in range(histograms.shape[1]):
            histograms[row, index] = cells[index] * scale
