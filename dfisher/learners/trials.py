"""Training a model again on another training set. Only the scores are kept."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import NamedTuple

import numpy as np

from dfisher.dataset.training_set import TrainingSet
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.progress import ignore_progress
from dfisher.learners.ensemble import Ensemble, TrainedModel, fit_learners, map_fits
from dfisher.learners.scoring import predict_images
from dfisher.storage.fingerprints import compute_fingerprint


class Trial(NamedTuple):
    reference: TrainedModel
    """The model whose hyperparameters and blend are reused, so that no image is held out."""
    training_set: TrainingSet
    scored: np.ndarray
    """The mask of the images to score."""

    @property
    def key(self) -> CacheKey:
        model, training_set = self.reference.model, self.training_set.clear_held_out()
        inputs = {
            "reference": compute_fingerprint(model.to_json()),
            "scored": training_set.table.fingerprint_images(self.scored, model.channels),
        }
        return CacheKey("trials", inputs | training_set.get_cache_inputs(model.channels))


def run_trials(context: Context, label: str, trials: Sequence[Trial]) -> list[np.ndarray]:
    """Return each trial's scores, (scored images, the classes of its training set)."""
    keys, done = [trial.key for trial in trials], count(1)
    by_name = {key.directory: (key, trial) for key, trial in zip(keys, trials, strict=True)}

    def run_missing(missing: list[str]) -> None:
        def run_trial(name: str) -> None:
            key, (reference, training_set, scored) = by_name[name]
            with replace(context, progress=ignore_progress).open_scratch(key) as scratch:
                fits = fit_learners(
                    scratch, reference.tuned_learners, training_set.clear_held_out()
                )
                classifiers = tuple(fit.classifier for fit in fits)
                model = Ensemble(training_set.classes, classifiers, reference.model.weights)
                prediction = predict_images(scratch, label, model, training_set.table, scored)
                context.store.write(name, {"scores": prediction.scores})
            context.progress(label, next(done), len(missing))

        map_fits(context, (trial.training_set for trial in trials), run_trial, missing)
        context.executor.clear_caches()

    context.run_stage(label, keys, run_missing)
    return [context.store.read(key.directory)["scores"] for key in keys]
