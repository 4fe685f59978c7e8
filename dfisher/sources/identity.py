"""Matching the rows of a manifest to the listed images that have the same content.

Metadata settles most rows. A file is read and hashed only if its metadata has changed, its size is
that of an unmatched row, and no stamp already shows whether the two are equal.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash
lazy import pandas as pd

from dfisher.sources.fetch import read_files
from dfisher.sources.files import INODE_PATTERN
from dfisher.sources.manifest import Manifest, extract_base_names, find_unchanged_rows
from dfisher.storage.filesystems import StorageOptions

_ETAG_PATTERN = r"[0-9a-f]{32}(-\d+)?"
_CRC_PATTERN = r"[0-9a-f]{8}"
_HASH_THREADS = 8
_IMAGES_PER_BATCH = 256


class StoredContent(NamedTuple):
    """What a run knows about the content of each row of a manifest."""

    digests: np.ndarray
    """(rows,) uint64: the hash of the bytes that were encoded, or 0 if that is unknown."""
    encoded: np.ndarray
    """(rows,) bool: whether any artifact was computed from the row's chunk."""


class ImageMatcher:
    """Matches manifests to one listing, and hashes each of its files at most once."""

    def __init__(
        self,
        images: pa.Table,
        storage_options: StorageOptions,
        read_content: Callable[[Manifest], StoredContent],
        report_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> None:
        self.images, self._storage_options = images, storage_options
        self._read_content, self._report_progress = read_content, report_progress
        self._digests = np.zeros(len(images), np.uint64)

    def match_rows(self, manifest: Manifest) -> np.ndarray:
        """Return each row's index in ``images``, or −1 if no image has its content."""
        listed = find_unchanged_rows(manifest.table, self.images)
        if np.count_nonzero(listed >= 0) in (len(manifest), len(self.images)):
            return listed
        content = self._read_content(manifest)
        rows = _build_keys(manifest.table)
        rows["digest"] = _convert_digests(content.digests)
        # A modification time alone is trusted only where no digest exists to compare: for rows
        # that have no vectors, and for the stamps of 0.1.0, which have no inode.
        is_trusted = rows["digest"].isna() & (~content.encoded | rows["inode"].isna())
        rows["mtime"] = rows["mtime"].where(is_trusted)

        def select_unmatched() -> tuple[pd.DataFrame, pd.DataFrame]:
            return rows[listed < 0], self._keys[~self._keys.index.isin(listed)]

        def match_by(*columns: str) -> None:
            # Of several equal files, prefer the one with the same name.
            for name in ["image"], ["base_name"], []:
                pairs = _pair_rows(*select_unmatched(), sorted({*columns, *name, "size"}))
                listed[pairs[0]] = pairs[1]

        match_by("checksum")
        match_by("inode", "offset", "base_name")
        match_by("mtime", "offset", "base_name")
        self._hash_images(_choose_candidates(*select_unmatched()))
        self._keys["digest"] = _convert_digests(self._digests)
        match_by("digest")
        return listed

    def estimate_overlap(self, manifest: Manifest) -> tuple[int, int]:
        """Count the images with a row of the same base name and size, and of the same size."""
        rows = _build_keys(manifest.table)
        named = _pair_rows(rows, self._keys, ["base_name", "size"])
        return named.shape[1], _pair_rows(rows, self._keys, ["size"]).shape[1]

    @cached_property
    def _keys(self) -> pd.DataFrame:
        return _build_keys(self.images)

    def _hash_images(self, indices: np.ndarray) -> None:
        def hash_batch(batch: np.ndarray) -> int:
            # Arrow would concatenate the whole table's chunks to take from them.
            images = self.images[batch[0] : batch[-1] + 1].take(batch - batch[0])
            self._digests[batch] = [
                xxhash.xxh3_64_intdigest(content) if isinstance(content, bytes) else 0
                for content in read_files(images, self._storage_options)
            ]
            return len(batch)

        indices, done_count = indices[self._digests[indices] == 0], 0
        starts = range(0, len(indices), _IMAGES_PER_BATCH)
        batches = (indices[start : start + _IMAGES_PER_BATCH] for start in starts)
        with ThreadPoolExecutor(_HASH_THREADS) as pool:
            for count in pool.map(hash_batch, batches, buffersize=2 * _HASH_THREADS):
                self._report_progress(done_count := done_count + count, len(indices))


def _build_keys(images: pa.Table) -> pd.DataFrame:
    """Return the columns that rows are matched by. A null matches nothing."""
    table = images.select(["image", "size", "offset", "stamp"])
    keys = table.append_column("base_name", extract_base_names(images)).to_pandas()
    stamps, is_file = keys.pop("stamp"), keys["offset"] < 0
    is_checksum = stamps.str.fullmatch(_ETAG_PATTERN).where(
        is_file, stamps.str.fullmatch(_CRC_PATTERN)
    )
    keys["checksum"] = stamps.where(is_checksum)
    # A tar's ETag, with an offset, identifies a member as an inode does a file.
    is_version = stamps.str.contains(INODE_PATTERN) | stamps.str.fullmatch(_ETAG_PATTERN)
    keys["inode"] = stamps.where(is_version)
    keys["mtime"] = stamps.str.replace(INODE_PATTERN, "", regex=True).where(stamps != "")
    return keys


def _convert_digests(digests: np.ndarray) -> pd.arrays.IntegerArray:
    return pd.arrays.IntegerArray(digests.view(np.int64), digests == 0, copy=True)


def _pair_rows(left: pd.DataFrame, right: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """Pair rows one to one where ``columns`` are equal, and return their indices: (2, pairs)."""

    def number_repeats(keys: pd.DataFrame) -> pd.DataFrame:
        keys = keys.dropna(subset=columns).sort_values("image")[columns]
        return keys.assign(repeat=keys.groupby(columns, sort=False).cumcount()).reset_index()

    pairs = number_repeats(left).merge(number_repeats(right), on=[*columns, "repeat"])
    return pairs[["index_x", "index_y"]].to_numpy(np.int64).T


def _choose_candidates(rows: pd.DataFrame, images: pd.DataFrame) -> np.ndarray:
    """Return the indices of the ``images`` whose digest could match one of ``rows``."""
    rows = rows[rows["digest"].notna()]
    # Unequal checksums of one kind mean unequal content.
    is_comparable = (rows["checksum"].notna() & (rows["offset"] < 0)).to_numpy()
    has_etag = images["checksum"].notna() & (images["offset"] < 0)
    is_candidate = images["size"].isin(rows["size"][~is_comparable]) | (
        images["size"].isin(rows["size"]) & ~has_etag
    )
    # A file of unknown size is on a web server, and would be downloaded only to be hashed.
    is_candidate &= (images["size"] > 0) | (images["offset"] >= 0)
    return images.index[is_candidate].to_numpy()
