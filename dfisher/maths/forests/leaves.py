"""The class posteriors at the leaves, kept only for the classes that reach each leaf."""

from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.simd.jit import kernel


class Leaves(NamedTuple):
    """Leaf ``l`` adds ``votes`` to ``classes``, from ``starts[l]`` to ``starts[l + 1]``."""

    starts: np.ndarray
    classes: np.ndarray
    votes: np.ndarray

    @classmethod
    def from_rows(
        cls, indices: np.ndarray, count: int, labels: np.ndarray, classes: int, multiply: bool
    ) -> Self:
        """Fill ``count`` leaves, given the leaf ``indices`` of the training rows.

        Classes have equal weight, whatever their row counts. A vote is the posterior p or, to
        ``multiply``, log(1 + p × classes). Up to a constant, that is the logarithm of p mixed
        equally with the uniform posterior: no one leaf can rule a class out, and votes stay sparse.
        """
        pairs, sizes = np.unique(indices * (classes + 1) + labels, return_counts=True)
        leaf, label = np.divmod(pairs, classes + 1)
        masses = sizes / np.bincount(labels)[label]
        posteriors = masses / np.bincount(leaf, masses)[leaf]
        votes = np.log1p(posteriors * classes) if multiply else posteriors
        is_class = label < classes
        starts = np.searchsorted(leaf[is_class], np.arange(count + 1))
        return cls(starts, label[is_class].astype(np.uint32), votes[is_class].astype(np.float32))

    def add_votes(self, indices: np.ndarray, scores: np.ndarray) -> None:
        """Add the votes of the leaves at ``indices`` to the rows of ``scores``, skipping -1."""
        _add_votes(*self, indices, scores)


@kernel
def _add_votes(
    starts: np.ndarray,
    classes: np.ndarray,
    votes: np.ndarray,
    indices: np.ndarray,
    scores: np.ndarray,
) -> None:
    for row, leaf in enumerate(indices):
        if leaf >= 0:
            for entry in range(np.uint64(starts[leaf]), np.uint64(starts[leaf + 1])):
                scores[row, classes[entry]] += votes[entry]
