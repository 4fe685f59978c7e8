"""Growing trees and ferns (sections 3.2, 3.4 and 5)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from dfisher.maths.forests import splits
from dfisher.maths.forests.leaves import Leaves
from dfisher.maths.forests.members import Fern, Member, Tree
from dfisher.maths.forests.splits import Candidates, NodeTests, Split, TrainingSample
from dfisher.maths.forests.tiles import Tiles

_MIN_SPLIT_ROWS = 10  # A node with fewer rows becomes a leaf.
_TRIALS = 10  # at a root and for each fern test; few trials keep the members decorrelated
_TRIALS_PER_DEPTH = 100
_LEARNED_TRIALS = 3  # Learned candidates are strong, and more would correlate the members.
_REFINEMENTS = 2


@dataclass(frozen=True, kw_only=True)
class GrowthOptions:
    """How each member of a forest is grown."""

    ferns: bool = False
    tests: Literal["random", "entropy", "learned"] = "learned"
    depth: int = 20
    """The depth of a tree, or the number of tests in a fern: at most 62."""
    merge: Literal["tests", "forests"] = "tests"
    """Whether each test draws a channel, or each member uses only one."""
    multiply: bool = False
    """Multiply the members' posteriors, where the paper averages them."""

    def build_grower(
        self, sample: TrainingSample, images: np.ndarray, seed: int
    ) -> Callable[[int], Member]:
        """A function from index to member. ``images`` (N,) is each row's image index."""
        tiles = Tiles.from_responses(sample.responses)
        return partial(self._grow_member, sample, tiles, images, seed)

    def _grow_member(
        self, sample: TrainingSample, tiles: Tiles, images: np.ndarray, seed: int, number: int
    ) -> Member:
        rng = np.random.default_rng([seed, number])
        channels = np.arange(sample.responses.shape[1])
        if self.merge == "forests":
            channels = channels[[number % len(channels)]]
        split_rows = leaf_rows = np.arange(len(images))
        if self.tests == "entropy":
            split_rows, leaf_rows = _split_rows(sample.labels, images, rng)
        if self.ferns:
            candidates = self._configure_candidates(0, channels)
            tests = NodeTests.from_splits(
                [
                    splits.select_split(sample, split_rows, candidates, rng)
                    for _ in range(self.depth)
                ]
            )
            codes, indices = np.unique(tiles.compute_codes(tests)[leaf_rows], return_inverse=True)
            return Fern(tests, codes, self._build_leaves(sample, leaf_rows, indices, len(codes)))
        tests, children = self._grow_nodes(sample, split_rows, channels, rng)
        indices = tiles.traverse_tree(tests, children)[leaf_rows]
        leaves = self._build_leaves(sample, leaf_rows, indices, len(children) + 1)
        return Tree(tests, children, leaves)

    def _configure_candidates(self, depth: int, channels: np.ndarray) -> Candidates:
        entropy = _TRIALS_PER_DEPTH * depth or _TRIALS
        number = {"random": 1, "entropy": entropy, "learned": _LEARNED_TRIALS}[self.tests]
        # A fern's tests all see every row, so refinement would converge on the same few splits.
        refinements = 0 if self.ferns else _REFINEMENTS
        return Candidates(number, channels, self.tests == "learned", refinements)

    def _grow_nodes(
        self,
        sample: TrainingSample,
        rows: np.ndarray,
        channels: np.ndarray,
        rng: np.random.Generator,
    ) -> tuple[NodeTests, np.ndarray]:
        tests: list[Split] = []
        children: list[list[int]] = []
        leaves = iter(range(len(rows) + 1))

        def grow_node(rows: np.ndarray, depth: int) -> int:
            labels = sample.labels[rows]
            if depth == self.depth or len(rows) < _MIN_SPLIT_ROWS or (labels == labels[0]).all():
                return ~next(leaves)
            test = splits.select_split(
                sample, rows, self._configure_candidates(depth, channels), rng
            )
            if not len(test[0]):
                return ~next(leaves)
            number = len(tests)
            tests.append(test)
            children.append([])
            passed = splits.project_rows(sample.responses, rows, *test[:2]) > test[2]
            children[number] = [grow_node(rows[side], depth + 1) for side in (~passed, passed)]
            return number

        grow_node(rows, 0)
        return NodeTests.from_splits(tests), np.array(children, np.int32).reshape(-1, 2)

    def _build_leaves(
        self, sample: TrainingSample, rows: np.ndarray, indices: np.ndarray, count: int
    ) -> Leaves:
        return Leaves.from_rows(indices, count, sample.labels[rows], sample.classes, self.multiply)


def _split_rows(
    labels: np.ndarray, images: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The rows of a third of each class's images, to choose tests, and the rest, to fill leaves."""
    _, first, image = np.unique(images, return_index=True, return_inverse=True)
    order = np.lexsort((rng.random(len(first)), labels[first]))
    rank = np.arange(len(order)) - np.searchsorted(labels[first][order], labels[first][order])
    selected = np.isin(image, order[rank % 3 == 1])  # A class's only image fills leaves.
    return np.flatnonzero(selected if selected.any() else ~selected), np.flatnonzero(~selected)
