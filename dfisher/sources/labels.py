"""The label matrix, stored separately from the images and their vectors."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from scipy import sparse

POSITIVE = 1
NEGATIVE = 0
IGNORE = -1

type _States = sparse.csr_array  # An alias is not evaluated, so prediction never imports SciPy.


@dataclass(frozen=True, eq=False)
class Labels:
    """The state of every image for every class."""

    classes: tuple[str, ...]
    states: _States
    """(images, classes) int8: ``POSITIVE``, ``IGNORE``, or absent for a negative."""

    @classmethod
    def from_entries(
        cls,
        image_count: int,
        classes: Sequence[str],
        rows: np.ndarray,
        columns: np.ndarray,
        states: np.ndarray | int = POSITIVE,
    ) -> Labels:
        """Build from (row, column, state) entries. Among duplicates, positive overrides ignore."""
        width = max(len(classes), 1)
        cells = np.asarray(rows, np.int64) * width + np.asarray(columns, np.int64)
        # The lowest bit sorts a cell's positive entries ahead of its ignored ones.
        cells, ignored = np.divmod(np.sort(2 * cells + (np.asarray(states) == IGNORE)), 2)
        first = np.diff(cells, prepend=-1) != 0
        values = np.where(ignored[first], IGNORE, POSITIVE).astype(np.int8)
        shape = (image_count, len(classes))
        return cls(
            tuple(classes), sparse.csr_array((values, np.divmod(cells[first], width)), shape)
        )

    @classmethod
    def create_empty(cls, image_count: int) -> Labels:
        """Images with no classes at all."""
        return cls((), sparse.csr_array((image_count, 0), dtype=np.int8))

    def __len__(self) -> int:
        return self.states.shape[0]

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Labels)
            and (self.classes, len(self)) == (other.classes, len(other))
            and (self.states != other.states).nnz == 0
        )

    @property
    def single_label(self) -> bool:
        """Whether every labelled image has exactly one class, and nothing is ignored."""
        at_most_one = np.diff(self.states.indptr) <= 1
        return bool(at_most_one.all() and (self.states.data == POSITIVE).all())

    @property
    def counts(self) -> np.ndarray:
        """The number of positives of each class, (classes,)."""
        columns = self.states.indices[self.states.data == POSITIVE]
        return np.bincount(columns, minlength=len(self.classes))

    def to_targets(self, rows: np.ndarray, classes: Sequence[str]) -> np.ndarray:
        """Return (rows, classes) int8: +1, -1, or 0 to ignore. An unknown class is all -1."""
        column_of = {name: column for column, name in enumerate(self.classes)}
        known = np.array([i for i, name in enumerate(classes) if name in column_of], np.int64)
        found = self.take(rows).states[:, [column_of[classes[i]] for i in known]].tocoo()
        targets = np.full((len(rows), len(classes)), -1, np.int8)
        targets[found.row, known[found.col]] = found.data == POSITIVE
        return targets

    def take(self, rows: np.ndarray) -> Labels:
        """The labels of ``rows``, in that order. Row -1 gives an unlabelled image."""
        rows = np.asarray(rows, np.int64)
        present = rows >= 0
        found = self.states[rows[present]]
        lengths = np.zeros(len(rows) + 1, found.indptr.dtype)
        lengths[1:][present] = np.diff(found.indptr)
        parts = (found.data, found.indices, np.cumsum(lengths))
        return Labels(self.classes, sparse.csr_array(parts, (len(rows), len(self.classes))))

    def merge_groups(self, groups: np.ndarray) -> Labels:
        """Give the copies of one photo the union of their labels. ``groups`` is (images,) int."""
        names, group = np.unique(groups, return_inverse=True)
        entries = self.states.tocoo()
        group_labels = Labels.from_entries(
            len(names), self.classes, group[entries.row], entries.col, entries.data
        )
        return group_labels.take(group)


def wrap_in_lists(names: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Make each name a list of one. A null stays null."""
    names = _combine_chunks(names)
    return pa.ListArray.from_arrays(np.arange(len(names) + 1), names, mask=names.is_null())


def encode_sorted(values: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Return the sorted distinct values, and the index of each value among them."""
    encoded = _combine_chunks(values).dictionary_encode()
    order = pc.sort_indices(encoded.dictionary).to_numpy()
    return encoded.dictionary.take(order), np.argsort(order)[encoded.indices.to_numpy()]


def _combine_chunks(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
