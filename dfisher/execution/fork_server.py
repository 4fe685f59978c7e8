"""A process that imports the workers' modules once, while the command still imports its own.

Local workers are then forked from it, so they start at once and share those modules' memory.
"""

import os
import signal
import sys
from multiprocessing import forkserver

from dfisher.execution.process import WORKER_ENVIRONMENT, restore_environment

_PRELOADED_MODULES = ["dfisher.execution.local_cluster", "dfisher.api.runs"]

_start_method = "spawn"


def start_fork_server() -> None:
    """Start the server, unless that is unsafe or too late to save time.

    multiprocessing has only one for each process, so call this only in a process of dfisher's own.
    """
    global _start_method
    if sys.platform != "linux" or "distributed" in sys.modules:
        return
    forkserver.set_forkserver_preload(_PRELOADED_MODULES)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server inherits this.
    try:
        with restore_environment(WORKER_ENVIRONMENT):
            os.environ.update({name: str(value) for name, value in WORKER_ENVIRONMENT.items()})
            forkserver.ensure_running()
    finally:
        signal.signal(signal.SIGINT, handler)
    _start_method = "forkserver"


def get_start_method() -> str:
    """Return the method of multiprocessing that local workers should start by."""
    return _start_method
