"""The detectors of copies of test and validation images.

``related_image`` is the original, ``detail`` the kind of match, and ``score`` the similarity.
"""

import logging
from collections import Counter

import numpy as np

from dfisher.audit.issues import KEPT, IssueTable, IssueType
from dfisher.audit.matching import Matches, match_images
from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import Context
from dfisher.maths.matching.verification import Edit

SUSPECT = "same scene"
"""The kind of a resemblance that is not a verified copy."""

_MIN_STATED_POINTS = 1.0

_log = logging.getLogger(__name__)


def detect_leaks(context: Context, table: ImageTable, source: str) -> IssueTable:
    """Find the images of ``source`` that copy or resemble a test image."""
    # Whatever the setting, test labels must not reach the model through the validation set.
    policy = "remove" if source == "val" else context.settings.audit.leaks
    if "test" not in table.corpora or policy == "off":
        return IssueTable.concatenate(table, [])
    images, test = table.select_sources(source), table.select_sources("test")
    matches = match_images(context, source, table, images, test, suspects=True)
    if copy_count := np.count_nonzero(matches.is_copy):
        action = "Left out" if policy == "remove" else "Kept"
        _log.warning("%s %d copies of test images in %s: see leaks.csv", action, copy_count, source)
    return tabulate_matches(table, IssueType.LEAK, matches, remove_copies=policy == "remove")


def detect_validation_copies(
    context: Context, table: ImageTable, source: str, validation: np.ndarray
) -> IssueTable:
    """Find the images of ``source`` that copy one of the mask ``validation``."""
    matches = match_images(context, source, table, table.select_sources(source), validation)
    return tabulate_matches(table, IssueType.VALIDATION_COPY, matches, remove_copies=True)


def tabulate_matches(
    table: ImageTable, issue_type: IssueType, matches: Matches, *, remove_copies: bool
) -> IssueTable:
    matches = matches.take(np.lexsort((-matches.similarity, ~matches.is_copy)))
    conditions = [~matches.is_copy, *(matches.edits & e > 0 for e in (Edit.MIRRORED, Edit.MOVED))]
    return IssueTable.from_rows(
        table,
        issue_type,
        matches.image,
        score=matches.similarity,
        related_image=matches.original,
        left_out=matches.is_copy & remove_copies,
        detail=np.select(conditions, [SUSPECT, "mirror", "crop"], "copy"),
    )


def describe_leaks(table: ImageTable, issues: IssueTable, margin: float) -> str:
    """Return what the verdict must add about leaks, or an empty string.

    ``margin`` is the least change of a figure, in points, that would alter the verdict. Suspects
    are mentioned if the test images that they resemble are worth that much, or one point.
    """
    leaks = issues.select(IssueType.LEAK)
    leaks = leaks.take(leaks.source != "val")
    is_kept = leaks.action == KEPT
    is_trained_on = issues.select_eligible(table, *table.corpora)[leaks.image]
    is_suspect = leaks.detail == SUSPECT
    suspects = leaks.take(is_suspect & is_trained_on)
    test_count = table.select_sources("test").sum()
    points = 100 * len(np.unique(suspects.related_image)) / max(test_count, 1)
    sentences = {
        "Copies of test images were left out ({}).": leaks.take(~is_kept),
        "Copies of test images were trained on ({}), which inflates those figures and could "
        "change this verdict: set audit.leaks=remove.": leaks.take(~is_suspect & is_trained_on),
    }
    if points >= min(margin, _MIN_STATED_POINTS):
        sentences[
            "Unverified suspects of leaks were trained on ({}). They resemble "
            f"{points:.1f}% of the test images and could change this verdict: see leaks.csv."
        ] = suspects
    return " ".join(
        sentence.format(", ".join(f"{n:,} in {name}" for name, n in Counter(found.source).items()))
        for sentence, found in sentences.items()
        if len(found)
    )
