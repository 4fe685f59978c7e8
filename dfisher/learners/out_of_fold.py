"""Scores of a model's own training images, from fits that did not see them."""

import numpy as np

from dfisher.execution.context import Context
from dfisher.learners.ensemble import TrainedModel
from dfisher.learners.trials import Trial, run_trials

# Accuracy falls by about 3 points without a fifth of a small training set, and by 1 without a
# fifteenth. Smaller folds than _FOLD_IMAGES would only remove a bias below the sampling error.
MIN_FOLD_COUNT, _MAX_FOLD_COUNT = 5, 15
_FOLD_IMAGES = 100


def count_folds(image_count: int, max_fold_count: int = _MAX_FOLD_COUNT) -> int:
    return min(max(image_count // _FOLD_IMAGES, MIN_FOLD_COUNT), max_fold_count)


def score_out_of_fold(
    context: Context, trained: TrainedModel, min_count: float, max_fold_count: int = _MAX_FOLD_COUNT
) -> tuple[np.ndarray, np.ndarray]:
    """Return rows of the training set, and their scores.

    These are the held-out rows if there are ``min_count``, and otherwise as many folds as hold
    that many images.
    """
    training_set, seed = trained.examples, context.settings.seed
    own = training_set.held_out & ~training_set.borrowed
    fold_count = count_folds(len(training_set.own_rows), max_fold_count)
    if own.sum() >= min_count or not (folds := training_set.split_folds(fold_count, seed)):
        return np.flatnonzero(own), trained.held_out_scores[own[training_set.held_out]]
    folds = folds[: 1 + np.searchsorted(np.cumsum([fold.sum() for fold in folds]), min_count)]
    trials = [Trial(trained, training_set.restrict_images(~fold), fold) for fold in folds]
    scores = run_trials(context, f"Cross-validating {training_set.name}", trials)
    rows = np.concatenate([*map(np.flatnonzero, folds)])
    return np.sort(rows), np.concatenate(scores)[np.argsort(rows)]
