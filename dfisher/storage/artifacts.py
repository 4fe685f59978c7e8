"""The files and the record of an artifact.

An *artifact* is a few named arrays with one writer. Its record, ``zarr.json``, holds every array's
checksum and is written last, so it also marks the artifact as complete. Zarr itself reads a missing
chunk as zeros; here every read is verified against its checksum.

On a file system an artifact is a Zarr group, whose arrays are each one uncompressed chunk. Object
storage charges by the request, so there it is *concatenated*: a Zarr array of bytes, whose chunk
holds the arrays and then a copy of the record. Either layout is read from either kind of storage.
"""

import json
import math
from collections.abc import Iterator, Mapping, Sized
from itertools import accumulate
from typing import Any

import numpy as np

from dfisher.storage.fingerprints import compute_fingerprint, view_bytes
from dfisher.storage.zarr_metadata import (
    BYTES_CHUNK,
    RECORD,
    get_chunk_name,
    serialise_array_metadata,
    serialise_bytes_metadata,
    serialise_group_metadata,
)

FORMAT = 2
"""The version of everything that a run or a model stores."""

Arrays = Mapping[str, np.ndarray]

type Layout = Mapping[str, Mapping[str, Any]]  # each array's entry in a record
type _File = tuple[str, bytes | memoryview]


def build_group_files(arrays: Arrays, layout: Layout, metadata: Any) -> Iterator[_File]:
    for key, array in arrays.items():
        yield f"{key}/{RECORD}", serialise_array_metadata(key, array)
        if array.size:
            yield name_chunk(key, array.shape), view_bytes(array).data
    yield RECORD, serialise_group_metadata(_build_attributes(layout, metadata))


def build_concatenated_files(arrays: Arrays, layout: Layout, metadata: Any) -> Iterator[_File]:
    offsets = accumulate((array.nbytes for array in arrays.values()), initial=0)
    layout = {key: {**layout[key], "offset": next(offsets)} for key in arrays}
    attributes = _build_attributes(layout, metadata)
    parts = (view_bytes(array).data for array in arrays.values())
    content = b"".join([*parts, _serialise_trailer(attributes)])
    yield BYTES_CHUNK, content
    yield RECORD, serialise_bytes_metadata(len(content), attributes)


def _build_attributes(layout: Layout, metadata: Any) -> dict[str, Any]:
    record = json.loads(json.dumps({"arrays": layout, "about": metadata}))
    return {"format": FORMAT, **record, "xxh3": compute_fingerprint(record)}


def _serialise_trailer(attributes: Mapping[str, Any]) -> bytes:
    """Return the copy of the record that is the last line of a concatenated chunk."""
    return b"\n" + json.dumps({"attributes": attributes}).encode()


def compute_chunk_sizes(record: Mapping[str, Any]) -> dict[str, int]:
    """Return the size that each of an artifact's chunk files must have."""
    sizes = {
        name_chunk(key, entry["shape"]): math.prod(entry["shape"])
        * np.dtype(entry["dtype"]).itemsize
        for key, entry in record["arrays"].items()
    }
    if any("offset" in entry for entry in record["arrays"].values()):
        return {BYTES_CHUNK: sum(sizes.values()) + len(_serialise_trailer(record))}
    return sizes


def parse_record(content: bytes | None) -> dict[str, Any] | None:
    """Return the artifact record in ``content``, or None if it is invalid."""
    try:
        attributes = json.loads(content or b"")["attributes"]
        record = {"arrays": attributes["arrays"], "about": attributes["about"]}
        return attributes if attributes["xxh3"] == compute_fingerprint(record) else None
    except KeyError, TypeError, ValueError:
        return None


def name_chunk(key: str, shape: Sized) -> str:
    return f"{key}/{get_chunk_name(len(shape))}"
