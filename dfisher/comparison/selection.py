"""Choosing the model that plain ``predict`` uses. No test label is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dfisher.maths.statistics.calibration import Calibration, is_single_label
from dfisher.maths.statistics.fusion import Fusion
lazy from dfisher.comparison.fusing import FOLDS, fit_fusion, get_usable_validation
lazy from dfisher.comparison.intervals import draw_bootstrap, estimate_difference, measure_ap
lazy from dfisher.comparison.scores import EvaluationScores, LabelledScores

UNION_PREFIX = "union:"


@dataclass(frozen=True, eq=False)
class DefaultModel:
    """One source's model, the model of a union of sources, or a late fusion."""

    fusion: Fusion
    """Over its members alone."""
    calibration: Calibration | None
    """Over its own classes. None if there was no image to fit it on."""

    @classmethod
    def calibrate(cls, fusion: Fusion, scores: np.ndarray, targets: np.ndarray) -> Self:
        """Fit the probabilities on fused ``scores`` of images that ``fusion`` has not seen."""
        columns, single_label = fusion.get_weights().any(axis=0), is_single_label(targets)
        if not (targets[:, columns] > 0).any():
            return cls(fusion, None)
        return cls(
            fusion,
            Calibration.fit(scores[:, columns], targets[:, columns], single_label=single_label),
        )

    @property
    def name(self) -> str:
        """The value of ``using`` that selects it."""
        return "+".join(self.fusion.sources)

    @property
    def sources(self) -> list[str]:
        """The sources that it learned from."""
        return self.name.removeprefix(UNION_PREFIX).split("+")

    def to_json(self) -> dict[str, Any]:
        calibration = self.calibration and self.calibration.to_json()
        return {"fusion": self.fusion.to_json(), "calibration": calibration}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        calibration = saved["calibration"] and Calibration.from_json(saved["calibration"])
        return cls(Fusion.from_json(saved["fusion"]), calibration)


def choose_members(
    evaluation: EvaluationScores, sources: Sequence[str], union: str | None, seed: int
) -> tuple[str, ...]:
    """Choose between the model ``union``, the fusion of ``sources``, and each of them alone.

    Without validation data the union is chosen: equal weights let a weak source outvote a strong
    one, and a source's own held-out images say nothing about another domain.
    """
    if union is None:
        return tuple(sources)
    if (validation := get_usable_validation(evaluation)) is None:
        return (union,)
    bootstrap = draw_bootstrap(validation.targets, seed, validation.groups)
    ap = {
        name: measure_ap(validation.scores[name], validation.targets, bootstrap)
        for name in (union, *sources)
    }
    fused = cross_fit_scores(evaluation, sources, seed)
    candidates = {
        (union,): ap[union],
        tuple(sources): measure_ap(fused, validation.targets, bootstrap),
    }
    if not ap[union].known.any():
        return (union,)
    best = max(candidates, key=lambda members: np.nanmean(candidates[members].value))
    # The best of many sources looks better than it is, so it must lead by a standard error.
    margins = {
        name: lead.low
        for name in sources
        if np.array_equal(evaluation.covered[name], evaluation.covered[union])
        and (lead := estimate_difference(ap[name], candidates[best], multiplier=1))
        and lead.low > 0
    }
    return (max(margins, key=margins.__getitem__),) if margins else best


def cross_fit_scores(evaluation: EvaluationScores, members: Sequence[str], seed: int) -> np.ndarray:
    """Fuse each fold of the validation images with offsets and weights fitted on the others."""
    evaluation, validation = evaluation.select_models(members), evaluation.validation
    assert validation is not None
    groups = np.arange(len(validation.targets)) if validation.groups is None else validation.groups
    _, first, group_of = np.unique(groups, return_index=True, return_inverse=True)
    by_class = np.argsort(validation.targets[first].argmax(axis=1), kind="stable")
    fold_of = (np.argsort(by_class) % FOLDS)[group_of]
    fused = np.empty(validation.targets.shape, np.float32)
    for fold in np.unique(fold_of):
        rest = replace(evaluation, validation=validation.select_images(fold_of != fold))
        held: LabelledScores = validation.select_images(fold_of == fold)
        fused[fold_of == fold] = fit_fusion(rest, seed, [tuple(members)]).fuse(held.scores)
    return fused
