"""The commands that regenerate the papers' tables and figures."""

from typing import Any

import click

from dfisher.cli import options
from dfisher.errors import escape_controls
lazy from dfisher import protocols


@click.group()
def reproduce() -> None:
    """Regenerate a table or figure of the papers, with our figures beside theirs."""


def register_protocol(command: options.Command) -> click.Command:
    """Register a command that takes ``out`` and a run's options."""
    out = click.option("--out", required=True, metavar="RUN", help="The run's directory or URL.")
    return reproduce.command()(
        out(options.add_experiment_options(options.add_cluster_options(command)))
    )


def print_table(frame: Any) -> None:
    """Print a DataFrame of figures."""
    shown = frame.map(lambda cell: ("yes" if cell else "no") if type(cell) is bool else cell)
    text = shown.to_string(index=False, float_format="{:.1f}".format, na_rep="-")
    click.echo(escape_controls(text))


@register_protocol
@click.argument("voc")
def table1(voc: str, out: str, **arguments: Any) -> None:
    """Fisher paper, Table 1: the ablation on the VOC2007 directory."""
    print_table(protocols.table1(voc, out, **arguments))


@register_protocol
@click.argument("voc")
def table2(voc: str, out: str, **arguments: Any) -> None:
    """Fisher paper, Table 2: its own rows, on the VOC2007 directory."""
    print_table(protocols.table2(voc, out, **arguments))


def _parse_counts(_: click.Context, __: click.Parameter, text: str) -> list[int]:
    """Parse comma-separated positive integers."""
    return [click.IntRange(1)(part) for part in text.split(",")]


def _add_train_images_option(default: str, text: str) -> Any:
    return click.option(
        "--train-images",
        default=default,
        show_default=True,
        callback=_parse_counts,
        metavar="N[,N ...]",
        help=text,
    )


@register_protocol
@click.argument("source")
@_add_train_images_option("15,30,45,60", "Training images of each class.")
@click.option("--test-images", type=click.IntRange(1), help="The most test images of each class.")
@click.option("--splits", type=click.IntRange(1), default=5, show_default=True)
def table3(source: str, out: str, **arguments: Any) -> None:
    """Fisher paper, Table 3: the Caltech protocol, on any class directories."""
    print_table(protocols.table3(source, out, **arguments))


@register_protocol
@click.argument("source")
def figure1(source: str, out: str, **arguments: Any) -> None:
    """Fisher paper, Figure 1: histograms of a vector's first value, over SOURCE."""
    print_table(protocols.figure1(source, out, **arguments))
    click.echo(f"Wrote {out}/figure1.png")


@register_protocol
@click.argument("source")
@click.option(
    "--only",
    multiple=True,
    metavar="PART",
    help="One of table1 to table3 and figure4 to figure6. May be repeated. [default: all]",
)
@click.option(
    "--method",
    "methods",
    multiple=True,
    metavar="NAME",
    help="svm, or forest or ferns with -random, -entropy or -learned. May be repeated.",
)
@_add_train_images_option("15,30", "Training images per class in Table 3; others use the largest.")
@click.option("--caltech-256", is_flag=True, help="The first 250 classes, 25 test images of each.")
@click.option("--splits", type=click.IntRange(1), default=10, show_default=True)
@click.option(
    "--regions",
    type=click.IntRange(0, 32),
    default=3,
    show_default=True,
    help="s, for regions of interest. 0 trains on whole images.",
)
@click.option(
    "--jitter",
    type=click.IntRange(0, 100),
    default=10,
    show_default=True,
    help="Jittered copies of each region, where the paper adds them.",
)
def bosch(source: str, out: str, **arguments: Any) -> None:
    """Forests paper, Tables 1 to 3 and Figures 4 to 6, on any class directories."""
    for name, table in protocols.bosch(source, out, **arguments).items():
        click.echo(f"\n{name}: {out}/bosch-{name}.{'png' if 'figure' in name else 'csv'}")
        print_table(table)
