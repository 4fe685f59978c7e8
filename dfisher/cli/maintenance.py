"""The commands that maintain runs and data."""

from typing import Any

import click
lazy from rich.filesize import decimal

from dfisher.cli import options
from dfisher.sources.download import BENCHMARKS
from dfisher.sources.download import download as download_benchmark
lazy from dfisher.api import inspection


@click.command()
@click.argument("run")
@click.option("--verify", is_flag=True, help="Verify checksums; invalidate corrupt artifacts.")
@options.add_storage_options
def inspect(run: str, verify: bool, storage_options: dict[str, Any] | None) -> None:
    """Show the state, corpora, stages and sizes of RUN, or of an exported model."""
    report = inspection.inspect(run, storage_options, verify=verify)
    options.print_result(report)
    if report.faults:
        remedy = "Export it again" if report.state == "model" else "Its command recomputes them"
        raise click.ClickException(f"Corrupt or missing: {len(report.faults)}. {remedy}.")


@click.command()
@click.argument("run")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@options.add_storage_options
def prune(run: str, yes: bool, storage_options: dict[str, Any] | None) -> None:
    """Delete the work in RUN that its latest results do not depend on."""
    if not yes and (unused := inspection.inspect(run, storage_options).unused):
        click.confirm(f"Delete {decimal(unused)} made with other settings or sources?", abort=True)
    click.echo(f"Freed {decimal(inspection.prune(run, storage_options))}")


@click.command()
@click.argument("name", type=click.Choice(list(BENCHMARKS), case_sensitive=False))
@click.argument("directory", default=".")
def download(name: str, directory: str) -> None:
    """Fetch a benchmark from its own site into DIRECTORY, and print the path of its root."""
    click.echo(download_benchmark(name, directory))
