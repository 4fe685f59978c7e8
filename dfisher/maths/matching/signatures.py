"""Signatures, which are stored for every image, and the sketches that index them.

A signature is a grey thumbnail. A sketch is the lowest frequencies of a window of one, at unit
length. Coordinates run from -1 to 1 across an image, and a transform is a (2, 3) affine matrix
from (x, y, 1) in one image to (x, y) in another.
"""

from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

SIDE = 32
SIGNATURE_BYTES = SIDE * SIDE
SKETCH_SIZE = 32

_WINDOW = 0.86  # the share of each side that is sketched, which leaves room to shift
_MIN_CONTRAST = 1.0  # in grey levels; a flatter image has a zero sketch and matches nothing
_BRIGHTNESS_WEIGHT = 0.002  # per grey level: orders frames of one scene, and changes little else
_MAX_BORDER_RANGE = 4  # in grey levels, along a row or column of padding
_MIN_CONTENT_SIDE = 10
_BLOCK_SIZE = 2048


def _make_transform(scale: float, x: float = 0, y: float = 0, mirror: int = 1) -> np.ndarray:
    return np.array([[mirror * scale, 0, x], [0, scale, y]], np.float32)


_SIDES = ((-1, 0), (1, 0), (0, -1), (0, 1))
_CORNERS = ((-1, -1), (-1, 1), (1, -1), (1, 1))
HYPOTHESES = np.array(
    [
        *(_make_transform(s, mirror=m) for m in (1, -1) for s in (1, 0.88, 1.13)),
        *(_make_transform(1, 0.13 * x, 0.13 * y) for x, y in (*_SIDES, *_CORNERS)),
        *(_make_transform(s, mirror=m) for m in (1, -1) for s in (0.78, 1.27)),
        *(_make_transform(1, 0.24 * x, 0.24 * y) for x, y in _SIDES),
        *(_make_transform(1, 0.2 * x, 0.2 * y) for x, y in _CORNERS),
        *(_make_transform(s, 0.11 * x, 0.11 * y) for s in (0.88, 1.13) for x, y in _CORNERS),
        *(_make_transform(1.1, 0.1 * x, 0.1 * y, -1) for x, y in _CORNERS),
    ]
)
"""Transforms from an original to its copy, at which searches start, from identity outwards."""


class Views(NamedTuple):
    """Sketches, and the part of which image each one describes."""

    image: np.ndarray
    transform: np.ndarray
    """From the sketch's coordinates to the image's, (views, 2, 3)."""
    sketch: np.ndarray


def compute_signature(grey: np.ndarray) -> np.ndarray:
    """Shrink a uint8 (height, width) image to a flat thumbnail, (SIGNATURE_BYTES,) uint8."""
    # Exact halvings are OpenCV's fast path: seven times quicker than one area resize, and
    # within a grey level of it.
    small = cv2.resize(grey, (8 * SIDE, 8 * SIDE), interpolation=cv2.INTER_LINEAR)
    for side in (4 * SIDE, 2 * SIDE, SIDE):
        small = cv2.resize(small, (side, side), interpolation=cv2.INTER_AREA)
    return small.ravel()


def compute_views(signatures: np.ndarray, hypothesis_count: int = 1) -> Views:
    """Sketch each image under the first HYPOTHESES, and again without padding if it has any.

    Views too flat to recognise are omitted.
    """
    parts = []
    for start in range(0, len(signatures), _BLOCK_SIZE):
        block = signatures[start : start + _BLOCK_SIZE]
        padded, boxes = _find_content_boxes(block.reshape(-1, SIDE, SIDE))
        halved = cv2.resize(block.reshape(-1, SIDE).astype(np.float32), None, fx=0.5, fy=0.5)
        projection = _get_projection()[:, : hypothesis_count * SKETCH_SIZE]
        whole = (halved.reshape(len(block), -1) @ projection).reshape(-1, SKETCH_SIZE)
        content = _transform_windows(block[padded].reshape(-1, SIDE, SIDE), boxes)
        image = np.concatenate([np.arange(len(block)).repeat(hypothesis_count), padded])
        transform = np.concatenate(
            [np.tile(HYPOTHESES[:hypothesis_count], (len(block), 1, 1)), boxes]
        )
        sketch, textured = _normalise_sketches(np.concatenate([whole, content]))
        parts.append((start + image[textured], transform[textured], sketch[textured]))
    return Views(*map(np.concatenate, zip(*parts, strict=True)))


