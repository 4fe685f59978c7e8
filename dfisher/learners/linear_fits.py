"""Dividing a linear fit into tasks: by blocks of classes, and by partitions of the rows."""

import math
import posixpath
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise, starmap
from typing import Any

import numpy as np

from dfisher.dataset.training_set import TrainingSet
from dfisher.execution import worker_cache
from dfisher.execution.checkpoints import Checkpoints, get_checkpoint_interval
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.executor import Executor, SerialExecutor
from dfisher.execution.upstream import get_memory_limit
from dfisher.learners.partitions import Partition, solve_partitions
from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.sgd import LinearWeights, Solver
from dfisher.maths.linear.sweep import is_direct
from dfisher.maths.statistics.splits import hash_keys
from dfisher.storage.store import Store

CLASS_BLOCK = 32
"""Classes that are stored together. At the paper's set-up their weights are 32 MB."""
WEIGHT_COPIES = 7
"""Of a task's weights, at the peak of a merge."""

_MAX_GROUP_SIZE = 4  # blocks in one task; the sums of more would not fit the processor's cache
_GROUP_MEMORY_FRACTION = 0.15  # of a worker's limit

_SINGLE_PARTITION_ROWS = 12_000  # up to here, one partition is quicker than the extra passes of two
_PARTITION_ROWS = 131_072  # more partitions need more passes
_MIN_PARTITION_ROWS = 8192
# A pass's steps take rows / n, and exchanging its weights takes n. With the extra passes, the total
# is least at about n² = rows / this.
_EXCHANGE_ROWS = 1280
_UNBALANCED_TOLERANCE_DIVISOR = 30


