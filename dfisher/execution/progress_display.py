"""Progress bars, in a terminal or a notebook. In a log or without ipywidgets, a line a step."""

import time
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

console = Console(stderr=True)

_LOG_INTERVAL_SECONDS = 30


def open_display() -> AbstractContextManager[_ProgressBars | _ProgressLog]:
    """Return the display that suits the console."""
    has_bars = find_spec("ipywidgets") if console.is_jupyter else console.is_terminal
    return _ProgressBars() if has_bars else nullcontext(_ProgressLog())


def _format_count(done: float, total: float | None) -> str:
    return f"{done:,.0f}/{total:,.0f}" if total else f"{done:,.0f} steps" * bool(done)


class _ProgressBars(Progress):
    def __init__(self) -> None:
        columns = TextColumn("{task.description}", markup=False), BarColumn()
        super().__init__(*columns, "{task.fields[count]}", TimeElapsedColumn(), console=console)
        self._bars: dict[str, TaskID] = {}

    def report(self, label: str, done: float, total: float | None) -> None:
        if label not in self._bars:
            self._bars[label] = self.add_task(label, total=total, count="")
        self.update(
            self._bars[label], completed=done, total=total, count=_format_count(done, total)
        )


class _ProgressLog:
    def __init__(self) -> None:
        self._printed: dict[str, float] = {}

    def report(self, label: str, done: float, total: float | None) -> None:
        now = time.monotonic()
        if label not in self._printed or now - self._printed[label] > _LOG_INTERVAL_SECONDS:
            self._printed[label] = now
            console.out(
                f"{time.strftime('%X')} {label} {_format_count(done, total)}".rstrip(),
                highlight=False,
            )
