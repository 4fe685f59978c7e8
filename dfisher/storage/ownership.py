"""Which of a run's files dfisher wrote. Users keep files in runs too, under any name.

A name alone proves nothing. A cache key's directory is dfisher's if a stage record names it. The
artifacts of an interrupted stage, which has no record, must each have a valid record of their own.
"""

import posixpath
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from dfisher.errors import CorruptArtifactError
from dfisher.storage.store import Store
from dfisher.storage.zarr_metadata import RECORD

TEMPORARY = ""
"""The directory of the files that no result depends on."""

_KEY = r"(?P<directory>(?P<kind>[\w-]+)/[0-9a-f]{16})"
_ARTIFACT_FILE = r"(?:[\w-]+/){0,2}(?:zarr\.json|c(?:\.0)*|c/0)"
_STAGE_FILE = re.compile(rf"(?:model/)?{_KEY}/{_ARTIFACT_FILE}")
# 0.1.0 named a scratch directory by adding "-scratch" to its key's directory.
_SCRATCH_FILE = re.compile(rf"((checkpoints|scratch)/[\w-]+/[0-9a-f]{{16}}|{_KEY}-scratch)\b.*")
_LEFTOVER_FILE = re.compile(r".*\.[0-9a-f]{32}\.partial|probes/[0-9a-f]{32}/(client|[0-9a-f]{32})")
_OPTIONAL_KINDS = {"descriptors"}


def read_stage_records(store: Store, names: Collection[str]) -> dict[str, dict[str, Any]]:
    """Return the stage records among the files ``names``, by file name."""
    records = {}
    for name in names:
        if match := re.fullmatch(r"stages/([\w-]+)-([0-9a-f]{16})\.json", name):
            with suppress(CorruptArtifactError):
                record = store.read_json(name)
                if isinstance(record, dict) and record.get("folder") == "/".join(match.groups()):
                    records[name] = record
    return records


def find_own_files(
    store: Store, names: Collection[str], stage_records: dict[str, dict[str, Any]]
) -> dict[str, str]:
    """Map each of dfisher's cached files to its cache key's directory, or to ``TEMPORARY``."""
    own = {name: record["folder"] for name, record in stage_records.items()}
    recorded = set(own.values())
    kinds = {*map(posixpath.dirname, recorded), *_OPTIONAL_KINDS}
    unproven = {}
    for name in names:
        if _LEFTOVER_FILE.fullmatch(name):
            own[name] = TEMPORARY
        elif _SCRATCH_FILE.fullmatch(name):
            unproven[name] = TEMPORARY
        elif (match := _STAGE_FILE.fullmatch(name)) and match["kind"] in kinds:
            (own if match["directory"] in recorded else unproven)[name] = match["directory"]
    for artifact in {name.removesuffix(f"/{RECORD}") for name in unproven if name.endswith(RECORD)}:
        with suppress(CorruptArtifactError):
            files = store.list_artifact_files(artifact)
            own |= {name: unproven[name] for name in files if name in unproven}
    return own
