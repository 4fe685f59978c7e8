"""The audit: run the detectors that need no model. No test image is ever left out."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dfisher.audit.conflicts import detect_label_conflicts
from dfisher.audit.duplicates import (
    detect_duplicates,
    detect_shared_images,
    find_duplicate_groups,
    link_duplicates,
    link_sources,
    measure_copy_similarities,
)
from dfisher.audit.issues import IssueTable
from dfisher.audit.leaks import detect_leaks, detect_validation_copies
from dfisher.audit.placeholders import detect_placeholders
from dfisher.audit.skipped import detect_skipped
from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import Context


def audit_images(context: Context, table: ImageTable) -> tuple[ImageTable, IssueTable]:
    """Return ``table`` with its duplicate groups, and the issues."""
    settings, parts = context.settings.audit, [detect_skipped(table)]

    def select_eligible(source: str) -> np.ndarray:
        return IssueTable.concatenate(table, parts).select_eligible(table, source)

    def map_sources[T](detect: Callable[..., T], sources: Sequence[str]) -> dict[str, T]:
        found = context.map_stages(partial(detect, context, table), sources, table.max_corpus_size)
        return dict(zip(sources, found, strict=True))

    if settings.duplicates:
        links = map_sources(link_duplicates, list(table.corpora))
        all_links = [*links.values(), link_sources(context, table)]
        table = replace(
            table,
            duplicate_groups=find_duplicate_groups(table, all_links),
            copy_similarities=measure_copy_similarities(table, all_links),
        )
        parts += [
            *(detect_duplicates(table, each) for each in links.values()),
            detect_shared_images(table),
        ]
    sources = sorted(table.corpora.keys() - {"test"}, key=lambda name: (name != "val", name))
    for source, leaks in map_sources(detect_leaks, sources).items():
        parts.append(leaks)
        if source != "val":
            parts.append(detect_validation_copies(context, table, source, select_eligible("val")))
        if settings.duplicates:
            parts.append(detect_placeholders(table, source, links[source], settings.most_copies))
            parts.append(detect_label_conflicts(table, source, select_eligible(source)))
    return table, IssueTable.concatenate(table, parts)
