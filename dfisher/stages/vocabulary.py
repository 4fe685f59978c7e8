"""Fitting each channel's PCA and mixture. The sample stays on the workers; only sums are sent."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from dfisher.config.settings import ChannelSettings
from dfisher.errors import DfisherError
from dfisher.execution.checkpoints import Checkpoints
from dfisher.execution.context import CacheKey, Context
from dfisher.features.reading import concatenate_descriptors
from dfisher.features.vocabulary import Vocabulary
from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.fisher.em import Batch, EmState, StepwiseEm
from dfisher.maths.fisher.mixture import Gmm, Statistics
from dfisher.maths.fisher.pca import Moments, Projection
from dfisher.stages.sample import Sample
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store

_SHARD_SIZE = 2**18  # descriptors; a task on fewer would be mostly overhead
_HELD_OUT_DIVISOR = 32  # one point in this many
_BATCH_POINTS_PER_IMAGE, _MIN_LAST_BATCH = 512, 128


class _Shard(NamedTuple):
    """One worker's part of the projected sample."""

    points: np.ndarray  # shuffled
    held_out: np.ndarray


def plan_vocabularies(context: Context, samples: Mapping[str, Sample]) -> dict[str, CacheKey]:
    """Return what each channel's vocabulary depends on."""
    settings, keys = context.settings, {}
    for name, sample in samples.items():
        inputs = {"sample": compute_fingerprint(sample.artifacts), "seed": settings.seed}
        inputs |= (channel := settings.channels[name]).vocabulary.model_dump()
        if channel.encoded_as == "words":
            inputs |= asdict(build_em(channel, 0))
            del inputs["last_batch"]  # It follows from the sample.
        keys[name] = CacheKey("vocabularies", inputs)
    return keys


def fit_vocabularies(context: Context, samples: Mapping[str, Sample]) -> dict[str, Vocabulary]:
    """Return each channel's vocabulary, fitting those that are not stored."""
    keys = plan_vocabularies(context, samples)

    def load_or_fit(channel: str) -> Vocabulary:
        label, name = f"Fitting the {channel} vocabulary", keys[channel].directory

        def fit_and_save(_: list[str]) -> None:
            _fit_vocabulary(context, label, channel, samples[channel], name).save(context.models)
            Checkpoints(context.store, name).clear()

        context.run_stage(label, [keys[channel]], fit_and_save, store=context.models)
        return Vocabulary.load(context.models, name)

    return dict(zip(keys, context.executor.map_concurrently(load_or_fit, keys), strict=True))


def build_em(channel: ChannelSettings, image_count: int) -> StepwiseEm:
    """With few images, their own sampling error exceeds that of a larger batch."""
    if channel.encoded_as == "words":
        em = StepwiseEm(channel.words.count, hard=True)
    else:
        em = StepwiseEm(channel.vocabulary.gaussians, channel.vocabulary.variance_floor)
    point_count = _BATCH_POINTS_PER_IMAGE * image_count
    last_batch = np.clip(point_count // em.gaussians, _MIN_LAST_BATCH, em.last_batch)
    return replace(em, last_batch=int(last_batch))


def _fit_vocabulary(
    context: Context, label: str, channel: str, sample: Sample, name: str
) -> Vocabulary:
    store, executor, seed = context.store, context.executor, context.settings.seed
    settings = context.settings.channels[channel].vocabulary
    image_count, artifacts = sum(map(len, sample.manifests.values())), sample.artifacts
    em = build_em(context.settings.channels[channel], image_count)
    context.progress(label, 0, None)

    count = min(-(-context.settings.sample.descriptors // _SHARD_SIZE), len(artifacts))
    groups = [tuple(artifacts[i::count]) for i in range(count)]
    # Each channel's first shard, which does the warm-up alone, goes to a different worker.
    samples = [
        executor.submit(partial(_read_sample, store, group), worker_index=i)
        for i, group in enumerate(groups, list(context.settings.channels).index(channel))
    ]
    moments = executor.gather([executor.submit(_compute_moments, s) for s in samples])
    size = sum(each.size for each in moments)
    if size < 2 * em.gaussians:
        unit, key = ("words", "words.count") if em.hard else ("Gaussians", "vocabulary.gaussians")
        raise DfisherError(
            f"The training images gave {size} {channel} descriptors, too few for "
            f"{em.gaussians} {unit}. Check that the images are readable and larger than a "
            f"patch, or set channels.{channel}.min_side or a smaller {key}."
        )
    samples = [part for part, each in zip(samples, moments, strict=True) if each.size]
    pooled = Moments.merge(each for each in moments if each.size)
    projection = Projection.fit(pooled, settings.dimensions, xy=settings.xy)
    shards = [executor.submit(partial(_project_sample, projection, seed), part) for part in samples]
    del samples

    def run_e_step(gmm: Gmm, batch: Batch | None = None) -> Statistics:
        task = partial(_run_e_step, em, Gmm(gmm.weights, gmm.means, gmm.variances), batch)
        return Statistics.merge(executor.gather([executor.submit(task, s) for s in shards]))

    checkpoints = Checkpoints(store, name)
    if latest := checkpoints.find_latest():
        state = _deserialise_state(store.read(latest))
    else:
        [state] = executor.gather([executor.submit(partial(_warm_up, em, seed), shards[0])])
        state = state._replace(score=run_e_step(em.build_gmm(state)).mean_log_likelihood)
    for state in chain([state], em.iterate_rounds(state, size, run_e_step)):  # noqa: B020
        context.progress(label, state.steps, state.steps if state.done else None)
        if checkpoint := checkpoints.get_name_if_due(state.steps):
            store.write(checkpoint, _serialise_state(state))
            checkpoints.remove_older(checkpoint)
    return Vocabulary(name, projection, em.build_gmm(state))


def _read_sample(store: Store, artifacts: tuple[str, ...]) -> Descriptors:
    return concatenate_descriptors(
        Descriptors(**store.read(name, Descriptors._fields)) for name in artifacts
    )


def _compute_moments(sample: Descriptors) -> Moments:
    return Moments.from_values(sample.values)


def _project_sample(projection: Projection, seed: int, sample: Descriptors) -> _Shard:
    """Hold out the last images' points: those of one image are too alike to be split."""
    points = projection(sample)
    split = len(points) - max(len(points) // _HELD_OUT_DIVISOR, 1)
    order = np.random.default_rng(seed).permutation(split or 1)
    return _Shard(points.take(order, axis=0), points[split:].copy())


def _warm_up(em: StepwiseEm, seed: int, shard: _Shard) -> EmState:
    return em.warm_up(shard.points, shard.held_out, seed)


def _run_e_step(em: StepwiseEm, gmm: Gmm, batch: Batch | None, shard: _Shard) -> Statistics:
    return em.run_e_step(*shard, gmm, batch)


def _serialise_state(state: EmState) -> Arrays:
    fields = {**state.running._asdict(), **state._asdict()}
    return {key: np.asarray(value) for key, value in fields.items() if key != "running"}


def _deserialise_state(arrays: Arrays) -> EmState:
    fields: dict[str, Any] = {key: a if a.ndim else a.item() for key, a in arrays.items()}
    return EmState(Statistics._make(fields.pop(key) for key in Statistics._fields), **fields)
