"""Training the multi-kernel SVM: distances by blocks, then the weights, then blocks of classes."""

from functools import partial

import numpy as np

from dfisher.config.settings import Settings
from dfisher.errors import DfisherError
from dfisher.execution.context import CacheKey, Context
from dfisher.learners.histograms.rows import TrainingWindows, WindowBatch
from dfisher.learners.histograms.sliding import SvmClassifier
from dfisher.maths.histograms.chi_squared import HistogramTable, SparseHistograms
from dfisher.maths.histograms.kernel import Kernel, compute_distances
from dfisher.maths.histograms.svm import BinarySvm, KernelSvm, fit_binary_svm
from dfisher.maths.histograms.weights import build_uniform_kernel, learn_kernels
from dfisher.storage.store import Store

MAX_ROWS = 8192
"""The distances between this many rows take 2 GB at the paper's settings, on every worker."""

_VALIDATION_IMAGES = 4096
_CLASS_BLOCK = 16


def validate_size(settings: Settings, row_count: int) -> None:
    """Refuse a training set whose kernel would be too large."""
    if row_count > MAX_ROWS:
        augmented = settings.histograms.jitter or settings.images.mirror
        fewer = "lower histograms.jitter and turn images.mirror off" if augmented else "cap classes"
        raise DfisherError(
            f"The kernel SVM would train on {row_count:,} rows. Its cost grows with their "
            f"square, so it takes at most {MAX_ROWS:,}. Use --preset bosch-forest, which has no "
            f"such limit, or {fewer}."
        )


def estimate_memory(settings: Settings, row_count: int) -> int:
    """The square of uint16 distances, and the strips, half its size, that it is joined from."""
    return 3 * row_count**2 * len(settings.histogram_channels) * (settings.histograms.levels + 1)


def fit_svm(context: Context, rows: TrainingWindows, label: str) -> SvmClassifier:
    """Train the SVMs into ``context.models``, unless they are stored."""
    settings, levels = context.settings, context.settings.histograms.levels
    rows, signs = _assign_signs(rows)
    validate_size(settings, len(rows))
    inputs = {**settings.svm.model_dump(), "levels": levels, "seed": settings.seed}
    key = CacheKey("classifiers", rows.cache_inputs | inputs)
    train = partial(_train_machines, context, rows, signs, label)
    context.run_stage(label, [key], lambda names: train(*names), store=context.models)
    scales = settings.histograms.scales
    return SvmClassifier(rows.channels, (key.directory,), signs.shape[1], levels, scales)


def _assign_signs(rows: TrainingWindows) -> tuple[TrainingWindows, np.ndarray]:
    """The distinct rows, and their signs (rows, classes).

    An image of two classes has a region for each, and neither says anything of the other class.
    """
    identity = np.column_stack([rows.images, rows.views, rows.windows])
    _, first, merged = np.unique(identity, axis=0, return_index=True, return_inverse=True)
    shown = np.zeros((len(first), len(rows.training_set.classes) + 1), bool)
    shown[merged, rows.labels] = True
    targets = rows.training_set.get_targets(rows.table_rows[first])
    return rows.take(first), np.where(targets > 0, shown[:, :-1], targets)


def _train_machines(
    context: Context, rows: TrainingWindows, signs: np.ndarray, label: str, name: str
) -> None:
    settings, submit, gather = context.settings, context.executor.submit, context.executor.gather
    batches, levels = rows.split_batches(context.store), settings.histograms.levels
    blocks = [slice(i, i + _CLASS_BLOCK) for i in range(0, signs.shape[1], _CLASS_BLOCK)]
    steps = len(batches) + len(blocks) + 1
    context.progress(label, 0, steps)

    sparse = [submit(partial(_sparsify_batch, batch, levels)) for batch in batches]
    strips = [
        submit(partial(_compute_strip, batch, levels), *sparse[i:])
        for i, batch in enumerate(batches)
    ]
    for done, finished in enumerate([submit(len, strip) for strip in strips], 1):
        gather([finished])
        context.progress(label, done, steps)
    square = submit(_assemble_matrix, *strips)
    del strips

    # One row of each image, or a copy would be validated against its own original.
    chosen = np.searchsorted(rows.images, rows.sample_balanced(_VALIDATION_IMAGES, settings.seed))
    weigh = partial(_choose_kernels, settings.svm.learn_weights, chosen, signs[chosen])
    [kernels] = gather([submit(weigh, square)])
    tasks = [
        partial(_fit_machines, signs[:, each], kernels[each], settings.svm.c) for each in blocks
    ]
    machines: list[BinarySvm] = []
    for done, future in enumerate([submit(task, square) for task in tasks], len(batches) + 1):
        machines += gather([future])[0]
        context.progress(label, done, steps)
    del square
    gather([submit(partial(_write_svm, context.models, name, machines), *sparse)])
    context.progress(label, steps, steps)


def _sparsify_batch(batch: WindowBatch, levels: int) -> list[SparseHistograms]:
    return [SparseHistograms.from_dense(block) for block in batch.build_pyramids(levels)]


def _compute_strip(batch: WindowBatch, levels: int, *later: list[SparseHistograms]) -> np.ndarray:
    """Return the distances from this batch to itself and all later ones. The rest are symmetric."""
    tables = [HistogramTable.from_dense(block) for block in batch.build_pyramids(levels)]
    return np.concatenate([compute_distances(rows, tables, len(batch.artifacts)) for rows in later])


def _assemble_matrix(*strips: np.ndarray) -> np.ndarray:
    count = len(strips[0])
    square = np.empty((*strips[0].shape[:3], count), strips[0].dtype)
    for strip in strips:
        start = count - len(strip)
        own = slice(start, start + strip.shape[3])
        square[start:, ..., own] = strip
        square[own, ..., start:] = strip.swapaxes(0, 3)
    return square


def _choose_kernels(
    learn: bool, rows: np.ndarray, signs: np.ndarray, square: np.ndarray
) -> list[Kernel]:
    if not learn:
        return [build_uniform_kernel(square)] * signs.shape[1]
    if len(rows) < len(square):
        square = np.stack([square[row][..., rows] for row in rows])
    return learn_kernels(square, signs)


def _fit_machines(
    signs: np.ndarray, kernels: list[Kernel], cost: float, square: np.ndarray
) -> list[BinarySvm]:
    return [fit_binary_svm(square, *each, cost) for each in zip(signs.T, kernels, strict=True)]


def _write_svm(
    models: Store, name: str, machines: list[BinarySvm], *sparse: list[SparseHistograms]
) -> None:
    models.write(name, KernelSvm.from_machines(machines, sparse).to_arrays())
