"""What a run will cost, from a few timed images, and whether it fits its disk and memory."""

import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dfisher.dataset.corpus import Corpora, Corpus
from dfisher.execution.context import Context
from dfisher.execution.executor import SerialExecutor
from dfisher.execution.process import limit_threads
from dfisher.execution.upstream import get_memory_limit
from dfisher.features.extraction import ChannelOutput, list_artifacts
from dfisher.features.reading import ChunkReader, IdentityEncoder
from dfisher.features.vocabulary import Vocabulary
from dfisher.learners.ensemble import build_learners
from dfisher.learners.protocol import ProblemSize
from dfisher.maths.matching.signatures import SIGNATURE_BYTES
from dfisher.report.plan import Plan, Resources
from dfisher.sources.manifest import Chunk
from dfisher.stages.encoding import plan_vectors
from dfisher.stages.sample import extract_sample, plan_samples
from dfisher.stages.training import estimate_problem_size
from dfisher.stages.vocabulary import fit_vocabularies, plan_vocabularies
from dfisher.storage.artifacts import Arrays
from dfisher.storage.filesystems import is_local
from dfisher.storage.records import RUN, get_version_header
from dfisher.storage.store import Store
lazy from dfisher.stages.durations import Workload

_PROBE_IMAGES = 8  # of each corpus
_TIMED_IMAGES, _MIN_TIMED_IMAGES = 48, 4  # in all, and of each corpus
_IMAGES_PER_PROBE = 128  # Outside a dry run, probes must add little to a small corpus.
_STAND_IN_IMAGES = 32  # behind a stand-in vocabulary
_IDLE_WORKER_BYTES = 400e6  # Python, the libraries and the kernels


class _Probe(NamedTuple):
    """The cost of one image, in all its views and channels."""

    seconds: float
    describe_seconds: float
    descriptors: float
    descriptor_bytes: float
    vector_bytes: float
    sample: Mapping[str, Arrays]
    """The probed images' arrays, by channel."""


def validate_run_cost(
    context: Context, corpora: Corpora, vocabularies: Mapping[str, Vocabulary], trains_sources: bool
) -> None:
    """Refuse, before any corpus is encoded, if the work that is left cannot fit.

    That work includes a fit on each whole source only if ``trains_sources``.
    """
    pending = _count_pending(context, context.store, corpora, vocabularies)
    if incomplete := [corpora[name] for name in pending if pending[name]]:
        [memory] = context.executor.gather([context.executor.submit(get_memory_limit)])
        probes = _probe_corpora(context, incomplete, vocabularies, timed=False)
        run, resources = context.store, Resources(1, memory)
        _build_plan(
            context, run, corpora, pending, probes, resources, training=trains_sources
        ).check()


def estimate_run_cost(context: Context, corpora: Corpora, run: Store, resources: Resources) -> Plan:
    """Plan ``run`` in an :func:`open_dry_run` context, with stand-ins for missing vocabularies."""
    samples = plan_samples(context, corpora)
    fitted = all(
        context.models.is_complete(r.directory)
        for r in plan_vocabularies(context, samples).values()
    )
    small = context
    if not fitted:
        sample = context.settings.sample.model_copy(
            update={"images": _STAND_IN_IMAGES, "descriptors": 2**15}
        )
        small = replace(context, settings=context.settings.model_copy(update={"sample": sample}))
        extract_sample(small, list((samples := plan_samples(small, corpora)).values()))
    vocabularies = fit_vocabularies(small, samples)
    pending = _count_pending(context, run, corpora, vocabularies)
    probes = _probe_corpora(context, list(corpora.by_name.values()), vocabularies, timed=True)
    plan = _build_plan(context, run, corpora, pending, probes, resources, sampling=not fitted)
    sizes, union = _list_problem_sizes(context, corpora)
    is_complete = (run.read_json(RUN) or {}).get("complete")
    largest = probes[max(sizes, key=sizes.__getitem__)]
    workload = Workload(
        settings=context.settings,
        thread_count=resources.threads,
        sizes=sizes,
        union=union,
        untrained=[name for name in sizes if pending[name] or not is_complete],
        evaluation_count=sum(count for name, count in plan.images.items() if name not in sizes),
        pending=pending,
        image_seconds={name: probe.seconds for name, probe in probes.items()},
        describe_seconds=largest.describe_seconds,
        descriptor_count=largest.descriptors,
        sample=largest.sample,
    )
    return replace(plan, seconds=workload.estimate_seconds(needs_vocabulary=not fitted))


@contextmanager
def open_dry_run(context: Context) -> Iterator[Context]:
    """Yield a stand-in for the run, in memory, that starts with its manifests and vocabularies."""
    store = Store(f"memory://dfisher-{uuid.uuid4().hex}")
    try:
        for directory in "manifests", "model/vocabularies":
            for name in context.store.list_sizes(directory):
                store.write_file(
                    f"{directory}/{name}", context.store.read_file(f"{directory}/{name}") or b""
                )
        store.write_json(RUN, get_version_header())
        with limit_threads():
            yield Context(store, context.settings, SerialExecutor())
    finally:
        store.remove("")


def _count_pending(
    context: Context, run: Store, corpora: Corpora, vocabularies: Mapping[str, Vocabulary]
) -> dict[str, int]:
    """Count, by corpus, how many images lack vectors in some channel."""
    pending = {}
    for name, corpus in corpora.by_name.items():
        keys = [output.key for output in plan_vectors(context, corpus, vocabularies).values()]
        done = {*run.list_complete(key.directory) for key in keys}
        names = zip(*(list_artifacts(key, corpus.manifest) for key in keys), strict=True)
        lacking, manifest = [not done.issuperset(each) for each in names], corpus.manifest
        pending[name] = int(corpus.present[np.repeat(lacking, np.diff(manifest.starts))].sum())
    return pending


