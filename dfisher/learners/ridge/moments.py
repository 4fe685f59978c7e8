"""Ridge in its primal form, for short vectors: sums over chunks, then one small solve."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import Context
from dfisher.learners.partitions import reduce_tree
from dfisher.learners.ridge.problems import LabelledRows, RidgeProblem, VectorReader
from dfisher.maths.linear.ridge import Moments, PrimalRidge, normalise_rows

_TASK_ROWS = 4096


@dataclass(frozen=True, eq=False)
class MomentSolver:
    """Solves problems of any size in linear time. A union adds up the sums of its parts."""

    context: Context
    table: ImageTable
    channels: tuple[str, ...]
    _shared_moments: WeakKeyDictionary[LabelledRows, Any] = field(default_factory=WeakKeyDictionary)

    def sample_images(self, mask: np.ndarray, fraction: float) -> np.ndarray:
        return mask

    def solve(self, label: str, problems: Sequence[RidgeProblem]) -> list[np.ndarray]:
        executor, scores = self.context.executor, []
        window = executor.count_threads()  # problems in flight, each of which holds its matrices
        for start in range(0, len(problems), window):
            pending = [list(self._submit_problem(p)) for p in problems[start : start + window]]
            for tasks in pending:
                indices, futures = zip(*tasks, strict=True)
                order = np.argsort(np.concatenate(indices))
                scores.append(np.concatenate(executor.gather(futures))[order])
                self.context.progress(label, len(scores), len(problems))
        return scores

    def _submit_problem(self, problem: RidgeProblem) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield indices into ``problem.scored_rows``, with the future of their scores."""
        executor, rows = self.context.executor, problem.scored_rows
        parts = [self._submit_moments(part) for part in problem.parts if len(part)]
        moments = reduce_tree(executor, Moments.merge, parts)
        ridge = executor.submit(PrimalRidge.fit, moments, problem.penalty)
        training = LabelledRows.concatenate(problem.parts)
        is_trained = training.find_rows(rows) >= 0
        unseen, index_of_row = np.flatnonzero(~is_trained), np.full(len(self.table), -1)
        index_of_row[rows] = np.arange(len(rows))
        for repeat, groups in enumerate(problem.get_groupings(self.table)):
            offset = repeat * len(rows)
            for indices in map(unseen.take, _split_groups(rows[unseen], rows[unseen])):
                task = partial(_predict, self._open_reader(rows[indices]))
                yield offset + indices, executor.submit(task, ridge)
            members = training.select(np.isin(groups[training.rows], groups[rows[is_trained]]))
            for batch in map(members.select, _split_groups(members.rows, groups[members.rows])):
                indices, reader = index_of_row[batch.rows], self._open_reader(batch.rows)
                task = partial(_predict_left_out, reader, batch, groups[batch.rows], indices >= 0)
                yield offset + indices[indices >= 0], executor.submit(task, ridge)

    def _submit_moments(self, part: LabelledRows) -> Any:
        if (moments := self._shared_moments.get(part)) is None:
            executor, batches = self.context.executor, _split_groups(part.rows, part.rows)
            futures = [
                executor.submit(partial(_sum_moments, self._open_reader(each.rows), each))
                for each in map(part.select, batches)
            ]
            moments = reduce_tree(executor, Moments.merge, futures)
            if len(futures) > 1:  # A small part's sums are quicker to repeat than worth keeping.
                self._shared_moments[part] = moments
        return moments

    def _open_reader(self, rows: np.ndarray) -> VectorReader:
        return VectorReader.from_rows(self.context.store, self.table, self.channels, rows)


def _split_groups(rows: np.ndarray, groups: np.ndarray) -> list[np.ndarray]:
    """Return indices into ``rows`` for each task: whole groups, in ascending order of row."""
    order = np.argsort(groups, kind="stable")
    starts = np.unique(np.searchsorted(groups[order], groups[order][::_TASK_ROWS]))
    return [batch[np.argsort(rows[batch])] for batch in np.split(order, starts)[1:]]


def _read_vectors(reader: VectorReader) -> np.ndarray:
    return normalise_rows([packed.unpack() for packed in reader.iterate_channels()])


def _sum_moments(reader: VectorReader, batch: LabelledRows) -> Moments:
    return Moments.from_rows(_read_vectors(reader), batch.get_targets())


def _predict(reader: VectorReader, ridge: PrimalRidge) -> np.ndarray:
    return ridge.predict(_read_vectors(reader)).astype(np.float32)


def _predict_left_out(
    reader: VectorReader,
    batch: LabelledRows,
    groups: np.ndarray,
    is_scored: np.ndarray,
    ridge: PrimalRidge,
) -> np.ndarray:
    scores = ridge.predict_left_out(_read_vectors(reader), batch.get_targets(), groups)
    return scores[is_scored].astype(np.float32)
