"""Measuring one model that is trained on a union of images, as a stand-in for the user's own."""

import math
from collections.abc import Iterable, Sequence
from itertools import batched

import numpy as np

from dfisher.comparison.findings import Difference
from dfisher.comparison.intervals import (
    MARGINAL_MULTIPLIER,
    Measure,
    draw_bootstrap,
    estimate_difference,
)
from dfisher.comparison.recommendations.pool import Pool
from dfisher.comparison.recommendations.records import EvaluationSet
from dfisher.config.settings import Settings
from dfisher.features.analysis_channels import list_analysis_channels
from dfisher.learners.ridge import LabelledRows, RidgeProblem, RidgeSolver
from dfisher.maths.statistics.metrics import resample_average_precision, resample_smooth_accuracy
from dfisher.maths.statistics.splits import stratify_images
from dfisher.sources.labels import POSITIVE

type Union = frozenset[LabelledRows]

PENALTY, SOFTMAX_PENALTY = 0.3, 0.01
"""Weak, because a fine-tuned network fits wrong labels, and so must its stand-in."""
TEMPERATURE = 0.3
MEMORISATION = 0.75
"""The fraction of its wrong labels that a network passes on to its predictions.

Fisher vectors are so nearly orthogonal that a ridge fits a wrong label without harming the other
images. So this loss is charged explicitly, to the accuracy above chance.
"""

_FOLD_COUNT, _REPEAT_COUNT = 5, 5
# Leaving out one image unbalances its class, which biases a small set's scores. Above this size
# that is negligible, while the cost of leaving out a fold grows with its cube.
_MAX_FOLDED_IMAGES = 1000
_MAX_BATCH_SCORES = 2**26
_MAX_SOFTMAX_SCORES = 2**16  # of the largest union: a few seconds


class UnionEvaluator:
    """Measures unions on labelled target images. Any that a union holds are cross-validated."""

    def __init__(
        self,
        solver: RidgeSolver,
        pool: Pool,
        name: EvaluationSet,
        images: LabelledRows,
        settings: Settings,
        fraction: float,
    ) -> None:
        """A solver that takes passes over the vectors learns from ``fraction`` of each source."""
        seed, self._is_fisher = settings.seed, _has_fisher_vectors(settings)
        self._memorised = MEMORISATION * self._is_fisher * pool.select_wrong_labels()
        self._sample = solver.sample_images(pool.used, fraction)
        if name == "baseline":
            images = self._select_sampled(images)
        self.name, self.images = name, images
        self.sampled_fraction = float(self._sample.sum() / pool.used.sum())
        self._solver, self._single_label = solver, pool.single_label
        self._targets, groups = images.get_targets(), pool.table.duplicate_groups
        self._bootstrap = draw_bootstrap(self._targets, seed, groups[images.rows])
        # A softmax regression predicts fine-tuning best, but would need a fit for every fold.
        is_small = pool.used.sum() * len(pool.labels.classes) <= _MAX_SOFTMAX_SCORES
        is_softmax = is_small and pool.single_label and name != "baseline" and not self._is_fisher
        self._softmax_penalty = SOFTMAX_PENALTY if is_softmax else None
        self._measures: dict[Union, Measure] = {}
        self._groupings = []
        if name == "baseline" and len(images) <= _MAX_FOLDED_IMAGES:
            self._groupings = [_group_folds(pool, images, seed + i) for i in range(_REPEAT_COUNT)]

    def estimate_gains(self, pairs: Sequence[tuple[Union, Union]]) -> list[Difference]:
        """Return each pair's first score minus its second, with a paired interval."""
        self.measure_unions(union for pair in pairs for union in pair)
        gains = [
            estimate_difference(self._measures[first], self._measures[second], MARGINAL_MULTIPLIER)
            for first, second in pairs
        ]
        return [gain for gain in gains if gain]

    def estimate_gain(self, union: Union, reference: Union) -> Difference:
        return self.estimate_gains([(union, reference)])[0]

    def measure_unions(self, unions: Iterable[Union]) -> None:
        """Fit, all at once, the ``unions`` that have not been measured."""
        missing = [union for union in dict.fromkeys(unions) if union not in self._measures]
        shape = len(self._groupings) or 1, *self._targets.shape
        for batch in batched(missing, max(_MAX_BATCH_SCORES // math.prod(shape), 1), strict=False):
            problems = list(map(self._build_problem, batch))
            found = iter(
                self._solver.solve("Judging the sources", [p for p in problems if p.parts])
            )
            for union, (parts, *_) in zip(batch, problems, strict=True):
                scores, memorised = np.zeros(shape), 0.0  # Without training images, classes tie.
                if parts:
                    scores = _remove_prior(next(found), parts) if self._is_fisher else next(found)
                    memorised = self._memorised[[*part.rows for part in parts]].mean()
                self._measures[union] = self._measure_scores(scores.reshape(shape), memorised)

    def _build_problem(self, union: Union) -> RidgeProblem:
        parts = sorted(unite_parts(*map(self._select_sampled, union)), key=_get_first_row)
        return RidgeProblem(
            tuple(parts), self.images.rows, PENALTY, self._groupings, self._softmax_penalty
        )

    def _select_sampled(self, part: LabelledRows) -> LabelledRows:
        is_sampled = self._sample[part.rows]
        return part if is_sampled.all() else part.select(is_sampled)

    def _measure_scores(self, repeats: np.ndarray, memorised: float) -> Measure:
        inputs = self._targets, self._bootstrap.counts
        if self._single_label:
            accuracies = [resample_smooth_accuracy(each, *inputs, TEMPERATURE) for each in repeats]
            chance = 1 / repeats.shape[-1]
            fractions = (1 - memorised) * np.mean(accuracies, axis=0) + memorised * chance
        else:
            fractions = np.mean([resample_average_precision(each, *inputs) for each in repeats], 0)
        return Measure.from_fractions(fractions, self._bootstrap)


def unite_parts(*parts: LabelledRows) -> Union:
    """Return the union of the ``parts`` that have any images."""
    return frozenset(filter(len, parts))


def _has_fisher_vectors(settings: Settings) -> bool:
    return any(each.encoded_as == "fisher" for each in list_analysis_channels(settings).values())


def _remove_prior(scores: np.ndarray, parts: Sequence[LabelledRows]) -> np.ndarray:
    """On Fisher vectors, a ridge falls back on the classes' frequencies far more than a network."""
    return scores - 2 * sum(part.labels.counts for part in parts) / sum(map(len, parts))


def _get_first_row(part: LabelledRows) -> int:
    return part.rows[0]


def _group_folds(pool: Pool, images: LabelledRows, seed: int) -> np.ndarray:
    """Make one duplicate group of each stratified fold, with its images' copies in any source."""
    groups = pool.table.duplicate_groups
    positives, keys = images.labels.states == POSITIVE, pool.table.digests[groups[images.rows]]
    strata, ranks, _ = stratify_images(positives, keys, seed)
    renamed = np.arange(len(groups))
    renamed[groups[images.rows]] = len(groups) + (strata + ranks) % _FOLD_COUNT
    return renamed[groups]
