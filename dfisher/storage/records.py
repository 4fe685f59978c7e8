"""``run.json``: the record that marks a directory as a run, and lists its results' dependencies."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from dfisher.errors import CorruptArtifactError, DfisherError
from dfisher.storage.artifacts import FORMAT
from dfisher.storage.filesystems import get_filesystem, retry_storage_errors
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import Store, serialise_json

RUN = "run.json"
MODEL = "model.json"
ACTIVE_STAGE = "stages/at-work.txt"
"""Names the stage last begun. It exists from the first new work until the run is complete."""


def get_version_header() -> dict[str, Any]:
    """Return the fields that begin every top-level record."""
    return {"format": FORMAT, "dfisher": version("dfisher")}


def serialise_record(record: Mapping[str, Any]) -> bytes:
    """Serialise a top-level record, with a checksum: a flipped digit would still be JSON."""
    record = json.loads(json.dumps({**get_version_header(), **record}))
    return serialise_json({**record, "xxh3": compute_fingerprint(record)})


def write_record(store: Store, name: str, record: Mapping[str, Any]) -> None:
    """Write a top-level record, unless it is unchanged."""
    store.update_file(name, serialise_record(record))


def read_record(store: Store, name: str) -> dict[str, Any] | None:
    """Return a top-level record, or None if ``name`` is missing or is not a dfisher record."""
    record = store.read_json(name)
    if not (isinstance(record, dict) and {"format", "dfisher"} <= record.keys()):
        return None
    checksum = record.pop("xxh3", None)
    if checksum not in (None, compute_fingerprint(record)):
        raise CorruptArtifactError(f"{store.url}/{name}", "it fails its checksum")
    if record["format"] > FORMAT:
        raise DfisherError(
            f"{store.url} has format {record['format']}, written by dfisher {record['dfisher']}. "
            f"This dfisher reads up to format {FORMAT}: upgrade it."
        )
    return record


def read_run(store: Store) -> dict[str, Any]:
    """Return the run's record, or raise ``DfisherError`` if there is none."""
    if record := read_record(store, RUN):
        return record
    raise DfisherError(
        f"{store.url} is not a run: it has no {RUN}. Give the directory named by --out."
    )


def validate_output_directory(store: Store, marker: str = RUN) -> None:
    """Raise ``DfisherError`` if the directory has files that dfisher did not write."""
    # The marker is the first file that another job would write, so look for it last.
    if _has_files(store) and not (_has_marker(store, marker) or _has_stage_records(store, marker)):
        raise DfisherError(
            f"{store.url} already exists and is not a dfisher {marker.removesuffix('.json')}. "
            "Nothing was written. Name a new or empty directory."
        )


def initialise_run(store: Store) -> None:
    """Write the run's marker record, unless it exists."""
    if not _has_marker(store, RUN):
        write_record(store, RUN, {"complete": False})


def _has_marker(store: Store, marker: str) -> bool:
    with suppress(CorruptArtifactError):  # It may be another program's file.
        return read_record(store, marker) is not None
    return False


def _has_stage_records(store: Store, marker: str) -> bool:
    """Whether this is a run whose marker has been deleted or corrupted."""
    names = store.list_sizes("stages") if marker == RUN else ()
    return any(re.fullmatch(r"labels-[0-9a-f]{16}\.json", name) for name in names)


@retry_storage_errors
def _has_files(store: Store) -> bool:
    fs, path = get_filesystem(store.url, store.options)
    try:
        names = [name.rpartition("/")[2] for name in fs.ls(path, detail=False)]
    except FileNotFoundError:
        return False
    except NotADirectoryError:
        return True
    ignored = (".DS_Store", "lost+found", "")
    return any(name not in ignored and not name.endswith(".partial") for name in names)
