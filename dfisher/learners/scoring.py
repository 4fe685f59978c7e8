"""Scoring the stored vectors of the image table."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from dfisher.dataset.image_table import ImageTable
from dfisher.execution import worker_cache
from dfisher.execution.context import Context
from dfisher.learners.protocol import EncodedChunk, Prediction, Predictor
from dfisher.storage.store import Store

type _StoredChunk = tuple[dict[str, str], np.ndarray]  # artifacts by channel, and a mask

_MAX_SINGLE_TASK_IMAGES = 512


def predict_images(
    context: Context, label: str, predictor: Predictor, table: ImageTable, mask: np.ndarray
) -> Prediction:
    """Score the images of ``mask`` on the workers."""
    task = partial(predictor.predict, context.models)
    return Prediction.concatenate(
        map_vectors(context, label, task, table, predictor.channels, mask)
    )


def map_vectors[T](
    context: Context,
    label: str,
    function: Callable[[EncodedChunk], T],
    table: ImageTable,
    channels: Sequence[str],
    mask: np.ndarray,
) -> list[T]:
    """Call ``function`` on a worker for each chunk with an image of ``mask``."""
    items = [
        ({c: table.vector_artifacts[c][i] for c in channels}, mask[table.get_chunk_rows(i)])
        for i in table.find_chunks(mask)
    ]
    task = partial(_apply_to_chunks, function, context.store, table.views)
    # Temporary models are many and concurrent, so each can score a few images in one task.
    if context.scratch_directory and sum(len(each) for _, each in items) <= _MAX_SINGLE_TASK_IMAGES:
        return context.executor.gather([context.executor.submit(partial(task, items, True))])[0]
    return [*each for each in context.map_tasks(label, task, [[item] for item in items])]


def align_class_columns(
    scores: np.ndarray, own_classes: Sequence[str], classes: Sequence[str]
) -> np.ndarray:
    """Turn scores (images, own_classes) into (images, classes), with NaN for the other classes."""
    column_of = {name: index for index, name in enumerate(classes)}
    aligned = np.full((len(scores), len(classes)), np.nan, np.float32)
    aligned[:, [column_of[name] for name in own_classes]] = scores
    return aligned


def _apply_to_chunks[T](
    function: Callable[[EncodedChunk], T],
    store: Store,
    views: tuple[str, ...],
    chunks: Sequence[_StoredChunk],
    use_cache: bool = False,
) -> list[T]:
    read = partial(worker_cache.read, store) if use_cache else store.read
    return [
        function(EncodedChunk({c: read(name) for c, name in artifacts.items()}, views, mask))
        for artifacts, mask in chunks
    ]
