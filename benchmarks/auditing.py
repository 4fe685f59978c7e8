"""The figures of docs/audit.md, and the audit's CPU time.

Each command encodes once under OUT, and repeats the audit in this process on one core.
"""

import shutil
import time
from pathlib import Path

import click
import cv2
import numpy as np
import pandas as pd
from PIL import Image, ImageEnhance, ImageOps
from timing import use_one_thread

import dfisher
from dfisher.execution.executor import SerialExecutor
from dfisher.sources.listing import list_source

PATH = click.Path(path_type=Path, resolve_path=True)
# The audit does not depend on the vectors, so they are as cheap as can be.
SETTINGS = {
    "images.max_side": 512,
    "channels.sift": {"patch": 16, "step": 128, "scales": 1},
    "vocabulary": {"gaussians": 1, "dimensions": 8},
    "fisher.pyramid": ["1x1"],
    "sample.images": 128,
}


def crop_image(image, left, top, right, bottom):
    box = np.multiply([left, top, 1 - right, 1 - bottom], image.size * 2)
    return image.crop(box.round().tolist())


def halve_image(image):
    return image.resize((image.width // 2, image.height // 2))


EDITS = {
    "re-encoded at quality 60": (lambda image: image, 60),
    "halved, at quality 60": (halve_image, 60),
    "mirrored": (ImageOps.mirror, 90),
    "brightened by 30%": (lambda image: ImageEnhance.Brightness(image).enhance(1.3), 90),
    "5% off each side": (lambda image: crop_image(image, 0.05, 0.05, 0.05, 0.05), 90),
    "10% off each side": (lambda image: crop_image(image, 0.1, 0.1, 0.1, 0.1), 90),
    "10% off the left and top": (lambda image: crop_image(image, 0.1, 0.1, 0, 0), 90),
    "shifted by 5% and 3%": (lambda image: crop_image(image, -0.05, 0.03, 0.05, -0.03), 90),
    "letterboxed to 416 × 416": (lambda image: ImageOps.pad(image, (416, 416), color="gray"), 90),
    "rotated by 3°": (lambda image: image.rotate(3, Image.BILINEAR), 90),
}


def audit_source(out, train, test):
    """Return the issues of `train`, and the audit's CPU seconds."""
    sources = {"train": {"source": train}, "test": test}
    run = dfisher.Run(out, preset="paper", settings=SETTINGS, progress=False, **sources)
    run.context.executor = SerialExecutor()
    with use_one_thread():
        run.encode()
        shutil.rmtree(out / "audits", ignore_errors=True)
        start = time.process_time()
        issues = run.audit()["source"]
    return issues, time.process_time() - start


def list_paths(source):
    return list_source(str(source)).images["url"].to_pylist()


def write_manifest(path, images, test):
    """List `images` under one of the classes of `test`."""
    label = list_source(str(test)).labels.classes[0]
    path.parent.mkdir(parents=True, exist_ok=True)
    pd.DataFrame({"path": images, "label": label}).to_csv(path, index=False)
    return path


def plant_copy(original, name, directory):
    edit, quality = EDITS[name]
    path = directory / str(list(EDITS).index(name)) / "-".join(Path(original).parts[-2:])
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        edit(Image.open(original).convert("RGB")).save(path, quality=quality)
    return str(path)


def select_removed_leaks(issues):
    return issues.query("issue_type == 'leak' and action == 'left out'")


@click.group(help=__doc__)
def main():
    pass


@main.command("planted")
@click.argument("voc", type=PATH)
@click.argument("out", type=PATH)
@click.option("--count", default=200)
def measure_planted_leaks(voc, out, count):
    """Plant the same VOC07 test images, under each edit, among trainval."""
    originals = np.random.default_rng(0).choice(list_paths(f"{voc}#test"), count, replace=False)
    planted = {name: [plant_copy(each, name, out) for each in originals] for name in EDITS}
    others = list_paths(f"{voc}#trainval")
    train = write_manifest(
        out / "train.csv", [*others, *(*paths for paths in planted.values())], f"{voc}#test"
    )
    issues, _ = audit_source(out / "run", train, f"{voc}#test")
    leaks = issues.query("issue_type == 'leak'").set_index("image")
    print("| Edit | Left out | Suspects | Missed |")
    for name, paths in planted.items():
        actions = leaks["action"].reindex(paths).fillna("missed")
        counts = [str((actions == each).sum()) for each in ("left out", "kept", "missed")]
        print(f"| {name} | {' | '.join(counts)} |")
    print(leaks[leaks.index.isin(others)][["related_image", "detail", "action"]].to_string())


@main.command("cifar")
@click.argument("cifar", type=PATH)
@click.argument("pairs", type=PATH)
@click.argument("out", type=PATH)
def measure_cifar_leaks(cifar, pairs, out):
    """Audit CIFAR-10. PAIRS lists ciFAIR's `test_image`, `image` and `judgement`."""
    issues, seconds = audit_source(out / "run", cifar / "train", cifar / "test")
    known, removed = pd.read_csv(pairs), select_removed_leaks(issues)
    known["image"] = f"{cifar}/" + known["image"]
    found = known.query("judgement == 'same shot'")["image"].isin(removed["image"]).to_numpy()
    for name, part in {"all": found, "tuning half": found[::2], "other half": found[1::2]}.items():
        print(f"Pairs left out, {name}: {part.sum()} of {len(part)}")
    print(issues.groupby(["issue_type", "action"])["image"].nunique(), f"{seconds:.0f} CPU seconds")
    print("Left out in all:", issues.query("action == 'left out'")["image"].nunique())

    unlisted = removed[~removed["image"].isin(known["image"])]
    sample = unlisted.sort_values("image").sample(100, random_state=0)
    pixels = np.array(
        [[*map(cv2.imread, pair)] for pair in sample[["image", "related_image"]].values]
    )
    for number, sheet in enumerate(pixels.reshape(4, 5, 5, 2, 32, 32, 3)):
        rows = [
            np.hstack([np.pad(np.hstack(p), ((2, 2), (3, 3), (0, 0))) for p in r]) for r in sheet
        ]
        enlarged = cv2.resize(np.vstack(rows), None, fx=4, fy=4, interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(out / f"unlisted-{number}.png", enlarged)
    print(f"{len(unlisted)} are not in PAIRS; {out}/unlisted-*.png show 100 of them")


@main.command("layouts")
@click.argument("out", type=PATH)
@click.argument("datasets", type=PATH, nargs=-1)
def measure_fixed_layouts(out, datasets):
    """Audit data sets of distinct images in `train` and `test`, then plant copies in each."""
    print("| Data set | Images | Left out | In a group | ms an image | Planted copies left out |")
    for dataset in datasets:
        directory, train, test = out / dataset.name, dataset / "train", dataset / "test"
        issues, seconds = audit_source(directory / "clean", train, test)
        removed_count = issues.query("action == 'left out'")["image"].nunique()
        grouped_count = (issues["issue_type"] == "duplicate").sum()
        images = list_paths(train)
        originals = np.random.default_rng(0).choice(list_paths(test), (5, 4), replace=False)
        planted = {
            name: [plant_copy(each, name, directory) for each in row]
            for name, row in zip(EDITS, originals, strict=False)
        }
        manifest = write_manifest(
            directory / "train.csv", [*images, *(*p for p in planted.values())], test
        )
        removed = select_removed_leaks(audit_source(directory / "planted", manifest, test)[0])
        found = ", ".join(str(removed["image"].isin(paths).sum()) for paths in planted.values())
        counts = len(images), removed_count, grouped_count, round(1000 * seconds / len(images))
        print("|", " | ".join(map(str, (dataset.name, *counts, found))), "|")


@main.command("speed")
@click.argument("voc", type=PATH)
@click.argument("out", type=PATH)
@click.argument("sources", nargs=-1)
def measure_speed(voc, out, sources):
    """Time the audit of each source against VOC07 test."""
    for source in sources:
        issues, seconds = audit_source(out, source, f"{voc}#test")
        counts = issues["issue_type"].value_counts().to_dict()
        print(f"{source}: {len(list_paths(source)):,} images, {seconds:.1f} CPU seconds, {counts}")


if __name__ == "__main__":
    main()
