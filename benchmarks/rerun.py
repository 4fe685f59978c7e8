"""The CPU time of a rerun with nothing to do, on 35,000 images, against an earlier release's.

    python benchmarks/rerun.py CIFAR10 DIRECTORY RELEASE

CIFAR10 has the class directories train/* and test/*, and RELEASE is a checkout of 0.1.0. That
release makes the run, and this code resumes a copy of it.
"""

import shutil
import statistics
import sys
from pathlib import Path

from timing import CHECKOUT, measure_command

SETTINGS = [
    *("vocabulary.gaussians=4", "vocabulary.dimensions=8", "fisher.pyramid=1x1", "classifier.c=1"),
    *("channels.sift.patch=16", "channels.sift.scales=1", "sample.descriptors=8000"),
    *("study.labels=false", "study.curves=false", "study.equal_size=false"),
]
REPEATS = 3


def measure_run(checkout, directory, name):
    """Return the CPU seconds of one command. A rerun starts no worker."""
    command = ["run", f"--train=a={directory}/train", "--test", directory / "test"]
    command += ["--out", directory / name, "--preset", "paper", "--workers", "1"]
    command += [*("--set", setting) for setting in SETTINGS]
    return measure_command(*command, checkout=checkout).cpu


def list_vector_times(run):
    return {path: path.stat().st_mtime_ns for path in (run / "vectors").rglob("*")}


def main(cifar, directory, release):
    for split, class_count in ("train", 6), ("test", 5):
        (directory / split).mkdir(parents=True, exist_ok=True)
        for path in sorted((cifar / split).iterdir())[:class_count]:
            if not (link := directory / split / path.name).exists():
                link.symlink_to(path)
    measure_run(release, directory, "old")
    if not (directory / "new").exists():
        shutil.copytree(directory / "old", directory / "new")
    before = list_vector_times(directory / "new")
    print(f"First resumption: {measure_run(CHECKOUT, directory, 'new'):.1f} s", flush=True)
    assert list_vector_times(directory / "new") == before, "images were encoded again"
    pairs = [
        (measure_run(release, directory, "old"), measure_run(CHECKOUT, directory, "new"))
        for _ in range(REPEATS)
    ]
    old, new = map(statistics.median, zip(*pairs, strict=True))
    print(f"Rerun: {old:.2f} s by the release, {new:.2f} s now, a ratio of {new / old:.2f}")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
