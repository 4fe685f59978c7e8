"""Training a forest: directions for each channel, responses for each part, members in batches."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, count
from typing import Any

import numpy as np

from dfisher.config.settings import Settings
from dfisher.execution import worker_cache
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.upstream import stop_if_cancelled
from dfisher.learners.histograms.rows import TrainingWindows, WindowBatch
from dfisher.learners.histograms.sliding import ForestClassifier
from dfisher.learners.protocol import ProblemSize
from dfisher.maths.forests import members
from dfisher.maths.forests.directions import (
    POOL,
    Directions,
    compute_responses,
    draw_directions,
    learn_directions,
)
from dfisher.maths.forests.growth import GrowthOptions
from dfisher.maths.forests.splits import TrainingSample
from dfisher.maths.histograms.pyramids import Blocks
from dfisher.storage.store import Store

RIDGE_IMAGES = 8192
"""Directions are learned from at most this many images: the cost is cubic in them."""

SAMPLE_BYTES = 2**30
"""The most responses that one member grows from. Beyond it, the images are sharded."""

_BATCHES = 10


def fit_forest(context: Context, rows: TrainingWindows, label: str) -> ForestClassifier:
    """Grow into ``context.models`` the batches of trees or ferns that are not stored."""
    settings, forest, executor = context.settings, context.settings.forest, context.executor
    levels, class_count = settings.histograms.levels, len(rows.training_set.classes)
    pools = _store_directions(context, rows, label)
    inputs = {**forest.model_dump(), "directions": pools, "seed": settings.seed}
    key = CacheKey("classifiers", rows.cache_inputs | inputs)

    response_bytes = _count_response_bytes(settings, len(rows), class_count)
    shard_count = min(-(-response_bytes // SAMPLE_BYTES), forest.size)
    numbers = np.array_split(np.arange(forest.size), min(max(_BATCHES, shard_count), forest.size))
    batches = {f"{key.directory}/{index}": each for index, each in enumerate(numbers)}

    def grow_batches(missing: list[str]) -> None:
        # Images are sorted by class and assigned round-robin, so every shard has each class.
        (images, _), done = rows.sort_images(), count(1)

        def grow_shard(shard: int) -> None:
            own = {n: batches[n] for n in list(batches)[shard::shard_count] if n in missing}
            subset = rows.take(np.isin(rows.images, images[shard::shard_count]))
            for future in _submit_growth(context, pools, subset, own) if own else ():
                executor.gather([future])
                context.progress(label, next(done), len(missing))

        executor.map_concurrently(grow_shard, range(shard_count), 2 * executor.count_threads())

    context.run_stage(label, [key], grow_batches, artifacts=batches, store=context.models)
    scales = settings.histograms.scales
    return ForestClassifier(rows.channels, (*pools, *batches), class_count, levels, scales)


def estimate_memory(settings: Settings, size: ProblemSize, row_count: int) -> int:
    """Return the larger peak: of learning one channel's directions, or of growing."""
    # The responses, and their tiles.
    growing = 2 * min(_count_response_bytes(settings, row_count, size.class_count), SAMPLE_BYTES)
    channels = (settings.channels[name] for name in settings.histogram_channels)
    words = max(each.description.get("bins", each.words.count) for each in channels)
    bins = words * sum(4**level for level in range(settings.histograms.levels + 1))
    learned = min(size.image_count, RIDGE_IMAGES) * (settings.forest.tests == "learned")
    return max(growing, 4 * learned * (bins + 3 * learned))


def _count_response_bytes(settings: Settings, rows: int, classes: int) -> int:
    pool = (
        classes if settings.forest.tests == "learned" else POOL * (settings.histograms.levels + 1)
    )
    return 4 * rows * len(settings.histogram_channels) * pool


