"""The CPU time from image files to packed vectors, against an earlier release's.

    python benchmarks/encoding.py RELEASE IMAGES RUN [RUN ...]

RELEASE is a checkout of 0.1.0, IMAGES a directory, and each RUN a run that both versions can load.
Each version has a process of its own. They alternate, so that background load affects both equally.
"""

import argparse
import os
import pickle
import subprocess
import sys
from itertools import batched
from pathlib import Path

import numpy as np
from timing import print_ratio

from dfisher.execution.process import ALLOCATOR
from dfisher.maths.linear.codes import Packed

BATCH_SIZE = 8

SERVER = """
import functools, pickle, sys, time
import cv2, dfisher
from {module} import {function} as decode_image

cv2.setNumThreads(1)
load_model = functools.cache(dfisher.Model.load)
while sys.stdin.buffer.peek():
    run, contents = pickle.load(sys.stdin.buffer)
    model = load_model(run)
    start = time.thread_time()
    images = [decode_image(content, model.reader.max_side) for content in contents]
    result = model.reader.encode(images, model.channels)
    pickle.dump((time.thread_time() - start, getattr(result, "arrays", result)), sys.stdout.buffer)
    sys.stdout.flush()
"""


def start_server(checkout, module, function):
    """Start a process that encodes images with the code in ``checkout``."""
    command = [sys.executable, "-P", "-c", SERVER.format(module=module, function=function)]
    environment = os.environ | {"PYTHONPATH": str(checkout), "OPENBLAS_NUM_THREADS": "1"}
    environment |= {name: str(value) for name, value in ALLOCATOR.items()}  # as in a worker
    return subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


def encode_batch(server, run, contents):
    """Return the CPU seconds, and the vectors of all channels side by side."""
    pickle.dump((run, contents), server.stdin)
    server.stdin.flush()
    seconds, channels = pickle.load(server.stdout)
    return seconds, np.hstack([Packed.from_arrays(each).unpack() for each in channels.values()])


def compare_versions(servers, run, contents):
    for server in servers:  # The first batch loads the model and the kernels.
        encode_batch(server, run, contents[:1])
    totals, cosines = np.zeros(2), []
    for batch in batched(contents, BATCH_SIZE, strict=False):
        seconds, (a, b) = zip(*(encode_batch(each, run, batch) for each in servers), strict=True)
        totals += seconds
        cosines += list(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b)))
    print_ratio(run, "0.1.0", *totals / len(contents), "ms")
    print(f"Cosine of the vectors: mean {np.mean(cosines):.4f}, least {min(cosines):.4f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release")
    parser.add_argument("images", type=Path)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--count", type=int, default=200)
    arguments = parser.parse_args()
    files = sorted(file for file in arguments.images.iterdir() if file.is_file())
    contents = [file.read_bytes() for file in files[: arguments.count]]
    with (
        start_server(arguments.release, "dfisher.data.images", "decode") as theirs,
        start_server(Path(__file__).parents[1], "dfisher.sources.decoding", "decode_image") as ours,
    ):
        for run in arguments.runs:
            compare_versions((theirs, ours), run, contents)


if __name__ == "__main__":
    main()
