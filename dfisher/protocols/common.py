"""What the protocols do alike: start from the paper's settings, and write a table."""

import os
from collections.abc import Iterable
from typing import Any

import pandas as pd
import pyarrow as pa

from dfisher.api.runs import Run
from dfisher.audit.issues import IssueTable
from dfisher.report.issue_files import build_issue_files
from dfisher.storage.csv_files import write_csv

Path = str | os.PathLike[str]


class ProtocolRun(Run):
    """A run that trains on splits, so a source may exceed what a learner could fit whole."""

    _TRAINS_SOURCES = False


def open_run(out: Path, arguments: dict[str, Any], preset: str = "paper", **sources: Any) -> Run:
    """Open a run on ``preset``, unless the user names a preset or gives a file."""
    chosen = arguments.get("preset") or (None if arguments.get("config") else preset)
    return ProtocolRun(out, **{**arguments, **sources, "preset": chosen})


def save_table(run: Run, name: str, table: pd.DataFrame) -> pd.DataFrame:
    """Write ``table`` into the run as ``name``, and return it."""
    rounded = pa.Table.from_pandas(table.round(2), preserve_index=False)
    write_csv(f"{run.store.url}/{name}", rounded, run.store.options)
    return table


def write_leaks(run: Run, leaks: Iterable[IssueTable]) -> None:
    """The papers trained on any copies of test images, so these are only listed."""
    table = run._build_table()
    files = build_issue_files(table, IssueTable.concatenate(table, leaks))
    write_csv(f"{run.store.url}/leaks.csv", files["leaks"], run.store.options)
