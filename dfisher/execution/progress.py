"""The callback that stages report their progress to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dfisher.errors import escape_controls
lazy from dfisher.execution.progress_display import open_display

type ProgressCallback = Callable[[str, float, float | None], None]
"""Receives a step's label, how much of it is finished, and the total if that is known."""


def ignore_progress(label: str, done: float, total: float | None) -> None:
    """The callback of a run that shows no progress."""


@contextmanager
def show_progress(enabled: bool) -> Iterator[ProgressCallback]:
    """Yield the callback that stages report to."""
    if not enabled:
        yield ignore_progress
        return
    with open_display() as display:
        yield lambda label, *counts: display.report(escape_controls(label), *counts)
