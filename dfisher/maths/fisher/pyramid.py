"""Spatial pyramids: overlapping regions, expressed as sums of disjoint cells."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np


@dataclass(frozen=True)
class Pyramid:
    """Grids of (rows, columns) over an image. Regions run grid by grid, then row by row."""

    grids: tuple[tuple[int, int], ...] = ((1, 1),)

    @classmethod
    def parse(cls, grids: Sequence[str]) -> Self:
        """Read grids such as ``"3x1"``: three rows of one column."""
        matches = [re.fullmatch(r"\s*([1-8])\s*[xX×]\s*([1-8])\s*", grid) for grid in grids]
        if not 1 <= len(matches) <= 64 or not all(matches):
            raise ValueError(
                'give 1 to 64 grids as rows x columns, each 1 to 8, as in ["1x1", "3x1"]'
            )
        return cls(tuple((int(match[1]), int(match[2])) for match in matches if match))

    def assign_cells(self, positions: np.ndarray) -> np.ndarray:
        """The cell (T,) of each position (T, 2 or more), given as fractions x, y of the image."""
        ys, xs = self._edges
        row = np.searchsorted(ys[1:-1], positions[:, 1], side="right")
        column = np.searchsorted(xs[1:-1], positions[:, 0], side="right")
        return (row * (len(xs) - 1) + column).astype(np.int32)

    @cached_property
    def members(self) -> np.ndarray:
        """Whether each region holds each cell: (regions, cells)."""
        ys, xs = ((edges[:-1] + edges[1:]) / 2 for edges in self._edges)
        members = []
        for rows, columns in self.grids:
            region = (ys * rows).astype(int)[:, None] * columns + (xs * columns).astype(int)
            members.append(region.ravel() == np.arange(rows * columns)[:, None])
        return np.concatenate(members)

    @cached_property
    def _edges(self) -> list[np.ndarray]:
        """The cell boundaries of all grids: the horizontal ones, then the vertical ones."""
        return [
            np.unique(np.concatenate([np.arange(n + 1) / n for n in counts])).astype(np.float32)
            for counts in zip(*self.grids, strict=True)
        ]
