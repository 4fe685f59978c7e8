"""Derive any number of distinct photos, in 18 class directories, from VOC 2007's trainval.

Each is a random crop, slightly rotated, mirrored at random, and re-encoded at 500 × 375. They
measure time and memory, never accuracy.
"""

import argparse
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from dfisher.sources.listing import list_source

WIDTH, HEIGHT = 500, 375
EXCLUDED_CLASSES = ("person", "pottedplant")  # as in the paper's ImageNet corpus


def derive_variant(photo, rng):
    height, width = photo.shape[:2]
    zoom = max(WIDTH / width, HEIGHT / height) * rng.uniform(1.05, 1.6)
    margin = np.array([width - WIDTH / zoom, height - HEIGHT / zoom])
    centre = np.array([width, height]) / 2 + margin * rng.uniform(-0.5, 0.5, 2)
    matrix = cv2.getRotationMatrix2D(tuple(centre), rng.uniform(-12, 12), zoom)
    matrix[:, 2] += np.array([WIDTH, HEIGHT]) / 2 - centre
    if rng.random() < 0.5:
        matrix[0] = [0, 0, WIDTH] - matrix[0]
    return cv2.warpAffine(photo, matrix, (WIDTH, HEIGHT), borderMode=cv2.BORDER_REFLECT)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", help="the VOC2007 directory")
    parser.add_argument("out", type=Path)
    parser.add_argument("--images", type=int, default=350_000)
    parser.add_argument("--quality", type=int, default=85)
    parser.add_argument("--photos", type=int, help="use only this many of the photos")
    arguments = parser.parse_args()

    cv2.setNumThreads(1)
    listing = list_source(f"{arguments.voc}#trainval")
    classes = [name for name in listing.labels.classes if name not in EXCLUDED_CLASSES]
    positive = listing.labels.to_targets(np.arange(len(listing.images)), classes) > 0
    photos = np.flatnonzero(positive.any(axis=1))[: arguments.photos]
    rarest = np.where(positive, positive.sum(axis=0), np.inf).argmin(axis=1)
    for name in classes:
        (arguments.out / name).mkdir(parents=True, exist_ok=True)
    for first, row in enumerate(photos):
        photo = cv2.imread(listing.images["url"][row].as_py())
        for number in range(first, arguments.images, len(photos)):
            pixels = derive_variant(photo, np.random.default_rng(number))
            jpeg = simplejpeg.encode_jpeg(pixels, arguments.quality, "BGR", "420")
            (arguments.out / classes[rarest[row]] / f"{number:07}.jpg").write_bytes(jpeg)


if __name__ == "__main__":
    main()
