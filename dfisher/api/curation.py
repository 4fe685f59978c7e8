"""The curated list of a finished run."""

import os
import posixpath
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
lazy import pandas as pd

from dfisher.api.results import Results
from dfisher.errors import DfisherError
from dfisher.report.recommendation_files import CURATION_FILE
from dfisher.storage.csv_files import write_csv
from dfisher.storage.filesystems import StorageOptions, normalise_url


@dataclass(frozen=True, eq=False)
class Curation:
    """The images to train on, and the others. Each has a row for each of its labels."""

    images: pd.DataFrame
    """``path``, ``label`` and ``source``; and ``state``, if any label is to be ignored."""
    dropped: pd.DataFrame
    """The same columns, and the ``reason``."""

    def __repr__(self) -> str:
        return f"<Curation: {self.describe()}>"

    def describe(self) -> str:
        """Count the images that are kept by source, and those that are dropped by reason."""
        counts = []
        for frame, column in (self.images, "source"), (self.dropped, "reason"):
            sizes = frame.drop_duplicates(["path", "source"])[column].value_counts()
            parts = ", ".join(f"{name}: {size:,}" for name, size in sizes.items())
            counts.append(f"{sizes.sum():,}" + f" ({parts})" * bool(parts))
        return "Images kept: {}. Dropped: {}.".format(*counts)

    def to_csv(self, url: str | os.PathLike[str], storage_options: StorageOptions = None) -> str:
        """Write the list to ``url``, and the dropped images beside it. Return the second URL."""
        stem, suffix = posixpath.splitext(url := normalise_url(url))
        if suffix.lower() != ".csv":
            raise DfisherError(f"The curated list is a CSV file. Name one, such as {stem}.csv.")
        dropped_url = f"{stem}-dropped{suffix}"
        for target, frame in (url, self.images), (dropped_url, self.dropped):
            write_csv(target, pa.Table.from_pandas(frame, preserve_index=False), storage_options)
        return dropped_url


def curate(
    run: Results | str | os.PathLike[str],
    out: str | os.PathLike[str] | None = None,
    *,
    storage_options: StorageOptions = None,
) -> Curation:
    """Return the list of images to train on, and with ``out`` write it as a CSV manifest."""
    results = run if isinstance(run, Results) else Results.load(run, storage_options)
    if (content := results.files.read(CURATION_FILE)) is None:
        raise DfisherError(f"{results.url} has no curated list. Run its command again.")
    table = pq.read_table(pa.py_buffer(content))
    if not pc.any(pc.equal(table["state"], "ignore")).as_py():
        table = table.drop_columns("state")
    is_kept = pc.equal(table["reason"], "")
    images, dropped = table.filter(is_kept).drop_columns("reason"), table.filter(pc.invert(is_kept))
    curation = Curation(images.to_pandas(), dropped.to_pandas())
    if out is not None:
        curation.to_csv(out, storage_options or results.files.store.options)
    return curation
