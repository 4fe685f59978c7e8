"""The stored sample of descriptors that vocabularies are fitted on.

Each source's images are drawn once and recorded. A few new images leave the sample alone, since a
new sample means a new vocabulary and every image encoded again.
"""

import logging
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from dfisher.dataset.corpus import Corpora, Corpus
from dfisher.execution.context import CacheKey, Context
from dfisher.features.extraction import ChannelOutput, extract_features, list_artifacts
from dfisher.features.reading import ChunkReader, IdentityEncoder
from dfisher.sources.manifest import Manifest, compute_shuffled_order, find_unchanged_rows
from dfisher.storage.fingerprints import compute_fingerprint

_CHUNK_SIZE = 64
_MAX_CHANGED_SHARE = 0.1
_MIN_SAMPLE_SHARE = 0.25  # of the size that a new sample would have

_log = logging.getLogger(__name__)


class Sample(NamedTuple):
    """One channel's sample. Its artifacts do not exist until :func:`extract_sample` has run."""

    manifests: dict[str, Manifest]
    """The images, by source."""
    outputs: dict[str, ChannelOutput]
    """How each source's part is computed."""

    @property
    def artifacts(self) -> list[str]:
        return [*list_artifacts(self.outputs[n].key, each) for n, each in self.manifests.items()]


def plan_samples(context: Context, corpora: Corpora) -> dict[str, Sample]:
    """Choose the images, and name each channel's artifacts."""
    settings, sources = context.settings, _choose_sources(context, corpora)
    images = -(-settings.sample.images // len(sources))
    manifests = {corpus.name: _draw_images(context, corpus, images) for corpus in sources}
    samples = {}
    for channel_name, channel in settings.channels.items():
        if not channel.has_vocabulary:
            continue
        outputs = {}
        for name, manifest in manifests.items():
            limit = -(-settings.sample.descriptors // (len(sources) * len(manifest)))
            inputs = {"max_side": settings.images.max_side, "most": limit, "seed": settings.seed}
            key = CacheKey("samples", {**channel.description, **inputs})
            outputs[name] = ChannelOutput(
                key, channel.build_descriptor(), IdentityEncoder(limit, settings.seed)
            )
        samples[channel_name] = Sample(manifests, outputs)
    return samples


def extract_sample(context: Context, samples: list[Sample]) -> None:
    """Write the missing artifacts of several channels' samples."""
    reader = ChunkReader(context.settings.storage_options, context.settings.images.max_side)
    manifests = samples[0].manifests if samples else {}

    def extract_source(name: str) -> None:
        outputs = [sample.outputs[name] for sample in samples]
        extract_features(context, f"Sampling {name}", manifests[name], reader, outputs)

    context.map_stages(extract_source, manifests, max(map(len, manifests.values()), default=0))


def _choose_sources(context: Context, corpora: Corpora) -> list[Corpus]:
    """Return the sources named by ``sample.sources``, or else every training source.

    A vocabulary kept from fewer sources would favour them: by 8 mAP, for sketches over photos.
    """
    names = context.settings.sample.sources or context.settings.train
    by_url = {corpora[name].origin: corpora[name] for name in names}
    # By size, so that neither the order of the arguments nor the paths matter.
    chosen = [by_url[url] for url in sorted(by_url)]
    return sorted(chosen, key=lambda corpus: corpus.manifest.table["size"][0].as_py())


def _draw_images(context: Context, corpus: Corpus, count: int) -> Manifest:
    """Return the recorded sample, or a new one if over a tenth of the source has changed since."""
    seed, manifest = context.settings.seed, corpus.manifest
    name = f"manifests/sample-{compute_fingerprint(corpus.origin, seed, count)}.parquet"
    image_count = corpus.listed_count

    def locate_images(sample: Manifest) -> Manifest:
        rows = find_unchanged_rows(sample.original, manifest.original)
        return sample.relocate(manifest.table, np.where(corpus.present[rows], rows, -1))

    def save_baseline(sample: Manifest) -> Manifest:
        counts = {"image_count": str(image_count), "present_count": str(sample.present.sum())}
        replace(sample, table=sample.original, metadata=counts).save(context.store, name)
        return sample

    if sample := Manifest.load(context.store, name):
        sample = locate_images(sample)
        if not sample.metadata and sample.present.mean() >= 0.5:  # 0.1.0's, under its own rule
            return save_baseline(sample)
        # A lower cap's images are a random subset of a higher one's, so a sample of them serves.
        is_enough = len(sample) >= _MIN_SAMPLE_SHARE * min(count, corpus.present.sum())
        changed_share = _estimate_changed_share(sample, image_count) if sample.metadata else 1
        if is_enough and changed_share <= _MAX_CHANGED_SHARE:
            return sample
        _log.warning("The images of %s have changed: fitting another vocabulary", corpus.name)
    # In the order of a new run's manifest, whatever the order in which rows were appended.
    rows = np.flatnonzero(corpus.present)
    rows = rows[pc.sort_indices(manifest.table["image"].take(rows))]
    rows = rows[compute_shuffled_order(manifest.table.select(["image", "size"]).take(rows))]
    rows = rows[np.random.default_rng(seed).permutation(len(rows))[:count]]
    if (manifest.table["size"].to_numpy() == 0).all() and pc.min(
        manifest.table["offset"]
    ).as_py() == 0:
        rows = np.sort(rows)  # A large Parquet source: read each window of row groups once.
    sample = Manifest.from_images(manifest.original.take(rows), _CHUNK_SIZE)
    return save_baseline(locate_images(sample))


def _estimate_changed_share(sample: Manifest, image_count: int) -> float:
    """Estimate the images added or removed since the draw, as a share of the source's size then."""
    kept_share = min(sample.present.sum() / int(sample.metadata["present_count"]), 1)
    added_share = max(image_count / int(sample.metadata["image_count"]) - kept_share, 0)
    return 1 - kept_share + added_share
