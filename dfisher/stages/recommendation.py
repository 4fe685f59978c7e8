"""Recommending sources, and curating the list of images to train on."""

import json
from functools import partial
from typing import NamedTuple

import numpy as np

from dfisher.audit.issues import IssueTable
from dfisher.comparison.outputs import TrainingOutputs
from dfisher.comparison.recommendations.curation import curate_images
from dfisher.comparison.recommendations.domains import find_other_domains
from dfisher.comparison.recommendations.evaluator import UnionEvaluator
from dfisher.comparison.recommendations.pool import Pool
from dfisher.comparison.recommendations.records import (
    CurationSummary,
    EvaluationSet,
    Recommendations,
)
from dfisher.comparison.recommendations.sources import judge_sources
from dfisher.config.settings import Settings
from dfisher.dataset.corpus import fingerprint_labels
from dfisher.execution.context import CacheKey
from dfisher.features.analysis_channels import list_analysis_channels
from dfisher.features.networks import Network
from dfisher.learners.ridge import LabelledRows, RidgeSolver
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.records import get_version_header


class Advice(NamedTuple):
    recommendations: Recommendations | None
    """None without a source to judge, labelled target images, or a channel of vectors."""
    curation: CurationSummary
    pool: Pool
    rows: np.ndarray
    """Every image of the training sources."""
    drop_reasons: np.ndarray
    """For each of ``rows``; empty for an image on the curated list."""


def recommend_sources(
    outputs: TrainingOutputs, label_issues: list[IssueTable], random_sources: tuple[str, ...]
) -> Advice:
    """Judge and curate the sources, unless that result is stored."""
    context, table, settings = outputs.context, outputs.table, outputs.context.settings
    sets = {name: each.examples for name, each in outputs.trained.items()}
    all_issues = IssueTable.concatenate(table, [outputs.issues, *label_issues])
    pool = Pool.from_sets(settings, all_issues, sets, random_sources)
    present = np.concatenate([c.present & (c.role == "train") for c in table.corpora.values()])
    rows, solver = np.flatnonzero(present), outputs.ridge if len(pool.sources) > 1 else None

    def compute_arrays() -> Arrays:
        recommendations, reasons, chosen_on = _judge_pool(settings, solver, pool)
        names, indices = np.unique(reasons[rows], return_inverse=True)
        record = [recommendations and recommendations.model_dump(), list(names), chosen_on]
        content = np.frombuffer(json.dumps(record).encode(), np.uint8)
        return {"json": content, "reasons": indices.astype(np.uint8)}

    issues = [pool.issues.image, pool.issues.issue_type.tolist(), pool.issues.action.tolist()]
    inputs = {
        **get_version_header(),
        "seed": settings.seed,
        "vectors": table.fingerprint_images(table.usable, settings.channels),
        "labels": fingerprint_labels(pool.labels),
        "sources": [list(table.corpora), pool.baseline, random_sources],
        "audit": compute_fingerprint(table.duplicate_groups, pool.used, present, issues),
    }
    arrays = context.cache_arrays("Recommending", CacheKey("analyses", inputs), compute_arrays)
    saved, names, chosen_on = json.loads(arrays["json"].tobytes())
    reasons, counts = np.array(names, object)[arrays["reasons"]], np.bincount(arrays["reasons"])
    kept = table.select_rows(rows[reasons == ""])
    curation = CurationSummary(
        kept={name: (kept & table.select_sources(name)).sum() for name in pool.sources},
        dropped={name: int(count) for name, count in zip(names, counts, strict=True) if name},
        chosen_on=chosen_on,
    )
    return Advice(saved and Recommendations(**saved), curation, pool, rows, reasons)


def describe_features(settings: Settings) -> str:
    """Name what the vectors are made of, as in "Fisher vectors of sift and colour"."""
    by_encoding: dict[str, list[str]] = {}
    for name, channel in list_analysis_channels(settings).items():
        descriptor = channel.build_descriptor()
        names = by_encoding.setdefault(channel.encoded_as, [])
        names.append(descriptor.network if isinstance(descriptor, Network) else name)
    nouns = {"fisher": "Fisher vectors", "pooled": "pooled features"}
    return ", and ".join(
        f"{nouns[encoding]} of {' and '.join(sorted(names))}"
        for encoding, names in sorted(by_encoding.items())
    )


def _judge_pool(
    settings: Settings, solver: RidgeSolver | None, pool: Pool
) -> tuple[Recommendations | None, np.ndarray, EvaluationSet | None]:
    other_domain, recommendations = np.zeros(len(pool.table), bool), None
    baseline = pool.select_part(pool.select_used(*pool.baseline))
    build_evaluator = partial(_build_evaluator, solver, pool, settings)
    # Of S sources, each is in about three of the unions that judge them, and in S of those that
    # curate them. These samples keep the cost of both below that of training.
    fraction = 1 / len(pool.sources)
    if solver and (evaluator := build_evaluator(("test", "val", "baseline"), fraction, baseline)):
        other_domain = find_other_domains(solver, pool, settings.seed)
        sources, best_set = judge_sources(evaluator, pool, other_domain, settings.seed)
        recommendations = Recommendations(
            baseline=pool.baseline,
            metric="accuracy" if pool.single_label else "mAP",
            measured_on=evaluator.name,
            image_count=len(evaluator.images),
            features=describe_features(settings),
            sources=sources,
            best_set=best_set,
            sampled_fraction=evaluator.sampled_fraction,
        )
    # Test labels decide the curated list only if there are no other labelled target images.
    build_evaluator = partial(build_evaluator, ("val", "baseline", "test"), fraction**2)
    reasons, evaluator = curate_images(pool, other_domain, build_evaluator)
    return recommendations, reasons, evaluator.name if evaluator else None


def _build_evaluator(
    solver: RidgeSolver | None,
    pool: Pool,
    settings: Settings,
    names: tuple[EvaluationSet, ...],
    fraction: float,
    baseline: LabelledRows,
) -> UnionEvaluator | None:
    """Evaluate on the first of ``names`` that can show a difference between two models."""
    if not solver:
        return None
    for name in names:
        eligible = pool.issues.select_eligible(pool.table, name)
        images = baseline if name == "baseline" else pool.select_part(eligible)
        if np.count_nonzero(images.labels.counts) > pool.single_label:
            return UnionEvaluator(solver, pool, name, images, settings, fraction)
    return None
