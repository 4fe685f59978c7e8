"""A cluster of local processes that listens on loopback only."""

import logging
import math
import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import dask.config
import dask.system
from distributed import Client, LocalCluster, Nanny, Worker, WorkerPlugin
lazy import torch

from dfisher.execution.fork_server import get_start_method
from dfisher.execution.garbage import reduce_garbage_collection
from dfisher.execution.process import ALLOCATOR, SharedContext, restore_environment
from dfisher.execution.upstream import hide_main_module

_ENVIRONMENT = "distributed.nanny.pre-spawn-environ"
_PROCESSES_PER_ACCELERATOR = 4  # Fewer cannot keep it busy: each has one interpreter lock.

# The profiler and the event loop's monitor would share each worker's core with its tasks.
_NO_PROFILING = {
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
}

_log = logging.getLogger(__name__)


@contextmanager
def start_local_client(workers: int | None, uses_accelerator: bool = False) -> Iterator[Client]:
    """Start ``workers`` processes of one thread each; by default, a thread for each core allowed.

    Each process loads its own copy of a network, so on an accelerator a few share all the cores.
    """
    accelerator_count = _count_accelerators() if uses_accelerator else 0
    process_count, thread_count = workers or dask.system.CPU_COUNT, 1
    if accelerator_count and not workers:
        process_count = min(process_count, _PROCESSES_PER_ACCELERATOR * accelerator_count)
        thread_count = math.ceil(dask.system.CPU_COUNT / process_count)
    has_dashboard = find_spec("bokeh") is not None
    with dask.config.set(_NO_PROFILING):
        cluster = LocalCluster(
            n_workers=process_count,
            threads_per_worker=thread_count,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",  # The scheduler serves HTTP even with no dashboard.
            scheduler_kwargs={"dashboard": has_dashboard},
            silence_logs=logging.CRITICAL,  # A task's failure is reported once, by the client.
            worker_class=_IsolatedNanny,
            plugins=[_ConfigureProcess(), _AssignGpu(accelerator_count)],
        )
    with _ignore_open_pages(), cluster, Client(cluster, set_as_default=False) as client:
        if has_dashboard:
            _log.info("Dashboard: %s", cluster.dashboard_link)
        yield client


@contextmanager
def _ignore_open_pages() -> Iterator[None]:
    """Drop the assertion that bokeh fails, and logs, if a page is open when its server stops."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return not (record.exc_info and record.exc_info[0] is AssertionError)

    (server_log := logging.getLogger("tornado.application")).addFilter(is_relevant)
    try:
        yield
    finally:
        server_log.removeFilter(is_relevant)


def _count_accelerators() -> int:
    """Count devices without initialising any. A missing PyTorch is reported by the first task."""
    return torch.accelerator.device_count() if find_spec("torch") else 0


class _IsolatedNanny(Nanny):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        with dask.config.set({_ENVIRONMENT: {**dask.config.get(_ENVIRONMENT), **ALLOCATOR}}):
            super().__init__(*arguments, **options)

    async def instantiate(self) -> Any:
        with _isolate_spawn:
            return await super().instantiate()


@SharedContext
@contextmanager
def _isolate_spawn() -> Iterator[None]:
    """Spawn a worker without running the user's script or changing this process's environment."""
    with (
        restore_environment({*dask.config.get(_ENVIRONMENT), *ALLOCATOR, "PYTHONHASHSEED"}),
        dask.config.set({"distributed.worker.multiprocessing-method": get_start_method()}),
        hide_main_module(),
    ):
        yield


@dataclass
class _AssignGpu(WorkerPlugin):
    """Assign the visible GPUs to workers round-robin, before any initialises CUDA."""

    gpu_count: int

    def setup(self, worker: Worker) -> None:
        if self.gpu_count > 1:
            visible = os.environ.get("CUDA_VISIBLE_DEVICES")
            gpus = visible.split(",") if visible else range(self.gpu_count)
            os.environ["CUDA_VISIBLE_DEVICES"] = str(gpus[int(worker.name) % self.gpu_count])


class _ConfigureProcess(WorkerPlugin):
    def setup(self, worker: Worker) -> None:
        # Ctrl-C and Jupyter's stop button signal every process. Only the client should handle it.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        reduce_garbage_collection()
        import_module("dfisher.features.extraction")  # Workers do this together, not in turn.
