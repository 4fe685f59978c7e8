"""The executor that sends tasks to a Dask cluster, and the choice between executors."""

import asyncio
import logging
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed, wait
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import batched
from typing import Any, NamedTuple
from weakref import WeakSet

import pyarrow as pa
lazy from dask.bag import Bag
lazy from distributed import Client, Future, KilledWorker, futures_of
lazy from distributed.comm import CommClosedError

from dfisher.errors import DfisherError, WorkerCrashError
from dfisher.execution import worker_cache
from dfisher.execution.cluster import Cluster, SchedulerLostError
from dfisher.execution.executor import (
    CLIENT_THREADS,
    Executor,
    SerialExecutor,
    ThreadExecutor,
    map_archives_on_workers,
)
from dfisher.execution.preflight import WorkerRequirements, describe_build_mismatch
from dfisher.execution.process import limit_threads
from dfisher.execution.upstream import reschedule_orphaned_tasks
from dfisher.sources.archive_index import map_in_threads
from dfisher.sources.manifest import MIN_CHUNK_SIZE

_BAG_SIZE = 32  # chunks in one graph
_CRASH_RETRIES = 3
_POLL_SECONDS = 1
_MAX_THREADED_IMAGES = 1024  # up to here, starting a cluster costs more time than it saves

_log = logging.getLogger(__name__)


class DaskExecutor:
    """Sends tasks to a cluster, which is not started or contacted before the first task."""

    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self._futures: WeakSet[Future] = WeakSet()
        self._preferred_workers: set[str] = set()
        self._failure: BaseException | None = None
        """The error of one concurrent call, which ends the others until :meth:`cancel_all`."""

    def submit(
        self, function: Callable[..., Any], *arguments: Any, worker_index: int | None = None
    ) -> Any:
        addresses, task = sorted(self.cluster.poll_workers()), self._wrap_task(function)
        options: dict[str, Any] = {"key": f"{task.__name__}-{uuid.uuid4().hex}"}
        if worker_index is not None and addresses:
            self._preferred_workers.add(address := addresses[worker_index % len(addresses)])
            options |= {"workers": [address], "allow_other_workers": True}
        self._futures.add(future := self.cluster.client.submit(task, *arguments, **options))
        return future

    def gather(self, futures: Sequence[Future]) -> list[Any]:
        try:
            return self._wait_for_results(list(futures))
        except (CancelledError, CommClosedError) as error:
            raise SchedulerLostError from error
        except (KilledWorker, MemoryError) as error:
            raise WorkerCrashError(
                "Workers keep crashing, most likely for lack of memory: see their logs. Give each "
                "more, or use fewer at once. Finished work is stored, and the same command resumes."
            ) from error
        except Exception:
            # A new worker that fails its checks would explain the error better.
            self.cluster.poll_workers(force=True)
            raise

    def map_ordered[T](
        self,
        function: Callable[[Any], T],
        items: Iterable[Any],
        isolated_task: Callable[[Any], T] | None = None,
    ) -> Iterator[T]:
        pending: deque[tuple[Any, Future]] = deque()

        def pop_result() -> T:
            item, future = pending.popleft()
            for _ in range(_CRASH_RETRIES):
                # A worker crash fails all its tasks, so this item may be valid.
                with suppress(WorkerCrashError):
                    return self.gather([future])[0][0]
                _log.warning("Workers keep crashing on a chunk: retrying it in isolation")
                [future] = self._submit_bag(isolated_task or function, [item])
            return self.gather([future])[0][0]

        try:
            # A few small bags at a time keep the graph small, however many items there are.
            for batch in batched(items, _BAG_SIZE, strict=False):
                pending.extend(zip(batch, self._submit_bag(function, batch), strict=True))
                while len(pending) >= _BAG_SIZE + 2 * self.count_threads():
                    yield pop_result()
            while pending:
                yield pop_result()
        finally:
            self._cancel_futures([future for _, future in pending])

    def map_concurrently[T](
        self, function: Callable[[Any], T], items: Iterable[Any], limit: int = CLIENT_THREADS
    ) -> list[T]:
        with ThreadPoolExecutor(limit) as pool:
            try:
                calls = [pool.submit(function, item) for item in items]
                for call in as_completed(calls):
                    call.result()
            except BaseException as error:
                self._failure = self._failure or error
                pool.shutdown(cancel_futures=True)
                raise
        return [call.result() for call in calls]

    def count_threads(self) -> int:
        return max(sum(self.cluster.poll_workers().values()), 1)

    def clear_caches(self) -> None:
        if self.cluster.connected:
            self.cluster.client.run(worker_cache.clear, on_error="ignore")

    def cancel_all(self) -> None:
        """Cancel every task sent from here. A notebook's traceback would keep them alive."""
        self._failure = None
        with suppress(Exception):  # The cluster itself may have failed.
            self._cancel_futures(list(self._futures))
            self.clear_caches()

    def _submit_bag(self, function: Callable[[Any], Any], items: Sequence[Any]) -> list[Future]:
        """Map over a bag with one item in each partition."""
        name, client = f"chunks-{uuid.uuid4().hex}", self.cluster.client
        partitions: dict[Any, list[Any]] = {(name, i): [item] for i, item in enumerate(items)}
        bag = Bag(partitions, name, len(partitions)).map(self._wrap_task(function))
        futures = {f.key: f for f in futures_of(client.persist(bag, fifo_timeout="0 ms"))}
        self._futures.update(futures.values())
        return [futures[key] for key in bag.__dask_keys__()]

    def _wrap_task(self, function: Callable[..., Any]) -> _Task:
        return _Task(function, self.cluster.required_build)

    def _wait_for_results(self, futures: list[Future]) -> list[Any]:
        """Gather ``futures``, and monitor the cluster until their results are in this process."""
        client = self.cluster.client
        # Dask's own timeouts raise in a reference cycle, which would keep every future in the
        # callers' frames alive, and its result on a worker.
        results = asyncio.run_coroutine_threadsafe(
            client.gather(futures, asynchronous=True),
            client.loop.asyncio_loop,  # type: ignore[union-attr]
        )
        while not self._failure:
            workers = self.cluster.poll_workers()
            if wait([results], _POLL_SECONDS).done:
                return results.result()
            if workers and (departed := self._preferred_workers - workers.keys()):
                with suppress(OSError):  # The next poll reports the lost scheduler.
                    client.run_on_scheduler(reschedule_orphaned_tasks, departed)
        raise self._failure

    def _cancel_futures(self, futures: list[Future]) -> None:
        if futures and self.cluster.connected:
            with suppress(OSError, AttributeError):  # A lost scheduler has no tasks left.
                self.cluster.client.cancel(futures)


