"""Whole runs on many classes, against an earlier release's.

    python benchmarks/many_classes.py RELEASE tiny-imagenet-200 SCRATCH [100 200 1000]

RELEASE is a checkout of 0.1.0. Run it on an idle machine. The test images are the last of each
synset's training images. For 1,000 classes, each synset is divided into five at random, so only
the two releases' agreement has meaning there, not their accuracy.
"""

import json
import shutil
import sys
from pathlib import Path

from timing import CHECKOUT, measure_command, read_stage_seconds

# By number of classes: synsets, training images of each, and further options.
CASES = {
    "100": (100, 100, ()),
    "200": (200, 50, ("--set", "channels.colour=false")),
    "1000": (200, 25, ("--set", "channels.colour=false", "--set", "fisher.pyramid=['1x1', '3x1']")),
}
TEST_IMAGES = 25  # of each synset


def write_manifest(file, synsets, selection, class_count):
    parts = class_count // len(synsets)
    lines = ["path,label"]
    for synset in synsets:
        paths = sorted(synset.rglob("*.JPEG"))[selection]
        lines += [f"{path},{synset.name}-{index % parts}" for index, path in enumerate(paths)]
    file.write_text("\n".join(lines))
    return file


def main():
    release, tiny, scratch = (Path(argument).resolve() for argument in sys.argv[1:4])
    scratch.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[4:] or CASES:
        synset_count, image_count, options = CASES[name]
        synsets, out = sorted((tiny / "train").iterdir())[:synset_count], scratch / "run"
        train = write_manifest(scratch / "train.csv", synsets, slice(image_count), int(name))
        test = write_manifest(scratch / "test.csv", synsets, slice(-TEST_IMAGES, None), int(name))
        for checkout in CHECKOUT, release:
            shutil.rmtree(out, ignore_errors=True)
            command = "run", f"--train=tiny={train}", "--test", test, "--out", out, *options
            wall = measure_command(*command, checkout=checkout).wall
            stages, results = (
                read_stage_seconds(out),
                json.loads((out / "results.json").read_text()),
            )
            training = sum(each for label, each in stages.items() if label.startswith("Training"))
            quality = (f"{results[key]['tiny']:.2f} {key}" for key in ("accuracy", "mAP"))
            print(f"| {name} | {checkout.name} | {wall:.0f} s | {training:.0f} s |", *quality)
            print("   ", "; ".join(f"{k} {v:.0f}" for k, v in stages.most_common(12)), flush=True)


if __name__ == "__main__":
    main()
