"""Ridge in its dual form: one stored Gram matrix serves every union, fold and penalty."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np

from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.ridge.problems import (
    LabelledRows,
    RidgeProblem,
    VectorReader,
    sample_test_rows,
)
from dfisher.maths.linear.cosines import compute_cosines
from dfisher.maths.linear.ridge import DualRidge
from dfisher.maths.linear.softmax import predict_softmax
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store

_TILE_ROWS = 1024
_TASKS_PER_THREAD = 4


class _Tile(NamedTuple):
    """The stored cosines between two ranges of the Gram matrix's rows."""

    artifact: str
    rows: slice
    columns: slice


@dataclass(frozen=True, eq=False)
class GramSolver:
    """Solves each problem in one task, from the mean over the channels of the images' cosines."""

    context: Context
    table: ImageTable
    channels: tuple[str, ...]

    def sample_images(self, mask: np.ndarray, fraction: float) -> np.ndarray:
        return mask

    def solve(self, label: str, problems: Sequence[RidgeProblem]) -> list[np.ndarray]:
        executor, gram = self.context.executor, self.gram
        indexed = list(map(self._index_problem, problems))
        size = max(len(indexed) // (_TASKS_PER_THREAD * executor.count_threads()), 1)
        batches = batched(indexed, size, strict=False)
        scores: list[np.ndarray] = []
        for future in [executor.submit(partial(_solve_problems, each), gram) for each in batches]:
            scores += executor.gather([future])[0]
            self.context.progress(label, len(scores), len(problems))
        return scores

    @cached_property
    def indices(self) -> np.ndarray:
        """For each usable row of the table, its row of the Gram matrix."""
        rows = np.concatenate(self._groups[0] + self._groups[1])
        indices = np.full(len(self.table), len(rows))
        indices[rows] = np.arange(len(rows))
        return indices

    @cached_property
    def gram(self) -> Any:
        """The future of the Gram matrix, (usable images, those that may be trained on)."""
        shape = self.tiles[-1].rows.stop, max(tile.columns.stop for tile in self.tiles)
        task = partial(_assemble_tiles, self.context.store, self.tiles, shape)
        return self.context.executor.submit(task)

    @cached_property
    def tiles(self) -> list[_Tile]:
        """The Gram matrix's tiles. The first access is the stage that stores any missing ones."""
        context, table, (trainable, test) = self.context, self.table, self._groups
        chunk = table.find_chunks(table.usable)[0]
        vectors = [table.vector_artifacts[name][chunk].rpartition("/")[0] for name in self.channels]
        key, groups = CacheKey("grams", {"vectors": vectors}), trainable + test
        ranges = [slice(self.indices[rows[0]], self.indices[rows[-1]] + 1) for rows in groups]
        readers = [VectorReader.from_rows(context.store, table, self.channels, g) for g in groups]
        names = [compute_fingerprint(each.artifacts, each.offsets) for each in readers]
        # A tile is named after its images, so a new source adds only its own tiles.
        pairs = [(i, j) for i in range(len(groups)) for j in range(min(i + 1, len(trainable)))]
        artifacts = [f"{key.directory}/{compute_fingerprint(names[i], names[j])}" for i, j in pairs]
        pair_of = dict(zip(artifacts, pairs, strict=True))

        def compute_tiles(missing: list[str]) -> None:
            items = [(name, *(readers[i] for i in pair_of[name])) for name in missing]
            context.map_tasks(label, _write_tile, items)

        label = "Computing the Gram matrix"
        context.run_stage(label, [key], compute_tiles, artifacts=artifacts)
        return [
            _Tile(name, ranges[i], ranges[j]) for name, (i, j) in zip(artifacts, pairs, strict=True)
        ]

    @cached_property
    def _groups(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The rows of the tiles: of the images that may be trained on, and of the others."""
        table, sample = self.table, sample_test_rows(self.table)
        rows = {name: np.flatnonzero(table.select_sources(name)) for name in table.corpora}
        rest = rows.pop("test", sample)[len(sample) :]
        if len(self.context.settings.train) == 1:  # Only recommendations score the test set.
            return _split_tiles(*rows.values()), []
        return _split_tiles(*rows.values(), sample), _split_tiles(rest)

    def _index_problem(self, problem: RidgeProblem) -> _IndexedProblem:
        training = LabelledRows.concatenate(problem.parts)
        return _IndexedProblem(
            LabelledRows(self.indices[training.rows], training.labels),
            [groups[training.rows] for groups in problem.get_groupings(self.table)],
            self.indices[problem.scored_rows],
            problem.penalty,
            problem.softmax_penalty,
        )


class _IndexedProblem(NamedTuple):
    """A problem whose rows are those of the Gram matrix."""

    training: LabelledRows
    groupings: list[np.ndarray]
    scored_rows: np.ndarray
    penalty: float
    softmax_penalty: float | None


def _split_tiles(*parts: np.ndarray) -> list[np.ndarray]:
    return [rows[i : i + _TILE_ROWS] for rows in parts for i in range(0, len(rows), _TILE_ROWS)]


def _write_tile(item: tuple[str, VectorReader, VectorReader]) -> None:
    name, first, second = item
    if first is second:
        cosines = [compute_cosines(each, each) for each in first.iterate_channels()]
    else:
        pairs = zip(first.iterate_channels(), second.iterate_channels(), strict=True)
        cosines = [compute_cosines(*pair) for pair in pairs]
    first.store.write(name, {"cosines": np.mean(cosines, axis=0)})


def _assemble_tiles(store: Store, tiles: Sequence[_Tile], shape: tuple[int, int]) -> np.ndarray:
    gram = np.empty(shape, np.float32)
    for artifact, rows, columns in tiles:
        gram[rows, columns] = store.read(artifact)["cosines"]
        if rows != columns and rows.stop <= shape[1]:
            gram[columns, rows] = gram[rows, columns].T
    return gram


def _solve_problems(problems: Sequence[_IndexedProblem], gram: np.ndarray) -> list[np.ndarray]:
    return [_solve_problem(problem, gram).astype(np.float32) for problem in problems]


def _solve_problem(problem: _IndexedProblem, gram: np.ndarray) -> np.ndarray:
    training, groupings, scored_rows, penalty, softmax_penalty = problem
    targets, indices = training.get_targets(), training.find_rows(scored_rows)
    is_trained, square = indices >= 0, gram[np.ix_(training.rows, training.rows)]
    products = gram[np.ix_(scored_rows[~is_trained], training.rows)]
    if softmax_penalty:
        return predict_softmax(square, targets, softmax_penalty, products)
    ridge = DualRidge.fit(square, targets, penalty)
    scores = np.empty((len(groupings), len(indices), targets.shape[1]))
    scores[:, ~is_trained] = ridge.predict(products)
    if is_trained.any():
        scores[:, is_trained] = ridge.predict_left_out(targets, groupings)[:, indices[is_trained]]
    return np.concatenate(scores)
