"""The wall time of what users do around a finished run, as a command and from Python.

    python benchmarks/features.py EXPERIMENT.toml BASELINE SCRATCH [FEATURE ...]

SCRATCH/run is the experiment's run, which is made first if it is not there. Each call from Python
starts its own cluster if it needs one, as a command does.
"""

import shutil
import sys
from pathlib import Path

import pandas as pd
from interfaces import measure_wall_time
from timing import measure_command

import dfisher

DECISION_COUNT = 10


def main():
    config, baseline, scratch, *names = sys.argv[1:]
    scratch = Path(scratch).resolve()
    run, output, decisions = scratch / "run", scratch / "output", scratch / "decisions.csv"
    options = {"config": config, "baseline": baseline, "progress": False}
    command = "run", "--config", config, "--baseline", baseline, "--out"
    curated = dfisher.curate(dfisher.run(run, **options)).images
    test = dfisher.Run(run, **options).settings.test.source

    def audit_sources():
        with dfisher.Run(output, **options) as fresh:
            fresh.audit()

    features = {
        "rerun": ((*command, run), lambda: dfisher.run(run, **options)),
        "dry-run": ((*command, output, "--dry-run"), lambda: dfisher.Run(output, **options).plan()),
        "inspect": (("inspect", run), lambda: dfisher.inspect(run)),
        "curate": (
            ("curate", run, "--out", scratch / "curated.csv"),
            lambda: dfisher.curate(run, scratch / "curated.csv"),
        ),
        "top-k": (
            ("predict", run, test, "--top-k", 3, "--out", scratch / "labels.csv"),
            lambda: dfisher.Model.load(run).predict_labels(test, 3),
        ),
        "encode": (
            ("encode", run, test, "--out", output),
            lambda: dfisher.encode(run, test, output),
        ),
        "audit": (None, audit_sources),
        "decisions": (
            (*command, run, "--decisions", decisions),
            lambda: dfisher.run(run, decisions=decisions, **options),
        ),
    }
    for name in names or features:
        arguments, function = features[name]
        cells = []
        for is_command in (True, False) if arguments else (False,):
            shutil.rmtree(output, ignore_errors=True)
            # Each interface drops other images of the baseline, so that neither reuses a model.
            paths = curated["path"][curated["source"] == baseline]
            paths = paths.sample(DECISION_COUNT, random_state=int(is_command))
            pd.DataFrame({"image": paths, "decision": "drop"}).to_csv(decisions, index=False)
            cells.append(
                measure_command(*arguments).wall if is_command else measure_wall_time(function)
            )
        print(f"| {name} |", *(f"{each:.2f} s |" for each in cells), flush=True)


if __name__ == "__main__":
    main()
