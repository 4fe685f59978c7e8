"""The rectangles that are trained and tested on: (left, top, right, bottom), as image fractions."""

import numpy as np

FULL_WINDOW = np.array([0, 0, 1, 1], np.float32)

# The paper moves a region by up to 20 pixels, in photos of about 300, and scales it by up to 0.2.
_SHIFT, _SCALE = 1 / 15, 0.2

ROTATIONS = {"turned left": 5, "turned right": -5}
"""The rotation of each jitter view, in degrees. Rotations need resampling, so they are views."""

_TRIMMED = [
    (0, 0, 1, 1),
    (0.1, 0.1, 0.9, 0.9),
    (0.1, 0, 0.9, 1),
    (0, 0.1, 1, 0.9),
    (0, 0, 0.85, 1),
    (0.15, 0, 1, 1),
    (0, 0, 1, 0.85),
    (0, 0.15, 1, 1),
]
_SHRINK = 0.8  # from one size of sliding window to the next
_STRIDE = 0.2  # of the window's side, at most


def list_sliding_windows(scales: int) -> np.ndarray:
    """The windows (N, 4) of section 3.5, the whole image first.

    One scale adds the image with its margins trimmed, which suits an object that fills its photo.
    Each further scale slides a smaller window over the image.
    """
    windows = list(_TRIMMED[: None if scales else 1])
    for side in _SHRINK ** np.arange(1, scales):
        starts = np.linspace(0, 1 - side, int(np.ceil((1 - side) / (_STRIDE * side))) + 1)
        windows += [(x, y, x + side, y + side) for y in starts for x in starts]
    return np.array(windows, np.float32)


def jitter_window(window: np.ndarray, copies: int, rng: np.random.Generator) -> np.ndarray:
    """Copies (copies, 4) of a window, randomly translated, scaled and clipped to the image."""
    half = (window[2:] - window[:2]) / 2 * rng.uniform(1 - _SCALE, 1 + _SCALE, (copies, 1))
    centre = (window[2:] + window[:2]) / 2 + rng.uniform(-_SHIFT, _SHIFT, (copies, 2))
    return np.hstack([centre - half, centre + half]).clip(0, 1).astype(np.float32)


def mirror_windows(windows: np.ndarray) -> np.ndarray:
    """Where the ``windows`` (..., 4) lie in the mirror image."""
    return np.abs(windows[..., [2, 1, 0, 3]] - np.array([1, 0, 1, 0], np.float32))
