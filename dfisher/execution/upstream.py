"""Every use of an undocumented part of Dask, Arrow or multiprocessing, each with its reason."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec

import pyarrow as pa
lazy import psutil
lazy from distributed import Scheduler, Worker


def stop_if_cancelled() -> None:
    """End the current task if it was cancelled.

    Dask cannot interrupt a thread, and has no public way for a task to read its own state.
    """
    if distributed := sys.modules.get("distributed"):
        key = getattr(distributed.worker.thread_state, "key", None)
        task = key and distributed.get_worker().state.tasks.get(key)
        if task and task.state == "cancelled":
            raise distributed.Reschedule  # harmless if the task is requested again


def get_memory_limit(dask_worker: Worker | None = None) -> int:
    """Return the bytes that this worker may use or, outside a cluster, half of the machine's.

    Dask exposes a worker's limit to the client, but not to its tasks. ``Client.run`` passes
    ``dask_worker``, because ``get_worker`` works only in a task.
    """
    with suppress(KeyError, ValueError):
        worker = dask_worker or sys.modules["distributed"].get_worker()
        if limit := worker.memory_manager.memory_limit:
            return limit
    return psutil.virtual_memory().total // 2


def reschedule_orphaned_tasks(departed: set[str], dask_scheduler: Scheduler) -> None:
    """Schedule the tasks that preferred one of the ``departed`` workers.

    If a cluster briefly has no workers, Dask ignores ``allow_other_workers`` from then on, and
    keeps such a task waiting for its original address.
    """
    keys = [
        task.key
        for task in dask_scheduler.unrunnable
        if task.loose_restrictions and departed & (task.worker_restrictions or set())
    ]
    dask_scheduler.transitions(dict.fromkeys(keys, "processing"), "dfisher-orphaned-tasks")


def defer_pandas_import() -> None:
    """Keep Arrow from importing pandas, which takes longer than scoring an image.

    Arrow tries that import at its first conversion, only to recognise pandas objects. After a
    failure it tries again only where pandas is required, so a process that will pass it a Series
    must not call this.
    """
    sys.meta_path.insert(0, blocker := _PandasBlocker())
    try:
        pa.array([0])
    finally:
        sys.meta_path.remove(blocker)


class _PandasBlocker(MetaPathFinder):
    def find_spec(self, name: str, *_: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name)


@contextmanager
def hide_main_module() -> Iterator[None]:
    """Keep a spawned worker from running the user's script, which then needs no main guard.

    multiprocessing imports the main module again in the child, unless its spec has this name.
    """
    main = sys.modules["__main__"]
    spec, main.__spec__ = getattr(main, "__spec__", None), ModuleSpec("__main__", None)
    try:
        yield
    finally:
        main.__spec__ = spec
