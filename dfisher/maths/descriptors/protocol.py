"""The interface between decoded images and encoders."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np


class Image(Protocol):
    """Upright 8-bit pixels. A plane is computed on first access, then shared by all channels."""

    @property
    def grey(self) -> np.ndarray:
        """Luma, (height, width)."""

    @property
    def rgb(self) -> np.ndarray:
        """Colour, (height, width, 3)."""


class Descriptors(NamedTuple):
    """The local descriptors of one image."""

    values: np.ndarray
    """(T, D), uint8 or float. They are stored with this dtype."""

    patches: np.ndarray
    """(T, 4) float32: each patch's centre x, centre y, width and height, as image fractions."""


class Descriptor(Protocol):
    """A frozen dataclass whose fields are its settings."""

    def describe(self, images: Sequence[Image]) -> Iterable[Descriptors]:
        """Yield the descriptors of each image of a batch, in order."""
