"""Resolution of :class:`Settings` from a preset, then an experiment file, then overrides."""

import difflib
import os
import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from functools import reduce
from importlib import resources
from typing import Any, get_args

import pydantic

from dfisher.config import descriptors
from dfisher.config.settings import (
    CHANNEL_TABLES,
    RESERVED,
    ChannelSettings,
    NamedFrame,
    Settings,
    Table,
)
from dfisher.errors import DfisherError
from dfisher.storage.filesystems import URL_PATTERN, normalise_url, read_text

Layer = dict[str, Any]

_PRESETS = resources.files("dfisher.config") / "presets"


def list_presets() -> list[str]:
    """Return the names of the presets."""
    return sorted(file.name.removesuffix(".toml") for file in _PRESETS.iterdir())


def resolve_settings(
    *overrides: Mapping[str, Any], config: str | os.PathLike[str] | None = None
) -> Settings:
    """Merge the preset, ``config`` and ``overrides``, in that order. Keys may be dotted paths."""
    layers = [_read_experiment_file(normalise_url(config))] if config else []
    given = [*layers, *overrides]
    preset = next((layer["preset"] for layer in given[::-1] if "preset" in layer), "default")
    if preset not in list_presets():
        raise DfisherError(
            f"There is no preset {preset!r}. Choose from: {', '.join(list_presets())}."
        )
    merged: Layer = {}
    try:
        first = _expand_shorthand(tomllib.loads((_PRESETS / f"{preset}.toml").read_text("utf-8")))
        for layer in first, *layers, *map(_expand_overrides, overrides):
            merged = _apply_layer(merged, layer)
        shared = {table: merged.pop(table, {}) for table in CHANNEL_TABLES}
        merged["channels"] = {
            name: _merge_tables({"descriptor": name, **shared}, channel)
            for name, channel in merged["channels"].items()
            if channel.pop("enabled")
        }
        return Settings(**merged)
    except pydantic.ValidationError as error:
        raise DfisherError("\n".join(dict.fromkeys(map(_format_error, error.errors())))) from None
    except ValueError as error:
        raise DfisherError(f"Bad setting: {error}.") from None


def parse_assignment(text: str) -> Layer:
    """Read ``KEY=VALUE``, where the value is TOML or else plain text."""
    key, equals, value = text.partition("=")
    if not (key.strip() and equals):
        raise DfisherError("--set takes KEY=VALUE, as in --set vocabulary.gaussians=64.")
    try:
        return {key.strip(): tomllib.loads(f"value = {value}")["value"]}
    except tomllib.TOMLDecodeError:
        return {key.strip(): value.strip()}


def _read_experiment_file(url: str) -> Layer:
    try:
        return _expand_shorthand(tomllib.loads(read_text(url)), posixpath.dirname(url))
    except ValueError as error:
        raise DfisherError(f"{url} is not a valid experiment file: {error}.") from None


def expand_dotted_keys(flat: Mapping[str, Any]) -> Layer:
    """Turn dotted keys into tables."""
    layer: Layer = {}
    for key, value in flat.items():
        for part in key.split(".")[::-1]:
            value = {part: value}
        layer = _merge_tables(layer, value)
    return layer


def _expand_overrides(flat: Mapping[str, Any]) -> Layer:
    """Expand each key alone, so that ``a.b`` adds to a short form under ``a``, not replaces it."""
    parts = (_expand_shorthand(expand_dotted_keys({key: value})) for key, value in flat.items())
    return reduce(_merge_tables, parts, _expand_shorthand({}))


