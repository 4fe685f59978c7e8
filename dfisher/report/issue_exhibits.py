"""Choosing the issues that the page shows. Each source gets an equal share of each list."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from dfisher.audit.issues import LEFT_OUT, NO_IMAGE, IssueTable, IssueType
from dfisher.audit.leaks import SUSPECT
from dfisher.dataset.image_table import ImageTable
from dfisher.report.contents import AppliedDecision, IssueGroup, IssueList, Photo, build_photos

_MAX_PAIRS = 120
_MAX_SUSPECT_LABELS = 600
_MAX_SINGLES = 96
_MAX_GROUP_PHOTOS = 4
_MAX_DECISIONS = 5000

type _GroupBuilder = Callable[[ImageTable, IssueTable], Iterator[IssueGroup]]


def choose_issue_exhibits(table: ImageTable, issues: IssueTable) -> dict[str, IssueList]:
    """Return the lists that are not empty, by the id of their section."""

    def build_list(found: IssueTable, limit: int, build_groups: _GroupBuilder) -> IssueList:
        ranks = pd.Series(found.image).groupby(found.source).cumcount().to_numpy()
        is_unverified = (found.issue_type == IssueType.LEAK) & (found.detail == SUSPECT)
        shown = found.take(np.lexsort((ranks, is_unverified))[:limit])
        return IssueList(list(build_groups(table, shown)), Counter(found.source.tolist()))

    placeholders = issues.select(IssueType.PLACEHOLDER)
    is_copy = np.isin(issues.issue_type, [IssueType.DUPLICATE, IssueType.SHARED_IMAGE])
    copies = issues.take(is_copy & ~np.isin(issues.image, placeholders.image))
    _, first_copies = np.unique(table.duplicate_groups[copies.image], return_index=True)

    def group_copies(table: ImageTable, shown: IssueTable) -> Iterator[IssueGroup]:
        return _group_duplicates(table, shown, copies)

    kinds: dict[str, tuple[IssueTable, int, _GroupBuilder]] = {
        "leaks": (issues.select(IssueType.LEAK), _MAX_PAIRS, _group_leaks),
        "suspect-labels": (
            issues.select(IssueType.SUSPECT_LABEL),
            _MAX_SUSPECT_LABELS,
            _group_labels,
        ),
        "conflicts": (issues.select(IssueType.LABEL_CONFLICT), _MAX_PAIRS, _group_labels),
        "duplicates": (copies.take(np.sort(first_copies)), _MAX_PAIRS, group_copies),
        "placeholders": (
            placeholders.take(placeholders.image == placeholders.related_image),
            _MAX_SINGLES,
            _group_singles,
        ),
        "outliers": (issues.select(IssueType.OUTLIER), _MAX_SINGLES, _group_singles),
        "skipped": (issues.select(IssueType.SKIPPED), _MAX_SINGLES, _group_singles),
    }
    return {name: build_list(*kind) for name, kind in kinds.items() if len(kind[0])}


def list_decisions(table: ImageTable, issues: IssueTable) -> list[AppliedDecision] | None:
    """Return the decisions that the run obeyed, or None if there are too many for the page."""
    decided = issues.select(IssueType.DECISION)
    if len(decided) > _MAX_DECISIONS:
        return None
    photos = map(build_photos(table, decided.image).__getitem__, decided.image)
    return [
        AppliedDecision(each.image, each.source, action, each.labels if action == "relabel" else [])
        for each, action in zip(photos, decided.detail, strict=True)
    ]


def _iterate_issues(
    table: ImageTable, issues: IssueTable
) -> Iterator[tuple[int, Photo, Photo | None]]:
    """Yield each issue's index, its image and its related image."""
    related = issues.related_image
    photos = build_photos(table, np.r_[issues.image, related[related != NO_IMAGE]])
    for index, (row, related_row) in enumerate(zip(issues.image, related, strict=True)):
        yield index, photos[row], photos.get(related_row)


def _group_leaks(table: ImageTable, leaks: IssueTable) -> Iterator[IssueGroup]:
    for index, photo, original in _iterate_issues(table, leaks):
        assert original is not None
        kind = "possible leak" if leaks.detail[index] == SUSPECT else leaks.detail[index]
        caption = f"{kind}, {leaks.score[index]:.0%} similar: {leaks.action[index]}"
        yield IssueGroup(photo.source, [photo, original], caption)


def _group_labels(table: ImageTable, issues: IssueTable) -> Iterator[IssueGroup]:
    for index, photo, copy in _iterate_issues(table, issues):
        doubted, suggested = issues.detail[index], issues.suggested_label[index]
        labels = [name for name in (*photo.labels, suggested) if name and name != doubted]
        if copy:
            photos = [photo.add_suggestion("", labels), copy]
            caption = f"{issues.score[index]:.0%} of its copies agree: {issues.action[index]}"
            yield IssueGroup(photo.source, photos, caption)
        else:
            caption = f"looks like {suggested}" if suggested else f"looks unlike {doubted}"
            yield IssueGroup(photo.source, [photo.add_suggestion(caption, labels)])


def _group_duplicates(
    table: ImageTable, shown: IssueTable, copies: IssueTable
) -> Iterator[IssueGroup]:
    """Yield the duplicate group of each of ``shown``, as far as ``copies`` lists it."""
    rows = np.union1d(copies.image, copies.related_image)
    keys = table.duplicate_groups[rows]
    groups = [rows[keys == key] for key in table.duplicate_groups[shown.image]]
    photos = build_photos(table, [*group[:_MAX_GROUP_PHOTOS] for group in groups])
    for source, group in zip(shown.source, groups, strict=True):
        members = group[:_MAX_GROUP_PHOTOS]
        count = f"{len(members)} of " * (len(members) < len(group)) + f"{len(group):,} copies"
        similarity = (
            "identical files"
            if len(np.unique(table.digests[members])) == 1
            else f"{table.copy_similarities[members].min():.0%} similar"
        )
        yield IssueGroup(source, [photos[row] for row in members], f"{count}, {similarity}")


def _group_singles(table: ImageTable, issues: IssueTable) -> Iterator[IssueGroup]:
    for index, photo, _ in _iterate_issues(table, issues):
        caption = issues.detail[index]
        if issues.issue_type[index] == IssueType.PLACEHOLDER:
            caption = f"{issues.score[index]:,.0f} copies"
            caption += ", left out" * (issues.action[index] == LEFT_OUT)
        yield IssueGroup(photo.source, [replace(photo, caption=caption)])
