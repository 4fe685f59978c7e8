"""What a ridge solver is asked, and how its tasks read vectors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, Self

import numpy as np
from scipy import sparse

from dfisher.dataset.image_table import ImageTable
from dfisher.execution import worker_cache
from dfisher.maths.linear.codes import Packed
from dfisher.sources.labels import Labels
from dfisher.storage.artifacts import Arrays
from dfisher.storage.store import Store

_TEST_SAMPLE_SIZE = 256


@dataclass(frozen=True, eq=False)
class LabelledRows:
    """Some rows of the image table, with one row of ``labels`` for each."""

    rows: np.ndarray
    labels: Labels

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        states = sparse.vstack([part.labels.states for part in parts], "csr")
        rows = np.concatenate([part.rows for part in parts])
        return cls(rows, Labels(parts[0].labels.classes, states))

    def __len__(self) -> int:
        return len(self.rows)

    def select(self, selection: np.ndarray) -> Self:
        """Keep the entries that a boolean or integer array selects."""
        indices = np.arange(len(self))[selection]
        return type(self)(self.rows[indices], self.labels.take(indices))

    def get_targets(self) -> np.ndarray:
        """Return (rows, classes) int8: +1, −1, or 0 where an image is ignored."""
        return self.labels.to_targets(np.arange(len(self)), self.labels.classes)

    def find_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the index here of each of ``rows``, or −1."""
        order = np.argsort(self.rows)
        indices = order[np.searchsorted(self.rows, rows, sorter=order).clip(max=len(self) - 1)]
        return np.where(self.rows[indices] == rows, indices, -1)


class RidgeProblem(NamedTuple):
    parts: tuple[LabelledRows, ...]
    """Disjoint sets with the same classes, whose union is trained on. Of the test set, they may
    hold only :func:`sample_test_rows`. Problems that hold the same object share its sums."""
    scored_rows: np.ndarray
    """A row that is also trained on is scored without itself and its duplicates."""
    penalty: float = 1.0
    """In units of the training vectors' variance."""
    groupings: Sequence[np.ndarray] = ()
    """Each replaces the table's duplicate groups in turn, and the scores are concatenated. With
    whole folds as groups, this is repeated cross-validation for the price of one fit."""
    softmax_penalty: float | None = None
    """If given, a solver with a Gram matrix returns the logits of a softmax regression with this
    penalty. That has no closed form, so no scored row may be trained on."""

    def get_groupings(self, table: ImageTable) -> Sequence[np.ndarray]:
        return self.groupings or [table.duplicate_groups]


class RidgeSolver(Protocol):
    """Fits linear models to the stored vectors of an image table. Only their scores are kept."""

    def sample_images(self, mask: np.ndarray, fraction: float) -> np.ndarray:
        """Return the part of ``mask`` to train on: all of it, if a further problem costs little.

        If each costs passes over its vectors, that is ``fraction`` of each large source.
        """

    def solve(self, label: str, problems: Sequence[RidgeProblem]) -> list[np.ndarray]:
        """Return each problem's scores, (scored rows, classes) float32, on the scale of ±1."""


def sample_test_rows(table: ImageTable) -> np.ndarray:
    """Return the first few test images, which are a fair sample: stored order is scrambled."""
    return np.flatnonzero(table.select_sources("test"))[:_TEST_SAMPLE_SIZE]


class VectorReader(NamedTuple):
    """Reads the first view of some images, on a worker."""

    store: Store
    artifacts: list[list[str]]
    """By channel, the artifact of each chunk."""
    offsets: list[np.ndarray]
    """By chunk, the selected rows of its artifact."""

    @classmethod
    def from_rows(
        cls, store: Store, table: ImageTable, channels: Sequence[str], rows: np.ndarray
    ) -> Self:
        """``rows`` must be ascending."""
        chunk_of_row = np.searchsorted(table.chunk_starts, rows, side="right") - 1
        chunks, starts = np.unique(chunk_of_row, return_index=True)
        offsets = (rows - table.chunk_starts[chunk_of_row]) * len(table.views)
        artifacts = [[table.vector_artifacts[name][i] for i in chunks] for name in channels]
        return cls(store, artifacts, np.split(offsets, starts[1:]))

    def iterate_channels(self) -> Iterator[Packed]:
        """Yield each channel's vectors. The worker caches their chunks."""
        for chunks in self.iterate_chunks(worker_cache.read):
            yield Packed.concatenate([chunk.take(offsets) for chunk, offsets in chunks])

    def iterate_chunks(
        self, read: Callable[[Store, str], Arrays] = Store.read
    ) -> Iterator[Iterator[tuple[Packed, np.ndarray]]]:
        """For each channel, yield an iterator of whole chunks with their selected rows."""
        for artifacts in self.artifacts:
            chunks = (Packed.from_arrays(read(self.store, name)) for name in artifacts)
            yield zip(chunks, self.offsets, strict=True)
