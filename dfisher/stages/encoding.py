"""Encoding every image of a corpus, in every channel."""

import logging
from collections.abc import Mapping
from functools import partial
from itertools import batched, chain
from typing import Any

import numpy as np

from dfisher.dataset.corpus import Corpus, EncodedCorpus
from dfisher.errors import DfisherError
from dfisher.execution.context import CacheKey, Context
from dfisher.features.analysis_channels import list_analysis_channels
from dfisher.features.encoders import build_encoder, list_vector_inputs
from dfisher.features.extraction import ChannelOutput, extract_features, list_artifacts
from dfisher.features.reading import ChunkReader, IdentityEncoder
from dfisher.features.vocabulary import Vocabulary
from dfisher.sources.manifest import find_chunks
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store

_CHUNKS_PER_TASK = 64

_log = logging.getLogger(__name__)


def plan_vectors(
    context: Context, corpus: Corpus, vocabularies: Mapping[str, Vocabulary]
) -> dict[str, ChannelOutput]:
    """Return where each channel's vectors go, and how they are computed."""
    settings, outputs = context.settings, {}
    stored = settings.images.store_descriptors
    for name, channel in (settings.channels | list_analysis_channels(settings)).items():
        encoder = build_encoder(channel, vocabulary := vocabularies.get(name))
        inputs = list_vector_inputs(channel, vocabulary)
        descriptors = _build_key(context, corpus, "descriptors", channel.description).directory
        key = _build_key(context, corpus, "vectors", inputs)
        outputs[name] = ChannelOutput(
            key, channel.build_descriptor(), encoder, descriptors if stored else None
        )
    return outputs


def encode_corpora(
    context: Context, corpora: Mapping[str, Corpus], vocabularies: Mapping[str, Vocabulary]
) -> dict[str, EncodedCorpus]:
    """Encode each corpus."""
    encode = partial(encode_corpus, context, vocabularies=vocabularies)
    max_size = max(len(each.manifest) for each in corpora.values())
    results = context.map_stages(encode, corpora.values(), max_size)
    return dict(zip(corpora, results, strict=True))


def encode_corpus(
    context: Context, corpus: Corpus, vocabularies: Mapping[str, Vocabulary]
) -> EncodedCorpus:
    """Compute the vectors that are not stored."""
    settings, outputs = context.settings, plan_vectors(context, corpus, vocabularies)
    descriptors = _plan_descriptors(context, corpus) if settings.images.store_descriptors else []
    return _extract_corpus(context, corpus, outputs, descriptors)


def identify_corpus(context: Context, corpus: Corpus) -> EncodedCorpus:
    """Compute only the digests and signatures that are not stored, for an audit."""
    return _extract_corpus(context, corpus, {}, [])


def _extract_corpus(
    context: Context,
    corpus: Corpus,
    outputs: Mapping[str, ChannelOutput],
    descriptors: list[ChannelOutput],
) -> EncodedCorpus:
    settings = context.settings
    key = CacheKey("facts", {"source": corpus.origin, "max_side": settings.images.max_side})
    skipped = extract_features(
        context,
        f"Encoding {corpus.name}",
        corpus.manifest,
        ChunkReader(settings.storage_options, settings.images.max_side, settings.views),
        [*descriptors, *outputs.values()],
        identity_key=key,
        present=corpus.present,
    )
    _check_skipped(corpus, skipped)
    usable = corpus.present.copy()
    usable[list(skipped)] = False
    vectors = {name: list_artifacts(each.key, corpus.manifest) for name, each in outputs.items()}
    identities = list_artifacts(key, corpus.manifest)
    digests = _gather_digests(context, corpus, identities, usable)
    return EncodedCorpus(vectors, identities, digests, usable, skipped)


def _build_key(context: Context, corpus: Corpus, kind: str, inputs: Mapping[str, Any]) -> CacheKey:
    images = {"max_side": context.settings.images.max_side, "views": context.settings.views}
    return CacheKey(kind, {"source": corpus.origin, **images, "channel": inputs})


def _plan_descriptors(context: Context, corpus: Corpus) -> list[ChannelOutput]:
    return [
        ChannelOutput(
            _build_key(context, corpus, "descriptors", c.description),
            c.build_descriptor(),
            IdentityEncoder(),
        )
        for c in context.settings.channels.values()
    ]


def _check_skipped(corpus: Corpus, skipped: Mapping[int, str]) -> None:
    if 2 * len(skipped) > corpus.present.sum():
        row, reason = next(iter(skipped.items()))
        raise DfisherError(
            f"{len(skipped)} of the {corpus.present.sum()} images of {corpus.name} are unusable, "
            f"such as {corpus.manifest.table['image'][row]} ({reason}). Check {corpus.source}."
        )
    if skipped:
        _log.warning("Skipped %d unusable images in %s: see skipped.csv", len(skipped), corpus.name)


def _gather_digests(
    context: Context, corpus: Corpus, artifacts: tuple[str, ...], usable: np.ndarray
) -> np.ndarray:
    """Gather the chunks' digests into one artifact, so that a later command reads only that."""
    label, starts = f"Encoding {corpus.name}", corpus.manifest.starts

    def read_all() -> Arrays:
        digests, chunks = np.zeros(len(usable), np.uint64), find_chunks(usable, starts)
        groups = batched((artifacts[i] for i in chunks), _CHUNKS_PER_TASK, strict=False)
        parts = context.executor.map_ordered(partial(_read_digests, context.store), groups)
        for chunk, part in zip(chunks, chain(*parts), strict=True):
            digests[starts[chunk] : starts[chunk + 1]] = part
        return {"digests": digests}

    key = CacheKey("digests", {"facts": compute_fingerprint(artifacts, usable)})
    return context.cache_arrays(label, key, read_all)["digests"]


def _read_digests(store: Store, artifacts: tuple[str, ...]) -> list[np.ndarray]:
    return [store.read(name)["digests"] for name in artifacts]
