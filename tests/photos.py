"""Synthetic photographs, the edits that make copies of them, and frames of a fixed camera."""

import cv2
import numpy as np


def draw_photo(seed):
    """Return (120, 160, 3) noise at several scales, with roughly the spectrum of a photograph."""
    rng = np.random.default_rng(seed)
    layers = [cv2.resize(rng.normal(size=(n, n)), (160, 120)) * 60 / n**0.5 for n in (4, 9, 20, 50)]
    tint = cv2.resize(rng.normal(0, 15, (3, 3, 3)), (160, 120))
    return np.clip(128 + sum(layers)[..., None] + tint, 0, 255).astype(np.uint8)


def draw_frame(scene, rng):
    """Return one exposure of `scene`, with its own gain and sensor noise."""
    pixels = scene * rng.normal(1, 0.015) + rng.normal(0, 3, scene.shape)
    return pixels.clip(0, 255).astype(np.uint8)


def add_scratch(photo):
    colour = (255,) * 3 if photo[60, 80, 1] < 128 else (0,) * 3
    return cv2.line(photo.copy(), (74, 55), (86, 65), colour)


def halve(photo):
    return cv2.resize(photo, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)


EDITS = {
    "halved": (halve, "copy"),
    "brightened": (lambda photo: cv2.convertScaleAbs(photo, alpha=1.35), "copy"),
    "gamma": (lambda photo: np.uint8(255 * (photo / 255) ** 0.6), "copy"),
    "greyscale": (lambda photo: cv2.cvtColor(photo, cv2.COLOR_BGR2GRAY), "copy"),
    "mirrored": (lambda photo: photo[:, ::-1], "mirror"),
    "cropped": (lambda photo: photo[6:-6, 8:-8], "crop"),
    "cropped at a corner": (lambda photo: photo[12:, 16:], "crop"),
    "shifted": (lambda photo: np.pad(photo[:-5, :-9], ((5, 0), (9, 0), (0, 0))), "crop"),
    "letterboxed": (lambda photo: np.pad(photo, ((20, 20), (0, 0), (0, 0))), "crop"),
}
"""By name, each edit and the `kind` that leaks.csv gives it."""


def write_jpeg(path, pixels, quality=90):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, pixels, [cv2.IMWRITE_JPEG_QUALITY, quality])
    return str(path)
