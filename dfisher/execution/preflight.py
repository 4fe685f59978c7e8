"""Checking that a worker has the client's code, and the same view of the storage."""

import asyncio
import functools
import uuid
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
import xxhash
lazy from distributed import Client

from dfisher.errors import DfisherError
from dfisher.sources.files import get_path_type
from dfisher.storage.filesystems import StorageOptions, is_web
from dfisher.storage.store import Store

_MAX_LISTED = 5  # workers, for each problem


@dataclass(frozen=True)
class WorkerRequirements:
    """What workers must be able to reach."""

    files: Mapping[str, str] = field(default_factory=dict)
    """The URL of one file in each location, by the location's name in messages."""
    run: Store | None = None
    """Where they will write."""
    storage_options: StorageOptions = field(default=None, repr=False)


def get_example_url(images: pa.Table, present: np.ndarray | bool = True) -> str:
    """Return the URL of a listed file that the client has seen, or "" if none is a file."""
    is_file = np.broadcast_to(present, len(images))
    if "content" in images.column_names:
        is_file = is_file & images["content"].is_null().to_numpy()
    row = np.argmax(is_file & (images["size"].to_numpy() >= 0))
    return images["url"][int(row)].as_py() if is_file[row] else ""


@functools.cache
def get_build() -> str:
    """Return the version and a hash of the code: installs from git differ within one version."""
    digest = xxhash.xxh32()
    for file in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(file.read_bytes().replace(b"\r\n", b"\n"))
    return f"{version('dfisher')} (code {digest.hexdigest()})"


def check_scheduler(client: Client) -> None:
    """The scheduler unpacks every task, and so needs the same dfisher as the workers."""
    try:
        problem = client.run_on_scheduler(describe_build_mismatch, get_build())
    except (ImportError, AttributeError) as error:
        problem = _describe_import_error(error)
    if problem:
        raise DfisherError(f"The scheduler {problem}.")


def check_workers(client: Client, addresses: list[str], requirements: WorkerRequirements) -> None:
    """Raise ``DfisherError`` naming the workers that fail a check, with the reason."""
    directory = f"probes/{uuid.uuid4().hex}"
    if requirements.run:
        requirements.run.write_file(f"{directory}/client", b"")
    try:
        responses = client.run(
            _check_worker,
            get_build(),
            requirements,
            directory,
            workers=addresses,
            on_error="return",
        )
    finally:
        if requirements.run:
            requirements.run.remove(directory)

    failed = defaultdict(list)
    for address, response in responses.items():
        if isinstance(response, ImportError | AttributeError):
            response = _describe_import_error(response)
        # Any other exception means that the worker left while it was being asked.
        if isinstance(response, str):
            failed[response].append(address)
    if failed:
        raise DfisherError(
            "\n".join(f"{_format_workers(found)} {problem}." for problem, found in failed.items())
        )


def describe_build_mismatch(expected: str) -> str | None:
    """Return an error message unless this process has the ``expected`` build."""
    if get_build() == expected:
        return None
    return f"has dfisher {get_build()}, and the client has {expected}. Reinstall and restart it"


def _describe_import_error(error: Exception) -> str:
    return f"cannot import dfisher {get_build()} ({error}). Install it there"


async def _check_worker(
    expected: str, requirements: WorkerRequirements, directory: str
) -> str | None:
    # In a thread, or slow storage would stop the worker's heartbeat.
    return describe_build_mismatch(expected) or await asyncio.to_thread(
        _check_storage, requirements, directory
    )


def _check_storage(requirements: WorkerRequirements, directory: str) -> str | None:
    advice = "Mount it at the same path there, or use a URL that every machine can reach"
    try:
        for location, url in requirements.files.items():
            if url and not is_web(url) and get_path_type(url, requirements.storage_options) is None:
                return f"cannot see {location} ({url}). {advice}"
        if requirements.run:
            if requirements.run.read_file(f"{directory}/client") is None:
                return f"cannot see the run ({requirements.run.url}). {advice}"
            requirements.run.write_file(f"{directory}/{uuid.uuid4().hex}", b"")
    except DfisherError as error:
        return f"cannot use the storage: {str(error).rstrip('.')}"
    return None


def _format_workers(addresses: list[str]) -> str:
    if len(addresses) == 1:
        return f"The worker {addresses[0]}"
    more = f" and {len(addresses) - _MAX_LISTED} more" if len(addresses) > _MAX_LISTED else ""
    return f"Each of the workers {', '.join(sorted(addresses)[:_MAX_LISTED])}{more}"
