"""The wall time of small jobs, through the command line, the Python API and the estimators.

    python benchmarks/interfaces.py PHOTOS SCRATCH [train predict] [--only NAME]

PHOTOS holds class directories of a thousand or more photos, from which every input is derived.
All runs have the default settings. The API reuses a cluster, and the estimators use every core.
"""

import argparse
import logging
import os
import shutil
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import fsspec
import numpy as np
from moto.server import ThreadedMotoServer
from sklearn.pipeline import make_pipeline
from timing import measure_command, read_stage_seconds

import dfisher
from dfisher.config.experiment import resolve_settings
from dfisher.estimators import DenseSift, FisherTransformer, LinearClassifier
from dfisher.execution.local_cluster import start_local_client


class Case(NamedTuple):
    train: dict[str, Path | str]
    test: Path | str
    pipeline: bool = True
    """Whether the estimators can do the same."""


def measure_wall_time(function, *arguments, **options):
    start = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - start


def derive_source(photos, directory, count, size=None):
    """Write class directories of ``count`` images, reusing ``photos`` as crops if needed."""
    if not directory.exists():
        for number in range(count):
            photo = photos[number % len(photos)]
            (parent := directory / photo.parent.name).mkdir(parents=True, exist_ok=True)
            if not size:
                shutil.copy(photo, parent / f"{number}.jpg")
                continue
            pixels, repeat = cv2.imread(photo), number // len(photos)
            top, left = (side * repeat // 10 for side in pixels.shape[:2])
            cv2.imwrite(parent / f"{number}.jpg", cv2.resize(pixels[top:, left:], size))
    return directory


def pack_shards(source, shards):
    """Write one tar for each class."""
    if not shards.exists():
        shards.mkdir()
        for directory in source.iterdir():
            with tarfile.open(shards / f"{directory.name}.tar", "w") as tar:
                tar.add(directory, ".")
    return shards


@contextmanager
def serve_bucket(handler=None):
    """Start an S3 server on loopback, as the endpoint of every process started meanwhile."""
    request_log = logging.getLogger("werkzeug")
    request_log.handlers, request_log.propagate = [handler or logging.NullHandler()], False
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    os.environ |= {
        "AWS_ENDPOINT_URL": "http://{}:{}".format(*server.get_host_and_port()),
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "testing",
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    try:
        fsspec.filesystem("s3").mkdir("bucket")
        yield "s3://bucket"
    finally:
        server.stop()


def build_cases(photos, scratch, remote):
    def derive_case(name, count, test_count, photos=photos, **options):
        train = derive_source(photos[:-250], scratch / name, count, **options)
        return Case(
            {name: train},
            derive_source(photos[-250:], scratch / f"{name}-test", test_count, **options),
        )

    def upload_directory(directory):
        fsspec.filesystem("s3").put(str(directory), f"{remote}/{directory.name}", recursive=True)
        return f"{remote}/{directory.name}"

    two = [photo for photo in photos if photo.parent in sorted({p.parent for p in photos})[:2]]
    many = derive_case("photos", 1000, 250)
    shards = pack_shards(scratch / "photos", scratch / "shards")
    return {
        "50 photos, 2 classes": derive_case("fifty", 50, 50, two),
        "1,000 photos": many,
        "1,000 photos in tar shards": Case({"shards": shards}, many.test, False),
        "1,000 photos on S3": Case({"s3": upload_directory(scratch / "photos")}, many.test, False),
        "5,000 thumbnails of 32 pixels": derive_case("small", 5000, 1000, size=(32, 32)),
        "50 photos of 12 megapixels": derive_case("large", 50, 10, size=(4000, 3000)),
    }


def build_pipeline():
    """Return estimators equivalent to the default preset's SIFT channel."""
    settings = resolve_settings()
    sift = settings.channels["sift"]
    return make_pipeline(
        DenseSift(**sift.model_extra, max_side=settings.images.max_side, n_jobs=-1),
        FisherTransformer(xy=True, **sift.fisher.model_dump(exclude={"codes"}), n_jobs=-1),
        LinearClassifier(codes="4bit"),
    )


def list_images(directory):
    return sorted(directory.glob("*/*.jpg")) if directory.is_dir() else [directory]


def list_shuffled_images(directory):
    return list(np.random.default_rng(0).permutation(list_images(directory)))


def fit_pipeline(directory):
    return build_pipeline().fit(
        list_images(directory), [file.parent.name for file in list_images(directory)]
    )


def time_training(name, case, out, client):
    shutil.rmtree(out, ignore_errors=True)
    sources = [f"--train={name}={source}" for name, source in case.train.items()]
    command = "run", *sources, "--test", case.test, "--out", out
    cells = [measure_command(*command).wall, measure_command(*command).wall]
    stages = read_stage_seconds(out)
    shutil.rmtree(out)
    arguments = {"train": case.train, "test": case.test, "client": client, "progress": False}
    cells += [measure_wall_time(dfisher.run, out, **arguments) for _ in range(2)]
    if case.pipeline:
        [source] = case.train.values()
        cells.append(
            measure_wall_time(lambda: fit_pipeline(source).predict(list_images(case.test)))
        )
    print(f"| {name} |", *(f"{each:.1f} s |" for each in cells))
    print("   ", "; ".join(f"{label} {each:.1f}" for label, each in stages.most_common(12)))


def time_prediction(photos, scratch, client):
    few = scratch / "fifty"
    dfisher.run(run := scratch / "model", train={"fifty": few}, client=client, progress=False)
    model, estimator = dfisher.Model.load(run), fit_pipeline(few)
    model.predict(photos[0])
    for name, source in {
        "One photo": photos[0],
        "50 photos": few,
        "1,000 photos": scratch / "photos",
        "1,000 photos in tar shards": scratch / "shards",
        "1,000 thumbnails of 32 pixels": scratch / "small-test",
        "50 photos of 12 megapixels": scratch / "large",
    }.items():
        cells = [measure_command("predict", run, source, "--out", scratch / "scores.csv").wall]
        cells.append(measure_wall_time(model.predict, source))
        if files := list_images(source):
            cells.append(measure_wall_time(estimator.predict, files))
        print(f"| {name} |", *(f"{each:.2f} s |" for each in cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("scratch", type=lambda path: Path(path).resolve())
    parser.add_argument("parts", nargs="*", default=["train", "predict"])
    parser.add_argument("--only", default="", help="train only where the row's name has this")
    arguments = parser.parse_args()
    scratch = arguments.scratch
    photos = list_shuffled_images(arguments.photos)
    with serve_bucket() as remote, start_local_client(None) as client:
        cases = build_cases(photos, scratch, remote)
        # The first run in any process loads the kernels, or compiles them.
        first = next(iter(cases.values()))
        shutil.rmtree(out := scratch / "run", ignore_errors=True)
        dfisher.run(out, train=first.train, test=first.test, client=client, progress=False)
        fit_pipeline(first.test)
        if "train" in arguments.parts:
            print("| Training | Command | Rerun | API | Rerun | Estimators |")
            for name, case in cases.items():
                if arguments.only in name:
                    time_training(name, case, out, client)
        if "predict" in arguments.parts:
            print("| Predicting | Command | API | Estimators |")
            time_prediction(photos, scratch, client)


if __name__ == "__main__":
    main()
