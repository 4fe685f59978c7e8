"""How well the flagged labels match real annotators' mistakes, and how few clean ones are flagged.

python benchmarks/label_noise.py MANIFEST.csv OUT [COLUMN ...]

The manifest has the columns `path` and `label` (the truth). Each COLUMN holds labels to check.
"""

import sys

import pandas as pd

import dfisher

SETTINGS = {
    "channels.deep": {"size": 112, "encoding": "pooled"},
    "study": {"curves": False},
    "audit.duplicates": False,
}


def main(manifest, out, *columns):
    images = pd.read_csv(manifest)
    for column in ("label", *columns):
        train = {"images": images[["path"]].assign(label=images[column])}
        results = dfisher.run(
            out, train=train, preset="deep", settings=SETTINGS, workers=1, progress=False
        )
        flagged = images["path"].isin(results.suspect_labels["image"])
        wrong = images[column] != images["label"]
        f1 = 200 * (flagged & wrong).sum() / max(flagged.sum() + wrong.sum(), 1)
        print(
            f"{column}: {wrong.mean():.1%} wrong, {flagged.mean():.1%} flagged, F1 {f1:.1f}, "
            f"{len(results.outliers)} outliers",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
