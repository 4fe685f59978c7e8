"""Dense SIFT (Lowe 2004), upright, with one constant window weight per cell.

A patch with its corner at pixel ``p`` has 4 × 4 cells of side ``c``, centred on the pixels
``p + c // 2 + i c``. A cell sums the gradients within ``c`` pixels of its centre, under a
triangular weight, into 8 orientations. Neighbouring patches share cells: all centres lie on a
lattice whose pitch divides both. So gradients are binned once, onto that lattice, and descriptors
are gathered from it.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np

from dfisher.maths.descriptors.grid import CELLS, Grid
from dfisher.maths.descriptors.protocol import Image
from dfisher.maths.simd import lanes
from dfisher.maths.simd.integers import (
    load_integers,
    store_integers,
    subtract_saturating,
    transpose,
)
from dfisher.maths.simd.jit import REGISTER, inline, kernel
from dfisher.maths.simd.lanes import load, store

_BINS = 8
_LENGTH = CELLS * CELLS * _BINS
_ROW = CELLS * _BINS
_PIXELS = 2 * REGISTER  # one register of int16
_LANES = _PIXELS * _BINS
_BIN_UNITS = np.array([1, math.sqrt(2)] * 4, np.float32)
_MAX_PITCH = 11  # Sums of up to 255 pitch² must fit int16.
_EPSILON = np.float32(1e-12)  # A constant patch has zero norm.
_CLIP = np.float32(0.2)  # Lowe's limit on the influence of any one strong gradient
_BYTE_SCALE = 512  # After clipping, hardly any value of a unit descriptor exceeds a half.


@dataclass(frozen=True, kw_only=True)
class Sift(Grid):
    """128-D SIFT of the grey image, as bytes ordered by cell row, cell column and orientation."""

    root: bool = False
    """RootSIFT (Arandjelović and Zisserman 2012): the root of the L1-normalised descriptor."""

    def select_plane(self, image: Image) -> np.ndarray:
        return image.grey

    def describe_scale(self, pixels: np.ndarray) -> np.ndarray:
        """Describe any one plane (height, width) of uint8."""
        rows, columns = self.compute_shape(*pixels.shape)
        values = np.empty((rows, columns, _LENGTH), np.uint8)
        if rows:
            cell = self.patch // CELLS
            pitch = next(p for p in range(_MAX_PITCH, 0, -1) if cell % p == self.step % p == 0)
            lattice = _bin_gradients(pixels, cell, pitch)
            stride, step = cell // pitch, self.step // pitch
            _gather_descriptors(lattice, stride, step, _compute_window(cell), self.root, values)
        return values.reshape(-1, _LENGTH)


def _bin_gradients(pixels: np.ndarray, cell: int, pitch: int) -> np.ndarray:
    """The histograms (rows, columns, 8) of the cells centred on ``cell // 2 + i pitch``."""
    # Node 0 lies one cell before the first centre, where that cell's triangle starts. The border
    # repeats the edge, so it has no gradient across the edge and the edge's own gradient along it.
    margin = cell - cell // 2
    rows, columns = (-(-(side + cell) // pitch) + 1 for side in pixels.shape)
    bottom = rows * pitch - margin - pixels.shape[0] + 1
    right = columns * pitch - margin - pixels.shape[1] + 1 + _PIXELS
    padded = cv2.copyMakeBorder(pixels, margin + 1, bottom, margin + 1, right, cv2.BORDER_REPLICATE)
    lattice = np.zeros((rows + 1, columns + 1, _BINS), np.float32)
    _bin_pixels(padded, pitch, lattice)
    if (stride := cell // pitch) > 1:
        # A wide triangle is a weighted sum of the narrow ones on the lattice.
        triangle = 1 - np.abs(np.arange(1 - stride, stride, dtype=np.float32)) / stride
        lattice = cv2.sepFilter2D(lattice, -1, triangle, triangle)
    return lattice


@inline
def _split_gradients(pixels: np.ndarray, y: int, x: int) -> Any:
    """The orientation bins (8, _PIXELS) of the gradients from ``pixels[y + 1, x + 1]`` rightwards.

    A gradient is the sum of two vectors along the orientations either side of it: an axis, which
    gets ``||dx| - |dy||``, and a diagonal, which gets ``√2 min(|dx|, |dy|)``. That takes no
    arctangent and no root, and is within 8% of interpolating by angle. The caller applies the √2.
    """
    left, right = (
        load_integers(pixels, (y + 1, x), _PIXELS),
        load_integers(pixels, (y + 1, x + 2), _PIXELS),
    )
    above, below = (
        load_integers(pixels, (y, x + 1), _PIXELS),
        load_integers(pixels, (y + 2, x + 1), _PIXELS),
    )
    east, west = subtract_saturating(right, left), subtract_saturating(left, right)
    south, north = subtract_saturating(below, above), subtract_saturating(above, below)
    abs_dx, abs_dy = east + west, south + north
    first = lanes.join(subtract_saturating(east, abs_dy), lanes.minimum(east, south))
    second = lanes.join(subtract_saturating(south, abs_dx), lanes.minimum(south, west))
    third = lanes.join(subtract_saturating(west, abs_dy), lanes.minimum(west, north))
    fourth = lanes.join(subtract_saturating(north, abs_dx), lanes.minimum(north, east))
    return lanes.join(lanes.join(first, second), lanes.join(third, fourth))


@kernel
def _bin_pixels(pixels: np.ndarray, pitch: int, lattice: np.ndarray) -> None:
    """Distribute each gradient's bins over the four nearest nodes: vertically, then across."""
    width = (lattice.shape[1] - 1) * pitch
    histograms = np.empty((width + _PIXELS, _BINS), np.int16)
    carry = np.zeros_like(histograms)  # the previous band's contribution to this row of nodes
    fractions = (np.arange(pitch) / pitch).astype(np.float32)
    units = load(_BIN_UNITS, 0, _BINS) / pitch
    for row in range(lattice.shape[0] - 1):
        for x in range(0, width, _PIXELS):
            total = upper = _split_gradients(pixels, row * pitch, x)
            for offset in range(1, pitch):
                total += _split_gradients(pixels, row * pitch + offset, x)
                upper += total  # In all, this weights a pixel by pitch - offset.
            node = load_integers(carry, (x, 0), _LANES) + upper
            store_integers(carry, (x, 0), total * pitch - upper)
            store_integers(histograms, (x, 0), transpose(node, _BINS))
        from_left = lanes.zeros(_BINS)
        for column in range(lattice.shape[1] - 1):
            column_total, right = lanes.zeros(_BINS), lanes.zeros(_BINS)
            for offset in range(pitch):
                histogram = load(histograms, (column * pitch + offset, 0), _BINS)
                column_total += histogram
                right += histogram * fractions[offset]
            store(lattice, (row, column, 0), (from_left + column_total - right) * units)
            from_left = right


@cache
def _compute_window(cell: int) -> np.ndarray:
    """The mean over each cell of Lowe's Gaussian window, whose deviation is half the patch."""
    offsets = np.arange(1 - cell, cell) / cell + (np.arange(CELLS) - (CELLS - 1) / 2)[:, None]
    means = np.exp(-0.5 * (offsets / (CELLS / 2)) ** 2).mean(axis=1)
    return np.repeat(np.outer(means, means) / means.mean() ** 2, _BINS).astype(np.float32)


@inline
def _load_row(lattice: np.ndarray, y: int, x: int, stride: int) -> Any:
    left = lanes.join(load(lattice, (y, x, 0), _BINS), load(lattice, (y, x + stride, 0), _BINS))
    x += 2 * stride
    right = lanes.join(load(lattice, (y, x, 0), _BINS), load(lattice, (y, x + stride, 0), _BINS))
    return lanes.join(left, right)


@kernel
def _gather_descriptors(
    lattice: np.ndarray, stride: int, step: int, window: np.ndarray, root: bool, values: np.ndarray
) -> None:
    """Fill ``values`` (rows, columns, 128). ``stride`` (cells) and ``step`` are in nodes.

    Each step has its own loop over a row of patches, so that none waits for a norm.
    """
    columns = values.shape[1]
    sift = lanes.aligned_zeros(columns * _LENGTH).reshape(columns, _LENGTH)
    norms = np.empty(columns, np.float32)
    for row in range(values.shape[0]):
        for column in range(columns):
            squares = lanes.zeros(_ROW)
            for i in range(CELLS):
                y, x = (i + 1) * stride + row * step, stride + column * step
                weighted = _load_row(lattice, y, x, stride) * load(window, i * _ROW, _ROW)
                store(sift, (column, i * _ROW), weighted)
                squares += weighted * weighted
            norms[column] = math.sqrt(lanes.reduce_sum(squares))
        for column in range(columns):
            squares = lanes.zeros(_ROW)
            for d in range(0, _LENGTH, _ROW):
                clipped = lanes.minimum(load(sift, (column, d), _ROW), _CLIP * norms[column])
                store(sift, (column, d), lanes.sqrt(clipped) if root else clipped)
                squares += clipped if root else clipped * clipped
            norms[column] = math.sqrt(lanes.reduce_sum(squares) + _EPSILON)
        for column in range(columns):
            for d in range(0, _LENGTH, _ROW):
                scaled = load(sift, (column, d), _ROW) * (np.float32(_BYTE_SCALE) / norms[column])
                store(values, (row, column, d), lanes.rint(lanes.minimum(scaled, 255)))
