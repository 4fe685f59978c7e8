"""Fisher vectors of a network's features against the same features pooled, on VOC07.

python benchmarks/learned.py VOC2007 RUN

Both share one extraction, which stores 2 GB of descriptors in RUN.
"""

import argparse
from itertools import batched
from pathlib import Path

import numpy as np
from distributed import Client
from timing import time_call, use_one_thread

import dfisher
from dfisher.features.reading import BATCH_SIZE
from dfisher.maths.statistics.metrics import compute_average_precision
from dfisher.sources.decoding import decode_image

SETTINGS = {"images.store_descriptors": True, "study.labels": False}


def measure_costs(model, paths):
    """Return the network's seconds, the encoder's seconds and the vector's bytes, per image."""
    descriptor, encoder = model.channels["deep"]

    def describe_files(files):
        return list(descriptor.describe([decode_image(file.read_bytes()) for file in files]))

    encoder.encode(describe_files(paths[:BATCH_SIZE]))  # loads the network and the kernels
    path_batches = batched(paths, BATCH_SIZE, strict=False)
    batches, network_seconds = time_call(list, map(describe_files, path_batches))
    arrays, encoder_seconds = time_call(
        lambda: encoder.finish([encoder.encode(batch) for batch in batches])
    )
    size = sum(array.nbytes for array in arrays.values())
    return np.array([network_seconds, encoder_seconds, size]) / len(paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc", type=Path)
    parser.add_argument("run")
    arguments = parser.parse_args()
    sources = {"train": {"voc": f"{arguments.voc}#trainval"}, "test": f"{arguments.voc}#test"}
    paths = sorted((arguments.voc / "JPEGImages").iterdir())[:64]
    # The only worker is a thread of this process, so process time includes all the work.
    cluster = {"processes": False, "n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1"}
    with (
        use_one_thread(),
        Client(protocol="tcp://", dashboard_address="127.0.0.1:0", **cluster) as client,
    ):
        print("| Encoding | val mAP | test mAP | Network | Encoder | Bytes | Training |")
        for encoding in "pooled", "fisher":
            settings = {**SETTINGS, "channels.deep.encoding": encoding}
            run = dfisher.Run(
                arguments.run, preset="deep", settings=settings, client=client, **sources
            )
            run.encode()
            trained, training = time_call(run.train)
            voc = trained["voc"]
            val = compute_average_precision(voc.held_out_scores, voc.held_out_targets)
            test = run.evaluate().findings.rows["voc"].mAP
            network, encoder, size = measure_costs(run.model, paths)
            print(
                f"| {encoding} | {100 * val.mean():.1f} "
                f"| {test.value:.1f} ({test.low:.1f} to {test.high:.1f}) | {1000 * network:.0f} ms "
                f"| {1000 * encoder:.2f} ms | {size:,.0f} | {training:.1f} s |",
                flush=True,
            )


if __name__ == "__main__":
    main()
