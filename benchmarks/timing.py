"""Timing helpers shared by the benchmarks."""

import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import psutil
from threadpoolctl import threadpool_info, threadpool_limits

import dfisher

CHECKOUT = Path(__file__).parents[1]


class Usage(NamedTuple):
    """A command's seconds, and the peak memory of all its processes and of any one."""

    wall: float
    cpu: float
    memory: int
    largest: int


@contextmanager
def use_one_thread():
    """Limit BLAS, OpenMP and OpenCV to one thread, and print the BLAS kernels in use."""
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        kernels = {pool.get("architecture") for pool in threadpool_info()} - {None}
        print(f"CPU time on one thread; BLAS kernels: {', '.join(sorted(kernels))}", flush=True)
        yield


def time_call(function, *arguments, **options):
    """Return the result of a call, and its CPU seconds."""
    start = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - start


def print_ratio(task, peer, peer_seconds, our_seconds, unit="s"):
    """Print one row of a Markdown table. Times are given in seconds."""
    scale = {"s": 1, "ms": 1000}[unit]
    times = " | ".join(f"{seconds * scale:.3g} {unit}" for seconds in (peer_seconds, our_seconds))
    print(f"| {task} | {peer} | {times} | {peer_seconds / our_seconds:.1f}× |", flush=True)


def measure_command(*arguments, checkout=CHECKOUT):
    """Run the dfisher command of ``checkout``, and measure it."""
    start, cpu, total_memory, largest_memory = time.perf_counter(), {}, 0, 0
    command = [sys.executable, "-P", "-m", "dfisher", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT, env=environment)
        while process.poll() is None:
            with suppress(psutil.Error):
                processes = [process, *process.children(recursive=True)]
                sizes = [each.memory_info().rss for each in processes]
                total_memory, largest_memory = (
                    max(total_memory, sum(sizes)),
                    max(largest_memory, *sizes),
                )
                cpu |= {each.pid: sum(each.cpu_times()[:2]) for each in processes}
            with suppress(psutil.TimeoutExpired):
                process.wait(min(0.02 + (time.perf_counter() - start) / 20, 0.5))
        seconds = time.perf_counter() - start
        log.seek(0)
        printed = log.read()
    if process.returncode or "Warning" in printed:
        sys.exit(f"{printed}\ndfisher warned, or ended with status {process.returncode}")
    return Usage(seconds, sum(cpu.values()), total_memory, largest_memory)


def read_stage_seconds(run):
    """Return the wall time of each stage, as the run recorded it."""
    stages = dfisher.inspect(run).stages
    return Counter({stage.label: stage.seconds for stage in stages})
