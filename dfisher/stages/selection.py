"""Training the union of the useful sources, and choosing and measuring the saved model."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dfisher.comparison import Comparison, EvaluationScores, LabelledScores
from dfisher.comparison.fusing import fit_fusion, get_usable_validation
from dfisher.comparison.outputs import TrainingOutputs
from dfisher.comparison.performance import MeasuredOn, ModelSummary, ScoredImages, measure_model
from dfisher.comparison.selection import (
    UNION_PREFIX,
    DefaultModel,
    choose_members,
    cross_fit_scores,
)
from dfisher.comparison.training_sets import build_training_set
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.ensemble import TrainedModel, train_model
from dfisher.learners.out_of_fold import score_out_of_fold
from dfisher.learners.scoring import align_class_columns
from dfisher.maths.statistics.calibration import is_single_label
from dfisher.maths.statistics.chance import beats_chance
from dfisher.maths.statistics.fusion import Fusion
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.records import get_version_header

# With fewer held-out images than these, that many training images are scored in folds:
_MIN_CHANCE_IMAGES = 200  # to confirm that a source's labels are random
MIN_ESTIMATE_IMAGES = 2000  # to measure a model that has no test or validation set


class Candidates(NamedTuple):
    """The models that the saved one is chosen from."""

    outputs: TrainingOutputs
    """With the union's model after those of the sources."""
    sources: list[str]
    """Those whose labels are better than chance."""
    union: str | None


class Selection(NamedTuple):
    model: DefaultModel
    summary: ModelSummary
    images: ScoredImages
    """Those that ``summary`` was measured on."""


def train_candidates(outputs: TrainingOutputs) -> Candidates:
    """Train one model on all the sources whose labels are better than chance."""
    context, trained = outputs.context, outputs.trained
    sources = [
        name for name in trained if len(trained) == 1 or _is_informative(context, trained[name])
    ]
    if len(sources := sources or list(trained)) == 1:
        return Candidates(outputs, sources, None)
    union = build_training_set(context.settings, outputs.table, outputs.issues, sources)
    union = replace(union, name=UNION_PREFIX + union.name)
    models = {**trained, union.name: train_model(context, union)}
    context.executor.clear_caches()
    return Candidates(replace(outputs, trained=models), sources, union.name)


def select_model(
    candidates: Candidates, evaluation: EvaluationScores, comparison: Comparison
) -> Selection:
    """Choose, calibrate and measure the saved model. ``evaluation`` covers every candidate."""
    (outputs, sources, union), context = candidates, candidates.outputs.context
    seed, classes = context.settings.seed, evaluation.classes
    if development := get_usable_validation(evaluation):
        measured_on: MeasuredOn = "validation"
        rows = np.flatnonzero(outputs.issues.select_eligible(outputs.table, "val"))
    else:
        measured_on, min_count = "held-out", 0 if evaluation.test else MIN_ESTIMATE_IMAGES
        rows, own_images = _score_own_images(outputs, union or sources[0], min_count)
    images: LabelledScores = development or own_images
    inputs = compute_fingerprint(evaluation.compute_fingerprint(), sources, vars(images))
    inputs_by_name = {**get_version_header(), "seed": seed, "selection": inputs}

    def score_unseen(fusion: Fusion) -> np.ndarray:
        """Validation images are scored by offsets and weights that were fitted without them."""
        return (
            cross_fit_scores(evaluation, fusion.sources, seed)
            if development
            else fusion.fuse(images.scores)
        )

    def fit_model() -> dict[str, Any]:
        if (members := choose_members(evaluation, sources, union, seed)) == (union,):
            fusion = fit_fusion(evaluation.select_models(members), seed)
        else:
            fusion = comparison.fusion.restrict_sources(members)
        return DefaultModel.calibrate(fusion, score_unseen(fusion), images.targets).to_json()

    label = "Choosing the model"
    model = DefaultModel.from_json(
        context.cache_json(label, CacheKey("analyses", inputs_by_name), fit_model)
    )
    if test := evaluation.test:
        measured_on, rows = (
            "test",
            np.flatnonzero(outputs.issues.select_eligible(outputs.table, "test")),
        )
    scores = model.fusion.fuse(test.scores) if test else score_unseen(model.fusion)
    measured = replace(test or images, scores={model.name: scores})

    def measure() -> dict[str, Any]:
        at_chance = tuple(name for name in outputs.trained if name not in (*sources, union))
        summary = ModelSummary(
            using=model.name, measured_on=measured_on, image_count=len(scores), at_chance=at_chance
        )
        single_label = evaluation.single_label if test else is_single_label(measured.targets)
        return measure_model(
            summary, measured, classes, seed, single_label=single_label
        ).model_dump()

    summary = context.cache_json(label, CacheKey("analyses", {"figures": inputs_by_name}), measure)
    return Selection(model, ModelSummary(**summary), ScoredImages(rows, measured.targets, scores))


def _is_informative(context: Context, trained: TrainedModel) -> bool:
    """Whether a source's labels beat chance, or are too few to tell. Copies count once."""
    for min_count in 0, _MIN_CHANCE_IMAGES:
        rows, scores = score_out_of_fold(context, trained, min_count)
        _, first = np.unique(trained.examples.split_keys[rows], return_index=True)
        if outcome := beats_chance(scores[first], trained.examples.get_targets(rows[first])):
            break
    return outcome is not False


def _score_own_images(
    outputs: TrainingOutputs, name: str, min_count: int
) -> tuple[np.ndarray, LabelledScores]:
    trained = outputs.trained[name]
    rows, scores = score_out_of_fold(outputs.context, trained, min_count)
    return rows, LabelledScores(
        trained.examples.labels.to_targets(rows, outputs.classes),
        {name: align_class_columns(scores, trained.model.classes, outputs.classes)},
        groups=trained.examples.split_keys[rows],
    )
