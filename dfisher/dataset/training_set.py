"""What a model learns from: a mask over the image table, with labels."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from dfisher.dataset.corpus import fingerprint_labels
from dfisher.dataset.image_table import ImageTable, select_classes
from dfisher.maths.statistics.splits import select_held_out, stratify_images
from dfisher.sources.labels import POSITIVE, Labels
from dfisher.storage.fingerprints import compute_fingerprint


@dataclass(frozen=True, eq=False)
class TrainingSet:
    """Some images of any sources. Every array has an entry for each row of the table."""

    name: str
    table: ImageTable
    labels: Labels
    """Over the classes to train. A used image with no entry for a class is a negative."""
    used: np.ndarray
    held_out: np.ndarray
    """The used images that a model scores before it is refitted on them."""
    borrowed: np.ndarray
    """The images that another source lends as negatives."""
    split_keys: np.ndarray
    """uint64, from which splits follow. Copies of one photograph have the same key."""

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labels.classes

    @cached_property
    def rows(self) -> np.ndarray:
        """The used rows of the table."""
        return np.flatnonzero(self.used)

    @property
    def own_rows(self) -> np.ndarray:
        """The used rows that are not borrowed."""
        return np.flatnonzero(self.used & ~self.borrowed)

    def get_targets(self, rows: np.ndarray, classes: slice = slice(None)) -> np.ndarray:
        """Return (rows, classes) int8: +1, −1, or 0 where an image is ignored or not used."""
        return self.labels.to_targets(rows, self.classes[classes]) * self.used[rows, None]

    def restrict_images(self, mask: np.ndarray) -> Self:
        """Use only the used images of ``mask``."""
        return replace(self, used=self.used & mask, held_out=self.held_out & mask)

    def restrict_classes(self, classes: Sequence[str]) -> Self:
        return replace(self, labels=select_classes(self.labels, classes))

    def draw_held_out(self, seed: int) -> Self:
        """Hold out a new stratified sample of the used images."""
        positives = self.labels.take(self.rows).states == POSITIVE
        chosen = select_held_out(positives, self.split_keys[self.rows], seed)
        return replace(self, held_out=self.table.select_rows(self.rows[chosen]))

    def stratify_own_images(self, seed: int) -> tuple[np.ndarray, ...]:
        """Return ``own_rows``, and each one's class, random rank in it, and class size."""
        positives = self.labels.take(rows := self.own_rows).states == POSITIVE
        return rows, *stratify_images(positives, self.split_keys[rows], seed)

    def split_folds(self, fold_count: int, seed: int) -> list[np.ndarray]:
        """Return masks that divide the set's own images, or none if they are too few."""
        rows, stratum, rank, _ = self.stratify_own_images(seed)
        folds = [rows[(stratum + rank) % fold_count == fold] for fold in range(fold_count)]
        return [*map(self.table.select_rows, folds)] if all(map(len, folds)) else []

    def clear_held_out(self) -> Self:
        return replace(self, held_out=np.zeros_like(self.used))

    def get_cache_inputs(self, channels: Iterable[str]) -> dict[str, str]:
        """Return what a cache key must hold to depend on this set's vectors and labels."""
        vectors = self.table.fingerprint_images(self.used, channels)
        return {"vectors": vectors, "labels": self._label_fingerprint}

    @cached_property
    def _label_fingerprint(self) -> str:
        labels = fingerprint_labels(self.labels.take(self.rows))
        return compute_fingerprint(labels, self.held_out[self.rows])
