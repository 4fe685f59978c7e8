"""One pass over a chunk's images, which feeds every channel.

Sampling, storing descriptors, encoding and prediction differ only in each channel's
:class:`Encoder`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from typing import Any, NamedTuple, Protocol

import numpy as np
import xxhash

from dfisher.errors import BadImageError, DfisherError
from dfisher.execution.isolation import find_crashing_images
from dfisher.execution.upstream import stop_if_cancelled
from dfisher.features.embeddings import Embeddings
from dfisher.features.networks import Network
from dfisher.maths.descriptors.protocol import Descriptor, Descriptors
from dfisher.maths.float16 import widen_float16
from dfisher.maths.histograms.windows import ROTATIONS
from dfisher.maths.matching.signatures import SIGNATURE_BYTES, compute_signature
from dfisher.sources.decoding import DecodedImage, decode_image
from dfisher.sources.fetch import read_files
from dfisher.sources.manifest import Chunk
from dfisher.storage.artifacts import Arrays
from dfisher.storage.filesystems import StorageOptions

VIEWS: dict[str, Callable[[DecodedImage], DecodedImage]] = {
    "whole": lambda image: image,
    "mirrored": DecodedImage.mirror,
    **{name: partial(DecodedImage.rotate, degrees=degrees) for name, degrees in ROTATIONS.items()},
}
"""Image ``i`` of a chunk with ``V`` views has the rows ``iV`` to ``iV + V − 1``."""

NO_DESCRIPTORS = Descriptors(np.empty((0, 0), np.uint8), np.empty((0, 4), np.float32))
"""The descriptors of a skipped image."""

BATCH_SIZE = 8
"""Images that are described together. A network chooses its own number."""

_MAX_ENLARGEMENT = 8
_MAX_ENLARGED_PIXELS = 1024**2
_MIN_ENLARGED_SIDE = 8  # Enlarging a narrower image would describe only the interpolation.


class Encoder(Protocol):
    """Turns the descriptors of a chunk's rows into the arrays of one artifact."""

    def encode(self, rows: Sequence[Descriptors]) -> Any:
        """Reduce a batch of rows, some of which may have no descriptors."""

    def finish(self, batches: Sequence[Any]) -> Arrays:
        """Join the batches."""


type Channels = Mapping[str, tuple[Descriptor, Encoder]]


type SkipReasons = dict[str, str]
"""By the image's index in the chunk. Indices are strings, as JSON keys."""


class ChunkResult(NamedTuple):
    """The result of reading a chunk."""

    arrays: dict[str, Arrays]
    """By channel."""
    undescribed: dict[str, SkipReasons]
    """By channel, the decoded images that gave no descriptors."""
    unreadable: SkipReasons
    identities: Arrays
    """Each image's ``digests`` (of its bytes) and ``signatures`` (of its pixels), if requested."""

    def list_skipped(self, *channels: str) -> SkipReasons:
        """The images that are unreadable, or that have no descriptors in any of ``channels``."""
        return {**self.undescribed[name] for name in channels} | self.unreadable


@dataclass(frozen=True)
class ChunkReader:
    """Decodes and encodes chunks."""

    storage_options: StorageOptions = field(repr=False)
    max_side: int
    views: tuple[str, ...] = ("whole",)
    isolated: bool = False
    """Try each image in a child process first, and skip those that crash it."""

    def read(self, chunk: Chunk, channels: Channels, identify: bool = False) -> ChunkResult:
        """Decode each image once, and pass it through every channel."""
        count = len(chunk.images) if identify else 0
        identities: dict[str, np.ndarray] = {
            "digests": np.zeros(count, np.uint64),
            "signatures": np.zeros((count, SIGNATURE_BYTES), np.uint8),
        }
        unreadable: SkipReasons = {}
        read_image = partial(self._read_image, chunk, channels)
        crashes = find_crashing_images(read_image, len(chunk.images)) if self.isolated else {}
        # A network reads only colour, so unless another channel needs grey, one decode is enough.
        colour_first = {type(descriptor) for descriptor, _ in channels.values()} == {Network}

        def decode_images() -> Iterator[DecodedImage | None]:
            for index, content in enumerate(read_files(chunk.images, self.storage_options)):
                stop_if_cancelled()
                try:
                    if index in crashes:
                        raise BadImageError(crashes[index])
                    if isinstance(content, BadImageError):
                        raise content
                    image = decode_image(content, self.max_side, colour_first)
                except BadImageError as error:
                    unreadable[str(index)] = str(error)
                    yield None
                    continue
                if identify:
                    identities["digests"][index] = xxhash.xxh3_64_intdigest(content)
                    identities["signatures"][index] = compute_signature(image.grey)
                yield image.set_name(chunk.images["image"][index].as_py())

        result = self.encode(decode_images(), channels)
        return result._replace(unreadable=unreadable, identities=identities)

    def _read_image(self, chunk: Chunk, channels: Channels, index: int) -> None:
        single = replace(chunk, images=chunk.images.slice(index, 1))
        replace(self, isolated=False).read(single, channels)

    def encode(self, images: Iterable[DecodedImage | None], channels: Channels) -> ChunkResult:
        """Encode all views of the images in each channel. None stands for an unreadable image."""
        rows = (
            (index, image and VIEWS[view](image))
            for index, image in enumerate(images)
            for view in self.views
        )
        batches: dict[str, list[Any]] = {name: [] for name in channels}
        undescribed: dict[str, SkipReasons] = {name: {} for name in channels}
        groups = _group_channels(channels)
        batch_size = max((_get_batch_size(each) for each, _ in groups), default=BATCH_SIZE)
        for decoded in batched(rows, batch_size, strict=False):
            for descriptor, encoders in groups:
                for batch in batched(decoded, _get_batch_size(descriptor), strict=False):
                    described = describe_images(descriptor, [image for _, image in batch])
                    reasons = {
                        str(index): explain_no_descriptors(descriptor, image)
                        for (index, image), row in zip(batch, described, strict=True)
                        if image and not len(row.values)
                    }
                    for name, encoder in encoders.items():
                        batches[name].append(encoder.encode(described))
                        undescribed[name] |= reasons
        arrays = {name: encoder.finish(batches[name]) for name, (_, encoder) in channels.items()}
        return ChunkResult(arrays, undescribed, {}, {})


