"""The Zarr 3 metadata of artifacts. Importing zarr would slow the start of every process."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

RECORD = "zarr.json"
BYTES_CHUNK = "c/0"
"""The chunk of an array of bytes. Its separator distinguishes it from the chunks in a group."""


def get_chunk_name(dimension_count: int) -> str:
    """Return the name of the only chunk of an array in a group."""
    return "c" + ".0" * dimension_count


def serialise_group_metadata(attributes: Mapping[str, Any]) -> bytes:
    return _serialise_node("group", attributes)


def serialise_array_metadata(name: str, array: np.ndarray) -> bytes:
    """Describe a group's member ``name``."""
    if array.dtype.kind not in "biuf":
        raise TypeError(f"The array {name} must be boolean or numeric, got {array.dtype}.")
    dimensions = [f"{name}_dim_{axis}" for axis in range(array.ndim)]
    fields = _describe_array(array.shape, array.dtype, ".")
    return _serialise_node("array", {}, **fields, dimension_names=dimensions)


def serialise_bytes_metadata(size: int, attributes: Mapping[str, Any]) -> bytes:
    """Describe an array of ``size`` bytes."""
    return _serialise_node("array", attributes, **_describe_array((size,), np.dtype("u1"), "/"))


def _describe_array(shape: tuple[int, ...], dtype: np.dtype, separator: str) -> dict[str, Any]:
    """Return the fields of an array that is one uncompressed chunk."""
    chunk_shape = [max(size, 1) for size in shape]
    endian = "big" if dtype.str.startswith(">") else "little"
    return {
        "shape": shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": separator}},
        "fill_value": dtype.type().item(),
        "codecs": [{"name": "bytes", "configuration": {"endian": endian}}],
    }


def _serialise_node(node_type: str, attributes: Mapping[str, Any], **fields: Any) -> bytes:
    node = {"zarr_format": 3, "node_type": node_type, **fields, "attributes": attributes}
    return json.dumps(node).encode()
