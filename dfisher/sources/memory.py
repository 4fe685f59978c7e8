"""Images that are held in memory. They are listed with their bytes, and read as files are."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
lazy from PIL import Image

from dfisher.errors import DfisherError
from dfisher.sources.loading import load_image


def is_pixels(value: Any) -> bool:
    """Whether ``value`` is a Pillow image, or an array with the shape of one image."""
    shape = list(getattr(value, "shape", ()))
    is_array = len(shape) == 2 or (len(shape) == 3 and shape[2] <= 4)
    return is_array or isinstance(value, Image.Image)


def serialise_image(image: Any, index: int, max_side: int | None = None) -> bytes:
    """Return pixels as a lossless PPM file, and bytes unchanged. ``index`` is for the error."""
    if isinstance(image, bytes):
        return image
    try:
        rgb = load_image(image, max_side).rgb
    except DfisherError as error:
        raise DfisherError(f"Image {index} cannot be used: {error}") from None
    return b"P6 %d %d 255\n" % rgb.shape[1::-1] + rgb.tobytes()


def build_records(names: pa.Array, contents: pa.Array | pa.ChunkedArray) -> pa.Table:
    """Return the rows of ``Listing.images`` for encoded images."""
    stamps = [xxhash.xxh3_64_hexdigest(content.as_buffer()) for content in contents]
    return pa.table(
        {"image": names, "url": names, "offset": np.full(len(names), -1), "stamp": stamps}
        | {"size": pc.binary_length(contents).cast(pa.int64())}
        | {"content": contents.cast(pa.large_binary())}
    )
