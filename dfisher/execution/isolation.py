"""Finding the images that crash the process that reads them.

Dask can tell only that some task keeps failing. So that task's images are tried one at a time in a
child process, which may crash without harm.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

lazy import cloudpickle
lazy import psutil

from dfisher.errors import DfisherError
from dfisher.execution.upstream import get_memory_limit

_CHILD_PROGRAM = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    "from dfisher.execution.isolation import _process_images; _process_images()"
)
_MEMORY_FRACTION = 0.7  # of the worker's limit, which must also hold the rest of the chunk
_MAX_CRASHES = 4


class _ChildOutcome(NamedTuple):
    completed_count: int
    """How many images the child processed."""
    crash_reason: str | None


def find_crashing_images(read_image: Callable[[int], object], image_count: int) -> dict[int, str]:
    """Return the reason for each image on which ``read_image`` crashes twice in a row."""
    reasons: dict[int, str] = {}
    start, suspect = 0, None
    while start < image_count:
        completed_count, crash_reason = _run_child(read_image, range(start, image_count))
        if crash_reason is None:
            break
        start += completed_count
        # A first crash may be caused by the machine or by an earlier image.
        if start != suspect:
            suspect = start
            continue
        reasons[start] = f"crashes the worker that reads it ({crash_reason})"
        start += 1
        if len(reasons) > max(_MAX_CRASHES, start // 4):
            raise DfisherError(
                f"{len(reasons)} of {start} images each crashed the process that read them "
                f"({crash_reason}), so the images are not the cause. Check the workers' memory and "
                "libraries, and any descriptor of your own."
            )
    return reasons


def _run_child(read_image: Callable[[int], object], images: range) -> _ChildOutcome:
    request = pickle.dumps(sys.path) + cloudpickle.dumps((read_image, images))
    limit, crash_reason = int(_MEMORY_FRACTION * get_memory_limit()), None
    command = [sys.executable, "-c", _CHILD_PROGRAM]
    with (
        tempfile.TemporaryFile() as progress_file,
        psutil.Popen(
            command, stdin=subprocess.PIPE, stdout=progress_file, stderr=subprocess.DEVNULL
        ) as child,
    ):
        with suppress(BrokenPipeError), child.stdin as pipe:
            pipe.write(request)
        while (status := child.poll()) is None:
            with suppress(psutil.Error):
                if child.memory_info().rss > limit:
                    crash_reason = f"it needs over {limit >> 20} MiB of memory"
                    child.kill()
            time.sleep(0.02)
        byte_count = os.fstat(progress_file.fileno()).st_size
    # The first byte says that the child is ready. Without it, no image was read.
    if status == 0 or not 0 < byte_count <= len(images):
        return _ChildOutcome(0, None)
    cause = f"signal {-status}" if status < 0 else f"exit status {status}"
    return _ChildOutcome(byte_count - 1, crash_reason or cause)


def _process_images() -> None:
    """Run in the child: write one byte when ready, and one after each image."""
    progress_file = os.dup(1)
    os.dup2(2, 1)  # so that nothing printed is counted
    read_image, images = pickle.load(sys.stdin.buffer)
    os.write(progress_file, b".")
    for image in images:
        try:
            read_image(image)
        except MemoryError:
            raise
        except Exception:  # Not a crash: the worker will raise the same error, and report it.
            return
        os.write(progress_file, b".")
