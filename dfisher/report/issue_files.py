"""The run's CSV files, which are views of the issue table."""

from typing import Any

import numpy as np
import pyarrow as pa

from dfisher.audit.issues import KEPT, LEFT_OUT, NO_IMAGE, IssueTable, IssueType
from dfisher.dataset.image_table import ImageTable

# For each file: its issue types, and the column of the issue table behind each heading.
_FILES = {
    "skipped": ([IssueType.SKIPPED], {"image": "image", "reason": "detail"}),
    "leaks": (
        [IssueType.LEAK],
        {"image": "image", "test_image": "related_image", "source": "source"}
        | {"kind": "detail", "likeness": "score", "action": "action"},
    ),
    "duplicates": (
        [IssueType.DUPLICATE, IssueType.SHARED_IMAGE],
        {"image": "image", "first_copy": "related_image", "source": "source"}
        | {"copies": "score", "action": "action"},
    ),
    "suspect_labels": (
        [IssueType.LABEL_CONFLICT, IssueType.SUSPECT_LABEL],
        {"image": "image", "source": "source", "label": "detail"}
        | {"suggested": "suggested_label", "plausibility": "score"},
    ),
    "outliers": (
        [IssueType.OUTLIER],
        {"image": "image", "source": "source", "similarity": "score"},
    ),
}


def build_issue_files(table: ImageTable, issues: IssueTable) -> dict[str, pa.Table]:
    """Return each file's content, by its name without ``.csv``."""
    rows = resolve_issues(table, issues)
    return {
        name: rows.filter(np.isin(issues.issue_type, issue_types))
        .select(list(columns.values()))
        .rename_columns(list(columns))
        for name, (issue_types, columns) in _FILES.items()
    }


def resolve_issues(table: ImageTable, issues: IssueTable) -> pa.Table:
    """Return ``issues`` with paths for rows, and with what finally happened to each image."""
    left_out = table.select_rows(issues.image[issues.action == LEFT_OUT])[issues.image]
    related = pa.array(issues.related_image, mask=issues.related_image == NO_IMAGE)
    columns: dict[str, Any] = {
        name: pa.array(values, pa.string()) if values.dtype == object else values
        for name, values in vars(issues).items()
    }
    columns["image"] = table.get_paths(issues.image)
    columns["related_image"] = table.get_paths(related)
    columns["action"] = pa.array(np.where(left_out, LEFT_OUT, KEPT), pa.string())
    scores = (float(f"{score:.3g}") if score < 1 else score for score in issues.score.tolist())
    columns["score"] = np.fromiter(scores, float)
    return pa.table(columns)
