"""Sources whose vectors the test chooses: each pixel row of an image is one channel's vector."""

from dataclasses import dataclass

import cv2
import numpy as np

from dfisher import Descriptors

LENGTH = 32
ZERO_LEVEL = 128


@dataclass(frozen=True)
class PixelRow:
    """A descriptor that returns one row of pixels."""

    ENCODING = "pooled"
    row: int = 0

    def describe(self, images):
        for image in images:
            values = image.grey[self.row, None].astype(np.float32) - ZERO_LEVEL
            yield Descriptors(values, np.full((1, 4), 0.5, np.float32))


def build_settings(*channels):
    """Settings in which the channel `channels[i]` reads row i, with no audit and no studies."""
    return {
        "channels": {"sift": False} | {name: PixelRow(row) for row, name in enumerate(channels)},
        "study": {"labels": False, "curves": False, "equal_size": False},
        "audit": {"leaks": "off", "duplicates": False},
    }


def draw_vectors(per_class, separation, seed):
    """Two classes of Gaussian vectors (σ = 20), with first features of mean ±`separation`."""
    labels = np.repeat(["negative", "positive"], per_class)
    vectors = np.random.default_rng(seed).normal(0, 20, (len(labels), LENGTH))
    vectors[:, 0] += np.where(labels == "positive", separation, -separation)
    return labels, vectors


def write_source(root, labels, *channel_vectors):
    """Write class directories of equal-size PNG files from (images, LENGTH) arrays."""
    for index, (label, *vectors) in enumerate(zip(labels, *channel_vectors, strict=True)):
        pixels = np.zeros((LENGTH, LENGTH))
        pixels[: len(vectors)] = vectors
        (root / label).mkdir(parents=True, exist_ok=True)
        pixels = (pixels + ZERO_LEVEL).clip(0, 255).astype(np.uint8)
        cv2.imwrite(root / label / f"{index}.png", pixels, [cv2.IMWRITE_PNG_COMPRESSION, 0])
    return root
