"""Whole runs of the command line on derived images: their time, memory and disk.

    python benchmarks/derive_images.py VOC2007 DERIVED
    python benchmarks/scale.py VOC2007 DERIVED SCRATCH [big peer tenth one stored plan]

Run it on an idle machine. ``big`` takes all of DERIVED; the others take part of it. ``peer``
needs VLFEAT_LIB, and the model of ``big``.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

from listing import create_sources
from peers import time_encoding
from timing import measure_command, print_ratio, read_stage_seconds, use_one_thread

import dfisher

SUBSET_SIZE = 35_000
PARTS = "big", "peer", "tenth", "one", "stored", "plan"


def measure_run(title, source, out, *options, workers=2):
    shutil.rmtree(out, ignore_errors=True)
    command = "run", "--train", f"derived={source}", "--out", out, "--preset", "paper"
    wall, cpu, total_memory, peak_memory = measure_command(*command, "--workers", workers, *options)
    stages = read_stage_seconds(out)
    disk = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    print(f"{title}: {wall:.0f} s wall, {cpu:.0f} s CPU, {disk / 1e9:.1f} GB of disk")
    print(f"  memory: {total_memory / 1e9:.1f} GB total, {peak_memory / 1e9:.1f} GB in one process")
    print("  " + "; ".join(f"{name} {s:.1f} s" for name, s in stages.most_common() if s >= 0.1))
    passes = [
        json.loads(f.read_text())["attributes"]["about"]["passes"]
        for f in out.glob("model/classifiers/*/*/zarr.json")
    ]
    results = json.loads((out / "results.json").read_text())
    print(f"  passes: {max(passes)}; test mAP: {results.get('mAP')}", flush=True)


def write_subset_manifest(derived, scratch, count):
    """A manifest of the first ``count`` images. Their numbers run through all the photos."""
    files = [file for file in derived.glob("*/*.jpg") if int(file.stem) < count]
    lines = (f"{file},{file.parent.name}\n" for file in files)
    (manifest := scratch / f"first-{count}.csv").write_text("".join(["path,label\n", *lines]))
    return manifest


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc")
    parser.add_argument("derived", type=lambda path: Path(path).resolve())
    parser.add_argument("scratch", type=Path)
    parser.add_argument("parts", nargs="*", default=PARTS)
    arguments = parser.parse_args()
    derived, scratch, parts = arguments.derived, arguments.scratch, arguments.parts
    scratch.mkdir(parents=True, exist_ok=True)
    options = "--test", f"{arguments.voc}#test", "--set", "fisher.codes=1bit"

    if "big" in parts:
        measure_run("All images", derived, scratch / "big", *options)
    if "peer" in parts:
        with use_one_thread():
            files = list(derived.glob("*/*000.jpg"))
            theirs, ours = time_encoding(dfisher.Model.load(scratch / "big"), files)
        print_ratio(f"JPEG to vector, {len(files)} of them", "VLFeat", theirs, ours, "ms")
    tenth = write_subset_manifest(derived, scratch, SUBSET_SIZE)
    if "tenth" in parts:
        measure_run(f"{SUBSET_SIZE:,} images", tenth, scratch / "tenth", *options)
    if "one" in parts:
        measure_run(
            f"{SUBSET_SIZE:,} images, one worker", tenth, scratch / "tenth", *options, workers=1
        )
    if "stored" in parts:
        stored = "--set", "images.store_descriptors=true"
        measure_run(f"{SUBSET_SIZE:,} images, stored", tenth, scratch / "tenth", *options, *stored)
    if "plan" in parts:
        shutil.rmtree(root := scratch / "plan", ignore_errors=True)
        root.mkdir()
        create_sources(root, 3_500_000)
        photos = derived.glob("*/*.jpg")
        for file, photo in zip(sorted(root.glob("real*/*")), photos, strict=False):
            file.unlink()
            os.link(photo, file)
        # No local disk would hold this run, so plan it for storage whose size is not known.
        source, out = f"all={root / 'manifest.csv'}", "memory://plan"
        wall, _, memory, _ = measure_command(
            "run", "--train", source, "--out", out, "--preset", "paper", "--dry-run"
        )
        print(f"Planning 3,500,000 rows: {wall:.0f} s, {memory / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
