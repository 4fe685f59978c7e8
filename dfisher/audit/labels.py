"""The detector of suspect labels. ``detail`` is the label, and ``score`` its plausibility."""

from collections.abc import Sequence

import numpy as np

from dfisher.audit.issues import IssueTable, IssueType
from dfisher.dataset.image_table import select_classes
from dfisher.dataset.training_set import TrainingSet
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.process import limit_threads
from dfisher.features.analysis_channels import list_analysis_channels
from dfisher.learners.ridge import LabelledRows, RidgeProblem, RidgeSolver
from dfisher.maths.statistics.label_issues import LabelIssues, find_label_issues
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint

_PENALTY = 3.0
_SAMPLED_FRACTION, _MIN_CLASS_IMAGES = 0.2, 100


def check_all_labels(
    context: Context, ridge: RidgeSolver, sets: Sequence[TrainingSet]
) -> list[IssueTable]:
    """Judge every own image of each set by a ridge on the other images of all ``sets``.

    The other sources supply the evidence that a small or randomly labelled one lacks by itself.
    """
    scores = _score_left_out(context, ridge, sets)
    return [detect_suspect_labels(context, s, s.own_rows, scores[s.name]) for s in sets]


def compute_trained_fraction(image_count: int, class_count: int) -> float:
    """Return the fraction of a large source that a solver without a closed form learns from."""
    return max(_SAMPLED_FRACTION, _MIN_CLASS_IMAGES * class_count / image_count)


def _score_left_out(
    context: Context, ridge: RidgeSolver, sets: Sequence[TrainingSet]
) -> dict[str, np.ndarray]:
    sets, label = sorted(sets, key=lambda each: each.name), "Checking the labels"
    classes, rows = (
        sorted({*each.classes for each in sets}),
        np.concatenate([s.own_rows for s in sets]),
    )
    parts = (
        LabelledRows(s.own_rows, select_classes(s.labels.take(s.own_rows), classes)) for s in sets
    )
    table, seed = sets[0].table, context.settings.seed
    fraction = compute_trained_fraction(len(rows), len(classes))
    is_trained = ridge.sample_images(table.select_rows(rows), fraction)[rows]
    problem = RidgeProblem((LabelledRows.concatenate([*parts]).select(is_trained),), rows, _PENALTY)
    inputs = [each.get_cache_inputs(list_analysis_channels(context.settings)) for each in sets]
    key = CacheKey(
        "analyses", {"left-out": compute_fingerprint(inputs, type(ridge).__name__, seed)}
    )
    stored = context.cache_arrays(label, key, lambda: {"scores": ridge.solve(label, [problem])[0]})
    by_set = np.split(stored["scores"], np.cumsum([len(s.own_rows) for s in sets[:-1]], dtype=int))
    return {
        s.name: scores[:, np.isin(classes, s.classes)]
        for s, scores in zip(sets, by_set, strict=True)
    }


def detect_suspect_labels(
    context: Context, training_set: TrainingSet, rows: np.ndarray, scores: np.ndarray
) -> IssueTable:
    """Judge the labels of ``rows`` by ``scores`` from models that were not trained on them."""
    table, targets = training_set.table, training_set.get_targets(rows)
    single_label = table.corpora[training_set.name].labels.single_label

    def rank_labels() -> Arrays:
        with limit_threads():  # BLAS's threads would slow its many small products.
            return find_label_issues(scores, targets, single_label=single_label)._asdict()

    key = CacheKey("analyses", {"label issues": compute_fingerprint(scores, targets, single_label)})
    label = f"Checking the labels of {training_set.name}"
    found = LabelIssues(**context.cache_arrays(label, key, rank_labels))
    classes = np.array([*training_set.classes, ""], object)  # NO_CLASS indexes the last
    return IssueTable.from_rows(
        table,
        IssueType.SUSPECT_LABEL,
        rows[found.image],
        score=found.plausibility,
        detail=classes[found.given],
        suggested_label=classes[found.suggested],
    )
