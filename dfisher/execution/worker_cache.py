"""Artifacts that a worker keeps in memory between tasks.

Training reads its chunks cyclically, so an LRU cache would evict the one needed next. Here the
first artifacts that fit stay, and the rest are read again. Dask neither sees nor spills them.
"""

import threading

from dfisher.execution.upstream import get_memory_limit, stop_if_cancelled
from dfisher.storage.artifacts import Arrays
from dfisher.storage.store import Store

MEMORY_FRACTION = 0.3
"""The fraction of a worker's memory limit that the cache may use."""

_artifacts: dict[tuple[Store, str], Arrays] = {}
_byte_count = 0
_lock = threading.Lock()


def read(store: Store, name: str) -> Arrays:
    """Return an artifact's arrays, which the caller must not modify."""
    global _byte_count
    stop_if_cancelled()
    if (arrays := _artifacts.get((store, name))) is not None:
        return arrays
    arrays = store.read(name)
    size = sum(array.nbytes for array in arrays.values())
    with _lock:
        fits = _byte_count + size <= MEMORY_FRACTION * get_memory_limit()
        if fits and (store, name) not in _artifacts:
            _artifacts[store, name] = arrays
            _byte_count += size
    return arrays


def clear() -> None:
    global _byte_count
    with _lock:
        _artifacts.clear()
        _byte_count = 0
