"""Hugging Face's ``ClassLabel`` feature: indices in a column, and their names in the schema."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dfisher.errors import DfisherError
from dfisher.sources.columns import find_annotation_columns
from dfisher.sources.labels import wrap_in_lists

type ClassNames = Mapping[str, list[str]]
"""The names of the classes of each ``ClassLabel`` column."""


def get_schema_class_names(schema: pa.Schema) -> ClassNames:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: names
        for column, feature in metadata.get("info", {}).get("features", {}).items()
        if column in schema.names and (names := get_class_names(feature))
    }


def read_parquet_columns(
    file: pq.ParquetFile, selected: Iterable[str], source: str, card_names: ClassNames | None = None
) -> pa.Table:
    """Read the ``selected`` columns and each ``ClassLabel``, as names. The others hold nulls."""
    schema = file.schema_arrow
    class_names = get_schema_class_names(schema) or card_names or {}
    table = file.read(sorted({*selected, *class_names}))
    columns = {column: table[column].combine_chunks() for column in table.column_names}
    for column, names in class_names.items():
        columns[column] = _decode_class_indices(columns[column], names, source)
    headings = find_annotation_columns(list(columns), labels_only=True)
    # CIFAR-100 and its like have a coarse and a fine label.
    candidates = headings or [name for name in class_names if "fine" in name] or list(class_names)
    if len(candidates) == 1 and candidates[0] in class_names:
        cells = columns[candidates[0]]
        # In a list, a name such as 'tench, Tinca tinca' is never taken for two.
        is_list = pa.types.is_nested(cells.type)
        columns[headings[0] if headings else "label"] = cells if is_list else wrap_in_lists(cells)
    return pa.table(dict.fromkeys(schema.names, pa.nulls(file.metadata.num_rows)) | columns)


def get_class_names(feature: Any) -> list[str] | None:
    """The names of a ``ClassLabel`` feature, or of a list of them."""
    if isinstance(feature, list):
        return get_class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    if feature.get("_type") == "ClassLabel":
        return feature.get("names")
    return get_class_names(feature.get("feature"))


def _decode_class_indices(cells: pa.Array, names: list[str], source: str) -> pa.Array:
    """The index -1 means that the image has no label."""
    if pa.types.is_nested(cells.type):
        offsets = np.append(0, np.cumsum(pc.list_value_length(cells).fill_null(0)))
        return pa.ListArray.from_arrays(
            offsets, _decode_class_indices(cells.flatten(), names, source)
        )
    if not pa.types.is_integer(cells.type):
        return cells
    indices = cells.cast(pa.int64()).fill_null(-1).to_numpy()
    if len(invalid := indices[(indices < -1) | (indices >= len(names))]):
        raise DfisherError(
            f"{source} has the label {invalid[0]}, but its schema names {len(names)} classes. "
            "Write it again with matching features."
        )
    return pa.array(["", *map(str, names)]).take(indices + 1)
