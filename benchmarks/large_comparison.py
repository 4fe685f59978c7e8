"""A comparison of real corpora, and what its recommendations and label checks cost.

    python benchmarks/large_comparison.py CIFAR10 NOISY_LABELS.csv TINY_IMAGENET OUT [OPTION ...]

The target is CIFAR-10's test set, and the baseline 50 of its training images a class.
NOISY_LABELS.csv has the columns `path`, relative to CIFAR10, and `worst`, from CIFAR-10N.
Each OPTION is passed to `dfisher run`.
"""

import json
import re
import sys
from pathlib import Path

import pandas as pd
from timing import measure_command, read_stage_seconds

BASELINE_IMAGES = 50  # of each class
ADVISORY_STAGES = "Recommending|Gram matrix|labels|outliers"
SYNSETS = {
    "automobile": ["n02814533", "n03100240", "n03670208", "n04285008"],
    "bird": ["n01855672", "n02002724", "n02056570", "n02058221"],
    "cat": ["n02123045", "n02123394", "n02124075"],
    "deer": ["n02423022"],
    "dog": ["n02085620", "n02094433", "n02099601", "n02099712", "n02106662", "n02113799"],
    "frog": ["n01641577", "n01644900"],
    "ship": ["n03447447", "n03662601"],
    "truck": ["n03796401", "n03977966"],
}


def write_experiment(cifar, noisy_labels, tiny, out):
    """Write the manifests and the experiment file, and return the path of the latter."""
    paths = sorted(cifar.glob("train/*/*.jpg"))
    images = pd.DataFrame({"path": paths, "label": [path.parent.name for path in paths]})
    baseline, noisy = images.groupby("label").tail(BASELINE_IMAGES), pd.read_csv(noisy_labels)
    manifests = {
        "mine": baseline,
        "rest": images.drop(baseline.index),
        "worst": pd.DataFrame({"path": noisy["path"].map(cifar.joinpath), "label": noisy["worst"]}),
    }
    lines = [f"test = {json.dumps(str(cifar / 'test'))}", "[train]"]
    for name, manifest in manifests.items():
        manifest.to_csv(out / f"{name}.csv", index=False)
        lines.append(f'{name} = "{name}.csv"')
    lines += [f"tiny.source = {json.dumps(f'{tiny}#train')}"]
    lines += [f"tiny.classes.{name} = {json.dumps(synsets)}" for name, synsets in SYNSETS.items()]
    (experiment := out / "experiment.toml").write_text("\n".join(lines))
    return experiment


def main():
    cifar, noisy_labels, tiny, out = (Path(argument).resolve() for argument in sys.argv[1:5])
    out.mkdir(parents=True, exist_ok=True)
    experiment, run = write_experiment(cifar, noisy_labels, tiny, out), out / "run"
    options = "--config", experiment, "--baseline", "mine", "--out", run, *sys.argv[5:]
    usage = measure_command("run", *options)
    seconds = read_stage_seconds(run)
    advisory = sum(value for name, value in seconds.items() if re.search(ADVISORY_STAGES, name))
    print(pd.read_csv(run / "recommendations.csv").to_string())
    print("; ".join(f"{name} {value:.0f} s" for name, value in seconds.most_common() if value >= 1))
    print(f"{usage.wall:.0f} s wall, {usage.cpu:.0f} s CPU, {usage.memory / 1e9:.1f} GB")
    print(f"Recommendations and label checks add {advisory / (seconds.total() - advisory):.0%}")


if __name__ == "__main__":
    main()
