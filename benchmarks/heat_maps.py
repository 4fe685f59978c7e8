"""How much of a heat map lies inside VOC's object boxes.

python benchmarks/heat_maps.py VOC2007 RUN [--split test] [--images 400]
"""

import argparse
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from timing import time_call, use_one_thread

import dfisher


def read_object_masks(annotation):
    """For each class with an object that is not "difficult", return the union of its boxes."""
    root = ElementTree.parse(annotation)
    shape = [int(root.findtext(f"size/{side}")) for side in ("height", "width")]
    inside, not_difficult = defaultdict(lambda: np.zeros(shape, bool)), set()
    for each in root.findall("object"):
        name, sides = each.findtext("name"), ("xmin", "ymin", "xmax", "ymax")
        left, top, right, bottom = (int(each.findtext(f"bndbox/{side}")) for side in sides)
        inside[name][top - 1 : bottom, left - 1 : right] = True
        if each.findtext("difficult") != "1":
            not_difficult.add(name)
    return {name: inside[name] for name in sorted(not_difficult)}, set(inside)


def measure_concentration(values, mask):
    """Return the fraction of the positive heat that is inside, and whether the hottest pixel is."""
    positive = np.maximum(values, 0)
    if not positive.any():
        return mask.mean(), mask.mean()
    return positive[mask].sum() / positive.sum(), mask[values == values.max()].mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", type=Path)
    parser.add_argument("run")
    parser.add_argument("--split", default="test")
    parser.add_argument("--images", type=int, default=400)
    arguments = parser.parse_args()
    model, rng = dfisher.Model.load(arguments.run), np.random.default_rng(0)
    names = (arguments.voc / f"ImageSets/Main/{arguments.split}.txt").read_text().split()

    rows, seconds = defaultdict(list), []
    with use_one_thread():
        for name in rng.choice(names, arguments.images, replace=False):
            photo = arguments.voc / f"JPEGImages/{name}.jpg"
            boxes, present = read_object_masks(arguments.voc / f"Annotations/{name}.xml")
            # Objects tend to be central and textured, so any class's map might favour them.
            other = model.heat_map(photo, rng.choice(sorted(set(model.classes()) - present)))
            for label, mask in boxes.items():
                heat, map_seconds = time_call(model.heat_map, photo, label)
                seconds.append(map_seconds)
                rows["uniform"].append((mask.mean(), mask.mean()))
                rows["of an absent class"].append(measure_concentration(other.values, mask))
                rows["of the class"].append(measure_concentration(heat.values, mask))

    print(f"{len(seconds)} pairs of image and class; {1000 * np.median(seconds):.0f} ms a map")
    print("| Map | Positive heat inside the boxes | Hottest pixel inside |\n|---|---|---|")
    for title, values in rows.items():
        means, errors = np.mean(values, axis=0), np.std(values, axis=0) / len(values) ** 0.5
        cells = (f"{100 * m:.1f}% ± {196 * e:.1f}" for m, e in zip(means, errors, strict=True))
        print(f"| {title} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
