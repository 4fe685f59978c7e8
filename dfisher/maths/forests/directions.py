"""The directions ``n`` that the node tests ``n·x + b ≤ 0`` are made from.

A pyramid has tens of thousands of bins, and a forest as many nodes. So each channel's pyramid is
projected once, on a pool of directions, and a node test is a weighted sum of a few such responses.
It is still linear, and still reads one channel.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
lazy from scipy.linalg import inv

from dfisher.maths import ragged
from dfisher.maths.forests.strips import WIDTH, Strips
from dfisher.maths.histograms.pyramids import Blocks

POOL = 256
"""The number of random directions for each level of a channel."""

_RIDGE = 0.1  # for pyramids of unit norm


@dataclass(frozen=True, eq=False)
class Directions:
    """One channel's pool: a matrix (bins, directions) for each level."""

    matrices: list[np.ndarray]
    learned: bool
    """A learned direction spans all levels, and reads the square roots of the histograms."""

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(ragged.unpack(arrays, "matrices"), bool(arrays["learned"]))

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {**ragged.pack(matrices=self.matrices), "learned": np.array(self.learned)}

    def __call__(self, levels: Blocks) -> np.ndarray:
        """The responses (N, directions) of N pyramids."""
        pairs = zip(self._strips, levels, strict=True)
        if self.learned:
            return np.sum([strips(level, root=True) for strips, level in pairs], axis=0)
        return np.hstack([strips(level) for strips, level in pairs])

    @cached_property
    def _strips(self) -> list[Strips]:
        return [Strips.from_matrix(matrix) for matrix in self.matrices]


def compute_responses(pools: Sequence[Directions], blocks: Blocks) -> np.ndarray:
    """The responses (N, channels, directions) of N pyramids, given each channel's pool."""
    levels = len(blocks) // len(pools)
    return np.stack([pool(blocks[i * levels :][:levels]) for i, pool in enumerate(pools)], axis=1)


def draw_directions(bins: list[int], features: int, rng: np.random.Generator) -> Directions:
    """The paper's method: on one level, ``features`` of the ``bins`` get weights from -1 to 1.

    With ``features`` at 0, each direction draws its own number of them.
    """
    matrices = [np.zeros((size, POOL), np.float32) for size in bins]
    for matrix in matrices:
        for direction in matrix.T:
            count = min(features, len(matrix)) or rng.integers(1, len(matrix) + 1)
            direction[rng.choice(len(matrix), count, replace=False)] = rng.uniform(-1, 1, count)
    return Directions(matrices, learned=False)


def learn_directions(roots: Blocks, positives: np.ndarray) -> tuple[Directions, np.ndarray]:
    """One direction for each class, by ridge regression of ``positives`` (N, classes).

    ``roots`` are the square roots of N images' pyramids. Ridge regression is linear in its targets,
    so the direction that best separates two sets of classes is the difference of their sums.

    Training images' responses are less noisy than a new image's. Adding the returned corrections
    (N, classes) gives their leave-one-out values.
    """
    gram = _compute_gram(roots) / len(roots)
    targets = (positives - positives.mean(axis=0)).astype(np.float32)
    # The constant in the kernel fits an intercept, which a test's threshold then absorbs.
    inverse = inv(gram + 1 + _RIDGE * np.eye(len(gram), dtype=np.float32), assume_a="pos")
    duals = inverse @ targets
    corrections = _RIDGE * duals - duals / np.diag(inverse)[:, None]
    matrices = [level.T @ (duals / len(roots)) for level in roots]
    return Directions(matrices, learned=True), corrections


def _compute_gram(roots: Blocks) -> np.ndarray:
    count = len(roots[0])
    gram = np.zeros((count, count), np.float32)
    for start in range(0, count, WIDTH):
        columns = slice(start, start + WIDTH)
        for level in roots:
            gram[start:, columns] += Strips.from_matrix(level[columns].T)(level[start:])
        gram[columns, start:] = gram[start:, columns].T
    return gram
