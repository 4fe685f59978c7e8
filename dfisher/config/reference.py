"""Settings formatted as an experiment file, with each description as a comment."""

import ast
import inspect
import json
import textwrap
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from dfisher.config.settings import ChannelSettings, Settings, Table


def format_settings(settings: Settings) -> str:
    """Return TOML that ``--config`` reads back as ``settings``, without storage options."""
    return "\n".join(_format_table(settings, ()))


def _format_table(table: Table, path: tuple[str, ...]) -> Iterator[str]:
    fields = {name: f for name, f in type(table).model_fields.items() if not f.exclude}
    values = {name: getattr(table, name) for name in fields}
    descriptions = {name: field.description for name, field in fields.items()}
    if isinstance(table, ChannelSettings):
        values |= table.description
        descriptions |= _read_field_docstrings(type(table.build_descriptor()))
    if path:
        yield f"\n[{'.'.join(path)}]"
    subtables: dict[tuple[str, ...], Table] = {}
    for name, value in values.items():
        if isinstance(value, Table):
            subtables[*path, name] = value
        elif (
            value and isinstance(value, dict) and all(isinstance(v, Table) for v in value.values())
        ):
            subtables |= {(*path, name, _format_key(key)): each for key, each in value.items()}
        else:
            comment = (descriptions.get(name) or "").replace("``", "")
            yield from textwrap.wrap(comment, 100, initial_indent="# ", subsequent_indent="# ")
            yield f"# {name} =" if value is None else f"{name} = {_format_value(value)}"
    for subpath, each in subtables.items():
        yield from _format_table(each, subpath)


def _read_field_docstrings(descriptor: type) -> dict[str, str | None]:
    """Return the docstrings of a dataclass's fields, those of its bases included."""
    descriptions: dict[str, str | None] = {}
    for cls in descriptor.__mro__[-2::-1]:
        [definition] = ast.parse(inspect.getsource(cls)).body
        for pair in pairwise(ast.iter_child_nodes(definition)):
            match pair:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    descriptions[name] = inspect.cleandoc(text)
    return descriptions


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return (
            "{"
            + ", ".join(
                f"{_format_key(key)} = {_format_value(each)}" for key, each in value.items()
            )
            + "}"
        )
    return json.dumps(value, ensure_ascii=False)


def _format_key(name: str) -> str:
    return name if name.isascii() and name.isidentifier() else json.dumps(name, ensure_ascii=False)