def _normalise_sketches(coefficients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return unit vectors, and which of them have enough contrast. Column 0 is the mean."""
    contrast = np.sqrt(np.vecdot(coefficients[:, 1:], coefficients[:, 1:]))
    angle = (coefficients[:, 0] - 128) * _BRIGHTNESS_WEIGHT
    coefficients *= (np.cos(angle) / np.maximum(contrast, 1e-3))[:, None]
    coefficients[:, 0] = np.sin(angle)
    return coefficients, contrast >= _MIN_CONTRAST


def _find_content_boxes(thumbnails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the images with uniform borders, and two transforms onto the content of each.

    The second transform is the first one mirrored.
    """
    edges = thumbnails[:, 0], thumbnails[:, -1], thumbnails[:, :, 0], thumbnails[:, :, -1]
    rows = np.flatnonzero((np.ptp(np.stack(edges), axis=2) <= _MAX_BORDER_RANGE).any(axis=0))
    boxes = np.zeros((len(rows), 2, 3), np.float32)
    for axis in 0, 1:
        spread = np.ptp(thumbnails[rows], axis=1 + axis)
        first, last = _measure_border(spread), SIDE - _measure_border(spread[:, ::-1])
        boxes[:, axis, axis] = (last - first) / SIDE
        boxes[:, axis, 2] = (last + first) / SIDE - 1
    sizes = boxes[:, (0, 1), (0, 1)]
    padded = (sizes.min(axis=1) >= _MIN_CONTENT_SIDE / SIDE) & (sizes.min(axis=1) < 0.95)
    mirrored = boxes[padded] * np.array([-1, 1, 1], np.float32)
    return np.tile(rows[padded], 2), np.concatenate([boxes[padded], mirrored])


def _measure_border(spread: np.ndarray) -> np.ndarray:
    """Return the width in cells of the leading padding, from each line's range of grey levels."""
    width = (spread > _MAX_BORDER_RANGE).argmax(axis=1)
    # A line that is partly padding has proportionally less range than the next.
    lines = np.take_along_axis(spread, np.minimum(width[:, None] + (0, 1), SIDE - 1), axis=1)
    filled = np.minimum(lines[:, 0] / np.maximum(lines[:, 1], 1), 1)
    return np.where(width > 0, width + 1 - filled, 0)


@cache
def _get_projection() -> np.ndarray:
    """Return the linear map from a halved signature to the coefficients of all hypotheses."""
    across, down = _compute_waves(HYPOTHESES)
    rows, columns, weights = _get_frequencies()
    basis = down[:, rows, :, None] * across[:, columns, None, :] * weights[:, None, None]
    halved = basis.reshape(-1, SIDE // 2, 2, SIDE // 2, 2).sum(axis=(2, 4))
    return np.ascontiguousarray(halved.reshape(len(halved), -1).T)


def _transform_windows(thumbnails: np.ndarray, transforms: np.ndarray) -> np.ndarray:
    """Return the weighted cosine coefficients of one window of each thumbnail."""
    across, down = _compute_waves(transforms)
    rows, columns, weights = _get_frequencies()
    return (down @ thumbnails @ across.mT)[:, rows, columns] * weights


@cache
def _get_frequencies() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the vertical and horizontal frequency of each coefficient, and its weight."""
    frequency = np.hypot(*np.indices((8, 8))).ravel()
    lowest = np.argsort(frequency, kind="stable")[:SKETCH_SIZE]
    # Photographs' spectra fall as 1/f. Unless that is mostly undone, all skies look alike.
    return *np.divmod(lowest, 8), (np.maximum(frequency[lowest], 1) ** 0.8).astype(np.float32)


def _compute_waves(transforms: np.ndarray) -> np.ndarray:
    """Return eight cosines over each window's width and height, (2, transforms, 8, SIDE)."""
    scale, centre = transforms[:, (0, 1), (0, 1)].T, transforms[:, :, 2].T
    cells = (np.arange(SIDE, dtype=np.float32) + 0.5) * (2 / SIDE) - 1
    position = ((cells - centre[..., None]) / (scale[..., None] * _WINDOW))[:, :, None]
    taper = np.clip((1.1 - np.abs(position)) * 4, 0, 1)
    taper /= taper.sum(axis=-1, keepdims=True)
    waves = np.cos(np.arange(8, dtype=np.float32)[:, None] * (position + 1) * (np.pi / 2)) * taper
    waves[:, :, 1:] -= waves[:, :, 1:].sum(axis=-1, keepdims=True) * taper
    waves[:, :, 1:] *= 2**0.5
    return waves
