"""The questions that take further training: wrong labels, learning curves and equal size."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel

from dfisher.audit.issues import IssueTable
from dfisher.audit.labels import check_all_labels, detect_suspect_labels
from dfisher.audit.outliers import detect_outliers
from dfisher.comparison import EvaluationScores, LabelledScores
from dfisher.comparison.outputs import TrainingOutputs
from dfisher.comparison.sizes import (
    EqualSize,
    LearningCurve,
    compare_at_equal_size,
    measure_learning_curve,
)
from dfisher.comparison.training_sets import draw_nested_subsets, equalise_sizes
from dfisher.config.settings import Settings
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.ensemble import TrainedModel, map_fits
from dfisher.learners.linear_fits import CLASS_BLOCK
from dfisher.learners.out_of_fold import MIN_FOLD_COUNT, score_out_of_fold
from dfisher.learners.protocol import ProblemSize
from dfisher.learners.trials import Trial, run_trials
from dfisher.storage.fingerprints import compute_fingerprint

_SMALL_RUN_IMAGES = 4000
"""Up to this many training images, the studies run by default. With many classes, fewer."""


class Studies(NamedTuple):
    """What the studies found."""

    label_issues: list[IssueTable]
    checked_label_counts: dict[str, int]
    learning_curves: dict[str, LearningCurve]
    equal_size: EqualSize | None
    omitted: list[str]
    """The settings of the studies that are off because the run is large."""


def is_study_enabled(settings: Settings, name: str, sizes: Iterable[ProblemSize]) -> bool:
    """Whether ``study.<name>`` is requested, or else cheap for training sets of these ``sizes``."""
    if (requested := getattr(settings.study, name)) is not None:
        return requested
    image_count = sum(each.image_count * max(each.class_count / CLASS_BLOCK, 1) for each in sizes)
    return image_count <= _SMALL_RUN_IMAGES and not settings.histogram_channels


def run_studies(outputs: TrainingOutputs, scores: EvaluationScores) -> Studies:
    """Run the studies that were requested, or that are cheap."""
    context, trained, omitted = outputs.context, outputs.trained, []
    sizes = [ProblemSize(len(t.examples.rows), len(t.model.classes)) for t in trained.values()]

    def is_enabled(name: str) -> bool:
        is_on = is_study_enabled(context.settings, name, sizes)
        if not is_on and getattr(context.settings.study, name) is None:
            omitted.append(f"study.{name}")
        return is_on

    sets = [each.examples for each in trained.values()]
    if context.settings.study.labels is not False and outputs.ridge:
        label_issues = check_all_labels(context, outputs.ridge, sets)
        label_issues += [detect_outliers(context, each) for each in sets]
        checked_counts = {each.name: len(each.own_rows) for each in sets}
    else:  # Without a ridge, checking every label takes five more fits.
        label_issues, checked_counts, min_count = [], {}, np.inf if is_enabled("labels") else 0
        for name, each in trained.items():
            rows, own_scores = score_out_of_fold(context, each, min_count, MIN_FOLD_COUNT)
            label_issues.append(detect_suspect_labels(context, each.examples, rows, own_scores))
            checked_counts[name] = len(rows)

    curves, equal_size = {}, None
    if test := scores.test:
        tested = (test.targets > 0).any(axis=0)
        shared = tested & np.all(list(scores.covered.values()), axis=0)
        columns = {n: shared if shared.any() else tested & scores.covered[n] for n in trained}

        def study_curve(name: str) -> LearningCurve:
            classes = tuple(compress(scores.classes, columns[name]))
            return _study_curve(context, trained[name], classes, test.select_classes(columns[name]))

        if is_enabled("curves") and (names := [name for name in trained if columns[name].any()]):
            curves = dict(zip(names, map_fits(context, sets, study_curve, names), strict=True))
        if len(trained) > 1 and shared.any() and is_enabled("equal_size"):
            classes = tuple(compress(scores.classes, shared))
            equal_size = _study_equal_size(context, trained, classes, test.select_classes(shared))
    return Studies(label_issues, checked_counts, curves, equal_size, omitted)


def _study_curve(
    context: Context, trained: TrainedModel, classes: tuple[str, ...], full: LabelledScores
) -> LearningCurve:
    training_set, seed = trained.examples, context.settings.seed
    label, test = (
        f"Learning curve of {training_set.name}",
        training_set.table.select_sources("test"),
    )
    columns = [training_set.classes.index(name) for name in classes]
    subsets = draw_nested_subsets(training_set, seed)
    found = run_trials(context, label, [Trial(trained, each, test) for each in subsets.values()])
    scores = {size: each[:, columns] for size, each in zip(subsets, found, strict=True)}
    scores[len(training_set.own_rows)] = full.scores[training_set.name]
    arguments = classes, replace(full, scores={}), scores, seed
    return LearningCurve(**_cache_analysis(context, label, measure_learning_curve, *arguments))


def _study_equal_size(
    context: Context,
    trained: Mapping[str, TrainedModel],
    classes: tuple[str, ...],
    test: LabelledScores,
) -> EqualSize | None:
    label, seed = "Comparing at equal size", context.settings.seed
    if not (sets := equalise_sizes({n: t.examples for n, t in trained.items()}, classes, seed)):
        return None
    trials = [
        Trial(trained[n], each, each.table.select_sources("test")) for n, each in sets.items()
    ]
    scores = dict(zip(sets, run_trials(context, label, trials), strict=True))
    positives = dict(zip(classes, trials[0].training_set.labels.counts.tolist(), strict=True))
    arguments = positives, replace(test, scores=scores), seed
    return EqualSize(**_cache_analysis(context, label, compare_at_equal_size, *arguments))


def _cache_analysis(
    context: Context, label: str, analyse: Callable[..., BaseModel], *arguments: Any
) -> dict[str, Any]:
    inputs = (
        [each.targets, each.groups, [*each.scores.items()]]
        if isinstance(each, LabelledScores)
        else each
        for each in arguments
    )
    key = CacheKey("analyses", {analyse.__name__: compute_fingerprint(*inputs)})
    return context.cache_json(label, key, lambda: analyse(*arguments).model_dump())
