"""A tenth of the 350,000-image run, and from its tasks a projection of training on 32 workers.

    PYTHONPATH=CHECKOUT python benchmarks/critical_path.py MANIFEST.csv VOC2007 RUN PARTITIONS

MANIFEST.csv lists 35,000 derived images, as scale.py writes it. PARTITIONS is what that checkout
gives all 350,000 on 32 workers: 4 for 0.1.0, and now 16. On two cores, both give them 4.

The projected path is one partition's share of the tasks that read rows, times ten. To that are
added, as if none overlapped: every other task, the CPU time of the client and scheduler, and in
each pass a transfer of the weights to and from every partition but one.
"""

import json
import shutil
import statistics
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
from distributed import Client, get_task_stream, wait

import dfisher

SCALE, TWO_CORE_PARTITIONS = 10, 4
ROW_TASKS = "sweep", "sum", "moments"  # parts of their names, in either release
WEIGHT_BYTES = 18 * 2**18 * 4
SETTINGS = {"fisher.codes": "1bit", "classifier": {"partitions": TWO_CORE_PARTITIONS, "c": 1}}
CLUSTER = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}


def sum_task_seconds(tasks):
    seconds = Counter()
    for task in tasks:
        name = str(task["key"]).rpartition("-")[0]
        reads_rows = any(part in name for part in ROW_TASKS) and "merge" not in name
        spans = (span for span in task["startstops"] if span["action"] == "compute")
        seconds["rows" if reads_rows else "other tasks"] += sum(
            s["stop"] - s["start"] for s in spans
        )
    return seconds


def measure_transfer(client):
    """Return the median seconds from one worker's weights to a task that has them on another."""
    (first, second), durations = client.nthreads(), []
    for _ in range(9):
        wait(weights := client.submit(np.ones, WEIGHT_BYTES, np.uint8, workers=first, pure=False))
        start = time.perf_counter()
        client.submit(len, weights, workers=second).result()
        durations.append(time.perf_counter() - start)
    return statistics.median(durations)


def measure_training(run, client):
    """Return the wall seconds, and the seconds of each kind of work."""
    run.encode()
    run.audit()
    with get_task_stream(client) as stream:
        wall, cpu = time.perf_counter(), time.process_time()
        run.train()
        wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return wall, sum_task_seconds(stream.data) | Counter({"client and scheduler": cpu})


def read_pass_count(out):
    """Return that of the latest fit."""
    record = max(Path(out).glob("model/classifiers/*/*/zarr.json"), key=lambda f: f.stat().st_mtime)
    return json.loads(record.read_text())["attributes"]["about"]["passes"]


def main():
    manifest, voc, out, count = *sys.argv[1:4], int(sys.argv[4])
    shutil.rmtree(out, ignore_errors=True)
    sources = {"train": {"derived": manifest}, "test": f"{voc}#test"}
    with Client(host="127.0.0.1", **CLUSTER) as client:
        start = time.perf_counter()
        run = dfisher.Run(out, preset="paper", settings=SETTINGS, client=client, **sources)
        wall, seconds = measure_training(run, client)
        print(
            run.evaluate().means["mAP"].round(2).to_dict(), f"after {read_pass_count(out)} passes"
        )
        print(f"Whole run {time.perf_counter() - start:.0f} s, of which training {wall:.0f} s")
        if count != TWO_CORE_PARTITIONS:
            run = run.vary({"classifier.partitions": count, "study.labels": False})
            _, seconds = measure_training(run, client)
            print(run.evaluate().means["mAP"].round(2).to_dict(), f"with {count} partitions")
        seconds["transfers"] = read_pass_count(out) * 2 * (count - 1) * measure_transfer(client)
    seconds["rows"] *= SCALE / count
    print(
        f"{read_pass_count(out)} passes;", "; ".join(f"{k} {v:.1f} s" for k, v in seconds.items())
    )
    print(f"Projected critical path: {seconds.total():.0f} s")


if __name__ == "__main__":
    main()
