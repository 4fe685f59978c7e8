"""Fitting the fusion that goes in the model, and the fused test scores that are compared."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from dfisher.comparison.findings import Weighting
from dfisher.comparison.scores import EvaluationScores, LabelledScores, ValidationScores
from dfisher.maths.statistics.calibration import fit_class_offsets, is_single_label
from dfisher.maths.statistics.fusion import (
    Fusion,
    compute_weighted_sum,
    fit_standardisation,
    normalise_weights,
)
from dfisher.maths.statistics.fusion_weights import fit_weights, sample_validation_scores

FOLDS = 5
_ALL_SUBSETS_UP_TO = 4
_ALL_EQUAL_ROWS_UP_TO = 3


class FusedScores(NamedTuple):
    """The test scores of one row of the table."""

    sources: tuple[str, ...]
    weighting: Weighting
    scores: np.ndarray

    weights: np.ndarray
    """(its sources, classes)."""

    @property
    def name(self) -> str:
        """The name in `--using` syntax, with the paper's equal weights marked."""
        return "+".join(self.sources) + (" (equal)" if self.weighting == "equal" else "")


def list_combinations(sources: Sequence[str]) -> list[tuple[str, ...]]:
    """List all combinations of a few sources; of many, the full set and each leave-one-out."""
    smallest = 2 if len(sources) <= _ALL_SUBSETS_UP_TO else len(sources) - 1
    return [c for size in range(smallest, len(sources) + 1) for c in combinations(sources, size)]


def get_usable_validation(evaluation: EvaluationScores) -> ValidationScores | None:
    """Return the validation scores, if a covered class has positives and negatives."""
    held = evaluation.validation
    if held is None:
        return None
    covered = np.any(list(evaluation.covered.values()), axis=0)
    usable = (held.targets > 0).any(axis=0) & (held.targets < 0).any(axis=0) & covered
    return held if usable.any() else None


def fit_fusion(
    evaluation: EvaluationScores, seed: int, subsets: Sequence[tuple[str, ...]] = ()
) -> Fusion:
    """Fit the weights of ``subsets``, by default the table's, without reading the test labels."""
    validation = get_usable_validation(evaluation)
    fusion = _fit_equal_fusion(evaluation, validation)
    if validation is not None and len(evaluation.sources) > 1:
        standard = [fusion.standardise(s, validation.scores[s]) for s in evaluation.sources]
        sample = sample_validation_scores(standard, validation.targets, np.random.default_rng(seed))
        growth = np.array([validation.growth.get(source, 1.0) for source in evaluation.sources])
        learned = {}
        for members in subsets or list_combinations(evaluation.sources):
            rows = _get_source_indices(fusion, members)
            learned[members] = fit_weights(sample.select_sources(rows), growth[rows])
        fusion = replace(fusion, learned=learned)
    fusion = fusion if evaluation.standardise else _convert_to_raw_scores(fusion)
    return _add_class_offsets(fusion, evaluation, validation)


def iterate_fused_rows(
    evaluation: EvaluationScores, test: LabelledScores, fusion: Fusion, seed: int
) -> Iterator[FusedScores]:
    """Yield every row's test scores, one at a time: with many classes, each is large."""

    def fuse_row(model: Fusion, members: tuple[str, ...], weighting: Weighting) -> FusedScores:
        return FusedScores(
            members, weighting, model.fuse(test.scores, members), model.get_weights(members)
        )

    for source in fusion.sources:
        yield fuse_row(fusion, (source,), "single")

    subsets = list_combinations(fusion.sources)
    if fusion.learned:
        yield from (fuse_row(fusion, members, "learned") for members in subsets)
    elif subsets:
        yield from _cross_fit_rows(evaluation, test, fusion, subsets, seed)

    for members in subsets if len(fusion.sources) <= _ALL_EQUAL_ROWS_UP_TO else subsets[-1:]:
        yield fuse_row(replace(fusion, learned={}), members, "equal")


