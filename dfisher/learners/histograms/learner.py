"""The histogram learner: choose the rows, fit without the held-out images, then fit on all."""

import numpy as np

from dfisher.config.settings import Settings
from dfisher.dataset.training_set import TrainingSet
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.histograms import forest, kernel_svm
from dfisher.learners.histograms.rows import augment_windows, find_regions
from dfisher.learners.protocol import Cost, FitResult, ProblemSize
from dfisher.learners.scoring import predict_images
from dfisher.maths.histograms.windows import list_sliding_windows
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint

_FIT_FUNCTIONS = {"svm": kernel_svm.fit_svm, "forest": forest.fit_forest}

# For estimates, in seconds of one core:
_FOREST_SECONDS = 3e-5  # to grow a tree, for each row
_FOREST_WINDOW_SECONDS = 1e-4
_DISTANCE_SECONDS = 4e-7  # between two pyramids of one channel
_TASK_COUNT = 8


class HistogramLearner:
    """Fits the one classifier that reads all the histogram channels."""

    def fit(self, context: Context, training_set: TrainingSet) -> FitResult:
        settings, kind = context.settings, context.settings.histograms.classifier
        label, held_out = f"Training {training_set.name} ({kind})", training_set.held_out
        rows = find_regions(context, training_set, settings.histogram_channels)
        rows = augment_windows(rows, settings.histograms.jitter, settings.seed)
        classifier = _FIT_FUNCTIONS[kind](context, rows, label)
        if not held_out.any():
            return FitResult(classifier, np.empty((0, classifier.classes), np.float32), self)
        inputs = {
            "classifier": compute_fingerprint(classifier.pieces),
            "windows": classifier.scales,
        }
        key, label = CacheKey("held-out", inputs), f"{label}: validating"

        def score_held_out() -> Arrays:
            with context.open_scratch(key) as scratch:
                fitted = _FIT_FUNCTIONS[kind](scratch, rows.take(~held_out[rows.table_rows]), label)
                found = predict_images(
                    scratch, f"{label}: scoring", fitted, training_set.table, held_out
                )
            return {"scores": found.scores}

        return FitResult(
            classifier, context.cache_arrays(label, key, score_held_out)["scores"], self
        )

    def estimate_cost(self, settings: Settings, size: ProblemSize) -> Cost:
        row_count = size.image_count * (1 + settings.images.mirror + settings.histograms.jitter)
        channel_count = len(settings.histogram_channels)
        window_count = len(list_sliding_windows(settings.histograms.scales))
        if settings.histograms.classifier == "forest":
            memory = forest.estimate_memory(settings, size, row_count)
            seconds = _FOREST_SECONDS * row_count * settings.forest.size
            scoring_seconds = _FOREST_WINDOW_SECONDS * window_count
        else:
            kernel_svm.validate_size(settings, row_count)
            memory = kernel_svm.estimate_memory(settings, row_count)
            seconds = _DISTANCE_SECONDS * row_count**2 * channel_count
            scoring_seconds = _DISTANCE_SECONDS * row_count * channel_count * window_count
        return Cost(2 * seconds, _TASK_COUNT, scoring_seconds, memory)

    def is_small_fit(self, training_set: TrainingSet) -> bool:
        return False
