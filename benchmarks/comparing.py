"""The figures in docs/comparing-sources.md: three sources and their fusion."""

import csv
from pathlib import Path

import click
import numpy as np
from rich.console import Console

import dfisher

DIRECTORY = click.Path(path_type=Path, resolve_path=True)


def write_manifest(path, images, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label"), *zip(images, labels, strict=True)])
    return path


@click.command()
@click.argument("voc", type=DIRECTORY)
@click.argument("imagenet", type=DIRECTORY)
@click.argument("caltech", type=DIRECTORY)
@click.argument("out", type=DIRECTORY)
def compare_sources(voc, imagenet, caltech, out):
    """Compare three sources on VOC07 test, then add a fourth whose labels are random."""
    train = {"voc": f"{voc}#trainval", "imagenet": imagenet, "caltech": caltech}
    with dfisher.Run(out / "run", train=train, test=f"{voc}#test") as run:
        three = run.vary({"study.curves": True, "study.equal_size": True})
        results = three.evaluate()
        Console(width=120).print(results)
        print(results.learning_curves.round(1), results.sources, sep="\n")
        (out / "report.html").write_bytes((out / "run" / "report.html").read_bytes())

        rng = np.random.default_rng(0)
        images = rng.choice(sorted(imagenet.glob("*/*")), 1000, replace=False)
        noise = write_manifest(
            out / "noise.csv", images, rng.choice(results.findings.classes, 1000)
        )
        four = run.vary({"train.noise": noise}).evaluate()
    for name in "voc", "voc+imagenet+caltech":
        print(f"{name}: {results.findings.rows[name].mAP.value:.2f}")
    for name in "voc+imagenet+caltech+noise", "voc+imagenet+caltech+noise (equal)":
        print(f"{name}: {four.findings.rows[name].mAP.value:.2f}")


if __name__ == "__main__":
    compare_sources()
