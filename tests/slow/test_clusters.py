"""User-provided clusters, and the local cluster that dfisher starts."""

import io
import logging
import os
import re
import shutil
import signal
import sys
from pathlib import Path
from urllib.request import urlopen

import dask.config
import psutil
import pytest
import tiny
from servers import find_free_port, wait_until

import dfisher
from dfisher.errors import DfisherError
from dfisher.execution.local_cluster import start_local_client
from dfisher.execution.preflight import WorkerRequirements, check_workers
from dfisher.storage.store import Store

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("workers", [2, 4])
def test_results_are_independent_of_worker_count(corpus, expected_outcome, tmp_path, workers):
    current_process = psutil.Process()
    before = dict(os.environ), sys.modules["__main__"].__spec__
    existing_children = set(current_process.children())
    with dfisher.Run(tmp_path, **tiny.build_run_arguments(corpus), workers=workers) as run:
        run.evaluate()
        sockets = [
            s
            for p in {current_process, *current_process.children()} - existing_children
            for s in p.net_connections()
        ]
    assert {s.laddr.ip for s in sockets if s.status == "LISTEN"} == {"127.0.0.1"}
    assert (dict(os.environ), sys.modules["__main__"].__spec__) == before
    actual = tiny.read_outcome(corpus, tmp_path)
    tiny.assert_same_outcome(actual, expected_outcome)
    assert actual[1] == expected_outcome[1]


def read_worker_profiling(dask_worker):
    return "profile" in dask_worker.periodic_callbacks


@pytest.fixture
def log(caplog, monkeypatch):
    """dfisher's messages. A local cluster silences `caplog`, whose handler Dask's logger shares."""
    caplog.set_level(logging.INFO, "dfisher")
    handler = logging.StreamHandler(io.StringIO())
    monkeypatch.setattr(logging.getLogger("dfisher"), "handlers", [handler])
    return handler.stream


def test_local_dashboard_is_served_on_loopback_without_profiling(log):
    pytest.importorskip("bokeh")
    with start_local_client(1) as client:
        [url] = re.findall(r"Dashboard: (http://127\.0\.0\.1:\d+/status)", log.getvalue())
        with urlopen(url) as page:
            assert b"Bokeh.embed" in page.read()
        assert client.cluster.scheduler.http_server.address == "127.0.0.1"
        assert list(client.run(read_worker_profiling).values()) == [False]


def test_local_cluster_without_bokeh_logs_no_dashboard(log, monkeypatch):
    monkeypatch.setitem(sys.modules, "bokeh", None)
    with start_local_client(1) as client:
        assert client.submit(abs, -1).result() == 1
    assert "Dashboard" not in log.getvalue()


SCRIPT = """
from dataclasses import dataclass
import dfisher, sys, tiny

@dataclass(frozen=True)
class CustomDescriptor:
    def describe(self, images):
        return dfisher.Sift().describe(images)

print("the script runs")
channels = {"channels.sift": False, "channels.custom": CustomDescriptor()}
arguments = tiny.build_run_arguments(sys.argv[1], **channels)
with dfisher.Run("run", **arguments, workers=1) as run:
    print(len(run.model.predict(sys.argv[1] + "/test", workers=2)), "predictions")
"""