def fuse_test_scores(
    evaluation: EvaluationScores,
    test: LabelledScores,
    fusion: Fusion,
    members: tuple[str, ...],
    seed: int,
) -> np.ndarray:
    """Return the test scores of one combination's row, under learned or cross-fitted weights."""
    if fusion.learned:
        return fusion.fuse(test.scores, members)
    return next(_cross_fit_rows(evaluation, test, fusion, [members], seed)).scores


def _cross_fit_rows(
    evaluation: EvaluationScores,
    test: LabelledScores,
    fusion: Fusion,
    subsets: list[tuple[str, ...]],
    seed: int,
) -> Iterator[FusedScores]:
    """Fuse each fold of the test set with weights that were learned on the other folds.

    Each class then returns to the scale of ``fusion``, which changes no AP. Standardised by test
    labels, a row would be far more accurate in a new domain than its sources' own rows.
    """
    rng = np.random.default_rng(seed)
    on_test = _fit_equal_fusion(evaluation, test)
    standard = [on_test.standardise(source, test.scores[source]) for source in fusion.sources]
    slopes = fusion.scale / on_test.scale
    intercepts = (fusion.offset - on_test.offset) / on_test.scale
    sample = sample_validation_scores(standard, test.targets, rng)
    fold_of = rng.permutation(len(test.targets)) % FOLDS
    for members in subsets:
        rows = _get_source_indices(fusion, members)
        subset = sample.select_sources(rows)
        weights = [fit_weights(subset.select_images(fold_of != fold)) for fold in range(FOLDS)]
        scores = np.empty(test.targets.shape, np.float32)
        for fold in range(FOLDS):
            held = fold_of == fold
            scores[held] = compute_weighted_sum(
                [standard[row][held] for row in rows], weights[fold]
            )
        mean_weights = np.mean(weights, axis=0)
        scores -= np.nansum(mean_weights * intercepts[rows], axis=0)
        scores /= np.nansum(mean_weights * slopes[rows], axis=0)
        yield FusedScores(members, "cross-fitted", scores, mean_weights)


def _fit_equal_fusion(evaluation: EvaluationScores, common: LabelledScores | None) -> Fusion:
    """Return an equal-weight fusion, standardised on ``common`` or else on held-out scores."""
    offsets, scales = [], []
    for source, covered in evaluation.covered.items():
        held = common or evaluation.held_out[source]
        offset, scale = fit_standardisation(held.scores[source], held.targets)
        offsets.append(np.where(covered, offset, np.nan))
        scales.append(scale)
    return Fusion(evaluation.sources, np.array(offsets), np.array(scales))


def _add_class_offsets(
    fusion: Fusion, evaluation: EvaluationScores, validation: ValidationScores | None
) -> Fusion:
    """Shift each source's classes so that the top score is right as often as possible.

    Raw scores are shifted only by validation images. No ranking within a class changes.
    """
    offset = fusion.offset.copy()
    for row, (source, covered) in enumerate(evaluation.covered.items()):
        images = validation or evaluation.held_out[source]
        targets = images.targets[:, covered]
        is_enabled = validation or evaluation.standardise
        if is_enabled and is_single_label(images.targets) and (targets > 0).any(axis=0).sum() > 1:
            scores = fusion.standardise(source, images.scores[source])[:, covered]
            counts = evaluation.training_counts.get(source, np.ones(covered.sum()))
            added = fit_class_offsets(scores, targets, counts, per_class=validation is not None)
            offset[row, covered] -= added * fusion.scale[row, covered]
    return replace(fusion, offset=offset)


def _convert_to_raw_scores(fusion: Fusion) -> Fusion:
    """Rescale the learned weights to give the same rankings from raw scores."""
    learned = {
        members: normalise_weights(weights / fusion.scale[_get_source_indices(fusion, members)])
        for members, weights in fusion.learned.items()
    }
    return Fusion(fusion.sources, fusion.offset * 0, np.ones_like(fusion.scale), learned)


def _get_source_indices(fusion: Fusion, members: tuple[str, ...]) -> list[int]:
    return [fusion.sources.index(name) for name in members]
