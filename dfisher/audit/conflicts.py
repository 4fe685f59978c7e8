"""The detector of copies that a single-label source files under different classes.

``detail`` is an image's label, ``score`` the fraction of its copies that agree, and
``related_image`` a copy with the ``suggested_label``.
"""

import logging

import numpy as np
import pandas as pd

from dfisher.audit.issues import IssueTable, IssueType
from dfisher.dataset.image_table import ImageTable

# Past both limits, the source gives an image several labels by filing it several times.
_MAX_CONFLICT_COUNT = 100
_MAX_CONFLICT_FRACTION = 0.1

_log = logging.getLogger(__name__)


def detect_label_conflicts(table: ImageTable, source: str, eligible: np.ndarray) -> IssueTable:
    """Leave out each image of the mask ``eligible`` unless most of its copies have its label."""
    if not table.corpora[source].labels.single_label:
        return IssueTable.concatenate(table, [])
    entries = table.labels.take(rows := np.flatnonzero(eligible)).states.tocoo()
    images = pd.DataFrame({"row": rows[entries.row], "label": entries.col})
    images["group"] = table.duplicate_groups[images["row"]]
    group_count = images["group"].nunique()
    images = images[images.groupby("group")["label"].transform("nunique") > 1]
    if images["group"].nunique() > max(_MAX_CONFLICT_COUNT, _MAX_CONFLICT_FRACTION * group_count):
        return IssueTable.concatenate(table, [])

    votes = images.groupby(["group", "label"])["row"].transform("size")
    images = images.assign(agreement=votes / images.groupby("group")["row"].transform("size"))
    by_votes = images.sort_values("agreement", ascending=False, kind="stable")
    leading = by_votes.drop_duplicates(["group", "label"]).groupby("group").head(2)
    pairs = images[images["agreement"] <= 0.5].merge(leading, on="group", suffixes=("", "_other"))
    found = pairs[pairs["label"] != pairs["label_other"]].drop_duplicates("row")
    found = found.sort_values(["agreement", "group"], kind="stable")
    if len(found):
        _log.warning(
            "Left out %d images of %s whose copies have other labels: see suspect_labels.csv",
            *(len(found), source),
        )
    classes = np.array(table.labels.classes, object)
    return IssueTable.from_rows(
        table,
        IssueType.LABEL_CONFLICT,
        found["row"].to_numpy(),
        score=found["agreement"],
        related_image=found["row_other"],
        left_out=True,
        detail=classes[found["label"]],
        suggested_label=classes[found["label_other"]],
    )
