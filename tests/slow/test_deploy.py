"""The commands of the Compose file and the DaskJob, run on loopback, outside any container."""

import re
from pathlib import Path

import pytest
import tiny
import yaml
from distributed import Client
from servers import find_free_port

from dfisher.execution.upstream import get_memory_limit

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"
LOOPBACK = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]


def read_compose_commands():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
    assert not any("ports" in service for service in services.values())
    client = [*services["dfisher"]["entrypoint"], "run"]
    return services["scheduler"]["command"], services["worker"]["command"], client


def read_kubernetes_commands():
    job = next(yaml.safe_load_all((DEPLOY / "daskjob.yaml").read_text()))["spec"]
    cluster = job["cluster"]["spec"]
    assert cluster["scheduler"]["service"]["type"] == "ClusterIP"
    pods = cluster["scheduler"], cluster["worker"], job["job"]
    return [pod["spec"]["containers"][0]["args"] for pod in pods]


# What Dask detects in a container limited to 4 GiB, on a host with 16 cores.
DASK_IN_CONTAINER = """
import dask.system
dask.system.CPU_COUNT = 16
import distributed.system
distributed.system.MEMORY_LIMIT = 4 << 30
from dask.__main__ import main
main()
"""


@pytest.mark.parametrize("read_commands", [read_compose_commands, read_kubernetes_commands])
def test_deployment_commands_start_a_cluster_that_completes_a_run(
    read_commands, processes, corpus, expected_outcome, tmp_path
):
    scheduler, worker, client = read_commands()
    port = find_free_port()
    env = {"DASK_SCHEDULER_ADDRESS": f"tcp://127.0.0.1:{port}"}
    processes.start_python("-m", *scheduler, *LOOPBACK, "--port", port, env=env)
    worker = processes.start_python("-c", DASK_IN_CONTAINER, *worker[1:], *LOOPBACK, env=env)
    with Client(env["DASK_SCHEDULER_ADDRESS"], set_as_default=False, timeout=120) as observer:
        observer.wait_for_workers(1, timeout=120)
        assert list(observer.run(get_memory_limit).values()) == [int(0.9 * (4 << 30))]

    client_prefix = [
        argument for argument in client if not re.match("--(train|test|out)=", argument)
    ]
    job = processes.start_python(
        "-m", *client_prefix, *tiny.build_command(corpus, tmp_path)[1:], env=env
    )
    assert job.wait(300) == 0, job.read_log()
    assert "Run out-of-band function" in worker.read_log()
    tiny.assert_same_outcome(tiny.read_outcome(corpus, tmp_path), expected_outcome)
