"""Selecting each training image's region of interest (section 3.1).

Each image in turn moves its region to maximise equation 2: the sum of its kernels with the ``s``
most similar of the other images' regions. For given regions the best subset is simply the top
``s``, so only the rectangle is searched, as section 5 has it: by scaling its sides in steps of a
tenth, and by translating it over the whole image.
"""

from collections.abc import Sequence

import numpy as np

from dfisher.maths.histograms.chi_squared import HistogramTable, SparseHistograms
from dfisher.maths.histograms.kernel import compute_level_weights
from dfisher.maths.histograms.pyramids import compute_integral, compute_pyramids
from dfisher.maths.histograms.windows import FULL_WINDOW
from dfisher.maths.histograms.words import WordMaps

_ROUNDS = 10
_LEVELS = 2  # Level 3 would take four times as long, and requires too exact an alignment.
_STEP = 0.1
_MIN_SIDE = 0.3  # of each side of the image
_TRANSLATIONS = 4  # translations along each side

_MOVES = np.vstack([np.eye(4), [[1, 0, 1, 0], [0, 1, 0, 1], [1, 1, -1, -1]]])
_MOVES = _STEP * np.vstack([_MOVES, -_MOVES])


def select_regions(channels: Sequence[WordMaps], similar: int, tightness: float = 0) -> np.ndarray:
    """The regions (N, 4) of N images of one class, each matched with ``similar`` others.

    A larger region has a less noisy histogram, and so is nearer to the rest: unpenalised, equation
    2 keeps much clutter. So the sum is divided by the region's area to the power ``tightness``.
    """
    count = channels[0].image_count
    regions = np.tile(FULL_WINDOW, (count, 1))
    if count < 2:
        return regions
    search = _RegionSearch(channels, min(similar, count - 1), tightness)
    for _ in range(_ROUNDS):
        previous = regions.copy()
        for image in range(count):
            regions[image] = search.refine_region(image, regions[image])
        if np.array_equal(regions, previous):
            break
    return regions


class _RegionSearch:
    """Holds the images' integral histograms, and the pyramids of their current regions."""

    def __init__(self, channels: Sequence[WordMaps], similar: int, tightness: float) -> None:
        self.similar, self.tightness = similar, tightness
        self.sizes = [maps.size for maps in channels]
        count = channels[0].image_count
        self.sums = [
            [compute_integral(m.get_map(i), m.size) for m in channels] for i in range(count)
        ]
        features = (self._compute_features(image, FULL_WINDOW[None]) for image in range(count))
        pyramids = [np.vstack(channel) for channel in zip(*features, strict=True)]
        self.tables = [HistogramTable.from_dense(channel) for channel in pyramids]
        # Each channel has its own β, so that the one with most bins does not dominate.
        sums = (
            table.compute_distances(SparseHistograms.from_dense(channel)).sum()
            for table, channel in zip(self.tables, pyramids, strict=True)
        )
        self.betas = [max(total / (count * (count - 1)), 1e-6) for total in sums]

    def refine_region(self, image: int, region: np.ndarray) -> np.ndarray:
        """Translate and then scale one image's region, with the others fixed."""
        size = np.tile(region[2:] - region[:2], 2)
        lefts, tops = (np.unique(np.linspace(0, 1 - side, _TRANSLATIONS)) for side in size[:2])
        corners = np.stack(np.meshgrid(lefts, tops), axis=-1).reshape(-1, 2)
        region = self._select_best(image, region, np.hstack([corners, corners + size[:2]]))
        region = self._select_best(image, region, region + _MOVES * size)
        for table, pyramid in zip(
            self.tables, self._compute_features(image, region[None]), strict=True
        ):
            table.set_rows(image, pyramid)
        return region

    def _select_best(self, image: int, region: np.ndarray, others: np.ndarray) -> np.ndarray:
        windows = np.vstack([region, others.clip(0, 1)]).astype(np.float32)
        sides = windows[:, 2:] - windows[:, :2]
        parts = zip(self.tables, self._compute_features(image, windows), self.betas, strict=True)
        scaled = [t.compute_distances(SparseHistograms.from_dense(x)) / b for t, x, b in parts]
        distances = np.mean(scaled, axis=0)
        kernels = np.sort(np.exp(-np.delete(distances, image, axis=1)), axis=1)
        objectives = kernels[:, -self.similar :].sum(axis=1) / sides.prod(axis=1) ** self.tightness
        return windows[np.argmax(objectives * (sides.min(axis=1) >= _MIN_SIDE))]

    def _compute_features(self, image: int, windows: np.ndarray) -> list[np.ndarray]:
        """Each channel's levels, weighted and concatenated, so that χ² is equation 1's exponent."""
        weights = compute_level_weights(_LEVELS + 1).astype(np.float32)
        pairs = zip(self.sums[image], self.sizes, strict=True)
        pyramids = (compute_pyramids(sums, size, windows, _LEVELS) for sums, size in pairs)
        return [np.hstack([*map(np.multiply, blocks, weights, strict=True)]) for blocks in pyramids]
