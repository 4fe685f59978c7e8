"""The detector of unreadable images. ``detail`` is the reason."""

import numpy as np

from dfisher.audit.issues import IssueTable, IssueType
from dfisher.dataset.image_table import ImageTable


def detect_skipped(table: ImageTable) -> IssueTable:
    rows, reasons = np.fromiter(table.skipped, int), list(table.skipped.values())
    return IssueTable.from_rows(table, IssueType.SKIPPED, rows, left_out=True, detail=reasons)
