"""Vectors for users' own models: those of a run, or of any images."""

import logging
import os
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
lazy import dask.array
lazy import pandas as pd
lazy from distributed import Client

from dfisher.api.model import Model
from dfisher.errors import CorruptArtifactError, DfisherError
from dfisher.execution.context import CacheKey, Context
from dfisher.execution.dask_executor import ClusterOptions
from dfisher.execution.preflight import WorkerRequirements, get_example_url
from dfisher.execution.progress import show_progress
from dfisher.features.encoders import PackedFisherEncoder, list_vector_inputs
from dfisher.features.extraction import ChannelOutput, extract_features
from dfisher.features.networks import has_network
from dfisher.features.reading import ChunkReader
from dfisher.maths.linear.codes import Packed
from dfisher.sources.identity import ImageMatcher, StoredContent
from dfisher.sources.labels import POSITIVE, Labels
from dfisher.sources.manifest import Manifest
from dfisher.sources.unlabelled import Images, list_images
from dfisher.stages.listing import read_labels
from dfisher.stages.prediction import validate_any_usable
from dfisher.storage.filesystems import StorageOptions, get_filesystem, normalise_url
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.inventory import find_corrupt_artifacts
from dfisher.storage.records import (
    ACTIVE_STAGE,
    read_record,
    read_run,
    validate_output_directory,
    write_record,
)
from dfisher.storage.store import Store

_RECORD = "vectors.json"
_MANIFEST = "manifest.parquet"
_BLOCK_VALUES = 2**24  # 64 MB of float32

_log = logging.getLogger(__name__)


class _Channel(NamedTuple):
    directory: str
    length: int


