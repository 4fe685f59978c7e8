"""The stored list of a corpus's images, divided into chunks that never change.

A row stands for one file's content, and rows are only appended. A changed image gets a new row and
its old row is masked, and a moved image keeps its row, so every encoded chunk stays valid. Rows are
shuffled independently of the listing's order, which makes each chunk a fair sample of its corpus.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from dfisher.maths.statistics.splits import hash_keys
from dfisher.storage.store import Store

MAX_CHUNK_SIZE = 256
"""Small corpora have smaller chunks, so that each worker gets some."""

MIN_CHUNK_SIZE = 32
_TARGET_CHUNK_COUNT = 8
_COLUMNS = ["image", "url", "offset", "size", "stamp"]
_TRANSIENT_COLUMNS = ["request_url", "control_urls", "content"]
"""Columns of a listing that workers need, but that hold secrets or images and are never stored."""


@dataclass(frozen=True, eq=False)
class Chunk:
    """The images that one task reads."""

    name: str
    """A fingerprint of the images."""
    images: pa.Table
    absent: tuple[int, ...] = ()
    """The indices of the images that are no longer in the source. Their ``size`` is −1."""


@dataclass(frozen=True, eq=False)
class Manifest:
    """A listing's columns, and the index of each row's ``chunk``."""

    table: pa.Table
    """Each image as it was last listed."""
    original: pa.Table
    """Each image as it was first listed, which determines the names of the chunks."""
    present: np.ndarray
    """False for the rows that are not in the latest listing."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_images(cls, images: pa.Table, chunk_size: int | None = None) -> Self:
        """Divide ``images`` into chunks, in the order given."""
        even_size = -(-len(images) // _TARGET_CHUNK_COUNT)
        size = chunk_size or int(np.clip(even_size, MIN_CHUNK_SIZE, MAX_CHUNK_SIZE))
        chunks = pa.array(np.arange(len(images)) // size)
        table = images.select(_COLUMNS).append_column("chunk", chunks).combine_chunks()
        manifest = cls(table, table, np.ones(len(images), bool))
        return manifest.relocate(images, np.arange(len(images)))

    @classmethod
    def load(cls, store: Store, name: str) -> Self | None:
        """Return the stored manifest, or None if it is missing or corrupt."""
        if (stored := store.read_table(name)) is None:
            return None
        metadata = {k.decode(): v.decode() for k, v in (stored.schema.metadata or {}).items()}
        table = original = stored.select([*_COLUMNS, "chunk"]).replace_schema_metadata()
        for index, column in enumerate(_COLUMNS):
            if f"current_{column}" in stored.column_names:
                table = table.set_column(index, column, stored[f"current_{column}"])
        return cls(table, original, np.ones(len(table), bool), metadata)

    def save(self, store: Store, name: str) -> None:
        stored = self.original
        for column in _COLUMNS:
            if not self.table[column].equals(self.original[column]):
                stored = stored.append_column(f"current_{column}", self.table[column])
        store.write_table(name, stored.replace_schema_metadata(dict(self.metadata)))

    def __len__(self) -> int:
        return len(self.table)

    def append(self, images: pa.Table) -> Self:
        """Add ``images``, in the order given, as new chunks."""
        added = self.from_images(images.select(_COLUMNS)).original
        chunks = pc.add(added["chunk"], len(self.starts) - 1)
        added = added.set_column(len(_COLUMNS), "chunk", chunks).cast(self.original.schema)
        return replace(
            self,
            table=pa.concat_tables([self.table.select(added.column_names), added]),
            original=pa.concat_tables([self.original, added]),
            present=np.append(self.present, np.ones(len(added), bool)),
        )

    def relocate(self, images: pa.Table, listed: np.ndarray) -> Self:
        """Update each row from its index ``listed`` in ``images``. −1 marks it absent."""
        present = listed >= 0
        found, columns = images.take(pa.array(listed, mask=~present)), {}
        for name in _COLUMNS:
            columns[name] = pc.coalesce(found[name].cast(self.table[name].type), self.table[name])
        columns["chunk"] = self.table["chunk"]
        columns |= {name: found[name] for name in _TRANSIENT_COLUMNS if name in found.column_names}
        return replace(self, table=pa.table(columns), present=present)

    def truncate(self, row_count: int) -> Self:
        """Return the manifest as it was when it had ``row_count`` rows."""
        rows = slice(row_count)
        return type(self)(self.table[rows], self.original[rows], self.present[rows], self.metadata)

    @cached_property
    def starts(self) -> np.ndarray:
        """The first row of each chunk, and then the number of rows."""
        chunks = self.table["chunk"].to_numpy()
        return np.append(np.flatnonzero(np.diff(chunks, prepend=-1)), len(chunks))

    @cached_property
    def chunk_names(self) -> list[str]:
        keys = _build_row_keys(self.original)
        return [
            xxhash.xxh3_64_hexdigest("\n".join(keys[start:stop].to_pylist()).encode())
            for start, stop in pairwise(self.starts)
        ]

    def iterate_chunks(self) -> Iterator[Chunk]:
        return map(self.get_chunk, range(len(self.starts) - 1))

    def get_chunk(self, index: int) -> Chunk:
        # Pickling a slice would copy the whole table's buffers, so take the rows.
        rows = np.arange(*self.starts[index : index + 2])
        images = self.table.slice(rows[0], len(rows)).drop_columns("chunk").take(rows - rows[0])
        # An absent image's last URL may now hold another image, or no longer exist.
        sizes = pa.array(np.where(self.present[rows], images["size"], -1))
        images = images.set_column(_COLUMNS.index("size"), "size", sizes)
        absent = tuple(np.flatnonzero(~self.present[rows]).tolist())
        return Chunk(self.chunk_names[index], images, absent)


def find_chunks(mask: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the chunks that hold any row of ``mask``, given their :attr:`Manifest.starts`."""
    return np.flatnonzero(np.logical_or.reduceat(mask, starts[:-1]))


def find_unchanged_rows(rows: pa.Table, images: pa.Table) -> np.ndarray:
    """Return the index in ``images`` with each row's name, size and stamp, or −1."""
    found = pc.index_in(_build_row_keys(rows), _build_row_keys(images))
    return found.fill_null(-1).to_numpy().astype(np.int64)


def compute_shuffled_order(images: pa.Table) -> np.ndarray:
    """Sort by a hash of the size, which is equal in directories and shards, and then by name."""
    windows = [images["window"].to_numpy()] if "window" in images.column_names else []
    return np.lexsort((hash_base_names(images), hash_keys(images["size"].to_numpy()), *windows))


def hash_base_names(images: pa.Table) -> np.ndarray:
    names = extract_base_names(images).cast(pa.large_binary())
    return np.fromiter(map(xxhash.xxh3_64_intdigest, names.to_pylist()), np.uint64, len(images))


def extract_base_names(images: pa.Table) -> pa.ChunkedArray:
    """Return each image's name without its directory or container."""
    return pc.replace_substring_regex(images["image"], r"^.*[/#]", "")


def _build_row_keys(images: pa.Table) -> pa.ChunkedArray:
    parts = (images[name].cast(pa.large_string()) for name in ("image", "size", "stamp"))
    return pc.binary_join_element_wise(*parts, pa.scalar("\t", pa.large_string()))
