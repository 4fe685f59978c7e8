"""The commands that use a trained model."""

from typing import Any

import click

from dfisher.cli import options
from dfisher.execution.garbage import exempt_from_collection
lazy from dfisher.api import vectors
lazy from dfisher.api.model import Model
lazy from dfisher.execution.upstream import defer_pandas_import


@click.command()
@click.argument("run")
@click.argument("source")
@click.option("--out", required=True, metavar="FILE.csv", help="One row of scores for each image.")
@click.option("--using", metavar="NAME[+NAME ...]", help="Fuse these sources instead.")
@click.option(
    "--top-k", type=click.IntRange(1), metavar="K", help="Write labels and probabilities."
)
@click.option("--windows", is_flag=True, help="Add the top class's winning window (bosch presets).")
@click.option(
    "--embeddings",
    multiple=True,
    metavar="[CHANNEL=]FILE.npz",
    help="The precomputed embeddings of these images.",
)
@options.add_cluster_options
@options.add_storage_options
@options.add_import_option
def predict(
    run: str,
    source: str,
    out: str,
    embeddings: tuple[str, ...],
    storage_options: Any,
    **arguments: Any,
) -> None:
    """Score the images of SOURCE with the model of RUN, or with an exported model.

    SOURCE may also be one image, a flat directory or a glob. It needs no labels.
    """
    with exempt_from_collection():
        defer_pandas_import()
        model = Model.load(run, storage_options)
    for value in embeddings:
        channel, _, file = value.partition("=")
        is_named = channel in model.settings.channels
        model = model.replace_embeddings(*((file, channel) if is_named else (value,)))
    model.predict_to_csv(source, out, progress=True, **arguments)
    click.echo(f"Wrote {out}")


@click.command()
@click.argument("run")
@click.argument("source")
@click.option("--out", required=True, metavar="DIRECTORY|FILE.npz", help="Where the vectors go.")
@options.add_cluster_options
@options.add_storage_options
@options.add_import_option
def encode(run: str, source: str, out: str, **arguments: Any) -> None:
    """Encode the images of SOURCE with the vocabularies of RUN. They need no labels.

    A DIRECTORY holds packed vectors, for dfisher.Vectors.load. A FILE.npz holds the arrays
    `images` and `vectors` (float32), for numpy.load. The same command resumes unfinished work.
    """
    write = vectors.encode_to_npz if out.lower().endswith(".npz") else vectors.encode
    write(run, source, out, progress=True, **arguments)
    click.echo(f"Wrote {out}")


@click.command()
@click.argument("run")
@click.argument("directory")
@options.add_storage_options
@options.add_import_option
def export(run: str, directory: str, storage_options: Any) -> None:
    """Copy the model of RUN, without its large arrays, to DIRECTORY."""
    Model.load(run, storage_options).save(directory)
    click.echo(f"Wrote {directory}")