def test_script_needs_no_main_guard_and_may_define_a_descriptor(processes, corpus, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    script = processes.start_python(tmp_path / "script.py", corpus)
    assert script.wait(300) == 0, script.read_log()
    assert script.read_log().count("the script runs") == 1
    assert "100 predictions" in script.read_log()


def list_forked_workers(client):
    return [worker for child in client.children() for worker in child.children()]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks its workers")
def test_forked_worker_has_thread_limits_and_is_replaced_if_killed(
    processes, corpus, expected_outcome, tmp_path
):
    command = tiny.build_command(corpus, tmp_path / "run")
    client = processes.start_dfisher(*command, "--workers", 1, env={"OPENBLAS_NUM_THREADS": "2"})
    wait_until(lambda: "Fitting" in client.read_log())
    [worker] = list_forked_workers(client)
    assert worker.environ()["OPENBLAS_NUM_THREADS"] == "1"
    worker.kill()
    assert client.wait(300) == 0, client.read_log()
    tiny.assert_same_outcome(tiny.read_outcome(corpus, tmp_path / "run"), expected_outcome)


@pytest.mark.parametrize("out", [".", "new"], ids=["spawned", "forked"])
def test_sigint_stops_a_local_cluster_without_a_traceback(processes, corpus, tmp_path, out):
    client = processes.start_dfisher(
        *tiny.build_command(corpus, tmp_path / out),
        *("--workers", 1),
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    wait_until(lambda: "Fitting" in client.read_log())
    children = client.children(recursive=True)
    for process in client, *children:  # as a terminal does
        process.send_signal(signal.SIGINT)
    assert client.wait(120) == 1
    assert "Traceback" not in client.read_log()
    wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_run_waits_for_workers_and_survives_their_replacement(
    processes, corpus, expected_outcome, tmp_path
):
    scheduler = processes.start_scheduler()
    client = processes.start_dfisher(
        *tiny.build_command(corpus, tmp_path), env={"DASK_SCHEDULER_FILE": str(scheduler.file)}
    )
    wait_until(lambda: "Waiting for workers" in client.read_log())
    first = processes.start_worker(scheduler.address, "--no-nanny")
    wait_until(lambda: "Encoding" in client.read_log())
    first.terminate()
    processes.start_worker(scheduler.address, "--no-nanny")
    assert client.wait(300) == 0, client.read_log()
    tiny.assert_same_outcome(tiny.read_outcome(corpus, tmp_path), expected_outcome)


def test_worker_version_mismatch_and_scheduler_loss_are_reported(processes, corpus, tmp_path):
    other = shutil.copytree(Path(dfisher.__file__).parent, tmp_path / "other/dfisher")
    (other / "newer.py").write_text("CHANGED = True\n")
    scheduler = processes.start_scheduler()
    port = find_free_port()
    worker = processes.start_worker(
        scheduler.address,
        "--no-nanny",
        "--worker-port",
        port,
        env={"PYTHONPATH": str(other.parent)},
    )
    with pytest.raises(DfisherError, match=f"worker tcp://127.0.0.1:{port} has dfisher"):
        dfisher.run(
            tmp_path / "run", **tiny.build_run_arguments(corpus), scheduler=scheduler.address
        )
    assert not (tmp_path / "run/samples").exists()

    processes.kill_tree(worker)
    arguments = [*tiny.build_command(corpus, tmp_path / "run"), "--scheduler", scheduler.address]
    client = processes.start_dfisher(
        *arguments, env={"DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT": "3s"}
    )
    wait_until(lambda: "Waiting for workers" in client.read_log())
    processes.kill_tree(scheduler)
    assert client.wait(120) == 1
    assert "scheduler has stopped" in client.read_log()
    assert "Traceback" not in client.read_log()


def test_scheduler_without_dfisher_is_reported(processes, corpus, tmp_path):
    (tmp_path / "dfisher.py").write_text("raise ModuleNotFoundError(\"No module named 'dfisher'\")")
    scheduler = processes.start_scheduler(env={"PYTHONPATH": str(tmp_path)})
    with pytest.raises(DfisherError, match="The scheduler cannot import dfisher"):
        dfisher.run(
            tmp_path / "run", **tiny.build_run_arguments(corpus), scheduler=scheduler.address
        )


def test_workers_without_storage_access_are_named(cluster):
    local_store = Store("memory://only-in-this-process")
    local_store.write_file("a.jpg", b"")
    workers = sorted(cluster.nthreads())
    with pytest.raises(DfisherError, match=f"{', '.join(workers)} cannot see the source web"):
        check_workers(
            cluster, workers, WorkerRequirements({"the source web": f"{local_store.url}/a.jpg"})
        )
    with pytest.raises(DfisherError, match="cannot see the run"):
        check_workers(cluster, workers, WorkerRequirements(run=local_store))


@pytest.mark.parametrize(
    ("scheduler", "message"),
    [("tcp://127.0.0.1:{port}", "Cannot reach"), ("absent.json", "not a Dask scheduler file")],
)
def test_missing_scheduler_is_reported(corpus, tmp_path, scheduler, message):
    with (
        dask.config.set({"distributed.comm.timeouts.connect": "0.5s"}),
        pytest.raises(DfisherError, match=message),
    ):
        dfisher.run(
            tmp_path,
            **tiny.build_run_arguments(corpus),
            scheduler=scheduler.format(port=find_free_port()),
        )
