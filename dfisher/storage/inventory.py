"""The artifacts that a finished run depends on, recorded to detect missing or modified ones."""

import logging
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from dfisher.errors import CorruptArtifactError
from dfisher.storage.fingerprints import compute_fingerprint
from dfisher.storage.store import FileInfo, Store
from dfisher.storage.zarr_metadata import BYTES_CHUNK, RECORD

INVENTORY = "stages/inventory.json"

_KEY_DIRECTORY = re.compile(r"(?:model/)?([\w-]+/[0-9a-f]{16})(?:/|$)")
_MAX_WARNINGS = 10

_log = logging.getLogger(__name__)


def get_key_directory(name: str) -> str | None:
    """Return the cache key's directory that contains the artifact or file ``name``, if any."""
    match = _KEY_DIRECTORY.match(name)
    return match[1] if match else None


def compute_artifact_stamps(files: Mapping[str, FileInfo]) -> dict[str, str]:
    """For each artifact with a record, hash the names, sizes and timestamps of its files."""
    recorded = {name.removesuffix(f"/{RECORD}") for name in files if name.endswith(f"/{RECORD}")}
    groups = recorded & set(map(posixpath.dirname, recorded))
    concatenated = {name for name in recorded if f"{name}/{BYTES_CHUNK}" in files}
    artifacts = set(filter(get_key_directory, groups | concatenated))
    contents = defaultdict(list)
    for name, file in sorted(files.items()):
        directory = posixpath.dirname(name)
        for artifact in directory, posixpath.dirname(directory):
            if artifact in artifacts and not name.endswith(".partial"):
                contents[artifact].append((name, *file))
    return {artifact: compute_fingerprint(entries) for artifact, entries in contents.items()}


def write_inventory(store: Store, directories: Collection[str]) -> None:
    """Record the artifacts that are now in ``directories``."""
    stamps = compute_artifact_stamps(store.list_files())
    store.write_json(
        INVENTORY, {k: v for k, v in stamps.items() if get_key_directory(k) in directories}
    )


def read_inventory(store: Store) -> dict[str, str]:
    """Return each recorded artifact's stamp, or nothing if the inventory is missing or corrupt."""
    with suppress(CorruptArtifactError):
        return store.read_json(INVENTORY) or {}
    return {}


def find_corrupt_artifacts(store: Store, artifacts: Iterable[str]) -> dict[str, str]:
    """Verify the checksums of ``artifacts``, and return the fault of each that fails."""

    def find_fault(artifact: str) -> str | None:
        try:
            store.verify(artifact)
        except CorruptArtifactError as error:
            return error.fault
        return None

    names = sorted(artifacts)
    with ThreadPoolExecutor(8) as pool:
        return {k: v for k, v in zip(names, pool.map(find_fault, names), strict=True) if v}


def invalidate_corrupt_artifacts(store: Store) -> None:
    """Verify the artifacts modified since the run finished, and invalidate the corrupt ones.

    Without this, an artifact would be checked only when a stage next needed to read it.
    """
    if not (recorded := read_inventory(store)):
        return
    current = compute_artifact_stamps(store.list_files())
    faults = find_corrupt_artifacts(
        store, (artifact for artifact in recorded if current.get(artifact) != recorded[artifact])
    )
    for count, (artifact, fault) in enumerate(faults.items()):
        if count < _MAX_WARNINGS:
            _log.warning("%s/%s is corrupt (%s): recomputing it", store.url, artifact, fault)
        store.invalidate(artifact)
    if len(faults) > _MAX_WARNINGS:
        _log.warning("%d more artifacts are corrupt", len(faults) - _MAX_WARNINGS)
