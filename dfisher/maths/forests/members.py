"""Trained trees and ferns, and classification with them (equation 4)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dfisher.maths import ragged
from dfisher.maths.forests.leaves import Leaves
from dfisher.maths.forests.splits import NodeTests
from dfisher.maths.forests.tiles import Tiles


class Tree(NamedTuple):
    """Node ``i`` applies test ``i``, and node 0 is the root unless there are no tests."""

    tests: NodeTests
    children: np.ndarray
    """(nodes, 2): the child on failing and on passing the test. ``~l`` encodes leaf ``l``."""
    leaves: Leaves

    def find_leaves(self, tiles: Tiles) -> np.ndarray:
        """The leaf (N,) of each row."""
        return tiles.traverse_tree(self.tests, self.children)


class Fern(NamedTuple):
    """Every test is applied to every row, and the outcomes are the bits of its leaf's code."""

    tests: NodeTests
    codes: np.ndarray
    """The sorted codes of the leaves that training rows reached. No other leaf is stored."""
    leaves: Leaves

    def find_leaves(self, tiles: Tiles) -> np.ndarray:
        """As for a tree, with -1 for a leaf that no training row reached."""
        codes = tiles.compute_codes(self.tests)
        indices = np.searchsorted(self.codes, codes).clip(max=len(self.codes) - 1)
        return np.where(self.codes[indices] == codes, indices, -1)


Member = Tree | Fern


def classify(members: Sequence[Member], responses: np.ndarray, classes: int) -> np.ndarray:
    """The mean vote (N, classes) for ``responses`` (N, channels, directions)."""
    tiles = Tiles.from_responses(responses)
    scores = np.zeros((len(responses), classes), np.float32)
    for member in members:
        member.leaves.add_votes(member.find_leaves(tiles), scores)
    return scores / len(members)


def to_arrays(members: Sequence[Member]) -> dict[str, np.ndarray]:
    """Members of one type, as named arrays."""
    columns = zip(*((*tests, paths, *leaves) for tests, paths, leaves in members), strict=True)
    return ragged.pack(**dict(zip(_list_array_names(type(members[0])), columns, strict=True)))


def from_arrays(arrays: Mapping[str, np.ndarray]) -> list[Member]:
    """The inverse of :func:`to_arrays`."""
    cls = Fern if "codes" in arrays else Tree
    columns = (ragged.unpack(arrays, name) for name in _list_array_names(cls))
    members = zip(*columns, strict=True)
    return [cls(NodeTests(*fields[:4]), fields[4], Leaves(*fields[5:])) for fields in members]


def _list_array_names(cls: type[Member]) -> list[str]:
    return [*NodeTests._fields, cls._fields[1], *(f"leaf_{name}" for name in Leaves._fields)]
