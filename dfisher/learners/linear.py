"""The linear learner: choose C on held-out images, then train blocks of classes with it."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dfisher.config.settings import Settings
from dfisher.dataset.training_set import TrainingSet
from dfisher.execution import worker_cache
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.linear_fits import CLASS_BLOCK, WEIGHT_COPIES, BlockTrainer, count_partitions
from dfisher.learners.partitions import SHUFFLE_BYTES
from dfisher.learners.protocol import (
    ClassWeights,
    Cost,
    EncodedChunk,
    FitResult,
    Prediction,
    ProblemSize,
)
from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.products import (
    BATCH,
    Sketcher,
    add_rows,
    compute_products,
    compute_scores,
    estimate_scores,
)
from dfisher.maths.linear.sgd import TOLERANCE
from dfisher.maths.statistics.metrics import compute_average_precision
from dfisher.storage.store import Store

_SEARCH_IMAGES = 8192  # C is chosen on about this many at most
_DEFAULT_C, _C_FACTOR, _MAX_MOVES = 4.0, 4, 4
_MIN_GAIN = 0.001  # in mean AP; smaller differences are noise
_MIN_STANDARD_ERRORS = 2
_SCORED_FRACTION, _STEPPED_FRACTION = 0.5, 0.2  # of the (row, class) pairs, in a typical pass
# For estimates, with an allowance for uneven tasks. The search is all the candidates for C.
_TYPICAL_PASSES, _SEARCH_PASSES = 9, 12
_GROUPED_FRACTION = 0.85  # of the time that blocks would take alone
_MAX_COPIED_FRACTION = 0.75  # of a chunk; scoring the rest takes less time than copying more


@dataclass(frozen=True)
class LinearClassifier:
    """One channel's one-vs-rest classifiers."""

    channels: tuple[str, ...]
    pieces: tuple[str, ...]
    """One artifact for each block of classes."""
    c: float
    views: int
    """How many of an image's views it averages, from the first."""

    def predict(self, models: Store, chunk: EncodedChunk, is_exact: bool = True) -> Prediction:
        """Unless ``is_exact``, scores may be only as exact as those of a training pass."""
        packed = Packed.from_arrays(chunk.vectors[self.channels[0]])
        by_view = np.arange(len(packed.filled)).reshape(-1, len(chunk.views))
        rows = by_view[chunk.images, : self.views].ravel()
        if len(rows) < _MAX_COPIED_FRACTION * len(packed.filled):
            packed, rows = packed.take(rows), np.arange(len(rows))
        blocks = (worker_cache.read(models, name) for name in self.pieces)
        multiply = compute_scores if is_exact else estimate_scores
        scores = np.hstack([multiply(packed, each["weights"]) + each["bias"] for each in blocks])
        return Prediction(scores[rows].reshape(-1, self.views, scores.shape[1]).mean(axis=1))

    def get_class_weights(self, models: Store, class_index: int) -> ClassWeights:
        index, column = divmod(class_index, CLASS_BLOCK)
        block = worker_cache.read(models, self.pieces[index])
        weights = block["weights"][:, column].ravel() / self.views
        by_view = {(self.channels[0], view): weights for view in range(self.views)}
        return ClassWeights(by_view, float(block["bias"][column]))


