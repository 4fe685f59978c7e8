"""The inputs of a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from dfisher.storage.fingerprints import compute_fingerprint


@dataclass(frozen=True)
class LabelledScores:
    """Labelled images, scored by models that never saw them."""

    targets: np.ndarray
    """(images, classes) int8: +1 positive, -1 negative, 0 ignored."""

    scores: Mapping[str, np.ndarray]
    """By source, raw (images, classes) float32 scores; NaN columns for classes that it lacks."""

    groups: np.ndarray | None = field(default=None, kw_only=True)
    """(images,): equal for copies of one photograph."""

    def select_images(self, mask: np.ndarray) -> Self:
        scores = {name: each[mask] for name, each in self.scores.items()}
        groups = None if self.groups is None else self.groups[mask]
        return replace(self, targets=self.targets[mask], scores=scores, groups=groups)

    def select_classes(self, mask: np.ndarray) -> Self:
        scores = {name: each[:, mask] for name, each in self.scores.items()}
        return replace(self, targets=self.targets[:, mask], scores=scores)


@dataclass(frozen=True)
class ValidationScores(LabelledScores):
    """Images like the test set's, scored by every source."""

    split_of: str | None = None
    """The training source that they were held out of, or None if the user gave them."""

    growth: Mapping[str, float] = field(default_factory=dict)
    """For a source that scored them before its final fit, how many times more images that had."""


@dataclass(frozen=True)
class EvaluationScores:
    """The held-out, validation and test scores of every source."""

    classes: tuple[str, ...]

    covered: Mapping[str, np.ndarray]
    """Every source, in order, with the classes that it has a classifier for: (classes,) bool."""

    held_out: Mapping[str, LabelledScores]
    """Every source, scored on its own held-out training rows, of which it may have none.

    These are optimistic, so they only standardise scores, and only without validation data.
    """

    validation: ValidationScores | None = None
    test: LabelledScores | None = None

    single_label: bool = False
    """Whether each test image has one class, so that accuracy is defined."""

    standardise: bool = True
    """False leaves scores raw, as in the paper."""

    training_counts: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By source, its number of training images of each class that it covers."""

    def select_models(self, names: Sequence[str]) -> Self:
        return replace(self, covered={name: self.covered[name] for name in names})

    def compute_fingerprint(self) -> str:
        sets = (*self.held_out.values(), self.validation, self.test)
        return compute_fingerprint(
            (self.classes, self.sources, self.single_label, self.standardise),
            (dict(self.covered), dict(self.training_counts)),
            [each and vars(each) for each in sets],
        )

    @property
    def sources(self) -> tuple[str, ...]:
        """The sources' names."""
        return tuple(self.covered)