def count_partitions(row_count: int, class_count: int, thread_count: int = 1) -> int:
    """Return how many tasks share a pass: few, unless threads would otherwise be idle.

    Blocks of classes already run concurrently, and at no cost in passes.
    """
    block_count = -(-class_count // CLASS_BLOCK)
    min_count = 2 * -(-row_count // (2 * _PARTITION_ROWS * block_count))
    if row_count <= _SINGLE_PARTITION_ROWS * block_count:
        min_count = 1
    useful_count = min(row_count // _MIN_PARTITION_ROWS, math.isqrt(row_count // _EXCHANGE_ROWS))
    max_count = min(thread_count // block_count, useful_count)
    return max_count if max_count >= 2 * min_count else min_count


def split_evenly(names: Sequence[str], max_size: int, thread_count: int) -> list[list[str]]:
    """Divide ``names`` into as few groups as give every thread the same number.

    Larger groups come last, because the last block may have few classes.
    """
    group_count = min(thread_count * -(-len(names) // (max_size * thread_count)), len(names))
    bounds = (index * len(names) // group_count for index in range(group_count + 1))
    return [list(names[start:stop]) for start, stop in pairwise(bounds)]


@dataclass
class BlockTrainer:
    """Fits blocks of classes to one channel of a training set."""

    context: Context
    training_set: TrainingSet
    channel: str
    view_count: int
    label: str
    tolerance: float
    step_count: int = 0

    def fit_missing(
        self, key: CacheKey, store: Store, fits: Mapping[str, tuple[float, slice]], *, refit: bool
    ) -> list[np.ndarray]:
        """Fit each artifact from its C and its classes. Return their held-out scores."""
        context, executor = self.context, self.context.executor

        def fit_group(item: tuple[int, Sequence[str]]) -> None:
            index, names = item
            count = self._read_partition_count(names) or self._count_partitions()
            partitions, held_out_rows = self._build_partitions([fits[n][1] for n in names], count)
            solver = self._bind_solver(fits[names[0]][0], partitions)
            sizes = {name: len(self.training_set.classes[fits[name][1]]) for name in names}
            order, interval = np.argsort(held_out_rows), get_checkpoint_interval()
            fit = _GroupFit(partitions, solver, store, sizes, refit, order, context.store, interval)
            if len(partitions) > 1:
                # Groups share workers, and so cached chunks, only where there are no others.
                first_worker = index % max(executor.count_threads() // count, 1) * count
                fit.run(executor, self._report_step, first_worker)
            else:  # There is nothing to merge, so the weights never leave their worker.
                executor.gather([executor.submit(partial(fit.run, SerialExecutor()))])
                self._report_step()

        def fit_artifacts(names: list[str]) -> None:
            context.progress(self.label, self.step_count, None)
            groups = self._group_artifacts({name: fits[name] for name in names})
            executor.map_concurrently(fit_group, enumerate(groups), 2 * executor.count_threads())
            context.progress(self.label, self.step_count, self.step_count)
            if len(fits) > 1:  # An interrupted run may have had other groups.
                Checkpoints(context.store, key.directory).clear()

        context.run_stage(self.label, [key], fit_artifacts, artifacts=fits, store=store)
        return [store.read(name, ["held_out"])["held_out"] for name in fits]

    def _group_artifacts(self, fits: Mapping[str, tuple[float, slice]]) -> list[list[str]]:
        """Join blocks that would otherwise wait for a thread, so that they share each row's cost.

        A class's steps depend on its batches, but not on the other classes. So blocks are joined
        only if they have the same rows and the same kind of step, and no result changes.
        """
        context, training_set, executor = self.context, self.training_set, self.context.executor
        thread_count = -(-executor.count_threads() // self._count_partitions())
        if len(fits) <= thread_count:
            return [[name] for name in fits]
        chunk = training_set.table.find_chunks(training_set.used)[0]
        artifact = training_set.table.vector_artifacts[self.channel][chunk]
        block_count = int(context.store.read(artifact, ["blocks"])["blocks"])
        alike = defaultdict(list)
        for name, (c, classes) in fits.items():
            targets = training_set.get_targets(training_set.rows, classes)
            # NumPy sums a single column in another order.
            is_alone = is_direct(block_count, targets.shape[1]) or targets.shape[1] == 1
            alike[name if is_alone else (c, targets.any(axis=1).tobytes())].append(name)
        [memory] = executor.gather([executor.submit(get_memory_limit)])
        block_bytes = WEIGHT_COPIES * 4 * CLASS_BLOCK * block_count * BLOCK
        max_size = int(np.clip(_GROUP_MEMORY_FRACTION * memory / block_bytes, 1, _MAX_GROUP_SIZE))
        return [*split_evenly(names, max_size, thread_count) for names in alike.values()]

    def _count_partitions(self, thread_count: int | None = None) -> int:
        context, training_set = self.context, self.training_set
        if context.scratch_directory:  # These fits are concurrent, and some stop after two passes.
            thread_count = 1
        return context.settings.classifier.partitions or count_partitions(
            len(training_set.rows) * self.view_count,
            len(training_set.classes),
            thread_count or context.executor.count_threads(),
        )

    def _read_partition_count(self, names: Sequence[str]) -> int | None:
        """Return that of an interrupted fit, which may have had other workers."""
        store, min_count = self.context.store, self._count_partitions(1)
        if min_count == self._count_partitions(sys.maxsize):
            return min_count
        latest = Checkpoints(store, _join_names(names)).find_latest()
        return store.read_metadata(latest).get("partitions", min_count) if latest else None

    def _report_step(self) -> None:
        self.step_count += 1
        self.context.progress(self.label, self.step_count, None)

    def _bind_solver(self, c: float, partitions: list[Partition]) -> Callable[..., Solver]:
        settings = self.context.settings.classifier
        # A partition without a class's positives sees little to gain long before convergence.
        balanced = np.all([(part.targets > 0).any(axis=0) for part in partitions], axis=0)
        tolerance = self.tolerance / np.where(balanced, 1, _UNBALANCED_TOLERANCE_DIVISOR)
        options: dict[str, Any] = {"c": c, "loss": settings.loss, "rule": settings.rule}
        return partial(Solver, **options, partitions=len(partitions), tolerance=tolerance)

    def _build_partitions(
        self, classes: Sequence[slice], partition_count: int
    ) -> tuple[list[Partition], np.ndarray]:
        """Assign chunks to partitions round-robin. Also return the held-out rows, in that order."""
        training_set, table = self.training_set, self.training_set.table
        stored_views, all_chunks = len(table.views), table.find_chunks(training_set.used)
        partitions, held_out_rows = [], []
        for first in range(min(partition_count, len(all_chunks))):
            chunks = all_chunks[first::partition_count]
            rows = np.r_[*map(table.get_chunk_rows, chunks)]
            artifacts = tuple(table.vector_artifacts[self.channel][i] for i in chunks)
            keys = table.digests[rows, None] + np.arange(stored_views, dtype=np.uint64)
            is_read = np.tile(np.arange(stored_views) < self.view_count, len(rows))
            targets = np.hstack([training_set.get_targets(rows, each) for each in classes])
            partitions.append(
                Partition(
                    partial(_read_chunk, self.context.store, artifacts),
                    np.append(0, np.diff(table.chunk_starts)[chunks].cumsum()) * stored_views,
                    targets.repeat(stored_views, axis=0) * is_read[:, None],
                    training_set.held_out[rows].repeat(stored_views) & is_read,
                    hash_keys(keys.ravel(), self.context.settings.seed),
                )
            )
            held_out_rows.append(rows[training_set.held_out[rows]])
        return partitions, np.concatenate(held_out_rows)


@dataclass(frozen=True)
class _GroupFit:
    """One fit, from its partitions to the stored artifact of each of its blocks."""

    partitions: list[Partition]
    build_solver: Callable[..., Solver]
    store: Store
    class_counts: Mapping[str, int]
    """By artifact, in the order of the targets' columns."""
    refit: bool
    held_out_order: np.ndarray
    checkpoint_store: Store
    checkpoint_seconds: float

    def run(
        self,
        executor: Executor,
        report_pass: Callable[[], None] = lambda: None,
        first_worker: int = 0,
    ) -> None:
        name = _join_names(self.class_counts)
        checkpoints = Checkpoints(self.checkpoint_store, name, self.checkpoint_seconds)
        weights, scores, pass_count = solve_partitions(
            executor,
            self.partitions,
            self.build_solver,
            checkpoints,
            refit=self.refit,
            report_pass=report_pass,
            first_worker=first_worker,
        )
        write = partial(
            _write_blocks, self.store, self.class_counts, self.held_out_order, pass_count
        )
        executor.gather([executor.submit(write, scores, weights if self.refit else None)])
        checkpoints.clear()


def _join_names(artifacts: Iterable[str]) -> str:
    first, *others = artifacts
    return "+".join([first, *map(posixpath.basename, others)])


def _read_chunk(store: Store, artifacts: tuple[str, ...], index: int) -> Packed:
    return Packed.from_arrays(worker_cache.read(store, artifacts[index]))


def _write_blocks(
    store: Store,
    class_counts: Mapping[str, int],
    order: np.ndarray,
    passes: int,
    scores: np.ndarray,
    linear: LinearWeights | None,
) -> None:
    view_count = len(scores) // max(len(order), 1) or 1
    held_out = scores.reshape(len(order), view_count, scores.shape[1]).mean(axis=1)[order]
    bounds = pairwise(accumulate(class_counts.values(), initial=0))
    for name, classes in zip(class_counts, starmap(slice, bounds), strict=True):
        arrays = {"held_out": held_out[:, classes]}
        if linear:
            arrays |= {"weights": linear.weights[:, classes], "bias": linear.bias[classes]}
        store.write(name, arrays, passes=passes)