@dataclass(frozen=True, eq=False, repr=False)
class Vectors:
    """The vectors of a corpus's readable images. Row ``i`` of every field is the same image."""

    array: dask.array.Array
    """(images, values) float32, unpacked only when computed. Channels lie side by side."""
    manifest: pd.DataFrame
    """Each ``image``'s path; its ``label``, if none has two; and the source's own ``holdout``."""
    labels: Labels
    columns: Mapping[str, slice]
    """Where each channel lies in a row."""

    @classmethod
    def load(
        cls,
        url: str | os.PathLike[str],
        corpus: str | None = None,
        *,
        channel: str | None = None,
        storage_options: StorageOptions = None,
    ) -> Self:
        """Open a directory that :func:`encode` wrote, or a ``corpus`` of a finished run.

        A corpus is the name of a training source, ``val`` or ``test``.
        """
        store = Store(normalise_url(url), storage_options)
        if record := read_record(store, _RECORD):
            if "channels" not in record:
                raise DfisherError(f"{store.url} is not finished. Run its command again.")
            channels = {name: _Channel(*each) for name, each in record["channels"].items()}
            directories = [each.directory for each in channels.values()]
            return cls._open(store, record, _select_channel(channels, channel), directories, 1)
        corpora = read_run(store).get("corpora")
        if not corpora:
            raise DfisherError(f"The run {store.url} is not finished. Run its command again.")
        if corpus is None and len(corpora) == 1:
            [corpus] = corpora
        if corpus not in corpora:
            raise DfisherError(f"Name one of the run's corpora: {', '.join(corpora)}.")
        model, record = Model.load(store.url, storage_options), corpora[corpus]
        channels = {
            name: _describe_channel(model, name, store, record["vectors"][name])
            for name in _select_channel(_list_vector_channels(model), channel)
        }
        return cls._open(
            store, record, channels, record["vectors"].values(), len(model.settings.views)
        )

    @property
    def classes(self) -> tuple[str, ...]:
        return self.labels.classes

    @property
    def targets(self) -> np.ndarray:
        """(images, classes) int8: +1, −1, or 0 where an image is to be ignored."""
        return self.labels.to_targets(np.arange(len(self)), self.classes)

    def __len__(self) -> int:
        return len(self.manifest)

    def __repr__(self) -> str:
        rows, values = self.array.shape
        return f"<Vectors: {rows:,} images × {values:,} values of {', '.join(self.columns)}>"

    def to_npz(self, url: str | os.PathLike[str], storage_options: StorageOptions = None) -> None:
        """Write ``images`` and ``vectors`` for ``numpy.load``, one block at a time."""
        fs, path = get_filesystem(normalise_url(url), storage_options)
        if fs.isdir(path):
            raise DfisherError(f"{url} is a directory. Name a file.")
        header = {"descr": "<f4", "fortran_order": False, "shape": self.array.shape}
        with fs.open(path, "wb") as file, zipfile.ZipFile(file, "w") as archive:
            with archive.open("images.npy", "w", force_zip64=True) as member:
                np.save(member, np.array(self.manifest["image"].tolist()))
            with archive.open("vectors.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array_header_1_0(member, header)
                for block in self.array.to_delayed().ravel():
                    member.write(block.compute(scheduler="synchronous").data)

    @classmethod
    def _open(
        cls,
        store: Store,
        record: Mapping[str, Any],
        channels: Mapping[str, _Channel],
        directories: Iterable[str],
        views: int,
    ) -> Self:
        """An image that was skipped in any of ``directories`` has no row."""
        if not (manifest := Manifest.load(store, record["manifest"])):
            raise CorruptArtifactError(f"{store.url}/{record['manifest']}", "it cannot be read")
        if "labels" in record:
            labels, usable, holdout = read_labels(store, record["labels"])
            manifest = manifest.truncate(len(labels))  # Later work may have added rows.
        else:
            labels, usable = Labels.create_empty(len(manifest)), np.ones(len(manifest), bool)
            holdout = ~usable
        for directory in directories:
            done = store.list_complete(directory)
            for start, name in zip(manifest.starts, manifest.chunk_names, strict=False):
                skipped = done.get(f"{directory}/{name}", {}).get("skipped", ())
                usable[[start + int(position) for position in skipped]] = False

        labels = labels.take(np.flatnonzero(usable))
        table = {"image": manifest.table["image"].filter(usable).to_pandas()}
        if labels.classes and labels.single_label:
            entries, names = (labels.states == POSITIVE).tocoo(), np.full(len(labels), None)
            names[entries.row] = np.array(labels.classes, object)[entries.col]
            table["label"] = names
        if holdout.any():
            table["holdout"] = holdout[usable]
        ends = np.cumsum([0, *(each.length for each in channels.values())]).tolist()
        columns = dict(zip(channels, map(slice, ends, ends[1:], strict=False), strict=True))
        array = _build_lazy_array(store, manifest, usable, list(channels.values()), views)
        return cls(array, pd.DataFrame(table), labels, columns)


def encode(
    model: Model | str | os.PathLike[str],
    source: Images,
    out: str | os.PathLike[str],
    *,
    storage_options: StorageOptions = None,
    client: Client | None = None,
    workers: int | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Vectors:
    """Encode any source's images, in the order of its listing, with the vocabularies of a model.

    ``out`` is a directory of packed vectors. The same call resumes it, and needs no labels.
    """
    model = model if isinstance(model, Model) else Model.load(model, storage_options)
    if os.fspath(out).lower().endswith((".csv", ".npy", ".npz", ".parquet", ".zarr")):
        raise DfisherError(
            f"Vectors are not written in the format of {out}. Name a plain directory or, on the "
            "command line, a FILE.npz."
        )
    store = Store(normalise_url(out), storage_options or model.store.options)
    outputs = {}
    for name in _list_vector_channels(model):
        descriptor, encoder = model.channels[name]
        inputs = list_vector_inputs(model.settings.channels[name], model.vocabularies.get(name))
        key = CacheKey("vectors", {**inputs, "max_side": model.settings.images.max_side})
        outputs[name] = ChannelOutput(key, descriptor, encoder)
    validate_output_directory(store, _RECORD)
    cluster = ClusterOptions(client, scheduler, workers)
    images = list_images(
        source, store.options, model.settings.images.max_side, cluster.map_archives
    )
    manifest = _build_manifest(store, images)
    write_record(store, _RECORD, {})
    earlier = (
        artifact
        for each in outputs.values()
        for artifact in store.list_complete(each.key.directory)
    )
    for artifact in find_corrupt_artifacts(store, earlier):
        store.invalidate(artifact)

    required = WorkerRequirements(
        {"the images": get_example_url(manifest.table)}, store, store.options
    )
    reader = ChunkReader(store.options, model.settings.images.max_side)
    uses_accelerator = has_network(output.descriptor for output in outputs.values())
    with (
        cluster.open_executor(len(manifest), required, uses_accelerator) as executor,
        show_progress(progress) as report,
    ):
        context = Context(store, model.settings, executor, report)
        skipped = extract_features(context, "Encoding", manifest, reader, list(outputs.values()))
    for row, reason in skipped.items():
        _log.warning("No vector for %s: %s", manifest.table["image"][row], reason)
    validate_any_usable(manifest, skipped)

    manifest.save(store, _MANIFEST)
    channels = {
        name: _describe_channel(model, name, store, o.key.directory) for name, o in outputs.items()
    }
    write_record(store, _RECORD, {"manifest": _MANIFEST, "channels": channels})
    store.remove_files([ACTIVE_STAGE])
    return Vectors.load(store.url, storage_options=store.options)


def encode_to_npz(
    model: Model | str | os.PathLike[str],
    source: Images,
    out: str | os.PathLike[str],
    storage_options: StorageOptions = None,
    **arguments: Any,
) -> None:
    """As :func:`encode`, to one file, by way of a directory beside it."""
    directory = Store(f"{normalise_url(out)}.parts", storage_options)
    vectors = encode(model, source, directory.url, storage_options=storage_options, **arguments)
    vectors.to_npz(out, storage_options)
    directory.remove("")


def _build_manifest(store: Store, images: pa.Table) -> Manifest:
    """Keep the stored manifest, and so its vectors, if it has the same files in the same order."""
    if (stored := Manifest.load(store, _MANIFEST)) and len(stored) == len(images):
        content = StoredContent(np.zeros(len(stored), np.uint64), np.ones(len(stored), bool))
        listed = ImageMatcher(images, store.options, lambda _: content).match_rows(stored)
        if np.array_equal(listed, np.arange(len(images))):
            return stored.relocate(images, listed)
    return Manifest.from_images(images)


def _list_vector_channels(model: Model) -> dict[str, None]:
    """In the order of their names, which no setting changes."""
    names = sorted(name for name, each in model.settings.channels.items() if not each.is_histogram)
    if not names:
        raise DfisherError(
            "This model's channels are maps of visual words, not vectors. "
            "Train with the preset default, paper, best or deep."
        )
    return dict.fromkeys(names)


def _select_channel(channels: Mapping[str, Any], name: str | None) -> Mapping[str, Any]:
    if name is not None and name not in channels:
        raise DfisherError(f"There is no channel {name!r}. Choose from: {', '.join(channels)}.")
    return channels if name is None else {name: channels[name]}


def _describe_channel(model: Model, name: str, store: Store, directory: str) -> _Channel:
    _, encoder = model.channels[name]
    if isinstance(encoder, PackedFisherEncoder):
        return _Channel(directory, encoder.length)
    # A pooled vector's length is the network's, which need not be installed here.
    artifact = min(store.list_complete(directory), default=directory)
    return _Channel(directory, int(store.read(artifact, ["length"])["length"]))


def _build_lazy_array(
    store: Store, manifest: Manifest, usable: np.ndarray, channels: Sequence[_Channel], views: int
) -> dask.array.Array:
    """A task reads each chunk, and a few more unpack it, since floats take far more room."""
    lengths = [channel.length for channel in channels]
    name = f"vectors-{compute_fingerprint(store.url, channels, manifest.chunk_names, usable)}"
    step = max(_BLOCK_VALUES // sum(lengths), 1)
    graph: dict[Any, Any] = {}
    sizes: list[int] = []
    for index, chunk in enumerate(manifest.chunk_names):
        rows = np.flatnonzero(usable[slice(*manifest.starts[index : index + 2])]) * views
        packed = f"packed-{name}", index
        graph[packed] = (
            partial(_read_chunk, store, [f"{each.directory}/{chunk}" for each in channels]),
        )
        for some in (rows[start : start + step] for start in range(0, len(rows), step)):
            graph[name, len(sizes), 0] = partial(_unpack_rows, some, lengths), packed
            sizes.append(len(some))
    return dask.array.Array(graph, name, (tuple(sizes), (sum(lengths),)), dtype=np.float32)


def _read_chunk(store: Store, artifacts: list[str]) -> list[Packed]:
    return [Packed.from_arrays(store.read(artifact)) for artifact in artifacts]


def _unpack_rows(rows: np.ndarray, lengths: list[int], channels: list[Packed]) -> np.ndarray:
    parts = []
    for packed, length in zip(channels, lengths, strict=True):
        each = packed.split()
        parts.append(Packed.concatenate([each[row] for row in rows]).unpack()[:, :length])
    return np.hstack(parts) if len(parts) > 1 else np.ascontiguousarray(parts[0])
