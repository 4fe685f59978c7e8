"""Many long vectors, where no closed form is affordable: a few passes of the linear learner."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import NamedTuple, cast

import numpy as np

from dfisher.dataset.image_table import ImageTable
from dfisher.dataset.training_set import TrainingSet
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.progress import ignore_progress
from dfisher.learners.linear import LinearClassifier, LinearLearner
from dfisher.learners.protocol import Prediction
from dfisher.learners.ridge.problems import LabelledRows, RidgeProblem
from dfisher.learners.scoring import map_vectors
from dfisher.maths.statistics.splits import stratify_images
from dfisher.sources.labels import POSITIVE

_FOLD_COUNT = 2  # Together the folds' fits then cost as much as one fit to all rows.
_MIN_SAMPLED_IMAGES = 4096  # of each source
_MAX_OMITTED_FRACTION = 0.1  # of the training rows, which one fit leaves out in place of folds
_TOLERANCE = 0.5  # about two passes
_MAX_STRATIFIED_ROWS = 8192  # Beyond this a fold is whole chunks, so each chunk is read once.


def count_sampled_images(image_count: int, fraction: float) -> int:
    """Return how many of a source's images to learn from, where ``fraction`` was requested."""
    return math.ceil(min(image_count, max(fraction * image_count, _MIN_SAMPLED_IMAGES)))


class _Fit(NamedTuple):
    """One model of a problem."""

    problem_index: int
    training: LabelledRows
    is_scored: np.ndarray
    """The mask of the problem's scored rows that this model scores."""


@dataclass(frozen=True, eq=False)
class StreamingSolver:
    """Approximates ridge by SVMs with C = 1 / penalty, and leave-group-out by cross-validation."""

    context: Context
    table: ImageTable
    channels: tuple[str, ...]

    def sample_images(self, mask: np.ndarray, fraction: float) -> np.ndarray:
        table, sample = self.table, np.zeros_like(mask)
        for own in (mask & table.select_sources(name) for name in table.corpora):
            image_count = count_sampled_images(own.sum(), fraction)
            sample |= table.sample_chunks(own, image_count, self.context.settings.seed)
        return sample

    def solve(self, label: str, problems: Sequence[RidgeProblem]) -> list[np.ndarray]:
        executor, done = self.context.executor, count(1)
        fits = [*self._plan_fits(index, problem) for index, problem in enumerate(problems)]
        scores = [
            np.zeros((len(each.scored_rows), len(each.parts[0].labels.classes)), np.float32)
            for each in problems
        ]

        def run_fit(item: tuple[int, _Fit]) -> None:
            position, (index, training, is_scored) = item
            rows, penalty = problems[index].scored_rows[is_scored], problems[index].penalty
            scores[index][is_scored] = self._predict(position, training, rows, penalty)
            self.context.progress(label, next(done), len(fits))

        self.context.progress(label, 0, len(fits))
        executor.map_concurrently(run_fit, enumerate(fits), executor.count_threads())
        executor.clear_caches()
        # A problem's own folds stand in for every grouping.
        repeat_counts = (len(problem.get_groupings(self.table)) for problem in problems)
        return [np.tile(each, (n, 1)) for each, n in zip(scores, repeat_counts, strict=True)]

    def _plan_fits(self, index: int, problem: RidgeProblem) -> Iterator[_Fit]:
        """If many scored rows are trained on, all go to folds, so their scores are comparable."""
        training, rows = LabelledRows.concatenate(problem.parts), problem.scored_rows
        groups, indices = self.table.duplicate_groups, training.find_rows(rows)
        if not len(seen := training.select(indices[indices >= 0])):
            yield _Fit(index, training, np.ones(len(rows), bool))
            return
        # No class may lose more of its positives than it would in a fold.
        is_few = len(seen) <= _MAX_OMITTED_FRACTION * len(training) and np.all(
            _FOLD_COUNT * seen.labels.counts <= training.labels.counts
        )
        folds = np.zeros(len(rows)) if is_few else self._assign_folds(training, rows)
        for is_scored in filter(np.any, (folds == fold for fold in range(_FOLD_COUNT))):
            rest = training.select(~np.isin(groups[training.rows], groups[rows[is_scored]]))
            if len(rest):
                yield _Fit(index, rest, is_scored)

    def _assign_folds(self, training: LabelledRows, rows: np.ndarray) -> np.ndarray:
        """Return the fold of each of ``rows``. Copies have the same one."""
        table, groups = self.table, self.table.duplicate_groups
        folds = np.searchsorted(table.chunk_starts, np.arange(len(table)), side="right")
        if np.count_nonzero(training.find_rows(rows) >= 0) <= _MAX_STRATIFIED_ROWS:
            positives, trained = training.labels.states == POSITIVE, groups[training.rows]
            seed = self.context.settings.seed
            strata, ranks, _ = stratify_images(positives, table.digests[trained], seed)
            folds[trained] = strata + ranks
        return folds[groups[rows]] % _FOLD_COUNT

    def _predict(
        self, position: int, training: LabelledRows, rows: np.ndarray, penalty: float
    ) -> np.ndarray:
        """``position`` keeps the scratch directories of equal concurrent fits apart."""
        table, scored = self.table, self.table.select_rows(rows)
        indices, nothing = training.find_rows(np.arange(len(table))), np.zeros(len(table), bool)
        labels = training.labels.take(indices)
        training_set = TrainingSet("", table, labels, indices >= 0, nothing, nothing, table.digests)
        inputs = {**training_set.get_cache_inputs(self.channels), "c": 1 / penalty, "fit": position}
        settings, scores = self.context.settings, []
        if len(labels.classes) == 1:
            # The hinge loss gives all images whose chance is under a half one score. With several
            # classes only their order matters, and it is faster.
            classifier = settings.classifier.model_copy(update={"loss": "logistic"})
            settings = settings.model_copy(update={"classifier": classifier})
        context = replace(self.context, settings=settings, progress=ignore_progress)
        with context.open_scratch(CacheKey("ridge", inputs)) as scratch:
            for channel in self.channels:
                fit = LinearLearner(channel, 1, 1 / penalty, _TOLERANCE).fit(scratch, training_set)
                linear = cast(LinearClassifier, fit.classifier)
                predict = partial(linear.predict, scratch.models, is_exact=False)
                parts = map_vectors(scratch, "", predict, table, [channel], scored)
                scores.append(Prediction.concatenate(parts).scores)
        return np.mean(scores, axis=0)[np.searchsorted(np.flatnonzero(scored), rows)]