def _expand_shorthand(layer: Layer, directory: str = "") -> Layer:
    """Expand the short forms of sources and channels, and make paths absolute."""
    for table in "train", "channels", *CHANNEL_TABLES:
        if not isinstance(layer.get(table, {}), Mapping):
            raise ValueError(f"{table} must be a table of names and values")

    def expand_source(name: str, value: Any) -> Any:
        is_bare = isinstance(value, str | os.PathLike) or _is_frame(value)
        table = {"source": value} if is_bare else value
        if not isinstance(table, Mapping):
            return table
        if _is_frame(table.get("source")):
            table = {**table, "source": NamedFrame(name, table["source"])}
        if name == "negatives" and re.fullmatch(r"[\w-]+", str(table.get("source"))):
            return {**table, "source": str(table["source"])}
        paths = {key: os.fspath(path) for key, path in table.items() if _is_path(key, path)}
        return {**table, **{key: _resolve_path(path, directory) for key, path in paths.items()}}

    def expand_channel(name: str, value: Any) -> Any:
        if _is_frame(value) or hasattr(value, "shape"):
            raise ValueError(f"give channels.{name} as dfisher.Embeddings.write(FILE, vectors)")
        if hasattr(value, "describe"):
            value = descriptors.serialise_descriptor(value)
        table = {"enabled": value} if isinstance(value, bool) else value
        if not (isinstance(table, Mapping) and isinstance(table.get("enabled", True), bool)):
            raise ValueError(f"channels.{name} must be true, false or a table")
        return {"enabled": True, **table}

    if isinstance(path := layer.get("decisions"), str | os.PathLike):
        layer = {**layer, "decisions": _resolve_path(os.fspath(path), directory)}
    return {
        **layer,
        **{k: expand_source(k, layer[k]) for k in RESERVED if k in layer},
        "train": {k: expand_source(k, v) for k, v in layer.get("train", {}).items()},
        "channels": {k: expand_channel(k, v) for k, v in layer.get("channels", {}).items()},
    }


def _is_frame(value: Any) -> bool:
    return hasattr(value, "iloc")  # which needs no import of pandas


def _is_path(key: str, value: Any) -> bool:
    return key in ("source", "is_a") and isinstance(value, str | os.PathLike)


def _resolve_path(path: str, directory: str) -> str:
    if not path.strip():
        raise ValueError(f"source must be a non-empty path or URL, got {path!r}")
    relative = not (re.match(URL_PATTERN, path) or path.startswith("~"))
    return normalise_url(posixpath.join(directory, path) if relative else path)


def _apply_layer(base: Layer, layer: Layer) -> Layer:
    """Merge, so that ``layer`` takes precedence even where ``base`` is more specific."""
    channels = {}
    for name, channel in base.get("channels", {}).items():
        change = layer["channels"].get(name) or {}
        if change.get("descriptor", "") not in ("", channel.get("descriptor", name)):
            channel = {table: channel[table] for table in CHANNEL_TABLES if table in channel}
        shared = {table: layer[table] for table in CHANNEL_TABLES if table in layer}
        channels[name] = _merge_tables(channel, shared)
    for name, channel in layer["channels"].items():
        if channel == {"enabled": False} and name not in {*channels, *descriptors.BUILT_IN}:
            raise ValueError(f"there is no channel {name!r} to switch off")
    return _merge_tables({**base, "channels": channels}, layer)


def _merge_tables(base: Any, override: Any) -> Any:
    if not (isinstance(base, Mapping) and isinstance(override, Mapping)):
        return override
    return {**base, **{key: _merge_tables(base.get(key), value) for key, value in override.items()}}


def _format_error(error: Any) -> str:
    """Format a pydantic error. The message never quotes a value, which might be a secret."""
    path = [str(part) for part in error["loc"]]
    if path[-1:] == ["[key]"]:
        return f"{path[-2]!r} cannot be a name: use letters, digits, '_' and '-'."
    if error["type"] != "extra_forbidden":
        message = error["msg"].removeprefix("Value error, ")
        return f"Bad setting{' ' * bool(path)}{'.'.join(path)}: {message}."
    shared = len(path) > 3 and path[0] == "channels"
    given_name = ".".join(path[2:] if shared else path)
    known = [*_iterate_setting_names(Settings), *_iterate_setting_names(ChannelSettings)]
    candidates = [name for name in known if name.endswith(f".{path[-1]}")]
    candidates = candidates or difflib.get_close_matches(given_name, known, 1)
    hint = f"Did you mean {candidates[0]}?" if candidates else "`dfisher settings` lists them."
    return f"There is no setting {given_name}. {hint}"


def _iterate_setting_names(table: type[Table]) -> Iterator[str]:
    for name, field in table.model_fields.items():
        yield name
        for annotation in field.annotation, *get_args(field.annotation)[:1]:
            if isinstance(annotation, type) and issubclass(annotation, Table):
                yield from (f"{name}.{path}" for path in _iterate_setting_names(annotation))
