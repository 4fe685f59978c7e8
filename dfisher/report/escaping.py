"""Rendering that keeps the control characters of file and class names from the terminal."""

from dataclasses import dataclass

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult

from dfisher.errors import escape_controls


@dataclass(frozen=True)
class Escaped:
    """A renderable, with :func:`escape_controls` applied to its text but not to its styles."""

    renderable: RenderableType

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for segment in console.render(self.renderable, options):
            yield segment._replace(text=escape_controls(segment.text))
