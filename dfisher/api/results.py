"""A run's results, for the terminal, for Jupyter and as DataFrames."""

import io
import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from rich.console import Group, RenderableType
from rich.text import Text
lazy import pandas as pd

from dfisher.comparison.findings import Estimate, Findings
from dfisher.comparison.performance import ModelSummary
from dfisher.comparison.summary import Summary
from dfisher.errors import DfisherError, escape_controls
from dfisher.report import render_notebook, terminal
from dfisher.report.escaping import Escaped
from dfisher.report.predictions import tabulate_confusion
from dfisher.report.recommendation_files import tabulate_recommendations
from dfisher.storage.filesystems import StorageOptions, normalise_url
from dfisher.storage.publishing import RESULTS, RUN_MODEL, OutputFiles
from dfisher.storage.records import read_record, read_run
from dfisher.storage.store import Store


@dataclass(frozen=True, repr=False)
class Results:
    """The outcome of a run. Figures are percentages, and intervals are 95% ones."""

    files: OutputFiles
    summary: Summary

    @classmethod
    def load(cls, url: str | os.PathLike[str], storage_options: StorageOptions = None) -> Self:
        """Open the results of a finished run, without its sources or a cluster."""
        store = Store(normalise_url(url), storage_options)
        read_run(store)
        files = OutputFiles.load(store)
        files.read(RUN_MODEL)  # refuses results that lie beside another command's model
        if not (saved := files.read(RESULTS) and read_record(store, RESULTS)):
            raise DfisherError(f"The run {store.url} is not finished. Run its command again.")
        return cls(files, Summary.from_json(saved))

    @property
    def url(self) -> str:
        """The run's directory."""
        return self.files.store.url

    @property
    def verdict(self) -> str:
        """The outcome in a few sentences."""
        return escape_controls(self.summary.verdict)

    @property
    def findings(self) -> Findings:
        """Every figure of the comparison, as in ``results.json``."""
        if self.summary.findings is None:
            raise DfisherError("Sources are compared on a test set of two classes or more: --test.")
        return self.summary.findings

    @property
    def model(self) -> ModelSummary:
        """The figures of what plain ``predict`` uses."""
        if self.summary.model is None:
            raise DfisherError("dfisher 0.1.0 did not measure the model. Run its command again.")
        return self.summary.model

    @property
    def confusion(self) -> pd.DataFrame:
        """``confusion.csv``: how many images of each label the model gave each label."""
        return tabulate_confusion(self.model).to_pandas()

    @property
    def recommendations(self) -> pd.DataFrame:
        """``recommendations.csv``: what each source adds to one model of the pooled images."""
        frame = tabulate_recommendations(self.summary.recommendations).to_pandas()
        return frame.set_index("source")

    @property
    def table(self) -> pd.DataFrame:
        """AP by row (a source or a combination) and class; NaN where a row lacks the class."""
        rows = self.findings.rows.items()
        return _build_frame(((name, row.ap) for name, row in rows), "row").astype(float)

    @property
    def means(self) -> pd.DataFrame:
        """Each row's mAP and accuracy, and its gain over the best single source."""
        rows = {
            name: {"weighting": row.weighting}
            | _expand_estimates(
                mAP=row.mAP, mAP_shared=row.mAP_shared, accuracy=row.accuracy, gain=row.gain
            )
            for name, row in self.findings.rows.items()
        }
        return _build_frame(rows.items(), "row").dropna(axis="columns", how="all")

    @property
    def worth(self) -> pd.DataFrame:
        """What each source adds to the fusion of the others."""
        rows = [
            (
                name,
                _expand_estimates(gain=each.gain) | {"only_source_of": list(each.only_source_of)},
            )
            for name, each in self.findings.worth.items()
        ]
        return _build_frame(rows, "source")

    @property
    def weights(self) -> pd.DataFrame:
        """Each source's share of the weight, by class, when all are fused."""
        return _build_frame(self.findings.weights.items(), "source").astype(float)

    @property
    def learning_curves(self) -> pd.DataFrame:
        """mAP by source and number of training images."""
        rows = [
            (
                name,
                {"images": point.images, "classes": len(curve.classes)}
                | _expand_estimates(mAP=point.mAP),
            )
            for name, curve in self.summary.learning_curves.items()
            for point in curve.points
        ]
        return _build_frame(rows, "source")

    @property
    def equal_size(self) -> pd.DataFrame:
        """Each source's mAP when all train on as many images of the same classes."""
        means = self.summary.equal_size.mAP.items() if self.summary.equal_size else ()
        return _build_frame(((name, _expand_estimates(mAP=mean)) for name, mean in means), "source")

    @property
    def sources(self) -> pd.DataFrame:
        """Each source's image counts, by outcome."""
        sources = self.summary.sources.items()
        return _build_frame(((name, counts.model_dump()) for name, counts in sources), "source")

    @property
    def leaks(self) -> pd.DataFrame:
        """``leaks.csv``: the images that copy or resemble test images."""
        return self._read_csv("leaks", "likeness")

    @property
    def duplicates(self) -> pd.DataFrame:
        """``duplicates.csv``: the images that a source holds more than once."""
        return self._read_csv("duplicates", "copies")

    @property
    def suspect_labels(self) -> pd.DataFrame:
        """``suspect_labels.csv``: each source's likeliest wrong labels, likeliest first."""
        return self._read_csv("suspect_labels", "plausibility")

    @property
    def outliers(self) -> pd.DataFrame:
        """``outliers.csv``: the images that are unlike the rest of their source."""
        return self._read_csv("outliers", "similarity")

    @property
    def skipped(self) -> pd.DataFrame:
        """``skipped.csv``: the images that could not be read or described, and why."""
        return self._read_csv("skipped")

    def __repr__(self) -> str:
        return escape_controls(f"<Results of {self.url}: {self.verdict}>")

    def __rich__(self) -> RenderableType:
        report = Text(f"\nReport: {self.url}/report.html", overflow="fold")
        return Escaped(Group(terminal.render_summary(self.summary), report))

    def _repr_html_(self) -> str:
        return render_notebook(self.summary)

    def _read_csv(self, name: str, *numeric_columns: str) -> pd.DataFrame:
        if (content := self.files.read(f"{name}.csv")) is None:
            raise DfisherError(f"{self.url} has no {name}.csv. Run its command again.")
        # Classes may be called 001 or NA.
        frame = pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False)
        return frame.assign(**{column: pd.to_numeric(frame[column]) for column in numeric_columns})


def _build_frame(rows: Iterable[tuple[str, dict]], index_name: str) -> pd.DataFrame:
    rows = list(rows)
    index = pd.Index([name for name, _ in rows], name=index_name)
    return pd.DataFrame([row for _, row in rows], index)


def _expand_estimates(**estimates: Estimate | None) -> dict[str, object]:
    """Return each estimate as three columns: ``NAME``, ``NAME_low`` and ``NAME_high``."""
    return {
        name + suffix: getattr(estimate, field) if estimate else float("nan")
        for name, estimate in estimates.items()
        for suffix, field in (("", "value"), ("_low", "low"), ("_high", "high"))
    }
