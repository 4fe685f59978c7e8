"""Late fusion: one score per class from the scores of several sources.

Scores are (images, classes) float32, with NaN columns for the classes that a source lacks.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from dfisher.errors import DfisherError

# A class's variance is shrunk towards the pooled one, which supplies the degrees of freedom that
# it lacks of _MIN_DEGREES, and always at least _MIN_PRIOR.
_MIN_DEGREES, _MIN_PRIOR = 30, 2


@dataclass(frozen=True, eq=False)
class Fusion:
    """A weighted sum, per class, of each source's standardised score."""

    sources: tuple[str, ...]

    offset: np.ndarray
    """(sources, classes): subtracted from the raw scores. NaN where the source lacks the class."""

    scale: np.ndarray
    """(sources, classes): then divides them."""

    learned: Mapping[tuple[str, ...], np.ndarray] = field(default_factory=dict)
    """The weights of combinations, each (its sources, classes). Empty means equal weights.

    Each combination is fitted for itself: a source that is redundant beside another has no weight
    there, and may have most of it without the other.
    """

    def fuse(
        self, scores: Mapping[str, np.ndarray], using: Sequence[str] | None = None
    ) -> np.ndarray:
        """Fuse the raw scores of the sources named (by default all) into (images, classes).

        Classes that none of them has are NaN.
        """
        members = self.resolve_sources(using)
        standardised = [self.standardise(name, scores[name]) for name in members]
        return compute_weighted_sum(standardised, self.get_weights(members))

    def standardise(self, source: str, scores: np.ndarray) -> np.ndarray:
        """Put one source's raw scores on the common scale."""
        row = self.sources.index(source)
        return (scores - self.offset[row].astype(np.float32)) / self.scale[row].astype(np.float32)

    def resolve_sources(self, using: Sequence[str] | None = None) -> tuple[str, ...]:
        """The sources named, checked and in the model's order."""
        for name in using or ():
            if name not in self.sources:
                raise DfisherError(
                    f"The model has no source named {name!r}. "
                    f"Choose from: {', '.join(self.sources)}."
                )
        return tuple(name for name in self.sources if not using or name in using)

    def get_weights(self, using: Sequence[str] | None = None) -> np.ndarray:
        """The weights of a combination, (its sources, classes): zero where one lacks the class."""
        members = self.resolve_sources(using)
        if members in self.learned:
            return self.learned[members]
        rows = [self.sources.index(name) for name in members]
        covered = ~np.isnan(self.offset[rows])
        if self.sources not in self.learned:
            return normalise_weights(covered)
        # Among many sources not every subset was fitted. The rest keep their proportions, with a
        # floor so that sources of no weight in the whole are still averaged among themselves.
        weights = normalise_weights(self.learned[self.sources])[rows]
        return normalise_weights((weights + 0.01) * covered)

    def restrict_sources(self, using: Sequence[str] | None) -> Self:
        """Return the fusion of the sources named, with the weights that they have here."""
        members = self.resolve_sources(using)
        rows = [self.sources.index(name) for name in members]
        weights = {members: self.get_weights(members)}
        return type(self)(members, self.offset[rows], self.scale[rows], weights)

    def to_json(self) -> dict[str, Any]:
        """Plain lists and dictionaries, which `from_json` reads back exactly."""
        return {
            "sources": list(self.sources),
            "offset": np.where(np.isnan(self.offset), None, self.offset).tolist(),  # type: ignore[call-overload]
            "scale": self.scale.tolist(),
            "learned": [
                {"sources": list(members), "weights": weights.tolist()}
                for members, weights in self.learned.items()
            ],
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """The inverse of `to_json`."""
        return cls(
            sources=tuple(saved["sources"]),
            offset=np.array(saved["offset"], float),
            scale=np.array(saved["scale"], float),
            learned={tuple(c["sources"]): np.array(c["weights"], float) for c in saved["learned"]},
        )


def normalise_weights(weights: np.ndarray) -> np.ndarray:
    """Scale (sources, classes) weights to sum to one in each class that has any."""
    total = weights.sum(axis=0)
    return weights / np.where(total > 0, total, 1)


def compute_weighted_sum(scores: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Sum each source's (images, classes) scores under (sources, classes) weights."""
    fused = np.zeros(scores[0].shape, np.float32)
    for values, weight in zip(scores, weights.astype(np.float32), strict=True):
        np.add(fused, values * weight, out=fused, where=weight > 0)
    fused[:, ~weights.any(axis=0)] = np.nan
    return fused


def fit_standardisation(scores: np.ndarray, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of one source's scores on held-out negatives, each (classes,).

    A standardised score says how unlike a negative the image is, which is comparable between
    classes however common each one is. Classes with few negatives shrink towards the source's other
    classes; with none at all, the scores stay as they are.
    """
    negative = (targets < 0) & ~np.isnan(scores)
    count = negative.sum(axis=0)
    if count.sum() < 2:
        return np.zeros(len(count)), np.ones(len(count))

    total = scores.sum(axis=0, where=negative, dtype=float)
    class_mean = np.where(count > 0, total / np.maximum(count, 1), total.sum() / count.sum())
    squares = np.square(scores - class_mean.astype(np.float32)).sum(0, where=negative, dtype=float)
    degrees = np.maximum(count - 1, 0)
    pooled = squares.sum() / max(degrees.sum(), 1)
    if pooled < 1e-12:
        return class_mean, np.ones(len(count))
    prior = np.maximum(_MIN_DEGREES - degrees, _MIN_PRIOR)
    return class_mean, np.sqrt((squares + prior * pooled) / (degrees + prior))