class ClusterOptions(NamedTuple):
    """The user's choice of cluster, if any."""

    client: "Client | None" = None  # noqa: UP037 (NamedTuple would evaluate it, importing Dask)
    scheduler: str | os.PathLike[str] | None = None
    workers: int | None = None

    def map_archives(
        self, function: Callable[[Any], pa.Table], archives: Sequence[Any]
    ) -> list[pa.Table]:
        """Index remote archives on an existing cluster's workers, or else in threads."""
        with closing(Cluster(*self)) as cluster:
            if any(cluster.find_existing()):
                return map_archives_on_workers(DaskExecutor(cluster), function, archives)
        return map_in_threads(function, archives)

    @contextmanager
    def open_executor(
        self, image_count: int, required: WorkerRequirements, uses_accelerator: bool = False
    ) -> Iterator[Executor]:
        """Yield an executor for ``image_count`` images: for a few, this process."""
        with closing(Cluster(*self, uses_accelerator)) as cluster:
            cluster.set_requirements(required)
            if self.workers == 1 or (image_count <= MIN_CHUNK_SIZE and not any(self)):
                yield SerialExecutor()
            elif any(self) or image_count > _MAX_THREADED_IMAGES:
                yield DaskExecutor(cluster)
            else:
                yield ThreadExecutor()


@dataclass(frozen=True)
class _Task:
    """The callable that a worker receives."""

    function: Callable[..., Any] = field(repr=False)  # Workers log this; it may hold secrets.
    required_build: str | None

    @property
    def __name__(self) -> str:
        """The task's name in the dashboard."""
        function = getattr(self.function, "func", self.function)
        return getattr(function, "__name__", type(function).__name__).strip("_").lower()

    def __call__(self, *arguments: Any) -> Any:
        # A worker that has just joined receives tasks before the client has checked it.
        if self.required_build and (mismatch := describe_build_mismatch(self.required_build)):
            raise DfisherError(f"A worker {mismatch}.")
        with limit_threads():
            return self.function(*arguments)
