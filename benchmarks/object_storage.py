"""The requests that a run makes to S3, against an earlier release's.

    python benchmarks/object_storage.py PHOTOS SCRATCH RELEASE

PHOTOS holds class directories, and RELEASE is a checkout of 0.1.0. Both the images and the run are
on a moto server, whose log is counted. The images' own GETs are left out.
"""

import logging
import re
import sys
from collections import Counter
from pathlib import Path

import fsspec
from interfaces import derive_source, list_shuffled_images, serve_bucket
from timing import CHECKOUT, measure_command

from dfisher.storage.ownership import read_stage_records
from dfisher.storage.store import Store

METHODS = ["PUT", "GET", "HEAD", "LIST", "DELETE"]
TRAIN_COUNT, TEST_COUNT = 256, 64
TRAIN_CHUNKS = 8
SETTINGS = ["vocabulary.gaussians=16", "sample.descriptors=20000"]  # These change no count.


class RequestLog(logging.Handler):
    """Collects each request's method and path."""

    def __init__(self):
        super().__init__()
        self.requests = []

    def emit(self, record):
        if match := re.search(r"(PUT|GET|HEAD|POST|DELETE) /(\S*) HTTP", record.getMessage()):
            method, path = match.groups()
            if not (method == "GET" and path.endswith(".jpg")):
                self.requests.append(("LIST" if "list-type" in path else method, path))


def print_counts(name, requests, divisor=1):
    counts = Counter(method for method, _ in requests)
    cells = [*(counts[method] for method in METHODS), len(requests)]
    print(f"| {name} |", *(f"{cell / divisor:g} |" for cell in cells), flush=True)


def select_chunk_requests(requests, store, train_url):
    """Return the requests for the vectors and the facts of the training chunks."""
    directories = [
        record["folder"]
        for record in read_stage_records(store, store.list_sizes()).values()
        if record["folder"].startswith(("vectors", "facts"))
        and record["inputs"]["source"] == train_url
    ]
    pattern = re.compile("|".join(f"/{name}/[0-9a-f]" for name in directories))
    return [(method, path) for method, path in requests if pattern.search(path)]


def main(photos, scratch, release):
    photos, log = list_shuffled_images(photos), RequestLog()
    derive_source(photos, scratch / "train", TRAIN_COUNT)
    derive_source(photos[::-1], scratch / "test", TEST_COUNT)
    with serve_bucket(log) as bucket:
        for name in "train", "test":
            fsspec.filesystem("s3").put(str(scratch / name), f"{bucket}/{name}", recursive=True)
        print("| |", *(f"{method} |" for method in METHODS), "Total |")
        for version, checkout in ("now", CHECKOUT), ("release", release):
            command = ["run", f"--train=a={bucket}/train", f"--test={bucket}/test", "--workers=2"]
            command += [f"--out={bucket}/{version}", *(f"--set={each}" for each in SETTINGS)]
            for name in "run", "rerun":
                log.requests = requests = []
                measure_command(*command, checkout=checkout)
                log.requests = []
                print_counts(f"{version}: {name}", requests)
                store = Store(f"{bucket}/{version}")
                for_chunks = select_chunk_requests(requests, store, f"{bucket}/train")
                print_counts("… each training chunk", for_chunks, TRAIN_CHUNKS)
                (scratch / f"{version}-{name}.txt").write_text("\n".join(map(" ".join, requests)))


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
