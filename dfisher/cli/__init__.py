"""The ``dfisher`` command. Imports are lazy, so that ``--help`` loads neither numba nor Dask."""

import logging
from typing import Any

import click

from dfisher.cli import inference, maintenance, reproduce, training
from dfisher.errors import DfisherError
from dfisher.execution.garbage import reduce_garbage_collection
lazy from dfisher.execution.progress_display import console


class _CommandGroup(click.Group):
    """Prints a ``DfisherError`` as a message, without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        log, handler = logging.getLogger("dfisher"), _ConsoleHandler()
        log.setLevel(logging.INFO)
        log.addHandler(handler)
        try:
            return super().invoke(context)
        except DfisherError as error:
            raise click.ClickException(str(error)) from None
        finally:
            log.removeHandler(handler)


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        style = "yellow" if record.levelno >= logging.WARNING else None
        console.out(record.getMessage(), style=style, highlight=False)


@click.group(
    cls=_CommandGroup,
    commands=[
        training.demo,
        training.run,
        training.curate,
        training.settings,
        reproduce.reproduce,
        inference.predict,
        inference.encode,
        inference.export,
        maintenance.inspect,
        maintenance.prune,
        maintenance.download,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="dfisher")
def main() -> None:
    """Train image classifiers on Dask, and learn which source of images is worth training on."""
    # On losing its scheduler, Dask's client may log tracebacks. The command names the cause itself.
    logging.getLogger("distributed.client").addFilter(lambda record: not record.exc_info)
    reduce_garbage_collection()
