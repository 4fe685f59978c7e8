"""The rows that one training task steps through, and the solver loop that joins such tasks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import numpy as np

from dfisher.execution.checkpoints import Checkpoints
from dfisher.execution.executor import Executor
from dfisher.maths.linear.codes import Packed
from dfisher.maths.linear.products import BATCH
from dfisher.maths.linear.sgd import (
    ConvergenceState,
    Iterate,
    LinearWeights,
    RowSums,
    Solver,
    Update,
)
from dfisher.maths.statistics.splits import hash_keys
from dfisher.storage.store import Store

SHUFFLE_BYTES = 2**29
"""The size of the chunks whose rows are shuffled together."""

_FAN_IN = 4
_SHORT_ROW_BLOCKS = 16  # up to here, a Python object for each row costs more than its steps


@dataclass(frozen=True, eq=False)
class Partition:
    """Some chunks, with their rows' targets for a block of classes."""

    read_chunk: Callable[[int], Packed]
    starts: np.ndarray
    """The first row of each chunk, and then the number of rows."""
    targets: np.ndarray
    held_out: np.ndarray
    keys: np.ndarray
    """A number for each row, from which the order of the steps follows."""

    def sum_rows(self) -> RowSums:
        used = self.targets.any(axis=1)
        return RowSums.merge(
            RowSums.from_vectors(self.read_chunk(chunk), used[self._get_rows(chunk)])
            for chunk in range(len(self.starts) - 1)
        )

    def initialise_duals(self) -> np.ndarray:
        return np.zeros(self.targets.shape, np.float32)

    def sweep(
        self, solver: Solver, iterate: Iterate, duals: np.ndarray, refit: bool
    ) -> tuple[Update, np.ndarray]:
        """Make one pass. Only the refit sees the held-out rows."""
        targets = self.targets if refit else self.targets * ~self.held_out[:, None]
        batches = self._iterate_batches(targets.any(axis=1), (refit, iterate.convergence.passes))
        return solver.sweep(iterate, batches, targets, duals)

    def score_held_out(self, linear: LinearWeights) -> np.ndarray:
        """Return the scores (held-out rows, classes)."""
        scores = [np.empty((0, len(linear.bias)), np.float32)]
        for chunk in range(len(self.starts) - 1):
            if len(selected := np.flatnonzero(self.held_out[self._get_rows(chunk)])):
                scores.append(linear.score(self.read_chunk(chunk).take(selected)))
        return np.concatenate(scores)

    def _iterate_batches(
        self, used: np.ndarray, seeds: tuple[int, int]
    ) -> Iterator[tuple[Packed, np.ndarray]]:
        """Shuffle the chunks, and then the rows of as many chunks as fit the buffer."""
        buffer: dict[int, Packed] = {}
        size, priorities = 0, hash_keys(self.keys, *map(int, seeds))
        order = np.argsort(np.minimum.reduceat(priorities, self.starts[:-1]))
        for chunk in order:
            if used[self._get_rows(chunk)].any():
                buffer[chunk] = self.read_chunk(chunk)
                size += buffer[chunk].codes.nbytes
            if buffer and (size >= SHUFFLE_BYTES or chunk == order[-1]):
                rows = np.r_[*map(self._get_rows, buffer)]
                indices = np.flatnonzero(used[rows])
                indices = indices[np.argsort(priorities[rows[indices]], kind="stable")]
                for vectors, batch in _gather_batches(list(buffer.values()), indices):
                    yield vectors, rows[batch]
                buffer, size = {}, 0

    def _get_rows(self, chunk: int) -> slice:
        return slice(self.starts[chunk], self.starts[chunk + 1])


def _gather_batches(
    chunks: list[Packed], indices: np.ndarray
) -> Iterator[tuple[Packed, np.ndarray]]:
    """Yield copies of the chunks' rows in the order of ``indices``, with those indices."""
    if chunks[0].filled.shape[1] <= _SHORT_ROW_BLOCKS:
        vectors = Packed.concatenate(chunks) if len(chunks) > 1 else chunks[0]
        yield vectors.take(indices), indices
        return
    rows = [*chunk.split() for chunk in chunks]
    for batch in np.split(indices, range(BATCH, len(indices), BATCH)):
        yield Packed.concatenate([rows[i] for i in batch.tolist()]), batch


class Solution(NamedTuple):
    """The futures of a finished fit."""

    weights: Any
    held_out_scores: Any
    """Of the partitions' held-out rows, one partition after another."""
    pass_count: int


