"""The accuracy and size of each type of stored vector, on VOC 2007's val, over three seeds.

python benchmarks/codes.py VOC2007 RUN [--preset NAME]
"""

import argparse

import numpy as np
from exact import compute_map
from partitions import iterate_passes

import dfisher
from dfisher.maths.linear.codes import Packed

CODE_TYPES = "float16", "4bit", "1bit"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voc")
    parser.add_argument("run")
    parser.add_argument("--preset", default="paper")
    arguments = parser.parse_args()
    source, results = (
        {"voc": f"{arguments.voc}#trainval"},
        {code_type: [] for code_type in CODE_TYPES},
    )
    with dfisher.Run(arguments.run, train=source, preset=arguments.preset, progress=False) as base:
        for seed in range(3):
            run = base.vary({"seed": seed, "fisher.codes": "float16", "channels.colour": False})
            corpus, artifacts = run.list_images()["voc"], run.encode()["voc"].pieces["sift"]
            val = corpus.holdout
            targets = corpus.labels.to_targets(np.arange(len(val)), corpus.labels.classes)
            exact = [
                row
                for name in artifacts
                for row in Packed.from_arrays(run.store.read(name)).split()
            ]
            for code_type in CODE_TYPES:
                rows = [
                    Packed.from_vectors(row.unpack(), 1, row.filled.size * 128, code_type)
                    for row in exact
                ]
                train = [rows[i] for i in np.flatnonzero(~val)]
                *_, linear = iterate_passes(train, targets[~val], 4.0, 1)
                validation = Packed.concatenate([rows[i] for i in np.flatnonzero(val)])
                size = sum(array.nbytes for array in validation.to_arrays().values()) / val.sum()
                results[code_type].append(
                    (size / 1000, compute_map(linear.score(validation), targets[val]))
                )
            run.store.remove(run.encode()["voc"].directories["sift"])
    for code_type, seeds in results.items():
        size, mean_ap = np.mean(seeds, axis=0)
        by_seed = ", ".join(f"{q:.2f}" for _, q in seeds)
        print(f"| {code_type} | {size:.0f} KB | {mean_ap:.2f} | {by_seed} |")


if __name__ == "__main__":
    main()
