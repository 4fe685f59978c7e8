"""From a file's bytes, a Pillow image or an array to upright 8-bit pixels."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial

import cv2
import numpy as np
import simplejpeg
lazy import pillow_heif
lazy from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from dfisher.errors import BadImageError, DfisherError
from dfisher.sources import jpeg
from dfisher.sources.pixels import convert_pixels

MAX_JPEG_PIXELS = 250_000_000
MAX_PIXELS = 89_000_000
"""The limit for other formats, which cannot be shrunk while they are decoded."""

_PILLOW_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "TIFF", "BMP", "AVIF", "PPM", "JPEG2000")
_TIFF_HEADER_SIZES = {b"II*\0": 8, b"MM\0*": 8, b"II+\0": 16}  # The last is BigTIFF.
_WIDTH_TAG, _HEIGHT_TAG, _BITS_TAG, _ORIENTATION_TAG, _PLANAR_TAG = 256, 257, 258, 274, 284

# For each EXIF orientation: whether to transpose, then OpenCV's code for the flip that follows.
_TRANSFORMS = {
    2: (False, 1),
    3: (False, -1),
    4: (False, 0),
    5: (True, None),
    6: (True, 1),
    7: (True, -1),
    8: (True, 0),
}


class DecodedImage:
    """Upright, C-contiguous uint8 pixels. Colour is computed on first access."""

    def __init__(self, grey: np.ndarray, compute_rgb: Callable[[], np.ndarray]) -> None:
        self.grey = grey
        """Luma, (height, width)."""
        self.name = ""
        """As results show it, if the image was listed."""
        self._compute_rgb = compute_rgb

    @classmethod
    def from_array(cls, pixels: np.ndarray, max_side: int | None = None) -> DecodedImage:
        """Wrap grey or RGB pixels of any numeric type, each with optional alpha."""
        has_planes = pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] <= 4)
        if pixels.dtype.kind not in "biuf" or not has_planes or not pixels.size:
            raise DfisherError(
                "Pixels must be a non-empty array of numbers, of shape (height, width) or "
                f"(height, width, 1 to 4 channels), got {pixels.dtype} of shape {pixels.shape}."
            )
        size = _limit_size(pixels.shape[1], pixels.shape[0], max_side)
        pixels = _resize(convert_pixels(pixels), size)
        if pixels.ndim == 2:
            return cls(pixels, lambda: cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB))
        return cls(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), lambda: pixels)

    @classmethod
    def from_pillow(cls, image: Image.Image, max_side: int | None = None) -> DecodedImage:
        """Convert a Pillow image of any mode, and apply its EXIF orientation."""
        with _translate_errors():
            _check_size(image.width, image.height, MAX_PIXELS)
            image = ImageOps.exif_transpose(image)
            if not image.mode.startswith(("I", "F")):  # Pillow would clip these to 255.
                mode = "L" if image.mode in ("1", "L") else "RGB"
                image = image.convert("RGBA" if image.has_transparency_data else mode)
            return cls.from_array(np.asarray(image), max_side)

    @cached_property
    def rgb(self) -> np.ndarray:
        """Colour, (height, width, 3)."""
        return self._compute_rgb()

    def set_name(self, name: str) -> DecodedImage:
        """Set ``name``, and return the image."""
        self.name = name
        return self

    def mirror(self) -> DecodedImage:
        """Return the image flipped horizontally."""
        return self._map_planes(partial(cv2.flip, flipCode=1))

    def enlarge(self, factor: float) -> DecodedImage:
        """Return the image with each side multiplied by ``factor``."""
        return self._map_planes(partial(cv2.resize, dsize=None, fx=factor, fy=factor))

    def rotate(self, degrees: float) -> DecodedImage:
        """Return the image rotated anticlockwise about its centre, with its edges replicated."""
        height, width = self.grey.shape
        matrix = cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1)
        return self._map_planes(
            partial(
                cv2.warpAffine, M=matrix, dsize=(width, height), borderMode=cv2.BORDER_REPLICATE
            )
        )

    def _map_planes(self, transform: Callable[[np.ndarray], np.ndarray]) -> DecodedImage:
        return DecodedImage(transform(self.grey), lambda: transform(self.rgb)).set_name(self.name)


def decode_image(
    content: bytes, max_side: int | None = None, colour_first: bool = False
) -> DecodedImage:
    """Decode an image file by its content, shrunk if its longer side is over ``max_side``.

    With ``colour_first``, a JPEG's grey plane is derived from its colour, which saves a decode and
    differs by rounding. Raises ``BadImageError`` if pixels are missing, corrupt or too many.
    """
    if not content:
        raise BadImageError("empty file")
    if not content.startswith(jpeg.MAGIC):
        return _decode_other(content, max_side)

    orientation = jpeg.read_orientation(content)
    try:
        return _decode_jpeg(content, orientation, max_side, colour_first)
    except ValueError as error:
        message = str(error)
    for attempt, repaired in enumerate(jpeg.iterate_repairs(content)):
        try:
            return _decode_jpeg(repaired, orientation, max_side, colour_first)
        except ValueError as error:
            if "subsampling" in str(error):  # a rare but valid layout that simplejpeg cannot name
                return _decode_other(content, max_side)
            if attempt == 0:  # The original's error may have been about a harmless defect.
                message = str(error)
            if "extraneous" not in str(error):  # Trimming more bytes cannot help.
                break
    fault = "truncated" if "premature end" in message.lower() else "damaged"
    raise BadImageError(f"{fault} JPEG ({message})")


def _decode_jpeg(
    content: bytes, orientation: int, max_side: int | None, colour_first: bool
) -> DecodedImage:
    height, width, _, _ = simplejpeg.decode_jpeg_header(content)
    _check_size(width, height, MAX_JPEG_PIXELS)
    size = _limit_size(width, height, max_side)
    # The inverse DCT can halve an image up to three times, which is faster than decoding it whole.
    factor = next(f for f in (8, 4, 2, 1) if max(size) * f <= max(width, height))
    min_height, min_width = (-(-height // factor), -(-width // factor)) if factor > 1 else (0, 0)

    def decode_plane(colourspace: str) -> np.ndarray:
        pixels = simplejpeg.decode_jpeg(
            content, colourspace, min_height=min_height, min_width=min_width, strict=True
        )
        return _apply_orientation(_resize(pixels, size), orientation)

    if colour_first:
        return DecodedImage.from_array(decode_plane("RGB"))
    grey = decode_plane("GRAY")
    return DecodedImage(grey.reshape(grey.shape[:2]), lambda: decode_plane("RGB"))


def _decode_other(content: bytes, max_side: int | None) -> DecodedImage:
    if content[:256].lstrip().startswith(b"<"):
        raise BadImageError("not an image: it holds HTML or XML")
    formats: tuple[str, ...] = _PILLOW_FORMATS
    if content[4:8] == b"ftyp":  # Pillow reads AV1 in this container, and the plugin reads HEVC.
        pillow_heif.register_heif_opener()
        formats = "AVIF", "HEIF"
    with _translate_errors():
        if (pixels := _decode_deep_tiff(content)) is not None:
            return DecodedImage.from_array(pixels, max_side)
        with Image.open(io.BytesIO(content), formats=formats) as image:
            is_deep_png = image.format == "PNG" and content[24] == 16  # IHDR's bit depth
            if not (is_deep_png and image.mode in ("RGB", "RGBA")):
                return DecodedImage.from_pillow(image, max_side)
            _check_size(image.width, image.height, MAX_PIXELS)
            orientation = image.getexif().get(_ORIENTATION_TAG, 1)
            pixels = _decode_full_depth(content)
            if pixels is None:
                return DecodedImage.from_pillow(image, max_side)
            return DecodedImage.from_array(_apply_orientation(pixels, orientation), max_side)


def _decode_deep_tiff(content: bytes) -> np.ndarray | None:
    """Return the upright pixels of a TIFF whose samples Pillow would truncate or refuse."""
    if not (header_size := _TIFF_HEADER_SIZES.get(content[:4])):
        return None
    tags, file = TiffImagePlugin.ImageFileDirectory_v2(content[:header_size]), io.BytesIO(content)
    file.seek(tags.next or 0)
    tags.load(file)
    bits = np.atleast_1d(tags.get(_BITS_TAG, 1))
    is_planar = tags.get(_PLANAR_TAG) == 2  # OpenCV would read the planes as interleaved.
    if bits[0] <= 8 or (len(bits) == 1 and bits[0] <= 32) or (len(bits) > 1 and is_planar):
        return None
    _check_size(tags[_WIDTH_TAG], tags[_HEIGHT_TAG], MAX_PIXELS)
    return _decode_full_depth(content)


def _decode_full_depth(content: bytes) -> np.ndarray | None:
    """Decode with OpenCV, since Pillow keeps only the high byte of 16-bit colour.

    Returns None on failure, for Pillow to read the file or to name the cause.
    """
    pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None or pixels.ndim == 2 or pixels.shape[2] < 3:
        return pixels
    return pixels[..., [2, 1, 0, 3][: pixels.shape[2]]]


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise BadImageError(f"too large: the limit is {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        raise BadImageError("not an image of a known format, or its header is corrupt") from error
    except BadImageError, MemoryError:
        raise
    except Exception as error:  # Each decoder raises its own types.
        raise BadImageError(f"damaged image ({error})") from error


def _check_size(width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise BadImageError(f"too large: {width}×{height}, where the limit is {limit:,} pixels")


def _limit_size(width: int, height: int, max_side: int | None) -> tuple[int, int]:
    if max_side is None or max(width, height) <= max_side:
        return width, height
    scale = max_side / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def _resize(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    if pixels.shape[1::-1] == size:
        return pixels
    return cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)


def _apply_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    transpose, flip = _TRANSFORMS.get(orientation, (False, None))
    if transpose:
        pixels = cv2.transpose(pixels)
    return pixels if flip is None else cv2.flip(pixels, flip)
