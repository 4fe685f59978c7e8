"""Sources that a tiny vocabulary can learn: noisy stripes, whose direction is the class."""

from dataclasses import dataclass

import cv2
import numpy as np

from dfisher import Descriptors

DIRECTIONS = {"across": 0, "down": 90, "slanted": 45}
SETTINGS = {
    "vocabulary": {"gaussians": 4, "dimensions": 8},
    "channels.sift": {"patch": 16, "step": 8, "scales": 2, "zoom": 1},
    "sample.descriptors": 4000,
    "study": {"labels": False, "curves": False, "equal_size": False},
    "audit": {"leaks": "off", "duplicates": False},
}


def draw_source(directory, per_class, seed, classes=DIRECTIONS, noise=40):
    """Add `per_class` images to each class directory."""
    rng, (ys, xs) = np.random.default_rng(seed), np.indices((48, 56))
    for name in classes:
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(per_class):
            angle = np.radians(DIRECTIONS[name] + rng.normal(0, 6))
            distance = xs * np.sin(angle) + ys * np.cos(angle)
            phase = distance / rng.uniform(1.2, 2) + rng.random() * 6
            pixels = 128 + 50 * np.sin(phase) + rng.normal(0, noise, xs.shape)
            cv2.imwrite(directory / name / f"{seed}-{index}.jpg", pixels.clip(0, 255).astype("u1"))
    return directory


def get_modification_times(directory, *subdirectories):
    """The mtime of each file below `directory`, or only below its `subdirectories`."""
    roots = [directory / name for name in subdirectories] or [directory]
    return {
        file: file.stat().st_mtime_ns
        for root in roots
        for file in root.rglob("*")
        if file.is_file()
    }


@dataclass(frozen=True)
class GradientDescriptor:
    """A user-defined descriptor: the gradient at every `step`-th pixel."""

    step: int = 4

    def describe(self, images):
        for image in images:
            dy, dx = np.gradient(cv2.GaussianBlur(image.grey, (0, 0), 1.5).astype(np.float32))
            values = np.stack([dx, dy, dx * dy], axis=2)[:: self.step, :: self.step].reshape(-1, 3)
            yield Descriptors(values, np.full((len(values), 4), 0.5))
