"""The windows that a histogram classifier trains on: regions, their mirrors and jittered copies."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dfisher.dataset.training_set import TrainingSet
from dfisher.execution import worker_cache
from dfisher.execution.context import CacheKey, Context
from dfisher.maths.histograms.pyramids import Blocks, build_pyramids
from dfisher.maths.histograms.regions import select_regions
from dfisher.maths.histograms.windows import FULL_WINDOW, ROTATIONS, jitter_window, mirror_windows
from dfisher.maths.histograms.words import WordMaps
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store

MAX_BATCH_WINDOWS = 256
"""The most pyramids that are held at once. At the paper's settings they take 57 MB."""

_MAX_GROUP_IMAGES = 64  # the most images of a class whose regions are matched with each other
_TARGET_BATCH = 8192


@dataclass(frozen=True, eq=False)
class WindowBatch:
    """Some windows of one chunk, as a worker needs them."""

    store: Store
    artifacts: tuple[str, ...]
    """One for each channel."""
    chunk_rows: np.ndarray
    """(N,): each window's row of the chunk."""
    windows: np.ndarray
    images: np.ndarray
    """(N,): each window's index among the training set's images."""

    def read_word_maps(self) -> list[WordMaps]:
        """Return the whole chunk's, by channel."""
        return [WordMaps.from_arrays(worker_cache.read(self.store, a)) for a in self.artifacts]

    def build_pyramids(self, levels: int) -> Blocks:
        return build_pyramids(self.read_word_maps(), self.chunk_rows, self.windows, levels)


@dataclass(frozen=True, eq=False)
class TrainingWindows:
    """Windows in views of images, each showing one class. They are in order of image and view."""

    training_set: TrainingSet
    channels: tuple[str, ...]
    images: np.ndarray
    """Indices into ``training_set.rows``."""
    views: np.ndarray
    windows: np.ndarray
    labels: np.ndarray
    """Indices into the training set's classes. The class count stands for none of them."""

    def __len__(self) -> int:
        return len(self.images)

    def take(self, rows: np.ndarray) -> Self:
        fields = "images", "views", "windows", "labels"
        return replace(self, **{name: getattr(self, name)[rows] for name in fields})

    @property
    def table_rows(self) -> np.ndarray:
        return self.training_set.rows[self.images]

    @property
    def cache_inputs(self) -> dict[str, Any]:
        """What a cache key must hold to depend on these windows."""
        rows = compute_fingerprint(self.images, self.views, self.windows, self.labels)
        return {**self.training_set.get_cache_inputs(self.channels), "rows": rows}

    def split_batches(self, store: Store) -> list[WindowBatch]:
        """Return the windows in order, in batches that each read one chunk."""
        table, table_rows, batches = self.training_set.table, self.table_rows, []
        bounds = np.searchsorted(table_rows, table.chunk_starts)
        for chunk in np.flatnonzero(np.diff(bounds)):
            artifacts = tuple(table.vector_artifacts[name][chunk] for name in self.channels)
            for start in range(bounds[chunk], bounds[chunk + 1], MAX_BATCH_WINDOWS):
                rows = slice(start, min(start + MAX_BATCH_WINDOWS, bounds[chunk + 1]))
                offsets = table_rows[rows] - table.chunk_starts[chunk]
                chunk_rows = offsets * len(table.views) + self.views[rows]
                batches.append(
                    WindowBatch(store, artifacts, chunk_rows, self.windows[rows], self.images[rows])
                )
        return batches

    def sort_images(self, multiplier: int = 1) -> tuple[np.ndarray, np.ndarray]:
        """Return the distinct images and their labels, by class and then pseudo-randomly."""
        images, first = np.unique(self.images, return_index=True)
        keys = self.training_set.split_keys[self.table_rows[first]] * np.uint64(multiplier)
        order = np.lexsort((keys, self.labels[first]))
        return images[order], self.labels[first][order]

    def sample_balanced(self, limit: int, seed: int) -> np.ndarray:
        """Return up to ``limit`` distinct images, sorted, taken from the classes round-robin."""
        images, labels = self.sort_images(2 * seed + 1)
        ranks = np.arange(len(labels)) - np.searchsorted(labels, labels)
        return np.sort(images[np.argsort(ranks, kind="stable")[:limit]])


def find_regions(
    context: Context, training_set: TrainingSet, channels: tuple[str, ...]
) -> TrainingWindows:
    """Return a row for each class of each used image: its region of interest, or else all of it."""
    rows, similar = _list_whole_images(training_set, channels), context.settings.histograms.regions
    if not similar:
        return rows
    search: dict[str, Any] = {
        "similar": similar,
        "tightness": context.settings.histograms.tightness,
    }
    label = f"Selecting regions in {training_set.name}"

    def search_regions() -> Arrays:
        order = np.argsort(rows.labels, kind="stable")
        classes = np.split(order, np.cumsum(np.bincount(rows.labels))[: len(training_set.classes)])
        groups = [
            group
            for members in classes[: len(training_set.classes)]
            if len(members)
            for group in np.array_split(members, -(-len(members) // _MAX_GROUP_IMAGES))
        ]
        batches = [rows.take(group).split_batches(context.store) for group in groups]
        results = context.map_tasks(label, partial(_search_group, **search), batches)
        windows = rows.windows.copy()
        windows[np.concatenate(groups)] = np.concatenate(results)
        return {"windows": windows}

    key = CacheKey("regions", {**rows.cache_inputs, **search})
    return replace(rows, windows=context.cache_arrays(label, key, search_regions)["windows"])


def augment_windows(rows: TrainingWindows, jitter: int, seed: int) -> TrainingWindows:
    """Return each row in every upright view, and ``jitter`` copies of it, each in any view."""
    names, digests = rows.training_set.table.views, rows.training_set.table.digests[rows.table_rows]
    upright = [view for view, name in enumerate(names) if name not in ROTATIONS]
    count = len(upright) + jitter
    views = np.tile(np.resize(upright, count), (len(rows), 1))
    windows = np.repeat(rows.windows[:, None], count, axis=1)
    for row in range(len(rows) if jitter else 0):
        rng = np.random.default_rng([seed, digests[row], *windows[row, 0].view("u4")])
        views[row, -jitter:] = rng.integers(len(names), size=jitter)
        windows[row, -jitter:] = jitter_window(rows.windows[row], jitter, rng)
    flipped = np.array(names)[views] == "mirrored"
    windows[flipped] = mirror_windows(windows[flipped])
    repeated = rows.take(np.arange(len(rows)).repeat(count))
    repeated = replace(repeated, views=views.ravel(), windows=windows.reshape(-1, 4))
    return repeated.take(np.lexsort((repeated.views, repeated.images)))


def _list_whole_images(training_set: TrainingSet, channels: tuple[str, ...]) -> TrainingWindows:
    images, labels = [], []
    for start in range(0, len(training_set.rows), _TARGET_BATCH):
        positive = training_set.get_targets(training_set.rows[start : start + _TARGET_BATCH]) > 0
        image, label = np.nonzero(np.column_stack([positive, ~positive.any(axis=1)]))
        images.append(start + image)
        labels.append(label)
    image, label = np.concatenate(images), np.concatenate(labels)
    windows = np.tile(FULL_WINDOW, (len(image), 1))
    return TrainingWindows(training_set, channels, image, 0 * image, windows, label)


def _search_group(batches: list[WindowBatch], **search: Any) -> np.ndarray:
    taken = ([maps.take(b.chunk_rows) for maps in b.read_word_maps()] for b in batches)
    return select_regions([WordMaps.join(each) for each in zip(*taken, strict=True)], **search)
