"""The commands that make a run."""

import re
from pathlib import Path
from typing import Any

import click

from dfisher.cli import options
from dfisher.errors import escape_controls, redact_url
from dfisher.execution.garbage import exempt_from_collection
lazy from dfisher.api import curation, runs
lazy from dfisher.config.experiment import resolve_settings
lazy from dfisher.config.reference import format_settings
lazy from dfisher.demo import draw_corpus
lazy from dfisher.execution.fork_server import start_fork_server
lazy from dfisher.storage.filesystems import normalise_url
lazy from dfisher.storage.records import initialise_run, validate_output_directory
lazy from dfisher.storage.store import Store

# Colour alone would separate the synthetic classes, and leave nothing to compare.
_DEMO_SETTINGS = {
    "channels.colour": False,
    "vocabulary.gaussians": 32,
    "sample.descriptors": 100_000,
}


def _parse_sources(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> dict[str, str]:
    sources = {}
    for text in texts:
        if not (match := re.fullmatch(r"([^=/\\]+)=(.+)", text)):
            raise click.BadParameter("give each source a name, as in --train voc=VOC2007#trainval.")
        if match[1] in sources:
            raise click.BadParameter(f"two sources are called {match[1]!r}; rename one.")
        sources[match[1]] = match[2]
    return sources


@click.command()
@click.option(
    "--train",
    multiple=True,
    metavar="NAME=SOURCE",
    callback=_parse_sources,
    help="A source to train on. Repeat it to compare several.",
)
@click.option("--val", metavar="SOURCE", help="Images like the test set's, to weigh the sources.")
@click.option("--test", metavar="SOURCE", help="The images to measure results on.")
@click.option(
    "--baseline",
    metavar="NAME[+NAME...]",
    help="The training sources that you already use. The others are judged against them.",
)
@click.option("--decisions", metavar="FILE.csv", help="Images to keep, drop or relabel.")
@click.option("--out", required=True, metavar="RUN", help="The run's directory or URL.")
@click.option("--dry-run", is_flag=True, help="Estimate disk, memory and time, and write nothing.")
@options.add_experiment_options
@options.add_cluster_options
@options.add_storage_options
def run(out: str, dry_run: bool, **arguments: Any) -> None:
    """Train, fuse and compare sources. The same command resumes an unfinished run.

    A SOURCE is a path or URL: class directories, a VOC root with its split (VOC2007#trainval), a
    CSV or Parquet manifest, or tar shards.
    """
    if not (dry_run or arguments["scheduler"] or Path(out).exists()):  # A rerun may need no worker.
        start_fork_server()
    with exempt_from_collection():
        experiment = runs.Run(out, **arguments)
    with experiment:
        if dry_run:
            options.print_result(plan := experiment.plan())
            plan.check()
        else:
            options.print_result(experiment.evaluate())


@click.command()
@click.argument("run")
@click.option("--out", required=True, metavar="FILE.csv", help="Where to write the list.")
@options.add_storage_options
def curate(run: str, out: str, storage_options: dict[str, Any] | None) -> None:
    """Write the list of RUN's images to train on.

    FILE-dropped.csv lists the other images, each with its reason.
    """
    result = curation.curate(run, storage_options=storage_options)
    dropped_url = result.to_csv(out, storage_options)
    files = f"List: {redact_url(out)}\nReasons: {redact_url(dropped_url)}"
    click.echo(escape_controls(f"{result.describe()}\n{files}"))


@click.command()
@options.add_experiment_options
def settings(preset: str | None, config: str | None, settings: dict[str, Any]) -> None:
    """List every setting, with its meaning and its value under the options given."""
    resolved = resolve_settings(settings, {"preset": preset} if preset else {}, config=config)
    click.echo(format_settings(resolved))


@click.command()
@click.option(
    "--out",
    default="dfisher-demo",
    show_default=True,
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Where to put the images and the run.",
)
def demo(out: Path) -> None:
    """Draw a small synthetic corpus, and compare its sources on a local cluster."""
    store = Store(normalise_url(out))
    validate_output_directory(store)
    initialise_run(store)
    click.echo(
        "The demo's images are synthetic: they are drawn here. The pipeline is the real one."
    )
    corpus = draw_corpus(out / "images")
    results = runs.run(
        out,
        train=corpus.train,
        val=corpus.val,
        test=corpus.test,
        settings=_DEMO_SETTINGS,
        workers=2,
    )
    options.print_result(results)
