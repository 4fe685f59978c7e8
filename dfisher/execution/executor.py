"""The interface through which stages run tasks, and the executors that need no cluster."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import batched
from typing import Any, Protocol

import pyarrow as pa
lazy from dask.system import CPU_COUNT

from dfisher.execution import worker_cache
from dfisher.execution.process import limit_threads
from dfisher.sources.archive_index import PARALLEL_ARCHIVES, map_in_threads

CLIENT_THREADS = 8


class Executor(Protocol):
    """Runs tasks: as a graph of futures with ``submit``, or as a stream with ``map_ordered``."""

    def submit(
        self, function: Callable[..., Any], *arguments: Any, worker_index: int | None = None
    ) -> Any:
        """Start a task, and return a future that other tasks may take as an argument.

        Tasks with the same ``worker_index`` prefer one worker, whose cache holds their chunks.
        """

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        """Wait for ``futures``, and return their results."""

    def map_ordered[T](
        self,
        function: Callable[[Any], T],
        items: Iterable[Any],
        isolated_task: Callable[[Any], T] | None = None,
    ) -> Iterator[T]:
        """Yield ``function(item)`` for each item, with a bounded number of tasks in flight.

        An item that repeatedly crashes its worker is retried with ``isolated_task``.
        """

    def map_concurrently[T](
        self, function: Callable[[Any], T], items: Iterable[Any], limit: int = CLIENT_THREADS
    ) -> list[T]:
        """Overlap up to ``limit`` calls, in this process, of a function that submits tasks."""

    def count_threads(self) -> int:
        """Return how many tasks can run at once."""

    def clear_caches(self) -> None:
        """Free the artifacts that workers hold in memory."""


class SerialExecutor:
    """Runs each task immediately in the calling thread. A future is the result itself."""

    def submit(self, function: Callable[..., Any], *arguments: Any, **_: Any) -> Any:
        return function(*arguments)

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        return list(futures)

    def map_ordered[T](
        self, function: Callable[[Any], T], items: Iterable[Any], isolated_task: object = None
    ) -> Iterator[T]:
        return map(function, items)

    def map_concurrently[T](
        self, function: Callable[[Any], T], items: Iterable[Any], limit: int = CLIENT_THREADS
    ) -> list[T]:
        return list(map(function, items))

    def count_threads(self) -> int:
        return 1

    def clear_caches(self) -> None:
        worker_cache.clear()


class ThreadExecutor(SerialExecutor):
    """Maps over this machine's cores without starting a cluster. The kernels release the GIL."""

    def map_ordered[T](
        self, function: Callable[[Any], T], items: Iterable[Any], isolated_task: object = None
    ) -> Iterator[T]:
        with ThreadPoolExecutor(thread_count := self.count_threads()) as pool:
            yield from pool.map(limit_threads()(function), items, buffersize=2 * thread_count)

    def count_threads(self) -> int:
        return min(CPU_COUNT, CLIENT_THREADS)


def map_archives_on_workers(
    executor: Executor, function: Callable[[Any], pa.Table], archives: Sequence[Any]
) -> list[pa.Table]:
    """Indexing a remote tar fetches most of it. Each task overlaps the requests of a few."""
    size = min(-(-len(archives) // executor.count_threads()), PARALLEL_ARCHIVES)
    batches = batched(archives, size, strict=False)
    return [*tables for tables in executor.map_ordered(partial(map_in_threads, function), batches)]
