"""What the pipeline requires of a learner, and of the classifier that it fits."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol, Self

import numpy as np

from dfisher.config.settings import Settings
from dfisher.dataset.training_set import TrainingSet
from dfisher.execution.context import Context
from dfisher.storage.artifacts import Arrays
from dfisher.storage.store import Store


class EncodedChunk(NamedTuple):
    """A classifier's input."""

    vectors: Mapping[str, Arrays]
    """By channel. Each image has a row for each of ``views``."""
    views: tuple[str, ...]
    images: np.ndarray | slice = slice(None)
    """The images to score."""


class Prediction(NamedTuple):
    """A classifier's output for some images."""

    scores: np.ndarray
    """(images, classes) float32."""
    probabilities: np.ndarray | None = None
    """(images, classes), from a calibrated model."""
    windows: np.ndarray | None = None
    """(images, classes, 4): each class's best window, from a classifier that slides one."""

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        columns = zip(*parts, strict=True)
        return cls._make(None if each[0] is None else np.concatenate(each) for each in columns)


class Predictor(Protocol):
    """Scores encoded images with artifacts of the model's store."""

    @property
    def channels(self) -> tuple[str, ...]:
        """The channels that it reads."""

    @property
    def pieces(self) -> tuple[str, ...]:
        """The artifacts that it reads."""

    def predict(self, models: Store, chunk: EncodedChunk) -> Prediction:
        """Score the selected images of ``chunk``."""


class ClassWeights(NamedTuple):
    """One class's score, as a linear function of an image's vectors."""

    weights: Mapping[tuple[str, int], np.ndarray]
    """By channel and view, flat."""
    bias: float


class Classifier(Predictor, Protocol):
    """What a learner fits: a frozen dataclass of JSON values."""

    def get_class_weights(self, models: Store, class_index: int) -> ClassWeights | None:
        """Return one class's weights, or None if the classifier is not linear."""


class FitResult(NamedTuple):
    classifier: Classifier
    held_out_scores: np.ndarray
    """(held-out images, classes), from before the classifier was refitted on them."""
    tuned_learner: Learner
    """The learner, with the hyperparameters that it chose now fixed."""


class ProblemSize(NamedTuple):
    image_count: int
    class_count: int
    is_timed: bool = False
    """Whether to estimate the time too, which takes a measurement."""
    sample: Mapping[str, Arrays] | None = None
    """By channel, the arrays of a few images."""
    thread_count: int = 1


class Cost(NamedTuple):
    """Of one fit. Sizes are in bytes."""

    seconds: float = 0
    """Of one core, summed over the tasks."""
    task_count: int = 1
    """How many tasks can run at once."""
    scoring_seconds: float = 0
    """Of one core, for one image."""
    memory: float = 0
    """On one worker, at the peak."""
    disk: float = 0


class Learner(Protocol):
    """Fits a classifier to some channels of a training set."""

    def fit(self, context: Context, training_set: TrainingSet) -> FitResult:
        """Train into ``context.models`` whatever is not stored there."""

    def estimate_cost(self, settings: Settings, size: ProblemSize) -> Cost:
        """Raises ``DfisherError`` if ``size`` is past the learner's limit."""

    def is_small_fit(self, training_set: TrainingSet) -> bool:
        """Whether a fit has so few rows that several should run at once."""
