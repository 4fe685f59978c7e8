"""Faults that tests inject into their own workers. Workers import this module."""

import os
import signal
from dataclasses import dataclass
from pathlib import Path

from distributed import WorkerPlugin

from dfisher import Sift
from dfisher.storage.records import ACTIVE_STAGE

CRASHING_HEIGHT = 77


class SignalInjector(WorkerPlugin):
    """Sends `signal_number` once in each stage, when a worker starts task `stages[stage]`.

    The target is `target_pid`, or else the worker. Each signal leaves a file in `marker_directory`.
    """

    name = "signal-injector"

    def __init__(
        self, run, marker_directory, stages, target_pid=None, signal_number=signal.SIGKILL
    ):
        self.run, self.marker_directory, self.stages = Path(run), Path(marker_directory), stages
        self.target_pid, self.signal_number = target_pid, signal_number
        self.task_counts = dict.fromkeys(stages, 0)

    def transition(self, key, start, finish, **_):
        if finish != "executing" or not (self.run / ACTIVE_STAGE).exists():
            return
        label = (self.run / ACTIVE_STAGE).read_text()
        for stage, task_number in self.stages.items():
            self.task_counts[stage] += label.startswith(stage)
            if self.task_counts[stage] == task_number:
                try:
                    (self.marker_directory / stage).touch(exist_ok=False)
                except FileExistsError:
                    continue
                os.kill(self.target_pid or os.getpid(), self.signal_number)


@dataclass(frozen=True)
class CrashingSift:
    """SIFT that kills its process on images of `CRASHING_HEIGHT`, to simulate a decoder crash."""

    def describe(self, images):
        for image in images:
            if len(image.grey) == CRASHING_HEIGHT:
                os.kill(os.getpid(), signal.SIGKILL)
        return Sift(patch=32, step=12, scales=2).describe(images)


@dataclass(frozen=True)
class CrashingResult:
    """A result that kills `pids`, its own process last, the first time that it is serialised."""

    pids: list[int]
    marker_file: Path

    def __reduce__(self):
        if not self.marker_file.exists():
            self.marker_file.touch()
            for pid in sorted(self.pids, key=os.getpid().__eq__):
                os.kill(pid, signal.SIGKILL)
        return str, ("transferred",)
