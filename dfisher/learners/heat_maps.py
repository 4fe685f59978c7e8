"""What each part of one image adds to one class's score."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import cv2
import numpy as np

from dfisher.errors import BadImageError, DfisherError
from dfisher.features.encoders import VectorEncoder
from dfisher.features.reading import VIEWS, Channels, describe_images, explain_no_descriptors
from dfisher.learners.ensemble import Ensemble
from dfisher.learners.protocol import ClassWeights
from dfisher.maths.fisher.contributions import rasterise_patches
from dfisher.maths.statistics.fusion import Fusion
from dfisher.sources.decoding import DecodedImage
from dfisher.storage.store import Store

_POSITIVE_RGB, _NEGATIVE_RGB = (255, 70, 0), (0, 90, 255)
_OPACITY = 0.7
_SATURATION_PERCENTILE = 99  # the percentile of sizes that gets the full colour


@dataclass(frozen=True, eq=False)
class HeatMap:
    """The contributions of an image's patches to a score, each spread over its pixels."""

    pixels: np.ndarray
    """(height, width, 3) uint8: the image as the model saw it."""
    values: np.ndarray
    """(height, width) float32. Positive values speak for the class."""
    bias: float
    """The part of the score that is the same for every image."""

    @property
    def score(self) -> float:
        """What the model predicts."""
        return self.bias + float(self.values.sum(dtype=np.float64))

    def colours(self, side: int | None = None) -> np.ndarray:
        """RGBA, red for the class and blue against it, at most ``side`` pixels long."""
        values = self.values
        if side and side < max(values.shape):
            size = np.ceil(np.array(values.shape[::-1]) * side / max(values.shape)).astype(int)
            values = cv2.resize(values, size.tolist(), interpolation=cv2.INTER_AREA)
        strength = np.minimum(
            np.abs(values) / (np.percentile(np.abs(values), _SATURATION_PERCENTILE) or 1), 1
        )
        hue = np.where(values[..., None] > 0, _POSITIVE_RGB, _NEGATIVE_RGB)
        return np.dstack([hue, np.rint(255 * _OPACITY * strength)]).astype(np.uint8)

    def overlay(self) -> np.ndarray:
        """The colours over the image in grey, as RGB."""
        colours, grey = self.colours(), cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY)[..., None]
        alpha = colours[..., 3:] / 255
        return np.rint(grey * (1 - alpha) + colours[..., :3] * alpha).astype(np.uint8)

    def _repr_png_(self) -> bytes:
        return cv2.imencode(".png", self.overlay()[..., ::-1])[1].tobytes()


def fuse_class_weights(
    models: Store, ensembles: Mapping[str, Ensemble], fusion: Fusion, name: str, column: int
) -> ClassWeights:
    """Fold the blending, standardising and fusion of class ``name`` into one linear function."""
    fused: dict[tuple[str, int], np.ndarray] = {}
    bias, shares = 0.0, fusion.get_weights(list(ensembles))[:, column]
    for (source, model), share in zip(ensembles.items(), shares, strict=True):
        if not share:
            continue
        row = fusion.sources.index(source)
        share /= fusion.scale[row, column]
        bias -= share * fusion.offset[row, column]
        for classifier, weight in zip(model.classifiers, model.weights, strict=True):
            if not (linear := classifier.get_class_weights(models, model.classes.index(name))):
                raise DfisherError(
                    "Heat maps need linear classifiers, and this model has others. "
                    "Train with the preset default, paper, best or deep."
                )
            for key, weights in linear.weights.items():
                fused[key] = fused.get(key, 0) + np.float32(share * weight) * weights
            bias += share * weight * linear.bias
    return ClassWeights(fused, float(bias))


def compute_heat_map(
    linear: ClassWeights, image: DecodedImage, channels: Channels, views: Sequence[str]
) -> HeatMap:
    """A score is a sum over channels and views, and so is its map."""
    height, width = image.grey.shape
    values = np.zeros((height, width))
    for (name, view), weights in linear.weights.items():
        descriptor, encoder = channels[name]
        [row] = describe_images(descriptor, [VIEWS[views[view]](image)])
        if not len(row.values):
            reason = explain_no_descriptors(descriptor, image)
            raise BadImageError(f"The image has no heat map ({reason}).")
        contributions = cast(VectorEncoder, encoder).compute_contributions(row, weights)
        part = rasterise_patches(row.patches, contributions, height, width)
        values += part[:, ::-1] if views[view] == "mirrored" else part
    return HeatMap(image.rgb, values.astype(np.float32), linear.bias)
