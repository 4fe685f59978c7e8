"""Loading images that a caller passes in, or listed images after they were encoded."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
lazy from PIL import Image

from dfisher.errors import BadImageError, DfisherError, redact_url
from dfisher.sources.decoding import DecodedImage, decode_image
from dfisher.sources.fetch import read_files
from dfisher.storage.filesystems import StorageOptions, normalise_url, read_bytes


def load_image(
    image: Any, max_side: int | None, storage_options: StorageOptions = None
) -> DecodedImage:
    """Load a path, a URL, the bytes of a file, a Pillow image or an array."""
    if isinstance(image, str | os.PathLike):
        try:
            url = normalise_url(image)
            return decode_image(read_bytes(url, storage_options), max_side).set_name(
                redact_url(url)
            )
        except BadImageError as error:
            raise BadImageError(f"{image} is unreadable: {error}.") from None
    if isinstance(image, bytes):
        return decode_image(image, max_side)
    if isinstance(image, Image.Image):
        return DecodedImage.from_pillow(image, max_side)
    try:
        pixels = np.asarray(image)
    except (TypeError, ValueError, RuntimeError) as error:  # ragged lists, or tensors on a GPU
        raise DfisherError(f"This {type(image).__name__} is not an array: {error}") from None
    if not pixels.ndim:
        raise DfisherError(
            "An image must be a path, bytes, a Pillow image or an array, "
            f"got {type(image).__name__}."
        )
    return DecodedImage.from_array(pixels, max_side)


def load_listed_images(
    images: pa.Table, max_side: int, storage_options: StorageOptions = None
) -> Iterator[DecodedImage | None]:
    """Yield each row of a listing, or None if its file has since been deleted or corrupted."""
    names = images["image"].to_pylist()
    for name, content in zip(names, read_files(images, storage_options), strict=True):
        try:
            if isinstance(content, BadImageError):
                raise content
            yield decode_image(content, max_side).set_name(name)
        except BadImageError:
            yield None
