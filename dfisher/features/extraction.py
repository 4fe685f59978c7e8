"""Writing one artifact for each chunk and channel, from pixels or from stored descriptors."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import batched
from typing import NamedTuple

import numpy as np

from dfisher.execution.context import CacheKey, Context
from dfisher.features.reading import BATCH_SIZE, ChunkReader, Encoder, IdentityEncoder, SkipReasons
from dfisher.maths.descriptors.protocol import Descriptor
from dfisher.sources.fetch import NOT_FOUND
from dfisher.sources.manifest import Chunk, Manifest, find_chunks
from dfisher.storage.artifacts import Arrays
from dfisher.storage.store import Store

_ABSENT = "not in the source"
"""The reason recorded for a row whose image was absent when its chunk was encoded."""
_UNKNOWN_TO_FIRST_RELEASE = "not an image of a known format, or its header is damaged"
"""A reason that only 0.1.0 records. It read neither HEIC nor float colour TIFF."""


class ChannelOutput(NamedTuple):
    """One directory of artifacts, and how they are computed."""

    key: CacheKey
    descriptor: Descriptor
    encoder: Encoder
    descriptor_directory: str | None = None
    """Where the descriptors are stored, if they are."""


@dataclass(frozen=True)
class _ExtractChunk:
    """The task that writes a chunk's artifact into each of the directories that lack it."""

    store: Store
    reader: ChunkReader
    outputs: Mapping[str, ChannelOutput]
    identity_directory: str | None

    def __call__(self, item: tuple[Chunk, list[str]]) -> dict[str, SkipReasons]:
        """Return the skipped images of each artifact."""
        chunk, directories = item
        outputs = {name: each for name, each in self.outputs.items() if name in directories}
        channels = {
            name: (output.descriptor, output.encoder)
            for name, output in outputs.items()
            if not output.descriptor_directory
        }
        written: dict[str, SkipReasons] = {}

        def write_artifact(directory: str | None, arrays: Arrays, skipped: SkipReasons) -> None:
            self.store.write(artifact := f"{directory}/{chunk.name}", arrays, skipped=skipped)
            written[artifact] = skipped

        identify = self.identity_directory in directories
        if channels or identify:
            result = self.reader.read(chunk, channels, identify)
            result.unreadable.update(dict.fromkeys(map(str, chunk.absent), _ABSENT))
            for directory, arrays in result.arrays.items():
                write_artifact(directory, arrays, result.list_skipped(directory))
            if identify:
                write_artifact(self.identity_directory, result.identities, result.unreadable)
        # These come last, because their descriptors may have been written just above.
        for directory, output in outputs.items():
            if output.descriptor_directory:
                write_artifact(directory, *self._encode_stored(output, chunk.name))
        return written

    def _encode_stored(self, output: ChannelOutput, chunk_name: str) -> tuple[Arrays, SkipReasons]:
        source, encoder = f"{output.descriptor_directory}/{chunk_name}", output.encoder
        rows = IdentityEncoder.split_rows(self.store.read(source))
        arrays = encoder.finish([*map(encoder.encode, batched(rows, BATCH_SIZE, strict=False))])
        return arrays, self.store.read_metadata(source)["skipped"]


def list_artifacts(key: CacheKey, manifest: Manifest) -> tuple[str, ...]:
    """Return the name of each chunk's artifact under ``key``."""
    return tuple(f"{key.directory}/{name}" for name in manifest.chunk_names)


def extract_features(
    context: Context,
    label: str,
    manifest: Manifest,
    reader: ChunkReader,
    outputs: list[ChannelOutput],
    *,
    identity_key: CacheKey | None = None,
    present: np.ndarray | None = None,
) -> dict[int, str]:
    """Write the missing artifacts of the chunks that have an image ``present``.

    Returns the reason for each skipped image, by its row of the manifest.
    """
    keys = [output.key for output in outputs] + ([identity_key] if identity_key else [])
    present = np.ones(len(manifest), bool) if present is None else present
    chunks = find_chunks(present, manifest.starts).tolist()
    chunk_of = {f"{key.directory}/{manifest.chunk_names[i]}": i for i in chunks for key in keys}
    reasons: dict[str, SkipReasons] = {}

    def extract_chunks(missing: list[str]) -> None:
        pending: dict[int, list[str]] = {}
        for name in missing:
            pending.setdefault(chunk_of[name], []).append(name.rpartition("/")[0])
        by_directory = {output.key.directory: output for output in outputs}
        identity_directory = identity_key.directory if identity_key else None
        task = _ExtractChunk(context.store, reader, by_directory, identity_directory)
        isolated_task = replace(task, reader=replace(reader, isolated=True))
        items = ((manifest.get_chunk(i), directories) for i, directories in pending.items())
        image_counts = np.diff(manifest.starts)[list(pending)].cumsum()
        context.progress(label, 0, image_counts[-1])
        for index, written in enumerate(context.executor.map_ordered(task, items, isolated_task)):
            reasons.update(written)
            context.progress(label, image_counts[index], image_counts[-1])

    def find_skipped() -> dict[tuple[str, int], str]:
        complete = context.run_stage(label, keys, extract_chunks, artifacts=chunk_of)
        reasons.update({name: metadata["skipped"] for name, metadata in complete.items()})
        return {
            (name, int(manifest.starts[chunk]) + int(position)): reason
            for name, chunk in chunk_of.items()
            for position, reason in reasons[name].items()
        }

    def should_retry(row: int, reason: str) -> bool:
        exists = manifest.table["size"][row].as_py() > 0
        is_obsolete = reason in (_ABSENT, _UNKNOWN_TO_FIRST_RELEASE)
        return manifest.present[row] and (is_obsolete or (reason == NOT_FOUND and exists))

    skipped = find_skipped()
    if outdated := {name for (name, row), reason in skipped.items() if should_retry(row, reason)}:
        for name in outdated:
            context.store.invalidate(name)
        context.executor.clear_caches()
        skipped = find_skipped()
    return dict(sorted((row, reason) for (_, row), reason in skipped.items() if present[row]))
