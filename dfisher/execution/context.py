"""What every stage receives, and how it names, caches and records its work."""

import json
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np

from dfisher.config.settings import Settings
from dfisher.execution.executor import Executor
from dfisher.execution.progress import ProgressCallback, ignore_progress
from dfisher.storage.artifacts import FORMAT, Arrays
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.records import ACTIVE_STAGE
from dfisher.storage.store import Store

_KEY_VERSION = 1  # Changing it would discard all stored work.
_MAX_OVERLAPPED_IMAGES = 1024


@dataclass(frozen=True, eq=False)
class CacheKey:
    """Everything that a result depends on. Other inputs give another directory."""

    kind: str
    inputs: Mapping[str, Any]
    """JSON values: settings, and the fingerprints of what is read."""

    @cached_property
    def directory(self) -> str:
        return f"{self.kind}/{compute_fingerprint(_KEY_VERSION, self.inputs)}"


class StageTimer:
    """Runs at 1/n of wall time while n stages overlap, so that their durations add up."""

    def __init__(self) -> None:
        self._lock, self._stage_count, self._elapsed, self._read_at = threading.Lock(), 0, 0.0, 0.0

    def read(self, change: int) -> float:
        """Return the time, as a stage begins (``change`` is +1) or ends (−1)."""
        with self._lock:
            now = time.perf_counter()
            self._elapsed += (now - self._read_at) / self._stage_count if self._stage_count else 0
            self._stage_count, self._read_at = self._stage_count + change, now
            return self._elapsed


@dataclass
class Context:
    """A run, as its stages see it."""

    store: Store
    settings: Settings
    executor: Executor
    progress: ProgressCallback = ignore_progress
    records: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The stage record of each directory that the results depend on."""
    timer: StageTimer = field(default_factory=StageTimer)
    scratch_directory: str | None = None
    _locks: defaultdict[str, threading.RLock] = field(
        default_factory=lambda: defaultdict(threading.RLock)
    )

    @property
    def models(self) -> Store:
        """The part of the run that prediction needs."""
        return self.store / (self.scratch_directory or "model")

    def run_stage(
        self,
        label: str,
        keys: Sequence[CacheKey],
        compute: Callable[[list[str]], object],
        *,
        artifacts: Iterable[str] | None = None,
        store: Store | None = None,
    ) -> dict[str, dict[str, Any]]:
        """Call ``compute`` with the missing ``artifacts``, if any, and then record the stage.

        Artifacts are in ``store``, by default the run's, below the directories of ``keys``. By
        default each directory is one artifact. Returns the metadata of those that were
        complete already. Concurrent calls with a common key run in turn.
        """
        with ExitStack() as stack:
            for directory in () if self.scratch_directory else sorted(k.directory for k in keys):
                stack.enter_context(self._locks[directory])
            return self._compute_missing(label, keys, compute, artifacts, store or self.store)

    def _compute_missing(
        self,
        label: str,
        keys: Sequence[CacheKey],
        compute: Callable[[list[str]], object],
        artifacts: Iterable[str] | None,
        store: Store,
    ) -> dict[str, dict[str, Any]]:
        found = {key.directory: store.list_complete(key.directory) for key in keys}
        complete = {name.rstrip("/"): each[name] for each in found.values() for name in each}
        seconds = None
        expected = [key.directory for key in keys] if artifacts is None else artifacts
        missing = [name for name in dict.fromkeys(expected) if name not in complete]
        if missing and self.scratch_directory:
            compute(missing)
        elif missing:
            self.store.write_file(ACTIVE_STAGE, label.encode())
            start = self.timer.read(+1)
            try:
                compute(missing)
            finally:
                seconds = (self.timer.read(-1) - start) / len(keys)
        for key in () if self.scratch_directory else keys:
            self._record_stage(label, key, seconds, is_new=not found[key.directory])
        return complete

    def cache_arrays(
        self, label: str, key: CacheKey, compute: Callable[[], Arrays], **metadata: Any
    ) -> Arrays:
        """Run a stage whose result is one artifact, and read that."""
        self.run_stage(
            label, [key], lambda _: self.store.write(key.directory, compute(), **metadata)
        )
        return self.store.read(key.directory)

    def cache_files(
        self, label: str, key: CacheKey, compute: Callable[[], list[bytes]]
    ) -> list[bytes]:
        """Run a stage whose result is the contents of some small files."""

        def pack_files() -> Arrays:
            files = compute()
            offsets = np.cumsum([0, *map(len, files)])
            return {"bytes": np.frombuffer(b"".join(files), np.uint8), "offsets": offsets}

        arrays = self.cache_arrays(label, key, pack_files)
        return [arrays["bytes"][slice(*span)].tobytes() for span in pairwise(arrays["offsets"])]

    def cache_json(self, label: str, key: CacheKey, compute: Callable[[], Any]) -> Any:
        """Run a stage whose result is a JSON value."""
        arrays = self.cache_arrays(
            label, key, lambda: {"json": np.frombuffer(json.dumps(compute()).encode(), np.uint8)}
        )
        return json.loads(arrays["json"].tobytes())

    def map_tasks[T](self, label: str, task: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """Run ``task`` on the workers for each item, with progress. Then clear their caches."""
        results: list[T] = []
        for result in self.executor.map_ordered(task, items):
            results.append(result)
            self.progress(label, len(results), len(items))
        if not self.scratch_directory:  # Other temporary fits may be using the caches.
            self.executor.clear_caches()
        return results

    def map_stages[T](
        self, function: Callable[[Any], T], items: Iterable[Any], max_image_count: int
    ) -> list[T]:
        """Call ``function``, which runs stages on up to ``max_image_count`` images, for each item.

        Small stages overlap, since alone each would leave threads idle.
        """
        if max_image_count <= _MAX_OVERLAPPED_IMAGES:
            return self.executor.map_concurrently(function, items)
        return list(map(function, items))

    @contextmanager
    def open_scratch(self, key: CacheKey) -> Iterator[Self]:
        """Yield a context for the temporary models behind the result that ``key`` names.

        Its stages are not recorded. Its models are deleted on success, and otherwise kept, so
        that the next command resumes.
        """
        directory = f"scratch/{key.directory}"
        yield replace(self, scratch_directory=directory)
        self.store.remove(directory)

    def _record_stage(self, label: str, key: CacheKey, seconds: float | None, is_new: bool) -> None:
        name = f"stages/{key.directory.replace('/', '-')}.json"
        record = None if is_new else self.records.get(key.directory) or self.store.read_json(name)
        if seconds is not None or record is None:
            record = {
                "format": FORMAT,
                "stage": label,
                "folder": key.directory,
                "inputs": key.inputs,
                "seconds": round((seconds or 0) + (record["seconds"] if record else 0), 3),
            }
            self.store.write_json(name, record)
        self.records[key.directory] = record
