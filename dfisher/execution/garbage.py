"""The garbage collector's settings, for the processes that dfisher owns."""

import atexit
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def reduce_garbage_collection() -> None:
    """Collect less often, and not at exit."""
    gc.set_threshold(50_000)  # At the usual threshold, a fifth of start-up is spent collecting.
    atexit.register(_skip_last_collection)


@contextmanager
def exempt_from_collection() -> Iterator[None]:
    """Never collect what the block creates: modules and the like last as long as the process."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _skip_last_collection() -> None:
    """It would visit every module for nothing. But Triton reports what survives it as leaks."""
    if "triton" in sys.modules:
        gc.unfreeze()
    else:
        gc.freeze()
