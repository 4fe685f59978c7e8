"""The detector of placeholders: images with far more copies than is usual in their source.

The columns mean what they mean for duplicates.
"""

import logging

import numpy as np

from dfisher.audit.duplicates import detect_duplicates
from dfisher.audit.issues import IssueTable, IssueType
from dfisher.audit.matching import Matches
from dfisher.dataset.image_table import ImageTable

_log = logging.getLogger(__name__)


def detect_placeholders(
    table: ImageTable, source: str, links: Matches, most_copies: int
) -> IssueTable:
    """Select the groups of over ``most_copies`` times the source's median size.

    Only unedited copies count: many crops of one image are augmentation.
    """
    duplicates = detect_duplicates(table, links.take(links.edits == 0))
    if not len(duplicates):
        return duplicates
    single_count = table.select_sources(source).sum() - len(duplicates)
    sizes = np.append(
        np.ones(single_count), duplicates.score[duplicates.image == duplicates.related_image]
    )
    found = duplicates.take(
        duplicates.score > most_copies * np.quantile(sizes, 0.5, method="lower")
    )
    if len(found):
        _log.warning("Left out %d placeholders in %s: see duplicates.csv", len(found), source)
    return IssueTable.from_rows(
        table,
        IssueType.PLACEHOLDER,
        found.image,
        score=found.score,
        related_image=found.related_image,
        left_out=True,
    )
