"""Sources of small textured images. The stripe angle is the class, and no two images match."""

import csv

import cv2
import numpy as np

ANGLES = {"flat": 0.0, "steep": 1.0, "upright": 2.0}
SETTINGS = {
    "channels.sift": {"patch": 16, "step": 12, "scales": 1},
    "vocabulary": {"gaussians": 1, "dimensions": 8},
    "fisher.pyramid": ["1x1"],
    "classifier.c": 4,
    "study": {"labels": False, "curves": False, "equal_size": False},
}
ALL_STUDIES = {"study": {"labels": True, "curves": True, "equal_size": True}}


def draw_image(path, angle, rng):
    """Write stripes at `angle` radians, over low-frequency noise that is unique to the image."""
    y, x = np.indices((96, 96))
    stripes = np.sin((np.cos(angle) * y + np.sin(angle) * x) * 0.9 + rng.uniform(0, 7))
    noise = cv2.resize(rng.normal(size=(9, 9)), (96, 96))
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(path, np.clip(128 + 30 * stripes + 40 * noise, 0, 255).astype(np.uint8))


def draw_source(root, per_class, seed, angles=ANGLES):
    """Write one directory of `per_class` images for each class of `angles`."""
    rng = np.random.default_rng(seed)
    for name, angle in angles.items():
        for index in range(per_class):
            draw_image(root / name / f"{seed}-{angle}-{index}.jpg", angle, rng)
    return root


def draw_voc(root, per_class):
    """Write a VOC root whose train, val and test splits each have `per_class` images a class."""
    rng, list_directory = np.random.default_rng(9), root / "ImageSets" / "Main"
    list_directory.mkdir(parents=True)
    splits = {
        split: {f"{split}{name}{n}": name for name in ANGLES for n in range(per_class)}
        for split in ("train", "val", "test")
    }
    for labels in splits.values():
        for image, name in labels.items():
            draw_image(root / "JPEGImages" / f"{image}.jpg", ANGLES[name], rng)
    for split, labels in (splits | {"trainval": splits["train"] | splits["val"]}).items():
        (list_directory / f"{split}.txt").write_text("\n".join(labels))
        for name in ANGLES:
            lines = (f"{image} {1 if label == name else -1}" for image, label in labels.items())
            (list_directory / f"{name}_{split}.txt").write_text("\n".join(lines))
    return root


def write_near_duplicate(original, path):
    """Write a resized and recompressed copy of `original`, and return its path as a string."""
    image = cv2.resize(cv2.imread(original), (80, 80), interpolation=cv2.INTER_AREA)
    cv2.imwrite(path, image, [cv2.IMWRITE_JPEG_QUALITY, 70])
    return str(path)


def write_manifest(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *rows])
    return path


def list_images(root):
    return sorted(root.rglob("*.jpg"))
