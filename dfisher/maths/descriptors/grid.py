"""The dense grid of patches that the hand-crafted descriptors share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from dfisher.errors import DfisherError
from dfisher.maths.descriptors.protocol import Descriptors, Image
from dfisher.maths.descriptors.resizing import resize_pixels

CELLS = 4
"""A patch is divided into this many cells along each side."""

_INTEGER_RANGES = {"step": (1, 1024), "scales": (1, 100), "min_side": (0, 8192)}
_FACTOR_RANGES = {"scale_step": (1, 100), "zoom": (0, 4)}
_MAX_PATCHES = 2**22  # of one image, over all its scales
_MAX_PIXELS = 2**27


@dataclass(frozen=True, kw_only=True)
class Grid:
    """Square patches on a regular grid, at several scales of an image.

    At each scale, the grid holds every patch that fits with its corner on a multiple of ``step``.
    """

    patch: int = 32
    """The side of a patch, in pixels."""
    step: int = 16
    """The distance between neighbouring patches, in pixels."""
    scales: int = 5
    """The number of scales."""
    scale_step: float = 1.2
    """The downscaling factor between consecutive scales."""
    zoom: float = 1.0
    """The size of the first scale, relative to the image."""
    min_side: int = 0
    """An image whose shorter side is below this is first enlarged to it, at most eightfold."""

    def __post_init__(self) -> None:
        if not CELLS <= self.patch <= 1024 or self.patch % CELLS:
            raise ValueError(f"patch must be a multiple of {CELLS} up to 1024, got {self.patch}")
        for name, (low, high) in _INTEGER_RANGES.items():
            if not low <= (value := getattr(self, name)) <= high:
                raise ValueError(f"{name} must be from {low} to {high}, got {value}")
        for name, (low, high) in _FACTOR_RANGES.items():
            if not low < (value := getattr(self, name)) <= high:
                raise ValueError(f"{name} must be above {low} and at most {high}, got {value}")

    def describe(self, images: Sequence[Image]) -> Iterator[Descriptors]:
        """Yield each image's descriptors: scale by scale, and row by row within a scale."""
        for image in images:
            resized = list(self.iterate_scales(self.select_plane(image)))
            yield Descriptors(
                np.concatenate([self.describe_scale(plane) for plane in resized]),
                _compute_patches(self, tuple(plane.shape[:2] for plane in resized)),
            )

    def select_plane(self, image: Image) -> np.ndarray:
        """The plane of ``image`` that this descriptor reads."""
        raise NotImplementedError

    def describe_scale(self, pixels: np.ndarray) -> np.ndarray:
        """The descriptors (rows × columns, D) of the grid over ``pixels``."""
        raise NotImplementedError

    def compute_shape(self, height: int, width: int) -> tuple[int, int]:
        """The number of rows and columns of patches."""
        rows, columns = ((side - self.patch) // self.step + 1 for side in (height, width))
        return (rows, columns) if rows > 0 and columns > 0 else (0, 0)

    def iterate_scales(self, pixels: np.ndarray) -> Iterator[np.ndarray]:
        """The image at each scale that fits a patch, and always at the first."""
        for height, width in _compute_sizes(self, *pixels.shape[:2]):
            if (height, width) != pixels.shape[:2]:
                pixels = resize_pixels(pixels, height, width)
            yield pixels


@lru_cache(maxsize=32)
def _compute_sizes(grid: Grid, height: int, width: int) -> list[tuple[int, int]]:
    """The (height, width) of each scale. Refuses settings that would exhaust the memory."""
    zoom, sizes = grid.zoom * min(max(grid.min_side / min(height, width), 1), 8), []
    for scale in range(grid.scales):
        size = max(round(height * zoom), 1), max(round(width * zoom), 1)
        if scale and min(size) < grid.patch:
            break
        sizes.append(size)
        zoom /= grid.scale_step
    pixel_count = sum(map(math.prod, sizes))
    patch_count = sum(math.prod(grid.compute_shape(*size)) for size in sizes)
    if pixel_count > _MAX_PIXELS or patch_count > _MAX_PATCHES:
        raise DfisherError(
            f"For an image of {width} × {height}, {grid} gives {patch_count:,} patches on "
            f"{pixel_count:,} pixels. The limits are {_MAX_PATCHES:,} and {_MAX_PIXELS:,}. Raise "
            "step, or lower scales, zoom, min_side or images.max_side."
        )
    return sizes


@lru_cache(maxsize=32)  # Most photos of a corpus have one of a few sizes.
def _compute_patches(grid: Grid, sizes: tuple[tuple[int, int], ...]) -> np.ndarray:
    scales = []
    for height, width in sizes:
        rows, columns = grid.compute_shape(height, width)
        patches = np.empty((rows, columns, 4), np.float32)
        patches[..., 0] = (np.arange(columns) * grid.step + grid.patch / 2) / width
        patches[..., 1] = (np.arange(rows)[:, None] * grid.step + grid.patch / 2) / height
        patches[..., 2], patches[..., 3] = grid.patch / width, grid.patch / height
        scales.append(patches.reshape(-1, 4))
    return np.concatenate(scales)
