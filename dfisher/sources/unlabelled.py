"""Listing the input of prediction: any source, or a sequence of images."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
lazy import pandas as pd

from dfisher.errors import DfisherError
from dfisher.sources.archive_index import ArchiveMapper
from dfisher.sources.containers.parquet import format_row_indices
from dfisher.sources.files import redact_urls
from dfisher.sources.listing import list_source_images, locate_images
from dfisher.sources.memory import build_records, is_pixels, serialise_image
from dfisher.storage.filesystems import StorageOptions, normalise_url

type Images = str | os.PathLike[str] | pd.DataFrame | Iterable[Any]
"""A source, or a sequence of paths, URLs, encoded files, Pillow images and arrays."""


def list_images(
    source: Images, storage_options: StorageOptions, max_side: int, map_archives: ArchiveMapper
) -> pa.Table:
    """Return ``Listing.images`` for a source, or :func:`list_sequence` for anything else."""
    if isinstance(source, str | os.PathLike) or hasattr(source, "columns"):
        return list_source_images(source, storage_options, map_archives)
    if (images := list_sequence(source, storage_options, max_side)) is None:
        raise DfisherError("source must hold at least one image, got an empty sequence.")
    return images


def list_sequence(images: Any, storage_options: StorageOptions, max_side: int) -> pa.Table | None:
    """Return one row for each of ``images``, in order, or None if there are none.

    Pixels are shrunk to ``max_side`` here, so that only that much of them is copied.
    """
    urls, contents = {}, {}
    for index, image in enumerate(_convert_to_iterable(images)):
        if isinstance(image, str | os.PathLike):
            urls[index] = normalise_url(image)
        else:
            contents[index] = serialise_image(image, index, max_side)
    tables = []
    if urls:
        files = pa.table({"url": pa.array(urls.values(), pa.string())})
        files = files.append_column("image", redact_urls(files["url"]))
        tables.append(locate_images(files, "the list", storage_options))
    if contents:
        names = format_row_indices(len(urls) + len(contents)).take(list(contents))
        tables.append(build_records(names, pa.array(contents.values(), pa.large_binary())))
    if not tables:
        return None
    table = pa.concat_tables(tables, promote_options="permissive")
    return table.take(np.argsort([*urls, *contents])) if len(tables) > 1 else table


def _convert_to_iterable(images: Any) -> Iterable[Any]:
    if hasattr(images, "columns") or isinstance(images, Mapping):
        raise DfisherError(
            f"Images must be in a sequence, got {type(images).__name__}. Give its values as a list."
        )
    if isinstance(images, str | bytes | os.PathLike) or is_pixels(images):
        return [images]
    try:
        return iter(images)
    except TypeError:
        raise DfisherError(
            "Give a source, or a list of paths, Pillow images or arrays; "
            f"got {type(images).__name__}."
        ) from None
