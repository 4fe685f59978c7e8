"""Template rendering. Every name is escaped, and the page loads no external resource."""

import hashlib
import json
from base64 import b64encode
from collections.abc import Iterator, Mapping
from functools import cache
from importlib import resources
from operator import getitem
from typing import Any

import jinja2

from dfisher.comparison.findings import format_signed
from dfisher.comparison.summary import Summary
from dfisher.report import charts, headline
from dfisher.report.contents import SAVED_MODEL, Exhibits, Photo, Provenance

_COLOUR_COUNT = 10  # base.css defines .colour-0 to .colour-9


def render_page(
    summary: Summary, exhibits: Exhibits, thumbnails: Mapping[str, bytes], provenance: Provenance
) -> str:
    """Render ``report.html``. ``thumbnails`` holds a small JPEG for each readable image."""
    return _render_template(
        "page.html",
        summary,
        exhibits=exhibits,
        script_data=_build_script_data(exhibits, thumbnails),
        script=_read_asset("page.js"),
        style=_read_asset("base.css") + _read_asset("page.css"),
        provenance=provenance,
        settings=_flatten_settings(provenance.settings),
    )


def render_notebook(summary: Summary) -> str:
    """Render the verdict and the tables as an HTML fragment with scoped styles, and no script."""
    return _render_template("notebook.html", summary, style=_read_asset("base.css"))


def _build_script_data(exhibits: Exhibits, thumbnails: Mapping[str, bytes]) -> dict[str, Any]:
    """Return what ``page.js`` reads. A thumbnail is stored once, however often it is shown."""
    index_of = {path: index for index, path in enumerate(thumbnails)}

    def serialise_photo(photo: Photo) -> dict[str, Any]:
        fields = vars(photo) | {"heat_map": _encode_base64(photo.heat_map)}
        return {"thumbnail": index_of.get(photo.image)} | {k: v for k, v in fields.items() if v}

    return {
        "classes": [list(map(serialise_photo, each.photos)) for each in exhibits.classes],
        "issues": {
            name: {
                "totals": list(totals.items()),
                "groups": [
                    group._asdict() | {"photos": list(map(serialise_photo, group.photos))}
                    for group in groups
                ],
            }
            for name, (groups, totals) in exhibits.issues.items()
        },
        "class_names": exhibits.class_names,
        "multi_label_sources": exhibits.multi_label_sources,
        "decisions": [each._asdict() for each in exhibits.decisions or ()],
        "thumbnails": list(map(_encode_base64, thumbnails.values())),
    }


def _render_template(template: str, summary: Summary, **variables: object) -> str:
    colours = {name: f"colour-{i % _COLOUR_COUNT}" for i, name in enumerate(summary.sources)}
    page = _build_environment().get_template(template)
    return page.render(summary=summary, findings=summary.findings, colours=colours, **variables)


def _flatten_settings(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the settings that have a value, in ``--set`` syntax."""
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flatten_settings(value, f"{prefix}{key}.")
        elif value not in (None, []):
            yield prefix + key, json.dumps(value, ensure_ascii=False)


def _read_asset(name: str) -> str:
    return resources.read_text("dfisher.report", "assets", name, encoding="utf-8")


def _encode_base64(content: bytes) -> str:
    return b64encode(content).decode()


def _hash_inline_source(text: str) -> str:
    """Return the Content-Security-Policy source that allows an element with this content."""
    return f"'sha256-{_encode_base64(hashlib.sha256(text.encode()).digest())}'"


@cache
def _build_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("dfisher.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.globals.update(charts=charts, headline=headline, SAVED_MODEL=SAVED_MODEL)
    environment.filters.update(
        entry=getitem,
        signed=lambda value: format_signed(value).replace("-", "−"),
        tenths="{:.1f}".format,
        commas="{:,}".format,
        policy_hash=_hash_inline_source,
    )
    return environment
