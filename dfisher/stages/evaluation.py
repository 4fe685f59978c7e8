"""Scoring the test and validation images, then fusing and comparing the models."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from dfisher.audit.matching import match_images
from dfisher.comparison import (
    Comparison,
    EvaluationScores,
    Findings,
    LabelledScores,
    ValidationScores,
    compare,
)
from dfisher.comparison.outputs import TrainingOutputs
from dfisher.comparison.training_sets import find_validation_source
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.scoring import align_class_columns
from dfisher.learners.trials import Trial, run_trials
from dfisher.maths.statistics.fusion import Fusion
from dfisher.storage.records import get_version_header

# Dropping this fraction of the validation images is cheaper than training a model again.
_MAX_DROPPED_FRACTION = 0.05

_log = logging.getLogger(__name__)


def gather_scores(outputs: TrainingOutputs) -> EvaluationScores:
    """Score the test and validation images with every model."""
    settings, table, classes = outputs.context.settings, outputs.table, outputs.classes

    def score_source(source: str) -> dict[str, Any]:
        mask = outputs.issues.select_eligible(table, source)
        scores = outputs.context.map_stages(
            lambda name: outputs.compute_scores(name, mask), outputs.trained, mask.sum()
        )
        return {
            "targets": outputs.get_targets(mask),
            "scores": dict(zip(outputs.trained, scores, strict=True)),
            "groups": table.get_groups(mask),
        }

    held_out = {
        name: LabelledScores(
            each.examples.labels.to_targets(np.flatnonzero(each.examples.held_out), classes),
            {name: align_class_columns(each.held_out_scores, each.model.classes, classes)},
        )
        for name, each in outputs.trained.items()
    }
    validation = None
    if settings.val:
        validation = ValidationScores(**score_source("val"))
    elif host := find_validation_source(
        settings, table, [n for n in settings.train if n in outputs.trained]
    ):
        validation = _score_held_out_split(outputs, host, held_out[host].scores[host])
    return EvaluationScores(
        classes=classes,
        covered={name: np.isin(classes, t.model.classes) for name, t in outputs.trained.items()},
        held_out=held_out,
        validation=validation,
        test=LabelledScores(**score_source("test")) if settings.test else None,
        single_label=bool(settings.test) and table.corpora["test"].labels.single_label,
        standardise=settings.fusion.standardise,
        training_counts={name: t.examples.labels.counts for name, t in outputs.trained.items()},
    )


def compare_sources(
    context: Context, scores: EvaluationScores, repeats: Sequence[EvaluationScores]
) -> Comparison:
    """Fit the fusion and compare the sources, unless that result is stored."""
    seed = context.settings.seed

    def compute_json() -> dict[str, Any]:
        fusion, findings = compare(scores, repeats=repeats, seed=seed)
        return {"fusion": fusion.to_json(), "findings": findings and findings.model_dump()}

    fingerprints = [each.compute_fingerprint() for each in (scores, *repeats)]
    key = CacheKey("analyses", {**get_version_header(), "seed": seed, "scores": fingerprints})
    saved = context.cache_json("Comparing the sources", key, compute_json)
    findings = saved["findings"] and Findings.model_validate(saved["findings"])
    return Comparison(Fusion.from_json(saved["fusion"]), findings)


def _score_held_out_split(
    outputs: TrainingOutputs, host: str, host_scores: np.ndarray
) -> ValidationScores | None:
    """Score the held-out images of ``host`` with models that have seen no copy of them."""
    context, table, host_set = outputs.context, outputs.table, outputs.trained[host].examples
    images = host_set.held_out & ~host_set.borrowed
    scores, unseen = {host: host_scores[images[host_set.held_out]]}, images.copy()
    growth = {host: len(host_set.rows) / (host_set.used & ~host_set.held_out).sum()}
    for name, trained in outputs.trained.items():
        if name == host:
            continue
        seen = match_images(context, name, table, trained.examples.used, images)
        if len(np.unique(seen.original)) <= _MAX_DROPPED_FRACTION * images.sum():
            unseen[seen.original] = False
            scores[name] = outputs.compute_scores(name, images)
            continue
        rest = trained.examples.restrict_images(~table.select_rows(seen.image))
        if not rest.labels.take(rest.rows).counts.any():
            _log.warning("%s holds nothing but %s's validation images", name, host)
            return None
        label = f"Training {name} without {host}'s validation images"
        [own] = run_trials(context, label, [Trial(trained, rest, images)])
        scores[name] = align_class_columns(own, rest.classes, outputs.classes)
        growth[name] = len(trained.examples.rows) / len(rest.rows)
    kept = {name: scores[name][unseen[images]] for name in outputs.trained}
    return ValidationScores(
        outputs.get_targets(unseen),
        kept,
        split_of=host,
        growth=growth,
        groups=table.get_groups(unseen),
    )
