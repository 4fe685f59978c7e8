"""Training one model for each training set."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from dfisher.comparison.training_sets import validate_negatives
from dfisher.config.settings import Settings
from dfisher.dataset.corpus import Corpora, Corpus
from dfisher.dataset.training_set import TrainingSet
from dfisher.errors import DfisherError
from dfisher.execution.context import Context
from dfisher.learners.ensemble import TrainedModel, build_learners, map_fits, train_model
from dfisher.learners.protocol import ProblemSize


def train_models(context: Context, sets: Mapping[str, TrainingSet]) -> dict[str, TrainedModel]:
    """Train whatever is not stored."""
    trained = map_fits(context, sets.values(), partial(train_model, context), sets.values())
    context.executor.clear_caches()
    return dict(zip(sets, trained, strict=True))


def estimate_problem_size(corpus: Corpus) -> ProblemSize:
    """Estimate the size of a source's training set from its listing."""
    return ProblemSize(int(corpus.present.sum()), len(corpus.labels.classes))


def validate_sources(settings: Settings, corpora: Corpora) -> None:
    """Refuse a source with no negatives, or past a learner's limit, before any image is read."""
    for name in settings.train:
        if len((labels := corpora[name].labels).classes) == 1 and not (
            settings.lender or settings.decisions
        ):
            validate_negatives(name, labels.take(np.flatnonzero(corpora[name].present)))
        try:
            for learner in build_learners(settings):
                learner.estimate_cost(settings, estimate_problem_size(corpora[name]))
        except DfisherError as error:
            raise DfisherError(f"{name} is too large. {error}") from None
