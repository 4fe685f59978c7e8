"""How well recommendations predict fine-tuning.

    python benchmarks/recommendations.py PROBLEMS ACCURACIES.csv OUT [KEY=VALUE ...]

PROBLEMS has a directory for each problem, with the manifests base.csv, test.csv and add-*.csv.
ACCURACIES.csv has the columns target, added and accuracy: a problem, a candidate or "nothing", and
the test accuracy of a network fine-tuned on the baseline plus that candidate. Repeated rows are
averaged. Each problem's curated list is written to OUT, to be fine-tuned on in turn.
"""

from pathlib import Path

import click
import pandas as pd

import dfisher
from dfisher.config.experiment import parse_assignment

HARMFUL_POINTS = 4


@click.command(help=__doc__)
@click.argument("problems", type=Path)
@click.argument("accuracies", type=Path)
@click.argument("out", type=Path)
@click.argument("assignments", nargs=-1)
def measure_rank_correlation(problems, accuracies, out, assignments):
    settings, frames = {**parse_assignment(text) for text in assignments}, {}
    truth = pd.read_csv(accuracies).groupby(["target", "added"])["accuracy"].mean()
    for problem in sorted(problems.iterdir()):
        train = {path.stem: path for path in [problem / "base.csv", *problem.glob("add-*.csv")]}
        sources = {"train": dict(sorted(train.items())), "test": problem / "test.csv"}
        results = dfisher.run(out / problem.name, **sources, baseline="base", settings=settings)
        dfisher.curate(results, out / f"{problem.name}.csv")
        gains = truth[problem.name] - truth[problem.name]["nothing"]
        frames[problem.name] = results.recommendations.assign(fine_tuned=gains)
    table = pd.concat(frames)
    print(table[["fine_tuned", "gain", "recommendation", "reason"]].round(1).to_string())
    correlations = pd.Series(
        {name: each["gain"].corr(each["fine_tuned"], "spearman") for name, each in frames.items()}
    )
    harmful = table[table["fine_tuned"] < -HARMFUL_POINTS]
    print(f"Rank correlation: {correlations.mean():.3f}", correlations.round(2).to_dict())
    print(f"Mean absolute error: {(table['gain'] - table['fine_tuned']).abs().mean():.1f} points")
    print(
        f"Of {len(harmful)} harmful sources, clearly harmful: {sum(harmful['gain_high'] < 0)}, "
        f"clearly helpful: {sum(harmful['gain_low'] > 0)}"
    )


if __name__ == "__main__":
    measure_rank_correlation()