def _store_directions(context: Context, rows: TrainingWindows, label: str) -> list[str]:
    """Store each channel's pool of directions, and return the artifacts. Forests can share them."""
    settings, levels = context.settings, context.settings.histograms.levels
    images, training_set = rows.sample_balanced(RIDGE_IMAGES, settings.seed), rows.training_set
    sample, keys, tasks = rows.take(np.isin(rows.images, images)), [], {}
    for channel in rows.channels:
        own = replace(sample, channels=(channel,))
        parts, inputs = own.split_batches(context.store), {**own.cache_inputs, "levels": levels}
        if settings.forest.tests == "learned":
            positives = training_set.get_targets(training_set.rows[images]) > 0
            task = partial(_write_learned_directions, parts, levels, images, positives)
        else:
            inputs |= {"features": settings.forest.features, "seed": settings.seed}
            seed = [settings.seed, *channel.encode()]
            task = partial(
                _write_random_directions, parts[0], levels, settings.forest.features or 0, seed
            )
        keys.append(key := CacheKey("directions", {**inputs, "channel": channel}))
        tasks[key.directory] = partial(task, context.models, key.directory)

    def run_tasks(missing: list[str]) -> None:
        context.progress(label, 0, None)
        context.executor.gather([context.executor.submit(tasks[name]) for name in missing])

    context.run_stage(label, keys, run_tasks, store=context.models)
    return list(tasks)


def _write_random_directions(
    part: WindowBatch, levels: int, features: int, seed: list[int], models: Store, name: str
) -> None:
    bins = [part.read_word_maps()[0].size * 4**level for level in range(levels + 1)]
    models.write(name, draw_directions(bins, features, np.random.default_rng(seed)).to_arrays())


def _write_learned_directions(
    parts: list[WindowBatch],
    levels: int,
    images: np.ndarray,
    positives: np.ndarray,
    models: Store,
    name: str,
) -> None:
    """Fit on the mean of each image's rows, so that jitter smooths the problem and adds nothing."""
    counts = np.unique(np.concatenate([part.images for part in parts]), return_counts=True)[1]
    roots: Blocks = []
    for part in parts:
        stop_if_cancelled()
        blocks = part.build_pyramids(levels)
        roots = roots or [np.zeros((len(images), each.shape[1]), np.float32) for each in blocks]
        for row, index in enumerate(np.searchsorted(images, part.images)):
            for means, block in zip(roots, blocks, strict=True):
                means[index] += np.sqrt(block[row]) / int(counts[index])
    directions, corrections = learn_directions(roots, positives)
    models.write(name, {**directions.to_arrays(), "images": images, "corrections": corrections})


def _submit_growth(
    context: Context, pools: list[str], rows: TrainingWindows, batches: dict[str, np.ndarray]
) -> list[Any]:
    """Submit the tasks that grow ``batches`` of members from one shard of the rows."""
    settings, submit = context.settings, context.executor.submit
    growth = GrowthOptions(**settings.forest.model_dump(exclude={"size", "features"}))
    respond = partial(_compute_responses, context.models, pools, settings.histograms.levels)
    # Laying out the directions costs as much as a small part does, so tasks take several.
    groups = batched(rows.split_batches(context.store), 8, strict=False)
    responses = [submit(partial(respond, group)) for group in groups]
    sample = submit(partial(_build_sample, rows.labels, len(rows.training_set.classes)), *responses)
    grow = partial(_grow_members, growth, rows.images, settings.seed, context.models)
    return [submit(partial(grow, *batch), sample) for batch in batches.items()]


def _compute_responses(
    models: Store, names: list[str], levels: int, parts: Sequence[WindowBatch]
) -> np.ndarray:
    """The responses, as if the directions had not seen each row's image."""
    stored = [worker_cache.read(models, name) for name in names]
    pools = [Directions.from_arrays(arrays) for arrays in stored]
    responses = np.concatenate(
        [compute_responses(pools, part.build_pyramids(levels)) for part in parts]
    )
    images = np.concatenate([part.images for part in parts])
    for channel, arrays in enumerate(stored):
        if pools[channel].learned:
            seen = np.isin(images, arrays["images"])
            indices = np.searchsorted(arrays["images"], images[seen])
            responses[seen, channel] += arrays["corrections"][indices]
    return responses


def _build_sample(labels: np.ndarray, classes: int, *responses: np.ndarray) -> TrainingSample:
    return TrainingSample(np.concatenate(responses), labels, classes)


def _grow_members(
    growth: GrowthOptions,
    images: np.ndarray,
    seed: int,
    models: Store,
    name: str,
    numbers: np.ndarray,
    sample: TrainingSample,
) -> None:
    grow, grown = growth.build_grower(sample, images, seed), []
    for number in numbers:
        stop_if_cancelled()
        grown.append(grow(number))
    models.write(name, members.to_arrays(grown))
