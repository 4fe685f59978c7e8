"""The page's thumbnails, which share a fixed number of bytes."""

from collections.abc import Collection
from functools import partial

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import CacheKey, Context
from dfisher.sources.loading import load_listed_images
from dfisher.sources.manifest import Chunk, Manifest
from dfisher.storage.filesystems import StorageOptions
from dfisher.storage.fingerprints import compute_fingerprint

TOTAL_BYTES = 8_000_000
"""Base64 adds a third. The rest of the largest page fits in what remains of 15 MB."""

_MAX_BYTES = 16_000
_MAX_SIDE = 288
_JPEG_PARAMETERS = cv2.IMWRITE_JPEG_QUALITY, 65, cv2.IMWRITE_JPEG_OPTIMIZE, 1


def make_thumbnails(
    context: Context, table: ImageTable, paths: Collection[str]
) -> dict[str, bytes]:
    """Return a small JPEG of each of the images ``paths`` that can still be read."""
    label, listing = "Making thumbnails", select_listing(table, paths)
    max_bytes = min(_MAX_BYTES, TOTAL_BYTES // max(len(paths), 1))

    def encode_all() -> list[bytes]:
        task = partial(_encode_thumbnails, context.settings.storage_options, max_bytes)
        chunks = list(Manifest.from_images(listing).iterate_chunks())
        return [*jpegs for jpegs in context.map_tasks(label, task, chunks)]

    key = CacheKey("thumbnails", {"images": fingerprint_listing(listing), "max_bytes": max_bytes})
    jpegs = context.cache_files(label, key, encode_all)
    return {k: v for k, v in zip(listing["image"].to_pylist(), jpegs, strict=True) if v}


def encode_thumbnail(rgb: np.ndarray, max_bytes: int) -> bytes:
    """Return a JPEG of ``rgb``, reduced until it has at most ``max_bytes``."""
    bgr = reduced = cv2.cvtColor(rgb, cv2.COLOR_RGB2BGR)
    scale = 1.0
    while len(jpeg := cv2.imencode(".jpg", reduced, _JPEG_PARAMETERS)[1]) > max_bytes:
        scale *= 0.9 * (max_bytes / len(jpeg)) ** 0.5
        size = [max(1, round(scale * side)) for side in bgr.shape[1::-1]]
        reduced = cv2.resize(bgr, size, interpolation=cv2.INTER_AREA)
    return jpeg.tobytes()


def select_listing(table: ImageTable, paths: Collection[str]) -> pa.Table:
    """Return the manifests' rows of the usable images among ``paths``."""
    is_selected = pc.is_in(table.listing["image"], pa.array(paths, pa.string())).to_numpy()
    return table.listing.filter(is_selected & table.usable).drop_columns("chunk")


def fingerprint_listing(listing: pa.Table) -> str:
    return compute_fingerprint(listing.select(["image", "size", "stamp"]).to_pydict())


def _encode_thumbnails(
    storage_options: StorageOptions, max_bytes: int, chunk: Chunk
) -> list[bytes]:
    return [
        encode_thumbnail(image.rgb, max_bytes) if image else b""
        for image in load_listed_images(chunk.images, _MAX_SIDE, storage_options)
    ]