def solve_partitions(
    executor: Executor,
    partitions: Sequence[Partition],
    build_solver: Callable[..., Solver],
    checkpoints: Checkpoints | None = None,
    *,
    refit: bool = False,
    report_pass: Callable[[], None] = lambda: None,
    first_worker: int = 0,
) -> Solution:
    """Train without the held-out rows and score them. To ``refit``, continue with all rows."""
    submit = executor.submit

    def submit_each(function: Callable[..., Any], *arguments: Any) -> list[Any]:
        return [
            submit(function, part, *arguments, worker_index=i)
            for i, part in enumerate(parts, first_worker)
        ]

    def restore(store: Store, name: str) -> tuple[Any, list[Any], Any]:
        read = partial(_read_array, store, name)
        duals = [
            submit(read, f"duals{i}", worker_index=first_worker + i) for i in range(len(parts))
        ]
        return submit(_read_iterate, store, name), duals, submit(read, "scores")

    parts = [
        submit(partial(replace, part), worker_index=i)
        for i, part in enumerate(partitions, first_worker)
    ]
    sums = reduce_tree(executor, _merge_sums, submit_each(Partition.sum_rows))
    solver = submit(partial(_create_solver, build_solver), sums)

    if checkpoints and (latest := checkpoints.find_latest()):
        iterate, duals, scores = restore(checkpoints.store, latest)
        refitting, passes = itemgetter("refitting", "passes")(
            checkpoints.store.read_metadata(latest)
        )
    else:
        iterate = submit(Solver.initialise, solver, partitions[0].targets.shape[1])
        duals = submit_each(Partition.initialise_duals)
        scores, refitting, passes = np.empty(0), False, 0

    while True:
        sweeps = [
            submit(Partition.sweep, part, solver, iterate, dual, refitting, worker_index=i)
            for i, (part, dual) in enumerate(zip(parts, duals, strict=True), first_worker)
        ]
        update = reduce_tree(executor, Update.merge, [submit(itemgetter(0), s) for s in sweeps])
        proposed = [submit(itemgetter(1), sweep) for sweep in sweeps]
        iterate = submit(Solver.merge, solver, iterate, update)
        state = submit(attrgetter("convergence"), iterate)
        duals = [
            submit(Solver.update_duals, solver, *pair, state)
            for pair in zip(duals, proposed, strict=True)
        ]
        del sweeps, update, proposed  # Dask frees a result once nothing here refers to it.
        active = executor.gather([state])[0].active
        passes += 1
        report_pass()
        if not active.any():
            linear = submit(Solver.extract_weights, solver, iterate)
            if not refitting:
                scores = submit(np.concatenate, submit_each(Partition.score_held_out, linear))
            if refitting or not refit or not any(part.held_out.any() for part in partitions):
                return Solution(linear, scores, passes)
            iterate, refitting = submit(Solver.initialise, solver, len(active), iterate), True
        if checkpoints and (name := checkpoints.get_name_if_due(passes)):
            write = partial(
                _write_state, checkpoints.store, name, refitting=refitting, passes=passes
            )
            executor.gather([submit(write, iterate, scores, *duals)])
            # Continuing from the stored state limits a lost worker's cost to the passes since.
            iterate, duals, scores = restore(checkpoints.store, name)
            checkpoints.remove_older(name)


def reduce_tree(executor: Executor, merge: Callable[..., Any], futures: list[Any]) -> Any:
    """Sum in a fixed tree, so that no task holds many terms and the order never varies."""
    while len(futures) > 1:
        futures = [
            executor.submit(merge, *each) for each in batched(futures, _FAN_IN, strict=False)
        ]
    return futures[0]


def _merge_sums(*parts: RowSums) -> RowSums:
    return RowSums.merge(parts)


def _create_solver(build: Callable[..., Solver], sums: RowSums) -> Solver:
    return build(*Solver.compute_centring(sums))


def _write_state(
    store: Store,
    name: str,
    iterate: Iterate,
    scores: np.ndarray,
    *duals: np.ndarray,
    **metadata: Any,
) -> None:
    arrays = {key: np.asarray(value) for key, value in iterate.convergence._asdict().items()}
    arrays |= {f"duals{i}": dual for i, dual in enumerate(duals)}
    store.write(
        name,
        {"weights": iterate.weights, "scores": scores, **arrays},
        partitions=len(duals),
        **metadata,
    )


def _read_array(store: Store, name: str, key: str) -> np.ndarray:
    return store.read(name, [key])[key]


def _read_iterate(store: Store, name: str) -> Iterate:
    arrays = store.read(name)
    gain = arrays.get("gain", np.zeros_like(arrays["step"]))  # 0.1.0 stored none
    state = arrays["active"], arrays["objective"], arrays["step"], int(arrays["passes"]), gain
    return Iterate(arrays["weights"], ConvergenceState(*state))
