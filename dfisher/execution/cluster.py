"""Finding or starting the Dask cluster that a run's tasks go to, and monitoring it."""

import json
import logging
import os
import sys
import threading
import time
from contextlib import ExitStack, suppress
from importlib import import_module

lazy import dask.config
lazy from dask.utils import parse_timedelta
lazy from distributed import Client

from dfisher.errors import DfisherError
from dfisher.execution.preflight import (
    WorkerRequirements,
    check_scheduler,
    check_workers,
    get_build,
)
lazy from dfisher.execution import tls
lazy from dfisher.execution.local_cluster import start_local_client

_POLL_SECONDS = 1.0
_GRACE_SECONDS = 5.0  # A worker that is being restarted is back sooner than this.
_WARNING_SECONDS = 60.0

_log = logging.getLogger(__name__)


class SchedulerLostError(DfisherError):
    """The scheduler stopped, or cancelled the run's tasks."""

    def __str__(self) -> str:
        return (
            "The Dask scheduler has stopped, or has cancelled the run's tasks. Finished work is "
            "stored: start the cluster again, and run the same command to resume."
        )


class Cluster:
    """A cluster, which is not started or contacted until its ``client`` is asked for.

    It is the first there is of: ``client``; ``scheduler``, an address or a scheduler file;
    ``workers`` local processes; the scheduler in Dask's configuration; this process's default
    client; local processes that use every core.
    """

    def __init__(
        self,
        client: Client | None = None,
        scheduler: str | os.PathLike[str] | None = None,
        workers: int | None = None,
        uses_accelerator: bool = False,
    ) -> None:
        if sum(each is not None for each in (client, scheduler, workers)) > 1:
            raise DfisherError("Give only one of client, scheduler and workers.")
        if workers is not None and workers < 1:
            raise DfisherError(f"workers must be at least 1, got {workers}.")
        self._user_client, self._scheduler, self._worker_count = client, scheduler, workers
        self._uses_accelerator = uses_accelerator
        self._client: Client | None = None
        self._connecting = threading.Lock()
        self._resources, self._requirements = ExitStack(), WorkerRequirements()
        self._checked_workers: set[str] = set()
        self._threads: dict[str, int] = {}
        self._polled_at = self._had_workers_at = self._warned_at = -float("inf")
        self.is_local = False
        """Whether it was started here, and so has the same code and storage."""

    @property
    def connected(self) -> bool:
        return self._client is not None

    @property
    def client(self) -> Client:
        with self._connecting:
            if self._client is None:
                client = self._connect()
                if client.scheduler and client.scheduler.address.startswith("tls:"):
                    tls.dask_setup()
                if not self.is_local:
                    check_scheduler(client)
                self._client, self._had_workers_at = client, time.monotonic()
            return self._client

    @property
    def required_build(self) -> str | None:
        """The build that tasks must check for, if a worker could have another."""
        return None if self.is_local else get_build()

    def set_requirements(self, requirements: WorkerRequirements) -> None:
        """Check every worker against ``requirements``, before the next task or as it joins."""
        if requirements != self._requirements:
            self._requirements, self._checked_workers, self._polled_at = (
                requirements,
                set(),
                -float("inf"),
            )

    def poll_workers(self, *, force: bool = False) -> dict[str, int]:
        """Return each worker's thread count. Check new workers, and warn if there are none."""
        if force or time.monotonic() - self._polled_at > _POLL_SECONDS:
            client = self.client
            if client.status != "running" or client.scheduler is None:
                raise SchedulerLostError
            try:
                self._threads = client.nthreads()
                if not self.is_local and (
                    new := sorted(self._threads.keys() - self._checked_workers)
                ):
                    check_workers(client, new, self._requirements)
                    self._checked_workers.update(new)
            except OSError as error:
                raise SchedulerLostError from error
            self._warn_if_empty()
            self._polled_at = time.monotonic()
        return self._threads

    def close(self) -> None:
        """Disconnect, and stop the cluster if it was started here. A given client stays open."""
        self._client, self._polled_at, self.is_local = None, -float("inf"), False
        self._resources.close()

    def _warn_if_empty(self) -> None:
        # Tasks are sent all the same: they are what makes an adaptive cluster ask for workers.
        now = time.monotonic()
        if self._threads:
            self._had_workers_at = now
        elif (
            now - self._had_workers_at > _GRACE_SECONDS and now - self._warned_at > _WARNING_SECONDS
        ):
            self._warned_at = now
            _log.warning(
                "Waiting for workers: the cluster has had none for %.0f s",
                now - self._had_workers_at,
            )

    def find_existing(self) -> tuple[Client | None, str | os.PathLike[str] | None]:
        """Return the client or the scheduler to use. With neither, a local cluster is started."""
        client, scheduler = self._user_client, self._scheduler
        if not (client or scheduler or self._worker_count):
            configured = (dask.config.get(f"scheduler-{key}", None) for key in ("address", "file"))
            scheduler = next(filter(None, configured), None)
            client = None if scheduler else _get_default_client()
        return client, scheduler

    def _connect(self) -> Client:
        client, scheduler = self.find_existing()
        if client:
            if client.asynchronous or client.status != "running":
                raise DfisherError("The Dask client is closed or asynchronous. Give another.")
            return client
        if scheduler:
            return self._resources.enter_context(_connect_to_scheduler(os.fspath(scheduler)))

        self.is_local = True
        return self._resources.enter_context(
            start_local_client(self._worker_count, self._uses_accelerator)
        )


def _get_default_client() -> Client | None:
    with suppress(KeyError, ValueError):
        return sys.modules["distributed"].default_client()
    return None


def _connect_to_scheduler(scheduler: str) -> Client:
    is_file = os.path.isfile(scheduler) or scheduler.endswith(".json") or ":" not in scheduler
    address = _read_address(scheduler) if is_file else scheduler
    try:
        return Client(address, set_as_default=False)
    except (OSError, RuntimeError, ValueError) as error:
        raise DfisherError(
            f"Cannot reach a Dask scheduler at {address} ({error}). Check that it is running, and "
            "give its address as tcp://HOST:PORT."
        ) from None


def _read_address(file: str) -> str:
    """A scheduler that was started a moment ago may not have written its file yet."""
    import_module("distributed")  # Its import registers the configuration key below.
    timeout = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
    for attempt in range(int(timeout) + 1):
        with suppress(OSError, ValueError, KeyError, TypeError), open(file) as content:
            return json.load(content)["address"]
        if not attempt:
            _log.warning("Waiting up to %g s for a scheduler to write %s", timeout, file)
        time.sleep(1)
    raise DfisherError(
        f"{file} is not a Dask scheduler file. Start `dask scheduler --scheduler-file {file}`, or "
        "give an address as tcp://HOST:PORT."
    )
