"""The CPU time that the dashboard and Dask's profiler add to a local cluster of two workers.

python benchmarks/dashboard.py
"""

import asyncio
import re
import subprocess
import sys
import threading
import time
from urllib.request import urlopen

import psutil
from tornado.websocket import websocket_connect

from dfisher.execution import local_cluster
from dfisher.execution.cluster import Cluster
from dfisher.execution.dask_executor import DaskExecutor

VARIANTS = ["no bokeh", "dashboard", "dashboard, page open", "no bokeh, profiler on"]
TASK_COUNT, TASK_SECONDS = 100, 0.2


def read_cpu_seconds():
    """Return the CPU seconds of this process, which holds the scheduler, and of the workers."""
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def measure_variant(variant):
    """Print the CPU seconds of start-up, and of each second of tasks that only sleep."""
    if "no bokeh" in variant:
        sys.modules["bokeh"] = None
    if "profiler on" in variant:
        local_cluster._NO_PROFILING.clear()
    cpu_start = read_cpu_seconds()
    with local_cluster.start_local_client(2) as client:
        startup_seconds = read_cpu_seconds() - cpu_start
        if "page open" in variant:
            open_page(client.dashboard_link)
        executor = DaskExecutor(Cluster(client))
        list(executor.map_ordered(time.sleep, [TASK_SECONDS] * 4))
        cpu_start, wall_start = read_cpu_seconds(), time.perf_counter()
        list(executor.map_ordered(time.sleep, [TASK_SECONDS] * TASK_COUNT))
        core_fraction = (read_cpu_seconds() - cpu_start) / (time.perf_counter() - wall_start)
    print(f"| {variant} | {startup_seconds:.1f} s | {core_fraction:.1%} |", flush=True)


def open_page(url):
    """Subscribe to the page's updates as a browser does, and discard them."""
    token = re.search(r'"token":"([^"]+)"', urlopen(url).read().decode())[1]

    async def receive_updates():
        socket = await websocket_connect(f"ws{url[4:]}/ws", subprotocols=["bokeh", token])
        while await socket.read_message() is not None:
            pass

    threading.Thread(target=asyncio.run, args=[receive_updates()], daemon=True).start()


def main():
    for variant in VARIANTS:  # Each needs a process that has not imported bokeh yet.
        subprocess.run([sys.executable, __file__, variant], check=True)


if __name__ == "__main__":
    measure_variant(sys.argv[1]) if sys.argv[1:] else main()
