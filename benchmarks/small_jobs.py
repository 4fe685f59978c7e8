"""The wall time of small commands, against an earlier release's.

    python benchmarks/small_jobs.py PHOTOS SCRATCH RELEASE [predict] [run] [sources]

PHOTOS holds class directories of 1,250 or more photos, and RELEASE is a checkout of 0.1.0. Compile
the bytecode of both, as an installation does. Every command has the default settings.
"""

import argparse
import shutil
import statistics
from functools import partial
from pathlib import Path

from interfaces import derive_source, list_shuffled_images
from timing import CHECKOUT, measure_command, print_ratio

PREDICT_REPEATS, RUN_REPEATS = 15, 7


def measure_run(checkout, scratch, sources, test):
    shutil.rmtree(scratch / "run", ignore_errors=True)
    train = [f"--train={source.name}={source}" for source in sources]
    command = "run", *train, "--test", test, "--out", scratch / "run"
    return measure_command(*command, checkout=checkout).wall


def compare_medians(task, peer, measure, sides, repeat_count):
    """Alternate the two sides, and compare their median times."""
    pairs = [list(map(measure, sides)) for _ in range(repeat_count)]
    print_ratio(task, peer, *map(statistics.median, zip(*pairs, strict=True)))


def measure_prediction(checkout, scratch, photo):
    command = "predict", scratch / "model", photo, "--out", scratch / "scores.csv"
    return measure_command(*command, checkout=checkout).wall


def compare_sources(scratch, photos):
    test = derive_source(photos[-250:], scratch / "photos-test", 250)
    tenths = [derive_source(photos[i:1000:10], scratch / f"s{i}", 100) for i in range(10)]
    whole = [derive_source(photos, scratch / "photos", 1000)]
    measure = partial(measure_run, CHECKOUT, scratch, test=test)
    compare_medians("1,000 photos as one source", "As ten", measure, (tenths, whole), RUN_REPEATS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "photos", "scratch", "release":
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", default=["predict", "run", "sources"])
    arguments = parser.parse_args()
    scratch, checkouts = arguments.scratch, (arguments.release, CHECKOUT)
    photos = list_shuffled_images(arguments.photos)
    classes = sorted({photo.parent for photo in photos})[:2]
    two = [photo for photo in photos if photo.parent in classes]
    train = [derive_source(two, scratch / "fifty", 50)]
    test = derive_source(two[::-1], scratch / "fifty-test", 50)
    if not (scratch / "model").exists():  # These runs also compile the kernels.
        for checkout in reversed(checkouts):
            measure_run(checkout, scratch, train, test)
        (scratch / "run").rename(scratch / "model")
    if "predict" in arguments.parts:
        measure = partial(measure_prediction, scratch=scratch, photo=photos[0])
        compare_medians("Predicting one photo", "0.1.0", measure, checkouts, PREDICT_REPEATS)
    if "run" in arguments.parts:
        measure = partial(measure_run, scratch=scratch, sources=train, test=test)
        compare_medians("A run on 50 photos", "0.1.0", measure, checkouts, RUN_REPEATS)
    if "sources" in arguments.parts:
        compare_sources(scratch, photos)


if __name__ == "__main__":
    main()
