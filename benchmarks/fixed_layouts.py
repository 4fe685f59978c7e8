"""Draw data sets whose images share one layout. No image is a copy of another.

python benchmarks/fixed_layouts.py OUT
"""

import argparse
from pathlib import Path

import cv2
import numpy as np


def add_sensor_noise(image, rng, sigma):
    return image * rng.normal(1, 0.01) + rng.normal(0, sigma, image.shape)


def draw_board(label, rng):
    """A circuit board on a conveyor. A faulty one lacks one of its 60 components."""
    layout, image = np.random.default_rng(1), np.full((300, 400, 3), (40, 110, 30), np.uint8)
    for start, end in layout.integers(0, 400, (70, 2, 2)).tolist():
        cv2.line(image, start, (end[0], start[1]), (70, 160, 70), 2)
    missing = rng.integers(60) if label else -1
    for index, (x, y, grey) in enumerate(layout.integers([30, 30, 0], [360, 260, 4], (60, 3))):
        if index != missing:
            image[y : y + 6, x : x + 12] = (20, 180, 215, 240)[grey]
    shift = np.column_stack([np.eye(2), rng.normal(0, 6, 2)])
    moved = cv2.warpAffine(image, shift, (400, 300), borderMode=cv2.BORDER_REPLICATE)
    return add_sensor_noise(moved, rng, 4)


def draw_gauge(label, rng):
    """A dial whose needle is in the lower or the upper half of its range, with little noise."""
    image = np.full((240, 240), 70, np.uint8)
    cv2.circle(image, (120, 120), 110, 225, -1, cv2.LINE_AA)
    needle = 2.4 + 2.3 * (label + rng.random())
    for angle, radii in (*((a, (92, 104)) for a in np.linspace(2.4, 7, 21)), (needle, (0, 85))):
        ends = 16 * (120 + np.outer(radii, [np.cos(angle), np.sin(angle)]))
        cv2.line(image, *ends.astype(int).tolist(), 20, 2, cv2.LINE_AA, shift=4)
    return add_sensor_noise(image, rng, 1.5)


def draw_receipt(label, rng):
    """A noiseless page of fixed text, on which only a five-digit total varies."""
    layout, image = np.random.default_rng(2), np.full((640, 480), 255, np.uint8)
    lines = ["".join(layout.choice(list("aeinorst "), 44)) for _ in range(18)]
    lines.append(f"{'CREDIT' if label else 'TOTAL'} {rng.integers(10_000, 100_000)}")
    for row, line in enumerate(lines):
        cv2.putText(image, line, (30, 50 + 30 * row), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 0)
    return image


def draw_shape(label, rng):
    """A noiseless disc or square, of any size and position."""
    image, (x, y, radius) = (
        np.full((96, 96), 240, np.uint8),
        rng.integers([30, 30, 12], [66, 66, 26]),
    )
    if label:
        return cv2.circle(image, (x, y), radius, 40, -1, cv2.LINE_AA)
    return cv2.rectangle(image, (x - radius, y - radius), (x + radius, y + radius), 40, -1)


def draw_digit(label, rng):
    """A 28-pixel stroke like a handwritten 1 or 7."""
    corners = [(35, 25), (80, 25), (50, 90)] if label else [(60, 20), (56, 55), (52, 92)]
    points = np.int32(corners + rng.normal(0, 5, (3, 2)))
    image = np.zeros((112, 112), np.uint8)
    cv2.polylines(image, [points], False, 255, rng.integers(7, 13))
    return cv2.resize(image, (28, 28), interpolation=cv2.INTER_AREA)


DOMAINS = {
    "boards": draw_board,
    "gauges": draw_gauge,
    "receipts": draw_receipt,
    "shapes": draw_shape,
    "digits": draw_digit,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = np.random.default_rng(arguments.seed)
    for name, draw in DOMAINS.items():
        for split, count in ("train", 30), ("test", 12):
            for label in 0, 1:
                directory = arguments.out / name / split / f"class{label}"
                directory.mkdir(parents=True, exist_ok=True)
                for index in range(count):
                    pixels = draw(label, rng).clip(0, 255).astype(np.uint8)
                    cv2.imwrite(directory / f"{index}.jpg", pixels, [cv2.IMWRITE_JPEG_QUALITY, 85])


if __name__ == "__main__":
    main()
