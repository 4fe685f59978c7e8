"""A training set's model: one classifier from each learner, and the weights of their scores."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic

from dfisher.config.settings import Settings
from dfisher.dataset.image_table import ImageTable
from dfisher.dataset.training_set import TrainingSet
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.histograms.sliding import ForestClassifier, SvmClassifier
from dfisher.learners.linear import LinearClassifier, LinearLearner
from dfisher.learners.protocol import Classifier, EncodedChunk, FitResult, Learner, Prediction
from dfisher.learners.scoring import predict_images
from dfisher.maths.statistics.blending import fit_blend_weights
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store
lazy from dfisher.learners.histograms.learner import HistogramLearner

CLASSIFIERS: dict[str, type] = {
    "linear": LinearClassifier,
    "svm": SvmClassifier,
    "forest": ForestClassifier,
}


@dataclass(frozen=True)
class Ensemble:
    """Everything learned from one training set."""

    classes: tuple[str, ...]
    classifiers: tuple[Classifier, ...]
    weights: tuple[float, ...]

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(sorted({*classifier.channels for classifier in self.classifiers}))

    @property
    def pieces(self) -> tuple[str, ...]:
        return tuple(*classifier.pieces for classifier in self.classifiers)

    def predict(self, models: Store, chunk: EncodedChunk) -> Prediction:
        parts = [each.predict(models, chunk) for each in self.classifiers]
        windows = next((part.windows for part in parts if part.windows is not None), None)
        return Prediction(self.blend_scores([part.scores for part in parts]), windows=windows)

    def blend_scores(self, scores: Sequence[np.ndarray]) -> np.ndarray:
        """Return the weighted sum of the classifiers' scores."""
        return np.tensordot(np.array(self.weights, np.float32), np.asarray(scores), axes=1)

    def to_json(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in CLASSIFIERS.items()}
        classifiers = [{"kind": kinds[type(each)], **vars(each)} for each in self.classifiers]
        return {"classes": self.classes, "classifiers": classifiers, "weights": self.weights}

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        classifiers: tuple[Classifier, ...] = tuple(
            pydantic.TypeAdapter(CLASSIFIERS[each["kind"]]).validate_python(each)
            for each in saved["classifiers"]
        )
        return cls(tuple(saved["classes"]), classifiers, tuple(saved["weights"]))


class TrainedModel(NamedTuple):
    """An ensemble, and how it was trained."""

    model: Ensemble
    examples: TrainingSet
    held_out_scores: np.ndarray
    """(held-out images, the model's classes), from before the model was refitted on them."""
    tuned_learners: tuple[Learner, ...]

    @property
    def held_out_targets(self) -> np.ndarray:
        """Shaped like ``held_out_scores``: +1, −1, or 0 to ignore."""
        return self.examples.get_targets(np.flatnonzero(self.examples.held_out))


def build_learners(settings: Settings) -> list[Learner]:
    """Return a linear learner for each channel of vectors, and one for all histogram channels."""
    # Mirror images help where objects face either way, and hurt where they all face one. So there
    # is also a classifier without them, and the blend decides.
    learners: list[Learner] = [
        LinearLearner(channel, view_count, settings.classifier.c)
        for channel in settings.channels
        if channel not in settings.histogram_channels
        for view_count in sorted({1, len(settings.views)})
    ]
    return [*learners, HistogramLearner()] if settings.histogram_channels else learners


def train_model(context: Context, training_set: TrainingSet) -> TrainedModel:
    """Fit every learner, and blend their scores on the held-out images."""
    fits = fit_learners(context, build_learners(context.settings), training_set)
    classifiers, scores, learners = zip(*fits, strict=True)
    weights = np.full(len(scores), 1 / len(scores))
    if context.settings.fusion.standardise and len(scores) > 1:
        targets = training_set.get_targets(np.flatnonzero(training_set.held_out))
        weights = fit_blend_weights(list(scores), targets)
    model = Ensemble(training_set.classes, classifiers, tuple(weights.tolist()))
    return TrainedModel(model, training_set, model.blend_scores(scores), learners)


def predict_cached(
    context: Context, label: str, model: Ensemble, table: ImageTable, mask: np.ndarray
) -> Prediction:
    """Score the images of ``mask``, unless that result is stored."""
    vectors = table.fingerprint_images(mask, model.channels)
    key = CacheKey("scores", {"model": compute_fingerprint(model.to_json()), "vectors": vectors})

    def compute_arrays() -> Arrays:
        fields = predict_images(context, label, model, table, mask)._asdict()
        return {name: array for name, array in fields.items() if array is not None}

    if not mask.any():
        return Prediction(np.empty((0, len(model.classes)), np.float32))
    return Prediction(**context.cache_arrays(label, key, compute_arrays, classes=model.classes))


def fit_learners(
    context: Context, learners: Iterable[Learner], training_set: TrainingSet
) -> list[FitResult]:
    return map_fits(context, [training_set], lambda each: each.fit(context, training_set), learners)


def map_fits[T](
    context: Context,
    training_sets: Iterable[TrainingSet],
    fit: Callable[[Any], T],
    items: Iterable[Any],
) -> list[T]:
    """Call ``fit``, which trains on some of ``training_sets``, for each item.

    Small fits run concurrently. Large ones run in turn, so that each has the workers' caches.
    """
    learners = build_learners(context.settings)
    if all(learner.is_small_fit(each) for each in training_sets for learner in learners):
        return context.executor.map_concurrently(fit, items)
    results = []
    for item in items:
        results.append(fit(item))
        context.executor.clear_caches()
    return results
