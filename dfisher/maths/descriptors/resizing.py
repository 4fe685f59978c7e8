"""Resizing between the scales of a grid.

Linear interpolation is ``cv2.INTER_LINEAR``, but vectorised along rows too. Its fixed-point
rounding is OpenCV's, bit for bit: SIFT normalises flat patches, so it describes their rounding
errors, and stored vocabularies model those.
"""

import math

import cv2
import numpy as np

from dfisher.maths.simd.integers import (
    gather_bytes,
    load_integers,
    load_window,
    multiply_high,
    multiply_pairs,
    shift_right,
    store_integers,
)
from dfisher.maths.simd.jit import inline, kernel
from dfisher.maths.simd.lanes import join

_UNIT = 2048  # the sum of two interpolation weights
_GROUP = 4  # The sources of this many consecutive values lie within one window of 16 bytes.
_LANES = 32  # Buffers have this much padding.


def resize_pixels(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize an image (height, width) or (height, width, channels)."""
    if 2 * width < pixels.shape[1]:  # Linear interpolation would skip pixels.
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_AREA)
    channels = math.prod(pixels.shape[2:])
    if pixels.dtype != np.uint8 or channels > _GROUP:
        return cv2.resize(pixels, (width, height), interpolation=cv2.INTER_LINEAR)
    scanlines = np.ascontiguousarray(pixels).reshape(len(pixels), -1)
    result = _interpolate(scanlines, channels, height, width)
    return result[: height * width * channels].reshape(height, width, *pixels.shape[2:])


@inline
def _locate_sample(index: int, factor: float) -> tuple[int, int]:
    """The source pixel before the centre of pixel ``index``, and the weight of the one after."""
    position = np.float32((index + 0.5) * factor - 0.5)
    before = math.floor(position)
    return before, round((position - np.float32(before)) * _UNIT)


@kernel
def _build_taps(
    source_width: int, width: int, channels: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start of each group's window, and each value's two offsets and two weights."""
    length = width * channels + _LANES
    indices, weights = np.zeros(length, np.int32), np.zeros((length, 2), np.int16)
    for x in range(width):
        before, weight = _locate_sample(x, source_width / width)
        weight = weight if 0 <= before < source_width - 1 else 0
        for channel in range(channels):
            i = x * channels + channel
            indices[i], weights[i, 0], weights[i, 1] = (
                max(before, 0) * channels + channel,
                _UNIT - weight,
                weight,
            )
    starts, offsets = np.zeros(length // _GROUP, np.uint32), np.zeros((length, 2), np.uint8)
    for i in range(width * channels):
        group = i // _GROUP
        starts[group] = indices[group * _GROUP] - group * _GROUP % channels
        offsets[i, 0] = indices[i] - starts[group]
        offsets[i, 1] = offsets[i, 0] + channels
    return starts, offsets, weights.view(np.int32)


@kernel
def _interpolate(source: np.ndarray, channels: int, height: int, width: int) -> np.ndarray:
    """The resized scanlines, flat and followed by padding."""
    length = width * channels
    starts, offsets, weights = _build_taps(source.shape[1] // channels, width, channels)
    result = np.empty(height * length + _LANES, np.uint8)
    scanline = np.zeros(source.shape[1] + _LANES, np.uint8)
    rows = np.zeros((2, length + _LANES), np.int16)  # source rows interpolated along x, by parity
    next_row = 0
    for y in range(height):
        before, weight = _locate_sample(y, len(source) / height)
        above, below = max(before, 0), min(before + 1, len(source) - 1)
        for row in range(max(next_row, above), below + 1):
            for x in range(source.shape[1]):
                scanline[x] = source[row, x]
            for x in range(0, length, 2 * _GROUP):
                group = np.uint32(x // _GROUP)
                first = gather_bytes(
                    load_window(scanline, starts[group]), load_window(offsets, (x, 0))
                )
                second = gather_bytes(
                    load_window(scanline, starts[group + 1]), load_window(offsets, (x + _GROUP, 0))
                )
                sums = multiply_pairs(load_integers(weights, (x, 0), 8), join(first, second))
                store_integers(rows, (row % 2, x), shift_right(sums, 4))
        next_row = below + 1
        for x in range(0, length, _LANES):
            upper = multiply_high(load_integers(rows, (above % 2, x), _LANES), _UNIT - weight)
            lower = multiply_high(load_integers(rows, (below % 2, x), _LANES), weight)
            store_integers(result, y * length + x, shift_right(upper + lower + 2, 2))
    return result
