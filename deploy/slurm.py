"""Run a dfisher command on workers that SLURM provides. See README.md beside this file."""

import os
import signal
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import click
from dask_jobqueue import SLURMCluster
from distributed import Client

from dfisher.cli import main as dfisher
from dfisher.execution import tls

POLL_SECONDS = 15
MAX_RESUBMISSIONS = 3  # of each job, while the scheduler has no workers


class SlurmError(click.ClickException):
    """A SLURM command failed."""


def call_slurm(*arguments: str, stdin: str = "") -> str:
    """Return the output of a SLURM command."""
    try:
        result = subprocess.run(arguments, input=stdin, capture_output=True, text=True)
    except FileNotFoundError:
        raise SlurmError(f"{arguments[0]} is not on PATH. Run this on a login node.") from None
    if result.returncode:
        raise SlurmError(f"{arguments[0]} failed: {result.stderr.strip()}")
    return result.stdout


@dataclass
class JobPool:
    """Keeps `size` jobs queued or running, however they end: walltime, preemption or node failure.

    `SLURMCluster.adapt` cannot: it never detects the end of a job that has several workers.
    """

    script: str
    size: int
    has_workers: Callable[[], bool]
    job_ids: set[str] = field(default_factory=set)
    failure_count: int = 0
    """How many jobs have ended since the scheduler last had a worker."""

    def submit_jobs(self) -> None:
        while len(self.job_ids) < self.size:
            output = call_slurm("sbatch", "--parsable", stdin=self.script)
            self.job_ids.add(output.strip().partition(";")[0])

    def remove_ended_jobs(self) -> None:
        ended = self.job_ids - set(call_slurm("squeue", "--me", "--all", "-h", "-o", "%A").split())
        for job_id in sorted(ended):
            click.echo(f"SLURM job {job_id} has ended", err=True)
        self.job_ids -= ended
        self.failure_count = 0 if self.has_workers() else self.failure_count + len(ended)

    def monitor_jobs(self, stopping: threading.Event) -> None:
        while not stopping.wait(POLL_SECONDS):
            try:
                self.remove_ended_jobs()
                if self.failure_count > MAX_RESUBMISSIONS * self.size:
                    click.echo("Jobs keep ending with no worker connected: see --logs.", err=True)
                    signal.raise_signal(signal.SIGTERM)
                    return
                self.submit_jobs()
            except (SlurmError, OSError) as error:  # A busy controller times out.
                click.echo(f"{error}\nRetrying in {POLL_SECONDS} s", err=True)

    @contextmanager
    def maintain_jobs(self) -> Iterator[None]:
        """Submit the jobs, replace those that end, and cancel the rest on exit or SIGTERM."""
        stopping = threading.Event()
        monitor = threading.Thread(target=self.monitor_jobs, args=[stopping])
        previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
        try:
            self.submit_jobs()
            monitor.start()
            yield
        finally:
            stopping.set()
            if monitor.is_alive():
                monitor.join()
            with suppress(SlurmError):  # Workers also exit on losing their scheduler.
                call_slurm("scancel", *self.job_ids)
            signal.signal(signal.SIGTERM, previous_handler)


@click.command(context_settings={"allow_interspersed_args": False, "show_default": True})
@click.option("--interface", required=True, help="The cluster's own network, such as ib0.")
@click.option("--jobs", default=4, type=click.IntRange(1), help="How many jobs to keep running.")
@click.option("--cores", default=8, type=click.IntRange(1), help="For each job; one worker each.")
@click.option("--memory", default="32GB", help="For each job.")
@click.option("--walltime", default="04:00:00", help="For each job. One that ends is replaced.")
@click.option("--queue", help="The partition.")
@click.option("--account")
@click.option("--logs", default="slurm-logs", help="A directory that all nodes share.")
@click.argument("command", nargs=-1, required=True)
def main(command: tuple[str, ...], jobs: int, cores: int, logs: str, **job_options: str) -> None:
    """Run the dfisher COMMAND, such as `run --train a=photos --out run`, through SLURM."""
    os.makedirs(log_directory := os.path.abspath(logs), exist_ok=True)
    tls.dask_setup()
    with (
        SLURMCluster(
            cores=cores,
            processes=cores,
            job_name="dfisher",
            log_directory=log_directory,
            # Other users share the network, and a scheduler runs any code that it is sent.
            security=True,
            shared_temp_directory=log_directory,
            scheduler_options={"dashboard_address": "127.0.0.1:0", "dashboard": False},
            worker_extra_args=[
                *("--name", "job-$SLURM_JOB_ID"),  # All jobs share a script; names must differ.
                *("--preload", tls.__name__, "--preload-nanny", tls.__name__),
                *("--no-dashboard", "--dashboard-address", "127.0.0.1:0"),
            ],
            **job_options,
        ) as cluster,
        Client(cluster) as client,  # dfisher uses the default client.
        JobPool(cluster.job_script(), jobs, lambda: bool(client.nthreads())).maintain_jobs(),
    ):
        dfisher(command, prog_name="dfisher")


if __name__ == "__main__":
    # sbatch exports this to the workers, whose cores the profiler would share with the tasks.
    os.environ.setdefault("DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED", "False")
    main()
