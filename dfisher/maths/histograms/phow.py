"""The appearance descriptors of PHOW: SIFT of the grey or HSV image, at several patch sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import cv2
import numpy as np

from dfisher.maths.descriptors.protocol import Descriptors, Image
from dfisher.maths.descriptors.sift import Sift


@dataclass(frozen=True, kw_only=True)
class Phow:
    """Upright square SIFT, where the paper has rotation-invariant discs of the same width."""

    ENCODING: ClassVar = "words"

    colour: bool = False
    """Describe hue, saturation and value (384-D) in place of grey (128-D)."""
    patches: tuple[int, ...] = (8, 16, 24, 32)
    """The sides of the patches, in pixels."""
    step: int = 10
    """The distance between neighbouring patches, in pixels."""
    min_side: int = 0
    """An image whose shorter side is below this is first enlarged to it, at most eightfold."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.patches) <= 16:
            raise ValueError(f"patches must hold from 1 to 16 sizes, got {len(self.patches)}")
        self._build_sifts()  # Each Sift validates its settings.

    def describe(self, images: Sequence[Image]) -> Iterator[Descriptors]:
        """Yield each image's descriptors, one patch size after another."""
        for parts in zip(*(sift.describe(images) for sift in self._build_sifts()), strict=True):
            yield Descriptors(*map(np.concatenate, zip(*parts, strict=True)))

    def _build_sifts(self) -> list[Sift]:
        sift_type = _HsvSift if self.colour else Sift
        return [
            sift_type(patch=patch, step=self.step, scales=1, min_side=self.min_side)
            for patch in self.patches
        ]


class _HsvSift(Sift):
    def select_plane(self, image: Image) -> np.ndarray:
        return image.rgb

    def describe_scale(self, pixels: np.ndarray) -> np.ndarray:
        planes = cv2.split(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV_FULL))
        return np.hstack([Sift.describe_scale(self, plane) for plane in planes])
