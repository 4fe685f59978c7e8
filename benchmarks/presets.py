"""The presets' accuracy on PACS and CIFAR-10, which none of their settings was chosen on.

    python benchmarks/presets.py PACS CIFAR10 SCRATCH [PRESET ...]

PACS is its four domains together, with every fourth file of a class and domain as the test set.
CIFAR-10 is every fifth of its training images, and its whole test set.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd

import dfisher

SETTINGS = {"study.labels": False}


def list_files(directories):
    """Return the ``path``, ``label`` and ``rank`` in its directory of every file."""
    rows = [
        (str(path), directory.name, rank)
        for directory in sorted(directories)
        for rank, path in enumerate(sorted(directory.iterdir()))
    ]
    return pd.DataFrame(rows, columns=["path", "label", "rank"])


def main():
    pacs_root, cifar_root, scratch = (Path(argument).resolve() for argument in sys.argv[1:4])
    pacs, cifar = list_files(pacs_root.glob("*/*")), list_files(cifar_root.glob("train/*"))
    is_test = pacs.pop("rank") % 4 == 0
    problems = {
        "PACS": (pacs[~is_test], pacs[is_test]),
        "CIFAR-10": (cifar[cifar.pop("rank") % 5 == 0], cifar_root / "test"),
    }
    for preset in sys.argv[4:] or ("paper", "default", "best"):
        for name, (train, test) in problems.items():
            sources = {"train": {"train": train}, "test": test}
            shutil.rmtree(scratch, ignore_errors=True)
            results = dfisher.run(
                scratch, preset=preset, settings=SETTINGS, progress=False, **sources
            )
            print(f"| {name} | {preset} | {results.findings.rows['train'].accuracy} |", flush=True)


if __name__ == "__main__":
    main()
