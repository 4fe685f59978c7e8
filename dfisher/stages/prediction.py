"""Scoring any images with a trained model, without storing anything."""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from dfisher.errors import DfisherError
from dfisher.execution.dask_executor import ClusterOptions
from dfisher.execution.preflight import WorkerRequirements, get_example_url
from dfisher.execution.progress import show_progress
from dfisher.features.networks import has_network
from dfisher.features.reading import Channels, ChunkReader, SkipReasons
from dfisher.sources.manifest import Chunk, Manifest
from dfisher.sources.unlabelled import Images, list_images, list_sequence
from dfisher.storage.artifacts import Arrays

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ChunkScorer:
    """The task that turns a chunk's files into scores."""

    reader: ChunkReader
    channels: Channels
    score: Callable[[Mapping[str, Arrays]], np.ndarray]
    model_file: str
    """What a worker must be able to read, for ``score`` to work there."""

    def __call__(self, chunk: Chunk) -> tuple[np.ndarray, SkipReasons]:
        """Return the scores, which are NaN for skipped images, and the reasons."""
        result = self.reader.read(chunk, self.channels)
        scores, skipped = self.score(result.arrays), result.list_skipped(*self.channels)
        scores[[int(index) for index in skipped]] = np.nan
        return scores, skipped

    def score_source(
        self, source: Images, cluster: ClusterOptions, progress: bool
    ) -> Iterator[tuple[pa.ChunkedArray, np.ndarray]]:
        """Yield each chunk's names and scores, in the order of the listing."""
        options = self.reader.storage_options
        images = list_images(source, options, self.reader.max_side, cluster.map_archives)
        manifest = Manifest.from_images(images)
        files = {"the images": get_example_url(manifest.table), "the model": self.model_file}
        required = WorkerRequirements(files, storage_options=options)
        isolated_task = replace(self, reader=replace(self.reader, isolated=True))
        uses_accelerator = has_network(descriptor for descriptor, _ in self.channels.values())
        skipped: dict[int, str] = {}
        with (
            cluster.open_executor(len(manifest), required, uses_accelerator) as executor,
            show_progress(progress and len(manifest.chunk_names) > 1) as report,
        ):
            results = executor.map_ordered(self, manifest.iterate_chunks(), isolated_task)
            for index, (scores, reasons) in enumerate(results):
                start, stop = manifest.starts[index : index + 2]
                names = manifest.table["image"][start:stop]
                _log_skipped(names, reasons)
                skipped |= {start + int(row): reason for row, reason in reasons.items()}
                report("Scoring", stop, len(manifest))
                yield names, scores
            executor.clear_caches()
        validate_any_usable(manifest, skipped)

    def score_sequence(self, images: Any) -> list[np.ndarray]:
        """Return each chunk's scores, computed in this thread."""
        listed, parts = list_sequence(images, self.reader.storage_options, self.reader.max_side), []
        for chunk in () if listed is None else Manifest.from_images(listed).iterate_chunks():
            scores, reasons = self(chunk)
            _log_skipped(chunk.images["image"], reasons)
            parts.append(scores)
        return parts


def validate_any_usable(manifest: Manifest, skipped: Mapping[int, str]) -> None:
    """Raise if every row is in ``skipped``."""
    if len(skipped) == len(manifest):
        name = manifest.table["image"][0]
        raise DfisherError(f"No image could be read or described. {name}: {skipped[0]}.")


def _log_skipped(names: pa.ChunkedArray, reasons: SkipReasons) -> None:
    for index, reason in reasons.items():
        _log.warning("No scores for %s: %s", names[int(index)], reason)
