"""From pixels of any depth, range and transparency to 8-bit grey or RGB."""

import cv2
import numpy as np

_INTEGER_WHITES = tuple(2**bits - 1 for bits in (8, 10, 12, 14, 16))
_OUTLIER_FRACTION = 0.001  # at each end of the range: hot pixels, and the ringing of a filter
_FLOAT_OVERSHOOT = 0.25  # how far values that are meant to lie from 0 to 1 may exceed that range
_MIN_RANGE_FRACTION = 1 / 16  # of the nominal range; narrower data would lose its detail
_MAX_SAMPLE_SIZE = 2**20

_LIGHT_LUMA = 192
_MIN_DARK_FRACTION = 0.01


def convert_pixels(pixels: np.ndarray) -> np.ndarray:
    """Convert grey or RGB, each with optional alpha, to uint8 (height, width[, 3])."""
    planes = np.atleast_3d(pixels)
    has_alpha = planes.shape[2] in (2, 4)
    colour = _scale_to_bytes(planes[..., :-1] if has_alpha else planes)
    colour = np.ascontiguousarray(colour[..., 0] if colour.shape[2] == 1 else colour)
    return _composite(colour, np.nan_to_num(planes[..., -1])) if has_alpha else colour


def _scale_to_bytes(pixels: np.ndarray) -> np.ndarray:
    """Map the range that ``pixels`` use to 0 to 255. NaN becomes 0."""
    if pixels.dtype == np.uint8:
        return pixels
    if pixels.dtype == bool:
        return pixels * np.uint8(255)
    black, white = map(float, _find_range(pixels))
    scaled = pixels.astype(np.result_type(pixels, np.float32)).clip(black, white)
    scaled -= black
    scaled *= 255 / (white - black)
    return np.nan_to_num(scaled, copy=False).round().astype(np.uint8)


def _find_range(pixels: np.ndarray) -> tuple[float, float]:
    """Return the nominal range that the values fit, or their own if they fit none well."""
    values = pixels[:: pixels.size // _MAX_SAMPLE_SIZE + 1].astype(np.float64)
    if not len(values := values[np.isfinite(values)]):
        return 0, 1
    low, high = np.quantile(values, [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION], method="nearest")
    if low == high:  # a few marks on a flat background
        low, high = values.min(), values.max()
    is_float = pixels.dtype.kind == "f"
    margin = _FLOAT_OVERSHOOT * is_float
    for white in (1, 255) if is_float else _INTEGER_WHITES:
        if high <= white * (1 + margin) and low <= white:
            is_bytes = white == 255 and not is_float
            is_resolved = is_bytes or high - low >= _MIN_RANGE_FRACTION * white
            fits = is_resolved and low >= -margin * high
            return (0, white) if fits or low == high else (low, high)
    return (low if low < high else 0), high


def _composite(colour: np.ndarray, alpha: np.ndarray) -> np.ndarray:
    """Composite over white, or over black if nearly all that is opaque is light."""
    peak = alpha.max()
    if peak <= 0 or alpha.min() == peak:  # A constant alpha plane holds no shape.
        return colour
    opacity = (alpha.astype(np.float32) / np.float32(_find_opaque_value(alpha))).clip(0, 1)
    luma = colour if colour.ndim == 2 else cv2.cvtColor(colour, cv2.COLOR_RGB2GRAY)
    is_light = opacity[luma < _LIGHT_LUMA].sum() < _MIN_DARK_FRACTION * opacity.sum()
    background = np.full_like(colour, 0 if is_light else 255)
    return cv2.blendLinear(colour, background, opacity, 1 - opacity)


def _find_opaque_value(alpha: np.ndarray) -> float:
    peak = float(alpha.max())
    candidates = _INTEGER_WHITES if alpha.dtype == np.uint8 else (1, *_INTEGER_WHITES)
    return next((each for each in candidates if peak <= each * (1 + _FLOAT_OVERSHOOT)), peak)