def _list_problem_sizes(
    context: Context, corpora: Corpora
) -> tuple[dict[str, ProblemSize], ProblemSize | None]:
    """Return the size of each training source, and of their union if there are several."""
    sizes = {name: estimate_problem_size(corpora[name]) for name in context.settings.train}
    classes = {*corpora[name].labels.classes for name in sizes}
    union = ProblemSize(sum(size.image_count for size in sizes.values()), len(classes))
    return sizes, union if len(sizes) > 1 else None


def _build_plan(
    context: Context,
    run: Store,
    corpora: Corpora,
    pending: dict[str, int],
    probes: Mapping[str, _Probe],
    resources: Resources,
    *,
    sampling: bool = False,
    training: bool = True,
) -> Plan:
    """Estimate the disk and the memory."""
    settings, first = context.settings, next(iter(probes.values()))
    disk, memory = dict.fromkeys(["vectors", "descriptors", "model"], 0.0), 0.0
    for name in filter(pending.get, probes):
        probe, chunk_size = probes[name], np.diff(corpora[name].manifest.starts).max()
        stored = probe.descriptor_bytes * settings.images.store_descriptors
        disk["vectors"] += pending[name] * (probe.vector_bytes + SIGNATURE_BYTES)
        disk["descriptors"] += pending[name] * stored
        # A chunk exists twice while its batches are joined.
        memory = max(memory, 2 * chunk_size * max(probe.vector_bytes, stored))
    sizes, union = _list_problem_sizes(context, corpora)
    fitted = [size for name, size in sizes.items() if training and pending[name]]
    fitted += [union] if fitted and union else []
    for size, learner in product(fitted, build_learners(settings)):
        fit = learner.estimate_cost(settings, size._replace(sample=first.sample))
        disk["model"] += fit.disk
        memory = max(memory, fit.memory)
    if sampling:
        images = min(settings.sample.images, sum(pending[name] for name in settings.train))
        count = min(
            settings.sample.descriptors * len(settings.channels), images * first.descriptors
        )
        disk["sample"] = count * first.descriptor_bytes / max(first.descriptors, 1)
    if not settings.images.store_descriptors:
        del disk["descriptors"]
    counts = {name: int(corpus.present.sum()) for name, corpus in corpora.by_name.items()}
    memory += _IDLE_WORKER_BYTES
    return Plan(counts, pending, disk, _get_free_disk(run), memory, {}, resources)


def _probe_corpora(
    context: Context,
    corpora: Sequence[Corpus],
    vocabularies: Mapping[str, Vocabulary],
    *,
    timed: bool,
) -> dict[str, _Probe]:
    settings = context.settings
    reader = ChunkReader(settings.storage_options, settings.images.max_side, settings.views)
    timed_count = max(_TIMED_IMAGES // max(len(corpora), 2), _MIN_TIMED_IMAGES)
    count, min_step = (timed_count, 1) if timed else (_PROBE_IMAGES, _IMAGES_PER_PROBE)
    items = [
        (_choose_probe_images(corpus, count, min_step), plan_vectors(context, corpus, vocabularies))
        for corpus in corpora
    ]
    probe = partial(_run_probe, timed, timed or settings.images.store_descriptors)
    task, isolated_task = (partial(probe, r) for r in (reader, replace(reader, isolated=True)))
    found = context.executor.map_ordered(task, items, isolated_task)
    return {corpus.name: each for corpus, each in zip(corpora, found, strict=True)}


def _choose_probe_images(corpus: Corpus, count: int, min_step: int) -> Chunk:
    rows = np.flatnonzero(corpus.present)
    rows = rows[:: max(-(-len(rows) // count), min_step)]
    return Chunk("probe", corpus.manifest.table.take(rows))


def _run_probe(
    timed: bool,
    count_descriptors: bool,
    reader: ChunkReader,
    item: tuple[Chunk, dict[str, ChannelOutput]],
) -> _Probe:
    chunk, outputs = item
    count = len(chunk.images)
    channels = {name: (output.descriptor, output.encoder) for name, output in outputs.items()}
    if timed:  # Load the kernels first.
        reader.read(replace(chunk, images=chunk.images.slice(0, 1)), channels, identify=True)
    start = time.perf_counter()
    vectors = reader.read(chunk, channels, identify=True).arrays
    encoded_at = time.perf_counter()
    raw = {name: (output.descriptor, IdentityEncoder()) for name, output in outputs.items()}
    descriptors = [*reader.read(chunk, raw).arrays.values()] if count_descriptors else []
    return _Probe(
        (encoded_at - start) / count,
        (time.perf_counter() - encoded_at) / count,
        sum(len(arrays["values"]) for arrays in descriptors) / count,
        sum(map(_count_bytes, descriptors)) / count,
        sum(map(_count_bytes, vectors.values())) / count,
        vectors,
    )


def _count_bytes(arrays: Arrays) -> int:
    return sum(array.nbytes for array in arrays.values())


def _get_free_disk(run: Store) -> float | None:
    if not is_local(run.url):
        return None
    directory = Path(run.url)
    return shutil.disk_usage(
        next(each for each in (directory, *directory.parents) if each.exists())
    ).free
