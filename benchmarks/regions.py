"""Measure how well regions of interest locate Caltech-101 photos pasted on VOC scenes.

python benchmarks/regions.py 101_ObjectCategories VOC2007 SCRATCH
"""

import argparse
from pathlib import Path

import cv2
import numpy as np

import dfisher
from dfisher.learners.histograms.rows import find_regions
from dfisher.maths.histograms.windows import FULL_WINDOW

WIDTH, HEIGHT = 360, 300
CLASSES, TRAIN, TEST = 10, 30, 25


def paste_objects(caltech, voc, classes, images, seed):
    """Yield the class's name, the BGR pixels and the true window of ``images`` for each class.

    An object is 50 to 70% of the largest size that would fit.
    """
    rng = np.random.default_rng(seed)
    scenes = sorted(Path(voc, "JPEGImages").iterdir())
    directories = [f for f in sorted(Path(caltech).iterdir()) if len(list(f.iterdir())) >= images]
    directories = [directory for directory in directories if directory.name != "BACKGROUND_Google"]
    for directory in rng.choice(directories, classes, replace=False):
        for file in rng.choice(sorted(directory.iterdir()), images, replace=False):
            scene = cv2.imread(str(scenes[rng.integers(len(scenes))]))
            scene = cv2.resize(scene, (WIDTH, HEIGHT), interpolation=cv2.INTER_AREA)
            photo = cv2.imread(str(file))
            zoom = rng.uniform(0.5, 0.7) * min(HEIGHT / photo.shape[0], WIDTH / photo.shape[1])
            photo = cv2.resize(photo, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
            height, width = photo.shape[:2]
            x, y = rng.integers(WIDTH - width + 1), rng.integers(HEIGHT - height + 1)
            scene[y : y + height, x : x + width] = photo
            window = np.array([x, y, x + width, y + height]) / [WIDTH, HEIGHT, WIDTH, HEIGHT]
            yield directory.name, scene, window


def compute_overlap(windows, truth):
    """Return the mean intersection over union."""

    def compute_area(start, end):
        return np.maximum(end - start, 0).prod(axis=-1)

    intersection = compute_area(
        np.maximum(windows, truth)[:, :2], np.minimum(windows, truth)[:, 2:]
    )
    union = (
        compute_area(windows[..., :2], windows[..., 2:])
        + compute_area(truth[:, :2], truth[:, 2:])
        - intersection
    )
    return np.mean(intersection / union)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caltech")
    parser.add_argument("voc")
    parser.add_argument("scratch", type=Path)
    arguments = parser.parse_args()

    root, truth = arguments.scratch.absolute(), {}
    scenes = paste_objects(arguments.caltech, arguments.voc, CLASSES, TRAIN + TEST, seed=0)
    for number, (name, pixels, window) in enumerate(scenes):
        split = "train" if number % (TRAIN + TEST) < TRAIN else "test"
        file = root / split / name / f"{number}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(file), pixels)
        truth[str(file)] = window

    settings = {"images.turn": True, "audit.leaks": "off", "audit.duplicates": False}
    sources = {"train": {"pasted": root / "train"}, "test": root / "test", "settings": settings}
    with dfisher.Run(root / "run", preset="bosch-forest", workers=1, **sources) as run:
        training_set = run.train()["pasted"].examples
        names = training_set.table.get_paths(training_set.rows).to_pylist()
        true = np.array([truth[name] for name in names])
        centred = np.array([0.2, 0.2, 0.8, 0.8])
        print(f"Overlap of the whole image {compute_overlap(FULL_WINDOW, true):.2f}", end="; ")
        print(f"of a fixed, centred window {compute_overlap(centred, true):.2f}")
        for settings in (
            {},
            {"windows": 3},
            {"jitter": 10},
            {"regions": 3},
            *({"regions": similar, "tightness": 0.1} for similar in (1, 2, 3, 4)),
            {"regions": 3, "tightness": 0.1, "jitter": 10},
        ):
            varied = run.vary({"histograms": settings})
            rows = find_regions(varied.context, training_set, run.settings.histogram_channels)
            accuracy = varied.evaluate().findings.rows["pasted"].accuracy.value
            overlap = compute_overlap(rows.windows, true[rows.images])
            print(f"{settings}: overlap {overlap:.2f}, accuracy {accuracy:.1f}", flush=True)


if __name__ == "__main__":
    main()
