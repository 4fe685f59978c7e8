"""The SLURM recipe, on a one-node SLURM that the test starts on loopback.

It takes minutes, because SLURM's shortest walltime is one. Set DFISHER_TEST_SLURM=1 to run it.
"""

import os
import pwd
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import tiny
from servers import find_free_port, wait_until

pytestmark = pytest.mark.slow

RECIPE = Path(__file__).parents[2] / "deploy/slurm.py"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge
StateSaveLocation={directory}
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
JobCompType=jobcomp/filetxt
JobCompLoc={directory}/completed
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def run_command(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(processes, monkeypatch):
    if not os.environ.get("DFISHER_TEST_SLURM"):
        pytest.skip("DFISHER_TEST_SLURM is not set (the test needs SLURM and takes minutes)")
    monkeypatch.setenv("PATH", "/usr/sbin", prepend=os.pathsep)
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("SLURM is not installed (Debian: slurmctld slurmd slurm-client munge)")
    host = socket.gethostname().partition(".")[0]
    if not socket.gethostbyname(socket.gethostname()).startswith("127."):
        pytest.skip("SLURM would listen beyond loopback, where this machine's name points")

    with tempfile.TemporaryDirectory() as directory:  # A socket's path must be short.
        values = {
            "controller_port": find_free_port(),
            "node_port": find_free_port(),
            "directory": directory,
        }
        user = pwd.getpwuid(os.getuid()).pw_name
        Path(directory, "slurm.conf").write_text(
            CONFIGURATION.format(host=host, user=user, **values)
        )
        Path(directory, "key").touch(0o600)
        Path(directory, "key").write_bytes(os.urandom(128))
        monkeypatch.setenv("SLURM_CONF", f"{directory}/slurm.conf")
        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        daemons = [
            processes.start_program(
                "munged", "-Ff", *(f"--{k}={directory}/{v}" for k, v in files.items())
            )
        ]
        wait_until(Path(directory, "munge").exists)
        daemons += [processes.start_program(name, "-D") for name in ("slurmctld", "slurmd")]
        wait_until(lambda: run_command("sinfo", "-h", "-o", "%t") == "idle")
        try:
            yield SimpleNamespace(daemons=daemons, completion_log=Path(directory, "completed"))
        finally:
            run_command("scancel", "--me")
            wait_until(lambda: not run_command("squeue", "-h"))
            processes.close()


def list_jobs():
    return run_command("squeue", "-h", "-o", "%j %T")


def list_job_pids():
    return [int(line.split()[0]) for line in run_command("scontrol", "listpids").splitlines()[1:]]


def test_run_finishes_across_expired_jobs(slurm, processes, corpus, expected_outcome, tmp_path):
    output_directory = tmp_path / "run"
    options = ("--interface", "lo", "--jobs", 1, "--cores", 2, "--memory", "4GB")
    client = processes.start_python(RECIPE, *options, *tiny.build_command(corpus, output_directory))

    def read_job_states():
        return re.findall(r"JobState=(\w+)", slurm.completion_log.read_text())

    for expired_count, stage in enumerate(["Encoding", "Training"], 1):
        wait_until(lambda: stage in client.read_log() or client.poll() is not None, 600)  # noqa: B023
        assert list_jobs() == "dfisher RUNNING", client.read_log()
        workers = [
            process
            for process in map(psutil.Process, list_job_pids())
            if "spawn_main" in " ".join(process.cmdline())
        ]
        assert len(workers) == 2
        # Suspended workers hold their tasks until the walltime, however fast the machine is.
        for worker in workers:
            worker.suspend()

        pids = {client.pid, *list_job_pids(), *(daemon.pid for daemon in slurm.daemons)}
        sockets = psutil.net_connections()
        addresses = [s.laddr.ip for s in sockets if s.pid in pids and s.status == "LISTEN"]
        assert len(addresses) >= 5
        assert all(address.startswith("127.") for address in addresses)
        # The walltime is shortened only now, so that each job expires in a known stage.
        job_id = run_command("squeue", "-h", "-o", "%A")
        run_command("scontrol", "update", f"JobId={job_id}", "TimeLimit=1")
        wait_until(lambda: len(read_job_states()) >= expired_count, 300)  # noqa: B023

    assert client.wait(600) == 0, client.read_log()
    wait_until(lambda: not list_jobs())
    assert read_job_states()[:2] == ["TIMEOUT", "TIMEOUT"]
    tiny.assert_same_outcome(tiny.read_outcome(corpus, output_directory), expected_outcome)