def _group_channels(channels: Channels) -> list[tuple[Descriptor, dict[str, Encoder]]]:
    """Give the channels of one network a single pass. Other descriptors need not be hashable."""
    groups: dict[object, tuple[Descriptor, dict[str, Encoder]]] = {}
    for name, (descriptor, encoder) in channels.items():
        key = descriptor if isinstance(descriptor, Network) else name
        groups.setdefault(key, (descriptor, {}))[1][name] = encoder
    return list(groups.values())


def _get_batch_size(descriptor: Descriptor) -> int:
    return descriptor.batch_size if isinstance(descriptor, Network) else BATCH_SIZE


def describe_images(
    descriptor: Descriptor, images: Sequence[DecodedImage | None]
) -> list[Descriptors]:
    """Describe a batch that may contain None, enlarging each image that gives no descriptors."""
    rows = _describe_batch(descriptor, images)
    for index, image in enumerate(images):
        if image and not len(rows[index].values):
            [rows[index]] = _describe_batch(descriptor, [_enlarge_image(image)])
    return rows


def explain_no_descriptors(descriptor: Descriptor, image: DecodedImage) -> str:
    """Return the reason for skipping an image for which ``describe_images`` found nothing."""
    if isinstance(descriptor, Embeddings):
        return f"no embedding in {descriptor.file}"
    height, width = image.grey.shape
    cause = "too small" if min(height, width) < _MIN_ENLARGED_SIDE else "nothing to describe"
    return f"{cause}: no descriptors in {width}×{height} pixels"


def _enlarge_image(image: DecodedImage) -> DecodedImage | None:
    factor = min(_MAX_ENLARGEMENT, math.sqrt(_MAX_ENLARGED_PIXELS / image.grey.size))
    is_small = factor > 1 and min(image.grey.shape) >= _MIN_ENLARGED_SIDE
    return image.enlarge(factor) if is_small else None


def _describe_batch(
    descriptor: Descriptor, images: Sequence[DecodedImage | None]
) -> list[Descriptors]:
    valid = [image for image in images if image]
    found = (
        [_validate_descriptors(descriptor, *each) for each in descriptor.describe(valid)]
        if valid
        else []
    )
    if len(found) != len(valid):
        raise DfisherError(f"{descriptor} gave {len(found)} results for {len(valid)} images.")
    results = iter(found)
    return [next(results) if image else NO_DESCRIPTORS for image in images]


def _validate_descriptors(
    descriptor: Descriptor, values: np.ndarray, patches: np.ndarray
) -> Descriptors:
    if not len(values):
        return NO_DESCRIPTORS
    if values.ndim != 2 or patches.shape != (len(values), 4):
        raise DfisherError(
            f"{descriptor} gave values {values.shape} and patches {patches.shape}. "
            "They must have the shapes (T, D) and (T, 4)."
        )
    if values.dtype != np.uint8 and not np.isfinite(widen_float16(values)).all():
        raise DfisherError(f"{descriptor} gave NaN or infinity. Descriptors must be finite.")
    return Descriptors(values, patches.astype(np.float32, copy=False))


@dataclass(frozen=True)
class IdentityEncoder:
    """The encoder that keeps descriptors as they are, or at most ``limit`` of each row."""

    limit: int | None = None
    seed: int = 0

    def encode(self, rows: Sequence[Descriptors]) -> list[Descriptors]:
        return [self._subsample_row(row) for row in rows]

    def finish(self, batches: Sequence[list[Descriptors]]) -> Arrays:
        rows = [row for batch in batches for row in batch]
        values, patches = concatenate_descriptors(rows)
        counts = np.array([len(row.values) for row in rows])
        return {"values": values, "patches": patches, "counts": counts}

    @staticmethod
    def split_rows(arrays: Arrays) -> list[Descriptors]:
        """The reverse of :meth:`finish`."""
        ends = arrays["counts"].cumsum()[:-1]
        return list(
            map(
                Descriptors,
                np.split(arrays["values"], ends),
                np.split(arrays["patches"], ends),
                strict=False,
            )
        )

    def _subsample_row(self, row: Descriptors) -> Descriptors:
        if self.limit is None or len(row.values) <= self.limit:
            return row
        # Seeded by the image, not by its position.
        rng = np.random.default_rng(
            [self.seed, xxhash.xxh3_64_intdigest(row.values[::97].tobytes())]
        )
        chosen = rng.choice(len(row.values), self.limit, replace=False)
        return Descriptors(row.values[chosen], row.patches[chosen])


def concatenate_descriptors(parts: Iterable[Descriptors]) -> Descriptors:
    """Concatenate several sets of descriptors."""
    filled = [part for part in parts if len(part.values)] or [NO_DESCRIPTORS]
    return Descriptors(*map(np.concatenate, zip(*filled, strict=True)))
