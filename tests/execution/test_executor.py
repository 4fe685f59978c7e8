import gc
import os
import signal
import threading
import time
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import threadpoolctl
from distributed import Client
from servers import wait_until

from dfisher.errors import DfisherError
from dfisher.execution import context, dask_executor, isolation
from dfisher.execution.cluster import Cluster
from dfisher.execution.context import StageTimer
from dfisher.execution.dask_executor import DaskExecutor
from dfisher.execution.process import limit_threads
from dfisher.execution.upstream import stop_if_cancelled


def get_thread_counts():
    return [cv2.getNumThreads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())]


def test_thread_limit_holds_until_the_last_overlapping_task_exits(request):
    second_entered, first_exited, observed_counts = threading.Event(), threading.Event(), []

    def run_second_task():
        with limit_threads():
            second_entered.set()
            first_exited.wait()
            observed_counts.extend(get_thread_counts())

    request.addfinalizer(threadpoolctl.threadpool_limits(2).restore_original_limits)
    before = get_thread_counts()
    with limit_threads():
        (thread := threading.Thread(target=run_second_task)).start()
        second_entered.wait()
    first_exited.set()
    thread.join()
    assert set(observed_counts) == {1}
    assert get_thread_counts() == before
    with threadpoolctl.threadpool_limits(1):  # A user's own limit still applies.
        assert set(get_thread_counts()[1:]) == {1}


def test_cancel_all_stops_a_running_task(tmp_path):
    def run_until_cancelled():
        (tmp_path / "running").touch()
        try:
            for _ in range(6000):
                stop_if_cancelled()
                time.sleep(0.01)
        except BaseException:
            (tmp_path / "stopped").touch()
            raise

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **loopback) as client:
        executor = DaskExecutor(Cluster())
        future = executor.submit(run_until_cancelled)
        assert future.client is client  # the default one
        wait_until((tmp_path / "running").exists)
        executor.cancel_all()
        wait_until((tmp_path / "stopped").exists, 30)


def test_results_are_released_after_a_wait_longer_than_the_poll_interval(
    client, monkeypatch, request
):
    def run_stage():
        futures = [executor.submit(bytes, 1000), executor.submit(time.sleep, 0.2)]
        executor.gather(futures)

    monkeypatch.setattr(dask_executor, "_POLL_SECONDS", 0.01)
    executor = DaskExecutor(Cluster(client))
    request.addfinalizer(gc.enable)
    gc.disable()  # Release must not depend on the cycle collector, which runs rarely.
    run_stage()
    wait_until(lambda: not client.cluster.scheduler.tasks, 10)


def test_cluster_options_are_mutually_exclusive():
    with pytest.raises(DfisherError, match="only one"):
        Cluster(scheduler="scheduler.json", workers=2)


@pytest.mark.slow
def test_find_crashing_images_ignores_transient_crash(tmp_path, monkeypatch):
    def read_image(image):
        is_transient_crash = image == 0 and not (tmp_path / "crashed").exists()
        (tmp_path / "crashed").touch()
        if is_transient_crash or image == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        if image == 3:
            allocation = np.ones(2**29, np.uint8)
            time.sleep(60 * allocation[0])

    monkeypatch.setattr(isolation, "get_memory_limit", lambda: 2**29)
    crash_reasons = isolation.find_crashing_images(read_image, 5)
    assert crash_reasons.keys() == {2, 3}
    assert "signal 9" in crash_reasons[2]
    assert "MiB of memory" in crash_reasons[3]


def test_find_crashing_images_raises_if_every_image_crashes(monkeypatch):
    monkeypatch.setattr(isolation, "_run_child", lambda *_: (0, "signal 4"))
    with pytest.raises(DfisherError, match="images are not the cause"):
        isolation.find_crashing_images(print, 100)


def test_failed_stage_cancels_concurrent_stages_but_not_later_ones(tmp_path):
    def run_until_cancelled():
        (tmp_path / "running").touch()
        for _ in range(6000):
            stop_if_cancelled()
            time.sleep(0.01)
        (tmp_path / "finished").touch()

    def run_stage(fails):
        if fails:
            wait_until((tmp_path / "running").exists)
            raise DfisherError("the cause")
        return list(executor.map_ordered(lambda _: run_until_cancelled(), [0]))

    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with Client(processes=False, n_workers=1, **loopback) as client:
        executor = DaskExecutor(Cluster(client))
        with pytest.raises(DfisherError, match="the cause"):
            executor.map_concurrently(run_stage, [False, True])
        executor.cancel_all()
        assert executor.map_concurrently(
            lambda n: [*executor.map_ordered(abs, [n, -1])], [-3, 2]
        ) == [
            [3, 1],
            [2, 1],
        ]
    assert not (tmp_path / "finished").exists()


def test_overlapping_stages_share_the_wall_time(monkeypatch):
    timer, wall_times = StageTimer(), iter([10, 12, 18, 19])
    monkeypatch.setattr(context, "time", SimpleNamespace(perf_counter=lambda: next(wall_times)))
    first, second, first_end, second_end = map(timer.read, (+1, +1, -1, -1))
    assert (first_end - first, second_end - second) == (2 + 3, 3 + 1)
