"""The SLURM recipe's job pool, against a fake queue. tests/slow/test_slurm.py uses a real one."""

import itertools
import runpy
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest

pytest.importorskip("dask_jobqueue")
RECIPE = runpy.run_path(str(Path(__file__).parents[2] / "deploy/slurm.py"))
JobPool, SlurmError = RECIPE["JobPool"], RECIPE["SlurmError"]


class FakeQueue:
    def __init__(self):
        self.job_ids, self.id_counter, self.errors = {"7"}, itertools.count(100), []

    def call_slurm(self, program, *arguments, stdin=""):
        if self.errors:
            raise self.errors.pop()
        if program == "sbatch":
            self.job_ids.add(job_id := str(next(self.id_counter)))
            return f"{job_id};cluster\n"
        if program == "scancel":
            self.job_ids -= set(arguments)
        return "\n".join(self.job_ids)


@pytest.fixture
def queue(monkeypatch):
    """A queue that already holds one of the user's other jobs, 7."""
    fake = FakeQueue()
    monkeypatch.setitem(JobPool.submit_jobs.__globals__, "call_slurm", fake.call_slurm)
    return fake


def poll_after_each(pool, *actions):
    """Run the pool's monitor in this thread, with one poll after each action."""
    remaining = list(actions)

    def wait(timeout):
        if not remaining:
            return True
        remaining.pop(0)()
        return False

    pool.monitor_jobs(SimpleNamespace(wait=wait))


def test_ended_jobs_are_replaced_and_only_own_jobs_are_cancelled(queue):
    pool = JobPool("script", 2, has_workers=lambda: True)
    with pool.maintain_jobs():
        poll_after_each(pool, lambda: queue.job_ids.remove("100"), lambda: None)
        assert queue.job_ids == {"7", "101", "102"}
    assert queue.job_ids == {"7"}


def test_failed_poll_is_retried_without_submitting_duplicates(queue):
    pool = JobPool("script", 1, has_workers=lambda: True)
    pool.submit_jobs()
    poll_after_each(pool, lambda: queue.errors.append(SlurmError("timed out")))
    assert queue.job_ids == {"7", "100"}
    poll_after_each(pool, lambda: queue.errors.append(SlurmError("timed out")), queue.job_ids.clear)
    assert queue.job_ids == {"101"}


def test_jobs_that_never_connect_stop_the_command(queue, capsys):
    pool = JobPool("script", 1, has_workers=lambda: False)
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(KeyboardInterrupt), pool.maintain_jobs():
        poll_after_each(pool, *[queue.job_ids.clear] * 10)
    assert next(queue.id_counter) == 104
    assert "see --logs" in capsys.readouterr().err
    assert signal.getsignal(signal.SIGTERM) == handler


def test_any_number_of_jobs_may_expire_after_connecting(queue):
    pool = JobPool("script", 1, has_workers=lambda: bool(queue.job_ids))
    with pool.maintain_jobs():
        poll_after_each(pool, *[lambda: None, queue.job_ids.clear] * 10)
        assert queue.job_ids == {"110"}
