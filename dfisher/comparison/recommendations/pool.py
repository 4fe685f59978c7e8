"""The images of all the training sources, and the reasons not to train on some of them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np

from dfisher.audit.issues import LEFT_OUT, IssueTable, IssueType
from dfisher.config.settings import Settings
from dfisher.dataset.image_table import ImageTable, select_classes
from dfisher.dataset.training_set import TrainingSet
from dfisher.learners.ridge import LabelledRows
from dfisher.sources.labels import POSITIVE, Labels

RANDOM_LABELS = "source has random labels"
DEFECTS = (IssueType.LEAK, IssueType.SUSPECT_LABEL, IssueType.OUTLIER)
"""The issues that a run only lists, and that cleaning removes."""


@dataclass(frozen=True, eq=False)
class Pool:
    """Every array has an entry for each row of the table."""

    table: ImageTable
    issues: IssueTable
    sources: tuple[str, ...]
    baseline: tuple[str, ...]
    labels: Labels
    """Over the target's classes."""
    has_exclusive_classes: bool
    """Whether no target image has several classes."""
    single_label: bool
    """Whether every target image has exactly one. If not, images with none are worth learning."""
    used: np.ndarray
    """The sources as they are: what the run trains on, if the target has its class."""
    decided: np.ndarray
    """The images that the user chose to keep, drop or relabel."""
    drop_reasons: np.ndarray
    """Why cleaning drops an image, or an empty string. Redundancy is relative, so is not here."""

    @classmethod
    def from_sets(
        cls,
        settings: Settings,
        issues: IssueTable,
        sets: Mapping[str, TrainingSet],
        random_sources: tuple[str, ...],
    ) -> Self:
        """``random_sources`` are those whose labels are no better than chance."""
        table = next(iter(sets.values())).table
        target = [name for name in ("test", "val") if name in table.corpora]
        rows = np.flatnonzero(table.select_sources(*target or settings.baseline or sets))
        target_labels = table.labels.take(rows)
        is_exclusive = target_labels.single_label
        single_label = is_exclusive and target_labels.states.nnz == len(rows)
        if target:
            rows = np.flatnonzero(table.select_sources(*target, *settings.baseline))
        used = table.select_rows(np.concatenate([each.own_rows for each in sets.values()]))
        counts = (table.labels.take(each).counts for each in (rows, np.flatnonzero(used)))
        classes = list(compress(table.labels.classes, np.minimum(*counts)))
        labels = select_classes(table.labels, classes)

        # A later reason replaces an earlier one.
        reasons = np.full(len(table), "", object)
        reasons[table.select_sources(*random_sources)] = RANDOM_LABELS
        for issue_type in reversed(DEFECTS):
            reasons[issues.select(issue_type).image] = issue_type.value
        decided = table.select_rows(issues.select(IssueType.DECISION).image)
        reasons[decided] = ""
        reasons[~used] = "over the cap"
        if single_label:
            is_labelled = (labels.states == POSITIVE).sum(axis=1) > 0
            reasons[~is_labelled], used = "class not in the target", used & is_labelled
        left_out = issues.select(action=LEFT_OUT)
        reasons[left_out.image] = left_out.issue_type
        sources = tuple(sorted(settings.train))
        return cls(
            table,
            issues,
            sources,
            settings.baseline,
            labels,
            is_exclusive,
            single_label,
            used,
            decided,
            reasons,
        )

    @cached_property
    def clean(self) -> np.ndarray:
        return self.used & (self.drop_reasons == "")

    def select_wrong_labels(self) -> np.ndarray:
        """Return the mask of the suspect labels, and of a random source's other labels."""
        return np.isin(self.drop_reasons, [IssueType.SUSPECT_LABEL.value, RANDOM_LABELS])

    def select_part(self, mask: np.ndarray) -> LabelledRows:
        rows = np.flatnonzero(mask)
        return LabelledRows(rows, self.labels.take(rows))

    def select_used(self, *sources: str) -> np.ndarray:
        return self.used & self.table.select_sources(*sources)

    def select_issues(self, issue_type: IssueType, source: str) -> IssueTable:
        """Return a source's issues of one type, except those that the user overruled."""
        found = self.issues.select(issue_type, source=source)
        return found.take(~self.decided[found.image])

    def select_distinct(self, mask: np.ndarray) -> np.ndarray:
        """Keep the most trustworthy image of each duplicate group in ``mask``, and decided ones."""
        rows, groups = np.flatnonzero(mask), self.table.duplicate_groups
        ranks = self._source_ranks[self.table.source_indices[rows]]
        # Of a source's copies the largest file has lost the least.
        sizes = self.table.listing["size"].take(rows).to_numpy()
        rows = rows[np.lexsort((self.table.digests[rows], -sizes, ranks, ~self.decided[rows]))]
        first = rows[np.unique(groups[rows], return_index=True)[1]]
        return self.table.select_rows(first) | (mask & self.decided)

    @cached_property
    def _source_ranks(self) -> np.ndarray:
        """By corpus: the baseline comes first, then the source with the most reliable labels."""

        def build_sort_key(name: str) -> tuple[bool, float, int]:
            used = self.select_used(name)
            dropped_count = np.count_nonzero(used & ~self.clean)
            return name not in self.baseline, (dropped_count + 1) / (used.sum() + 2), -used.sum()

        order = sorted(self.table.corpora, key=build_sort_key)
        return np.array([order.index(name) for name in self.table.corpora])
