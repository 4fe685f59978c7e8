"""A run's manifests: finding each source's, even after it has moved, and updating it."""

import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from dfisher.errors import CorruptArtifactError, redact_url
from dfisher.execution.context import Context
from dfisher.sources.identity import ImageMatcher, StoredContent
from dfisher.sources.manifest import Manifest, compute_shuffled_order
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.ownership import read_stage_records
from dfisher.storage.store import Store
from dfisher.storage.zarr_metadata import RECORD

ORIGIN = "origin"
"""The metadata key for the URL at which a manifest's source was first listed."""

_MIN_OVERLAP = 0.5
_READ_THREADS = 8


def get_manifest_name(source: str) -> str:
    return f"manifests/{compute_fingerprint(source)}.parquet"


class ManifestRegistry:
    """Gives each of one command's sources its manifest.

    Two sources never share an origin, and so never an artifact: a chunk's artifact has vectors only
    for the images that are present.
    """

    def __init__(self, context: Context, sources: Iterable[str], run: Store) -> None:
        """``run`` holds the encoded images. It is the context's store, except in a dry run."""
        self._context, self._store, self._run = context, context.store, run
        self._manifests: dict[str, Manifest] = {}
        stored = {source: self._load_manifest(source) for source in sources}
        # A source that is still at its origin has the first claim to it.
        for source in sorted(stored, key=lambda s: not _is_at_origin(stored[s], s)):
            if (manifest := stored[source]) and not self._is_claimed(manifest.metadata[ORIGIN]):
                self._manifests[source] = manifest

    def update_manifest(
        self, name: str, source: str, images: pa.Table
    ) -> tuple[Manifest, np.ndarray]:
        """Store the manifest of the corpus ``name``, with the listing ``images`` applied to it.

        Also return each row's index in ``images``, or −1 if its image is absent.
        """
        report = partial(self._context.progress, f"Checking the changed files of {name}")
        options = self._context.settings.storage_options
        matcher = ImageMatcher(images, options, self._read_content, report)
        if stored := self._manifests.get(source):
            manifest, listed = stored, matcher.match_rows(stored)
        else:
            manifest, listed = self._find_moved_manifest(matcher) or self._create_manifest(
                source, images
            )
        is_new = np.ones(len(images), bool)
        is_new[listed[listed >= 0]] = False
        if len(new := np.flatnonzero(is_new)):
            new = new[compute_shuffled_order(images.take(new))]
            manifest, listed = manifest.append(images.take(new)), np.append(listed, new)
        self._manifests[source] = manifest = manifest.relocate(images, listed)
        columns = manifest.original.column_names
        if not (stored and stored.table.select(columns).equals(manifest.table.select(columns))):
            manifest.save(self._store, get_manifest_name(source))
        return manifest, listed

    def _load_manifest(self, source: str) -> Manifest | None:
        manifest = Manifest.load(self._store, get_manifest_name(source))
        return manifest and _add_origin(manifest, redact_url(source))

    def _create_manifest(self, source: str, images: pa.Table) -> tuple[Manifest, np.ndarray]:
        origin = redact_url(source)
        if self._is_claimed(origin):
            origin += f"#{get_manifest_name(source)}"
        order = compute_shuffled_order(images)
        return _add_origin(Manifest.from_images(images.take(order)), origin), order

    def _is_claimed(self, origin: str) -> bool:
        return any(each.metadata[ORIGIN] == origin for each in self._manifests.values())

    def _find_moved_manifest(self, matcher: ImageMatcher) -> tuple[Manifest, np.ndarray] | None:
        """Find an unclaimed manifest that has the content of most of the listed images."""
        min_count = _MIN_OVERLAP * len(matcher.images)
        candidates = [(matcher.estimate_overlap(each), each) for each in self._load_unclaimed()]
        candidates.sort(key=lambda pair: (pair[0], -len(pair[1])), reverse=True)
        for (_, overlap), manifest in candidates:
            if overlap > min_count:
                listed = matcher.match_rows(manifest)
                if np.count_nonzero(listed >= 0) > min_count:
                    return manifest, listed
        return None

    def _load_unclaimed(self) -> Iterator[Manifest]:
        """Yield the stored manifests whose origin no source has, the latest first."""
        files = self._store.list_files("manifests")
        own = set(map(get_manifest_name, self._manifests))
        for file in sorted(files, key=lambda file: files[file].modified, reverse=True):
            if not re.fullmatch(r"[0-9a-f]{16}\.parquet", file) or f"manifests/{file}" in own:
                continue
            if manifest := Manifest.load(self._store, name := f"manifests/{file}"):
                origin = manifest.metadata.get(ORIGIN) or self._recorded_sources.get(name)
                if origin and not self._is_claimed(origin):
                    yield _add_origin(manifest, origin)

    @cached_property
    def _recorded_sources(self) -> dict[str, str]:
        """By manifest name. 0.1.0 recorded a source's URL only in the stage records."""
        names = [f"stages/{n}" for n in self._run.list_sizes("stages") if n.startswith("labels-")]
        sources = [
            each["inputs"]["source"] for each in read_stage_records(self._run, names).values()
        ]
        return {get_manifest_name(source): source for source in sources}

    @cached_property
    def _chunk_artifacts(self) -> dict[str, list[str]]:
        """The artifacts that were computed from each chunk's images, by the chunk's name."""
        artifacts: dict[str, list[str]] = {}
        for kind in "facts", "vectors", "descriptors":
            for file in self._run.list_sizes(kind):
                match file.split("/"):
                    case [key, chunk, name] if name == RECORD:
                        artifacts.setdefault(chunk, []).append(f"{kind}/{key}/{chunk}")
        return artifacts

    def _read_content(self, manifest: Manifest) -> StoredContent:
        """Read the digests that encoding stored."""

        def read_digests(names: list[str], row_count: int) -> np.ndarray:
            digests = np.zeros(row_count, np.uint64)
            for name in filter(lambda name: name.startswith("facts/"), names):
                with suppress(CorruptArtifactError):
                    stored = self._run.read(name, ["digests"])["digests"]
                    digests = np.where(digests == 0, stored, digests)
            return digests

        artifacts = [self._chunk_artifacts.get(name, []) for name in manifest.chunk_names]
        sizes = np.diff(manifest.starts)
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            digests = np.concatenate(list(pool.map(read_digests, artifacts, sizes)))
        return StoredContent(digests, np.repeat(list(map(bool, artifacts)), sizes))


def _add_origin(manifest: Manifest, default: str) -> Manifest:
    return replace(manifest, metadata={ORIGIN: default, **manifest.metadata})


def _is_at_origin(manifest: Manifest | None, source: str) -> bool:
    return manifest is not None and manifest.metadata[ORIGIN] == redact_url(source)
