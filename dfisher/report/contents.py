"""What the page shows beyond ``results.json``: curves, photographs, settings and timings."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np

from dfisher.dataset.image_table import ImageTable
from dfisher.sources.labels import POSITIVE


class Provenance(NamedTuple):
    """How the run was made."""

    version: str
    settings: Mapping[str, Any]

    timings: Mapping[str, float]
    """Seconds by stage."""


@dataclass(frozen=True)
class Photo:
    """An image on the page."""

    image: str
    """Its path."""
    source: str
    labels: Sequence[str]
    caption: str = ""
    is_error: bool = False
    """Whether the caption contradicts the labels."""
    suggested_labels: Sequence[str] = ()
    """What relabelling offers first."""

    heat_map: bytes = b""
    """A translucent PNG."""
    window: Sequence[float] = ()
    """The best-scoring window: left, top, right and bottom, as fractions."""

    def add_suggestion(self, caption: str, labels: Sequence[str]) -> Self:
        return replace(self, caption=caption, suggested_labels=labels, is_error=True)


class ClassExhibit(NamedTuple):
    """How the saved model does on one class."""

    name: str
    image_count: int

    confused_with: Sequence[tuple[str, int]]
    """The classes most often predicted for its missed images, with their counts."""

    photos: Sequence[Photo]
    """Missed images, then false positives, then correct ones."""

    precision: Mapping[str, Sequence[float]]
    """By source or for ``SAVED_MODEL``, the precision at evenly spaced recalls. May be empty."""


SAVED_MODEL = "saved model"


class IssueGroup(NamedTuple):
    """The images of one issue, which are shown side by side."""

    source: str
    photos: Sequence[Photo]
    caption: str = ""


class IssueList(NamedTuple):
    """The first issues of one kind."""

    groups: Sequence[IssueGroup]
    totals: Mapping[str, int]
    """By source, how many groups the run found."""


class AppliedDecision(NamedTuple):
    """A decision that the run obeyed, which the page's next decisions file must repeat."""

    image: str
    source: str
    decision: str
    labels: Sequence[str]


@dataclass(frozen=True)
class Exhibits:
    """A selection of bounded size. The run's CSV files hold the full lists."""

    classes: Sequence[ClassExhibit] = ()
    """Worst first."""
    issues: Mapping[str, IssueList] = field(default_factory=dict)
    """By the id of its section."""

    class_names: Sequence[str] = ()
    """Those that an image can be relabelled to."""
    multi_label_sources: Sequence[str] = ()
    decisions: Sequence[AppliedDecision] | None = ()
    """None if there are too many for the page."""

    def iterate_photos(self) -> Iterator[Photo]:
        for each in self.classes:
            yield from each.photos
        for issues in self.issues.values():
            for group in issues.groups:
                yield from group.photos


def build_photos(table: ImageTable, rows: Sequence[int] | np.ndarray) -> dict[int, Photo]:
    """Return the path, source and labels of each of ``rows`` of the image table."""
    indices, classes = np.unique(np.asarray(rows, int)), table.labels.classes
    columns = (table.labels.take(indices).states == POSITIVE).tolil().rows
    paths, sources = table.get_paths(indices).to_pylist(), table.get_source_names(indices)
    return {
        row: Photo(path, source, [classes[column] for column in own])
        for row, path, source, own in zip(indices.tolist(), paths, sources, columns, strict=True)
    }