@dataclass(frozen=True)
class LinearLearner:
    """Fits a :class:`LinearClassifier` by SGD."""

    channel: str
    view_count: int
    c: float | None
    """None to choose it on the held-out images."""
    tolerance: float = TOLERANCE

    def fit(self, context: Context, training_set: TrainingSet) -> FitResult:
        label = (
            f"Training {training_set.name} ({self.channel}{', all views' * (self.view_count > 1)})"
        )
        trainer = BlockTrainer(
            context, training_set, self.channel, self.view_count, label, self.tolerance
        )
        c = self.c or _choose_c(trainer)
        key, starts = (
            _build_key("classifiers", trainer, c),
            range(0, len(training_set.classes), CLASS_BLOCK),
        )
        blocks = {
            f"{key.directory}/{index}": (c, slice(start, start + CLASS_BLOCK))
            for index, start in enumerate(starts)
        }
        scores = trainer.fit_missing(key, context.models, blocks, refit=True)
        classifier = LinearClassifier((self.channel,), tuple(blocks), c, self.view_count)
        return FitResult(classifier, np.hstack(scores), replace(self, c=c))

    def estimate_cost(self, settings: Settings, size: ProblemSize) -> Cost:
        if size.sample is None:
            return Cost()
        vectors = Packed.from_arrays(size.sample[self.channel])
        length, row_count = vectors.filled.shape[1] * BLOCK, size.image_count * self.view_count
        block_size = min(size.class_count, CLASS_BLOCK)
        buffer = min(SHUFFLE_BYTES, row_count * vectors.codes.nbytes / len(vectors.filled))
        memory = buffer + WEIGHT_COPIES * 4 * block_size * length
        cost = Cost(memory=memory, disk=4 * size.class_count * length)
        if not size.is_timed:
            return cost
        block_count, options = -(-size.class_count // CLASS_BLOCK), settings.classifier
        partitions = options.partitions or count_partitions(
            row_count, size.class_count, size.thread_count
        )
        passes = _TYPICAL_PASSES * partitions**0.4 * (5 if options.rule == "primal" else 1)
        width = size.class_count / block_size * (_GROUPED_FRACTION if block_count > 2 else 1)
        searched_count = 0 if self.c else min(_SEARCH_IMAGES * self.view_count, row_count)
        searched_count = searched_count * block_size // size.class_count
        step_seconds, scoring_seconds = _measure_row_seconds(vectors, block_size)
        return cost._replace(
            seconds=(passes * width * row_count + _SEARCH_PASSES * searched_count) * step_seconds,
            task_count=partitions * block_count,
            scoring_seconds=scoring_seconds * self.view_count * size.class_count / block_size,
        )

    def is_small_fit(self, training_set: TrainingSet) -> bool:
        return count_partitions(len(training_set.rows) * self.view_count, 1) == 1


def search_regularisation(
    measure: Callable[..., dict[float, np.ndarray]], positive_count: int
) -> float:
    """Start at the default C and the one below, and move on while that clearly helps.

    ``measure`` gives each class's AP. A mean gain is not clear if their scatter could explain it,
    or one of the ``positive_count`` held-out positives.
    """
    best, lower = _DEFAULT_C, _DEFAULT_C / _C_FACTOR
    quality = measure(best, lower)

    def is_better(candidate: float, reference: float) -> bool:
        gains = quality[candidate] - quality[reference]
        error = gains.std() / max(len(gains) - 1, 1) ** 0.5
        return gains.mean() > max(_MIN_GAIN, 1 / positive_count, _MIN_STANDARD_ERRORS * error)

    if not (is_better(lower, best) or is_better(best, lower)):
        return best
    step = 1 / _C_FACTOR if is_better(lower, best) else _C_FACTOR
    for _ in range(_MAX_MOVES):
        if best * step not in quality:
            quality |= measure(best * step)
        if not is_better(best * step, best):
            break
        best *= step
    return best


def _build_key(kind: str, trainer: BlockTrainer, c: float | None) -> CacheKey:
    settings = trainer.context.settings
    inputs = settings.classifier.model_dump(include={"loss", "rule", "partitions"})
    inputs |= {"c": c, "views": trainer.view_count, "seed": settings.seed}
    return CacheKey(kind, trainer.training_set.get_cache_inputs([trainer.channel]) | inputs)


def _choose_c(trainer: BlockTrainer) -> float:
    """Return the C that ranks the held-out images best."""
    key = _build_key("searches", trainer, None)
    subset = _subsample(trainer.training_set, trainer.context.settings.seed)
    targets = subset.get_targets(np.flatnonzero(subset.held_out))
    if not ((targets > 0).any(axis=0) & (targets < 0).any(axis=0)).any():
        return _DEFAULT_C
    trainer = replace(trainer, training_set=subset, label=f"{trainer.label}: choosing C")

    def measure(*candidates: float) -> dict[float, np.ndarray]:
        fits = {f"{key.directory}/{c:g}": (c, slice(None)) for c in candidates}
        scores = trainer.fit_missing(key, trainer.context.store, fits, refit=False)
        quality = np.array([compute_average_precision(each, targets) for each in scores])
        is_defined = ~np.isnan(quality).any(axis=0)
        return dict(zip(candidates, quality[:, is_defined], strict=True))

    return search_regularisation(measure, int(np.count_nonzero(targets > 0)))


def _subsample(training_set: TrainingSet, seed: int) -> TrainingSet:
    """Keep a few whole chunks, so that the rest are not read, and the images of one block."""
    table, classes = training_set.table, training_set.classes
    if len(training_set.rows) > _SEARCH_IMAGES:
        mask = table.sample_chunks(training_set.used, _SEARCH_IMAGES, seed)
        training_set = training_set.restrict_images(mask).draw_held_out(seed)
    if len(classes) <= CLASS_BLOCK:
        return training_set
    columns = np.sort(np.random.default_rng(seed).permutation(len(classes))[:CLASS_BLOCK])
    block = training_set.restrict_classes([classes[i] for i in columns])
    is_positive = (block.get_targets(block.rows) > 0).any(axis=1)
    return block.restrict_images(table.select_rows(block.rows[is_positive]))


def _measure_row_seconds(vectors: Packed, class_count: int) -> tuple[float, float]:
    """Time one row's step, and then its scores, as part of a full batch."""
    rows = vectors.split()
    batch = Packed.concatenate([rows[i % len(rows)] for i in range(BATCH)])
    weights = np.ones((batch.filled.shape[1], class_count, BLOCK), np.float32)
    draws, centre = np.random.default_rng(0).random((BATCH, class_count)), weights[:, 0].copy()
    sketcher = Sketcher.from_centre(centre, batch)

    def step_batch() -> None:
        copied = Packed.concatenate(batch.split())
        compute_products(copied, weights, draws < _SCORED_FRACTION, sketcher)
        add_rows(weights, copied, draws < _STEPPED_FRACTION, centre)

    def measure_seconds(function: Callable[[], object]) -> float:
        return min(timeit.repeat(function, number=1, repeat=2)) / BATCH  # The first loads kernels.

    return measure_seconds(step_batch), measure_seconds(partial(compute_scores, batch, weights))
