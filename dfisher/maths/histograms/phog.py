"""The shape descriptors of PHOG: the orientations of Canny edges."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal

import cv2
import numpy as np

from dfisher.maths.descriptors.protocol import Descriptors, Image
from dfisher.maths.histograms.words import TILES
from dfisher.maths.simd.jit import kernel

_SMOOTHING = 1.0  # Canny's, in pixels. The orientations come from the unsmoothed image.
_UPPER_QUANTILE = 0.7  # the quantile of gradient magnitudes that is Canny's upper threshold
_LOWER_RATIO = 0.4  # the lower threshold, relative to the upper

_ROWS, _COLUMNS = np.divmod(np.arange(TILES * TILES), TILES)
_PATCHES = np.stack(np.broadcast_arrays(_COLUMNS + 0.5, _ROWS + 0.5, 1, 1), axis=1) / TILES


@dataclass(frozen=True, kw_only=True)
class Phog:
    """One histogram of edge orientations for each tile. Its bins serve as words."""

    ENCODING: ClassVar = "bins"

    degrees: Literal[180, 360] = 180
    """Over 180°, the sign of the contrast is ignored."""
    bins: int = 20
    """K: the orientations."""
    weighted: bool = True
    """An edge pixel votes with its gradient's magnitude, and not with one."""

    def __post_init__(self) -> None:
        if self.degrees not in (180, 360) or not 2 <= self.bins <= self.degrees:
            raise ValueError("degrees must be 180 or 360, and bins from 2 to degrees")

    def describe(self, images: Sequence[Image]) -> Iterator[Descriptors]:
        """Yield float32 histograms (TILES², bins). Bin ``k`` is centred on ``k degrees / bins``."""
        for image in images:
            dx, dy = cv2.spatialGradient(image.grey, borderType=cv2.BORDER_REPLICATE)
            histograms = np.zeros((TILES * TILES, self.bins), np.float32)
            per_radian = self.bins / math.radians(self.degrees)
            _add_votes(detect_edges(image.grey), dx, dy, per_radian, self.weighted, histograms)
            yield Descriptors(histograms, _PATCHES.astype(np.float32))


def detect_edges(grey: np.ndarray) -> np.ndarray:
    """Canny's edges (height, width), with thresholds that follow the image's own contrast."""
    smooth = cv2.GaussianBlur(grey, (5, 5), _SMOOTHING)
    dx, dy = cv2.spatialGradient(smooth, borderType=cv2.BORDER_REPLICATE)
    # A sixteenth of the pixels suffices for a quantile.
    sample = np.hypot(dx[::4, ::4], dy[::4, ::4]).ravel()
    rank = int(_UPPER_QUANTILE * len(sample))
    upper = float(np.partition(sample, rank)[rank])
    return cv2.Canny(dx, dy, _LOWER_RATIO * upper, upper, L2gradient=True)


@kernel
def _add_votes(
    edges: np.ndarray,
    dx: np.ndarray,
    dy: np.ndarray,
    per_radian: float,
    weighted: bool,
    histograms: np.ndarray,
) -> None:
    """Distribute each edge pixel over the two nearest bins of its tile."""
    height, width = edges.shape
    bins = histograms.shape[1]
    for y in range(height):
        for x in range(width):
            if edges[y, x] and (dx[y, x] or dy[y, x]):
                gx, gy = np.float32(dx[y, x]), np.float32(dy[y, x])
                position = math.atan2(gy, gx) * per_radian
                lower_bin = math.floor(position)
                vote = math.sqrt(gx * gx + gy * gy) if weighted else 1.0
                row = (2 * y + 1) * TILES // (2 * height)
                tile = row * TILES + (2 * x + 1) * TILES // (2 * width)
                histograms[tile, lower_bin % bins] += vote * (lower_bin + 1 - position)
                histograms[tile, (lower_bin + 1) % bins] += vote * (position - lower_bin)
