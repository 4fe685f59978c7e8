"""Learning curves and equal-size comparisons, which separate a source's quality from its size."""

from collections.abc import Mapping
from itertools import compress

import numpy as np

from dfisher.comparison.findings import Estimate, PairwiseDifference, Record
from dfisher.comparison.intervals import (
    compare_pairs,
    compute_joint_multiplier,
    draw_bootstrap,
    estimate_mean,
    measure_ap,
)
from dfisher.comparison.scores import LabelledScores


class CurvePoint(Record):
    """A source trained on part of its images."""

    images: int
    mAP: Estimate


class LearningCurve(Record):
    """One source's mAP by size, over the classes that all sources share, or else over its own."""

    classes: tuple[str, ...]
    points: tuple[CurvePoint, ...]


class EqualSize(Record):
    """The sources trained on the same number of images of each of the same classes."""

    positives: dict[str, int]
    """By class, how many examples each source was given."""

    mAP: dict[str, Estimate]
    duels: tuple[PairwiseDifference, ...]


def measure_learning_curve(
    classes: tuple[str, ...], test: LabelledScores, scores: Mapping[int, np.ndarray], seed: int
) -> LearningCurve:
    """Measure test mAP over ``classes``; ``scores`` holds the test scores by training size."""
    bootstrap = draw_bootstrap(test.targets, seed, test.groups)
    measures = {size: measure_ap(scores[size], test.targets, bootstrap) for size in sorted(scores)}
    scored = measures[max(measures)].known
    means = {size: estimate_mean(measure, scored) for size, measure in measures.items()}
    return LearningCurve(
        classes=tuple(compress(classes, scored)),
        points=tuple(CurvePoint(images=size, mAP=mean) for size, mean in means.items() if mean),
    )


def compare_at_equal_size(positives: dict[str, int], test: LabelledScores, seed: int) -> EqualSize:
    """Compare the test scores of the equalised sources, over the classes of ``positives``."""
    bootstrap = draw_bootstrap(test.targets, seed, test.groups)
    measures = {name: measure_ap(s, test.targets, bootstrap) for name, s in test.scores.items()}
    means = {name: estimate_mean(measure, measure.known) for name, measure in measures.items()}
    return EqualSize(
        positives=positives,
        mAP={name: mean for name, mean in means.items() if mean},
        duels=compare_pairs(measures, compute_joint_multiplier(list(measures.values()))),
    )
