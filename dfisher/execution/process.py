"""Process-wide settings that dfisher changes while a task runs, and then restores."""

import ctypes
import functools
import os
import platform
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

lazy import cv2
lazy import threadpoolctl

# Dask's own default has the allocator map fresh pages for every array above 128 KB, and an image
# passes through dozens of those.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": 2**28, "MALLOC_MMAP_THRESHOLD_": 2**25}

WORKER_ENVIRONMENT = ALLOCATOR | {f"{name}_NUM_THREADS": 1 for name in ("OMP", "MKL", "OPENBLAS")}
"""The variables that a local worker's libraries read as they load."""

_MALLOPT_CODES = {"MALLOC_TRIM_THRESHOLD_": -1, "MALLOC_MMAP_THRESHOLD_": -3}
_GLIBC_DEFAULT = 2**17


class SharedContext:
    """A reference-counted context: the first user enters it, and the last one exits it."""

    def __init__(self, context: Callable[[], AbstractContextManager[None]]) -> None:
        self._context, self._stack = context, ExitStack()
        self._user_count, self._lock = 0, threading.Lock()

    def __enter__(self) -> None:
        with self._lock:
            if not self._user_count:
                self._stack.enter_context(self._context())
            self._user_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._user_count -= 1
            if not self._user_count:
                self._stack.close()


@contextmanager
def restore_environment(names: Iterable[str]) -> Iterator[None]:
    """Undo any change that the block makes to the environment variables ``names``."""
    previous = {name: os.environ.get(name) for name in names}
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def limit_threads() -> Iterator[None]:
    """Keep a task to the one core that Dask gave it. Dask itself limits BLAS at most."""
    # The limits of OpenMP and MKL belong to the calling thread; the others, to the process.
    with _apply_task_settings, _find_thread_pools(len(sys.modules)).limit(limits=1):
        yield


@SharedContext
@contextmanager
def _apply_task_settings() -> Iterator[None]:
    threads = cv2.getNumThreads()
    cv2.setNumThreads(1)
    pools = _find_thread_pools(len(sys.modules)).select(
        internal_api=["openblas", "blis", "flexiblas"]
    )
    limits = pools.limit(limits=1)  # no `with`, since another thread may be the one to leave
    try:
        with _raise_allocator_thresholds():
            yield
    finally:
        cv2.setNumThreads(threads)
        limits.restore_original_limits()
        # threadpoolctl lets no other thread change OpenBLAS until this one has left a block.
        with pools.limit():
            pass


@functools.lru_cache(1)
def _find_thread_pools(module_count: int) -> threadpoolctl.ThreadpoolController:
    """The search takes milliseconds, so ``module_count`` repeats it only after an import."""
    return threadpoolctl.ThreadpoolController()


@contextmanager
def _raise_allocator_thresholds() -> Iterator[None]:
    # Unless the environment has fixed its thresholds, glibc adapts them by itself.
    if not (os.environ.get("MALLOC_TRIM_THRESHOLD_", "").isdigit() and _has_glibc()):
        yield
        return
    mallopt = ctypes.CDLL(None).mallopt
    for name, code in _MALLOPT_CODES.items():
        mallopt(code, ALLOCATOR[name])
    try:
        yield
    finally:
        for name, code in _MALLOPT_CODES.items():
            before = os.environ.get(name, "")
            mallopt(code, int(before) if before.isdigit() else _GLIBC_DEFAULT)


@functools.cache
def _has_glibc() -> bool:
    return platform.libc_ver()[0] == "glibc"
