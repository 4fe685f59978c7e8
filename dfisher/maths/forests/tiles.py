"""Vectorised evaluation of the tests of a tree or a fern."""

from typing import Self

import numpy as np

from dfisher.maths.forests.splits import NodeTests
from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import inline, kernel
from dfisher.maths.simd.lanes import load
from dfisher.maths.simd.layout import StripMatrix

_ROWS = StripMatrix.WIDTH
_FULL_MASK = np.uint64(2**_ROWS - 1)


class Tiles(StripMatrix):
    """Responses, transposed so that a test is applied to a whole tile of rows at once."""

    @classmethod
    def from_responses(cls, responses: np.ndarray) -> Self:
        """Lay out ``responses`` (N, channels, directions)."""
        return cls.from_matrix(responses.reshape(len(responses), -1).T)

    def traverse_tree(self, tests: NodeTests, children: np.ndarray) -> np.ndarray:
        """The leaf (N,) that each row reaches in a tree."""
        return _traverse_tree(tuple(tests), children, self.values)[: self.columns]

    def compute_codes(self, tests: NodeTests) -> np.ndarray:
        """Each row's code (N,) in a fern. The first test gives the highest bit."""
        return _compute_codes(tuple(tests), self.values)[: self.columns]


# Kernels take the tests as a plain tuple: numba is far slower to infer the type of a named one.
@inline
def _apply_test(tests: tuple, test: int, tiles: np.ndarray, tile: int) -> np.uint64:
    """A bit for each row of a tile, set if it passes."""
    starts, columns, weights, thresholds = tests
    a = b = c = lanes.zeros(_ROWS)  # Three accumulators hide the latency of addition.
    for term in range(np.uint64(starts[test]), np.uint64(starts[test + 1])):
        a, b, c = b, c, a + load(tiles, (tile, columns[term], 0), _ROWS) * weights[term]
    return lanes.mask_positive(a + b + c - thresholds[test])


@kernel
def _traverse_tree(tests: tuple, children: np.ndarray, tiles: np.ndarray) -> np.ndarray:
    """Traverse depth first with a row mask per tile, visiting only nodes that some row reaches."""
    leaves = np.empty((len(tiles), _ROWS), np.int64)
    nodes, masks = np.empty(_ROWS + 1, np.int64), np.empty(_ROWS + 1, np.uint64)
    for tile in range(len(tiles)):
        nodes[0], masks[0], depth = 0 if len(children) else ~0, _FULL_MASK, 1
        while depth:
            depth -= 1
            node, rows = nodes[depth], masks[depth]
            if node >= 0:
                passed = _apply_test(tests, node, tiles, tile)
                for side in range(2):
                    mask = rows & (passed if side else ~passed)
                    nodes[depth], masks[depth] = children[node, side], mask
                    depth += mask > 0
                continue
            while rows:
                leaves[tile, lanes.find_lowest_bit(rows)] = ~node
                rows &= rows - np.uint64(1)
    return leaves.ravel()


@kernel
def _compute_codes(tests: tuple, tiles: np.ndarray) -> np.ndarray:
    codes = np.zeros((len(tiles), _ROWS), np.int64)
    for tile in range(len(tiles)):
        for test in range(len(tests[-1])):
            passed = np.int64(_apply_test(tests, test, tiles, tile))
            for row in range(_ROWS):
                codes[tile, row] = 2 * codes[tile, row] + (passed >> row & 1)
    return codes.ravel()
