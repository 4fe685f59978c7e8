"""The detector of images unlike the rest of their source. They are listed, and kept.

``score`` is an image's similarity to its nearest neighbours, as a fraction of the source's median.
"""

from functools import partial

import numpy as np

from dfisher.audit.issues import IssueTable, IssueType
from dfisher.dataset.training_set import TrainingSet
from dfisher.execution.context import CacheKey, Context
from dfisher.features.analysis_channels import list_analysis_channels
from dfisher.learners.ridge.problems import VectorReader
from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.cosines import compute_cosines
from dfisher.maths.statistics.splits import hash_keys
from dfisher.storage.artifacts import Arrays

_MAX_RELATIVE_SIMILARITY = 0.4
_NEIGHBOUR_COUNT = 3
_MIN_IMAGES = 20
# Neighbours are sought in a sample, so that the cost stays linear: of this many values in all.
_REFERENCE_VALUES = 2**21
_REFERENCE_COUNTS = 32, 1024
_MAX_BLOCKS = 256  # of each channel: in a Fisher vector, the region that is the whole image
_TASK_ROWS = 4096


def detect_outliers(context: Context, training_set: TrainingSet) -> IssueTable:
    table, rows, settings = training_set.table, training_set.own_rows, context.settings
    channels = list(list_analysis_channels(settings))
    if not channels or len(np.unique(training_set.split_keys[rows])) < _MIN_IMAGES:
        return IssueTable.concatenate(table, [])
    label, mask = f"Finding outliers in {training_set.name}", table.select_rows(rows)
    keys, executor = training_set.split_keys, context.executor
    open_reader = partial(VectorReader.from_rows, context.store, table, channels)

    def measure_all() -> Arrays:
        artifacts = (names[0] for names in open_reader(rows[:1]).artifacts)
        block_counts = (context.store.read(name, ["blocks"])["blocks"] for name in artifacts)
        length = BLOCK * sum(min(int(each), _MAX_BLOCKS) for each in block_counts)
        count = np.clip(_REFERENCE_VALUES // length, *_REFERENCE_COUNTS)
        distinct = rows[np.unique(keys[rows], return_index=True)[1]]
        chosen = np.sort(distinct[np.argsort(hash_keys(keys[distinct], settings.seed))[:count]])
        references = executor.submit(_read_references, open_reader(chosen))
        spans = np.split(rows, range(_TASK_ROWS, len(rows), _TASK_ROWS))
        tasks = (partial(_measure_similarity, keys[chosen], open_reader(s), keys[s]) for s in spans)
        context.progress(label, 0, None)
        parts = executor.gather([executor.submit(each, references) for each in tasks])
        return {"similarity": np.concatenate(parts)}

    images = table.fingerprint_images(mask, channels)
    key = CacheKey("analyses", {"outliers": images, "blocks": _MAX_BLOCKS, "seed": settings.seed})
    similarity = context.cache_arrays(label, key, measure_all)["similarity"]
    scores = similarity / max(np.median(similarity), 1e-6)
    order = np.argsort(scores)[: np.count_nonzero(scores < _MAX_RELATIVE_SIMILARITY)]
    return IssueTable.from_rows(table, IssueType.OUTLIER, rows[order], score=scores[order])


def _read_references(images: VectorReader) -> list[Packed]:
    return [
        Packed.concatenate([chunk.take(offsets).truncate(_MAX_BLOCKS) for chunk, offsets in chunks])
        for chunks in images.iterate_chunks()
    ]


def _measure_similarity(
    reference_keys: np.ndarray, images: VectorReader, keys: np.ndarray, references: list[Packed]
) -> np.ndarray:
    """Return each image's mean cosine with its nearest references, its own copies aside."""
    by_channel = [
        np.vstack([compute_cosines(chunk, own)[offsets] for chunk, offsets in chunks])
        for chunks, own in zip(images.iterate_chunks(), references, strict=True)
    ]
    cosines = np.mean(by_channel, axis=0)
    cosines[keys[:, None] == reference_keys] = -1
    return np.sort(cosines, axis=1)[:, -_NEIGHBOUR_COUNT:].mean(axis=1)
