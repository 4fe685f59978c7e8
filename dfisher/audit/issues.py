"""The issue table: one row for each finding about one image."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from dfisher.dataset.image_table import ImageTable

NO_IMAGE = -1
KEPT, LEFT_OUT = "kept", "left out"


class IssueType(StrEnum):
    SKIPPED = "skipped"
    LEAK = "leak"
    VALIDATION_COPY = "validation copy"
    DUPLICATE = "duplicate"
    SHARED_IMAGE = "shared image"
    PLACEHOLDER = "placeholder"
    LABEL_CONFLICT = "label conflict"
    SUSPECT_LABEL = "suspect label"
    OUTLIER = "outlier"
    DECISION = "decision"


@dataclass(frozen=True, eq=False)
class IssueTable:
    """Columns of equal length. Within a source, detectors list the most certain rows first."""

    image: np.ndarray
    """A row of the image table."""
    source: np.ndarray
    issue_type: np.ndarray
    score: np.ndarray
    """Its meaning is given by the issue type's detector."""
    related_image: np.ndarray
    """A row of the image table, or ``NO_IMAGE``."""
    action: np.ndarray
    detail: np.ndarray
    """The kind of match, the reason for skipping, or the label in question."""
    suggested_label: np.ndarray

    @classmethod
    def from_rows(
        cls,
        table: ImageTable,
        issue_type: IssueType,
        image: np.ndarray,
        *,
        score: ArrayLike = np.nan,
        related_image: ArrayLike = NO_IMAGE,
        left_out: ArrayLike = False,
        detail: ArrayLike = "",
        suggested_label: ArrayLike = "",
    ) -> Self:
        """Build the issues of the rows ``image``. A scalar applies to all of them."""

        def fill(values: ArrayLike, dtype: type = object) -> np.ndarray:
            return np.broadcast_to(np.array(values, dtype), len(image))

        return cls(
            fill(image, int),
            table.get_source_names(fill(image, int)),
            fill(issue_type.value),
            fill(score, float),
            fill(related_image, int),
            fill(np.where(left_out, LEFT_OUT, KEPT)),
            fill(detail),
            fill(suggested_label),
        )

    @classmethod
    def concatenate(cls, table: ImageTable, parts: Iterable[Self]) -> Self:
        empty = cls.from_rows(table, IssueType.SKIPPED, np.empty(0, int))
        columns = zip(*(vars(part).values() for part in (empty, *parts)), strict=True)
        return cls(*map(np.concatenate, columns))

    def __len__(self) -> int:
        return len(self.image)

    def take(self, rows: np.ndarray | slice) -> Self:
        return type(self)(*(column[rows] for column in vars(self).values()))

    def select(self, issue_type: IssueType | None = None, **values: str) -> Self:
        """Return the rows of ``issue_type`` whose other columns have the ``values`` given."""
        mask = self.issue_type == issue_type if issue_type else np.ones(len(self), bool)
        for column, value in values.items():
            mask &= getattr(self, column) == value
        return self.take(mask)

    def select_eligible(self, table: ImageTable, *sources: str) -> np.ndarray:
        """Return the mask of the images of ``sources`` that no issue leaves out."""
        left_out = table.select_rows(self.image[self.action == LEFT_OUT])
        return table.select_sources(*sources) & ~left_out
