"""Options that several commands share."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import click
lazy from rich.console import Console

lazy from dfisher.config.experiment import expand_dotted_keys, parse_assignment
lazy from dfisher.report.escaping import Escaped

Command = Callable[..., None]


def _parse_assignments(texts: tuple[str, ...]) -> dict[str, Any]:
    return {**parse_assignment(text) for text in texts}


def add_cluster_options(command: Command) -> Command:
    """Add ``workers`` and ``scheduler``."""

    @click.option("--workers", type=click.IntRange(1), help="Local processes. [default: all cores]")
    @click.option("--scheduler", metavar="ADDRESS", help="A Dask scheduler's address or file.")
    @functools.wraps(command)
    def wrapper(**arguments: Any) -> None:
        if arguments["workers"] and arguments["scheduler"]:
            raise click.UsageError("Give --workers or --scheduler, not both.")
        command(**arguments)

    return wrapper


def add_storage_options(command: Command) -> Command:
    """Add ``storage_options``."""

    def parse_options(_: click.Context, __: click.Parameter, texts: tuple[str, ...]) -> Any:
        if not all("=" in text for text in texts):
            raise click.BadParameter("give KEY=VALUE, as in --storage anon=true.")
        return expand_dotted_keys(_parse_assignments(texts)) if texts else None

    return click.option(
        "--storage",
        "storage_options",
        multiple=True,
        metavar="KEY=VALUE",
        callback=parse_options,
        help="An fsspec option for URLs, such as endpoint_url or profile.",
    )(command)


def add_import_option(command: Command) -> Command:
    """Add ``--import``, which lets a model use the descriptors of the modules named."""

    def import_modules(_: click.Context, __: click.Parameter, modules: tuple[str, ...]) -> None:
        for module in modules:
            try:
                importlib.import_module(module)
            except (ImportError, TypeError, ValueError) as error:
                raise click.BadParameter(f"{error}. Install it, or set PYTHONPATH.") from error

    return click.option(
        "--import",
        multiple=True,
        metavar="MODULE",
        callback=import_modules,
        expose_value=False,
        help="Import, and so run, the module of a descriptor that is not built in.",
    )(command)


def add_experiment_options(command: Command) -> Command:
    """Add ``preset``, ``config`` and ``settings``."""
    for option in (
        click.option(
            "--set",
            "settings",
            multiple=True,
            metavar="KEY=VALUE",
            callback=lambda _, __, texts: _parse_assignments(texts),
            help="Change one setting. `dfisher settings` lists them.",
        ),
        click.option("--config", metavar="FILE.toml", help="An experiment file."),
        click.option(
            "--preset", metavar="NAME", help="paper, default, best, bosch, bosch-forest or deep."
        ),
    ):
        command = option(command)
    return command


def print_result(renderable: Any) -> None:
    """Print a result. A pipe or a file has no width to fit."""
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(Escaped(renderable))
