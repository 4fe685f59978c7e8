"""What limits a larger cluster: the scheduler's time, the bytes of a pass, and the passes needed.

python benchmarks/partitions.py VOC2007 RUN
"""

import argparse
import time

import numpy as np
from distributed import Client, LocalCluster
from exact import compute_map, open_paper_run, read_targets, read_vectors

from dfisher.execution.cluster import Cluster
from dfisher.execution.dask_executor import DaskExecutor
from dfisher.maths.linear.codes import Packed
from dfisher.maths.linear.products import BATCH
from dfisher.maths.linear.sgd import RowSums, Solver, Update


def measure_task_overhead(tasks=2000):
    """Return the CPU seconds of the client and scheduler, in this process, per empty task."""
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        Client(cluster) as client,
    ):
        executor = DaskExecutor(Cluster(client=client))
        list(executor.map_ordered(abs, range(4)))
        start = time.process_time()
        list(executor.map_ordered(abs, range(tasks)))
        return (time.process_time() - start) / tasks


def iterate_passes(rows, targets, c, count):
    """Yield the classifiers after each pass over ``count`` partitions, until the solver stops."""
    rng = np.random.default_rng(0)
    sums = RowSums.from_vectors(Packed.concatenate(rows), np.ones(len(rows), bool))
    solver = Solver(*Solver.compute_centring(sums), c=c, partitions=count)
    parts = np.array_split(rng.permutation(len(rows)), count)
    iterate, duals = solver.initialise(targets.shape[1]), np.zeros(targets.shape, np.float32)
    while iterate.convergence.active.any():
        updates, proposed = [], duals.copy()
        for part in parts:
            batches = np.array_split(rng.permutation(len(part)), -(-len(part) // BATCH))
            batches = ((Packed.concatenate([rows[i] for i in part[at]]), at) for at in batches)
            update, proposed[part] = solver.sweep(iterate, batches, targets[part], duals[part])
            updates = [Update.merge(*updates, update)]
        iterate = solver.merge(iterate, *updates)
        duals = solver.update_duals(duals, proposed, iterate.convergence)
        yield solver.extract_weights(iterate)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc")
    parser.add_argument("run")
    arguments = parser.parse_args()
    print(f"Client and scheduler: {1000 * measure_task_overhead():.1f} ms of CPU a task")
    with open_paper_run(arguments.voc, arguments.run) as run:
        trained, packed = run.train()["voc"], read_vectors(run, "voc")
        targets, val = read_targets(run)
    c = trained.model.classifiers[0].c
    print(f"Weights: {packed.filled.shape[1] * 128 * 4 * targets.shape[1] / 1e6:.0f} MB")
    # The whole-image region alone, which is eight times faster to step through.
    length = packed.filled.shape[1] * 128 // 8
    rows = [
        Packed.from_vectors([row.unpack()[0, :length]], 1, length, "8bit") for row in packed.split()
    ]
    validation = Packed.concatenate([row for row, is_val in zip(rows, val, strict=True) if is_val])
    rows = [row for row, is_val in zip(rows, val, strict=True) if not is_val]
    target = None
    for count in 1, 16, 64, 256:
        map_by_pass = [
            compute_map(each.score(validation), targets[val])
            for each in iterate_passes(rows, targets[~val], c, count)
        ]
        target = target or map_by_pass[-1] - 0.3
        passes_to_target = next(
            (i for i, quality in enumerate(map_by_pass, 1) if quality >= target), None
        )
        print(
            f"| {count} | {passes_to_target} | {len(map_by_pass)} | {map_by_pass[-1]:.1f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
