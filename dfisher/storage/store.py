"""Reading and writing a run's files and artifacts, locally or on object storage."""

import io
import json
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dfisher.errors import CorruptArtifactError, DfisherError, StorageError
from dfisher.storage.artifacts import (
    Arrays,
    Layout,
    build_concatenated_files,
    build_group_files,
    compute_chunk_sizes,
    name_chunk,
    parse_record,
)
from dfisher.storage.filesystems import (
    PATH_ERRORS,
    StorageOptions,
    get_filesystem,
    is_local,
    is_outage,
    list_remote_files,
    read_whole_file,
    retry_storage_errors,
)
from dfisher.storage.fingerprints import compute_checksum, view_bytes
from dfisher.storage.zarr_metadata import BYTES_CHUNK, RECORD

_ESCAPING_NAME = re.compile(r"(^|[/\\])\.\.([/\\]|$)|\0")


class FileInfo(NamedTuple):
    """A file's entry in a listing."""

    size: int
    modified: str
    """The modification time, as text that sorts by time."""


def serialise_json(value: Any) -> bytes:
    return json.dumps(value, indent=1, ensure_ascii=False).encode() + b"\n"


@dataclass(frozen=True)
class Store:
    """A directory or URL. Names are relative to it, and use slashes."""

    url: str
    options: StorageOptions = field(default=None, repr=False, compare=False)

    def __truediv__(self, directory: str) -> Store:
        return Store(self.resolve_name(directory), self.options)

    def resolve_name(self, name: str) -> str:
        """Return the URL of ``name``, which may come from an untrusted record."""
        if _ESCAPING_NAME.search(name):
            raise DfisherError(
                f"{self.url} refers to {name!r}, which is outside it. dfisher writes no such "
                "name, so its records have been altered: do not use it."
            )
        return f"{self.url}/{name}"

    def write(self, name: str, arrays: Arrays, **metadata: Any) -> None:
        """Write an artifact. ``metadata`` holds JSON values for :meth:`read_metadata`."""
        layout = {
            key: {"shape": array.shape, "dtype": array.dtype.str, "xxh3": compute_checksum(array)}
            for key, array in arrays.items()
        }
        if is_local(self.url):
            # Left by a copy from object storage, where it would be read in place of these arrays.
            with suppress(OSError):
                os.unlink(self.resolve_name(f"{name}/{BYTES_CHUNK}"))
        build_files = build_group_files if is_local(self.url) else build_concatenated_files
        for file, content in build_files(arrays, layout, metadata):
            self.write_file(f"{name}/{file}", content)

    def read(self, name: str, only: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Return an artifact's arrays, or those named in ``only``."""
        arrays = None if only or is_local(self.url) else self._read_concatenated(name)
        return self._read_recorded(name, only) if arrays is None else arrays

    def verify(self, name: str) -> None:
        """Raise ``CorruptArtifactError`` unless an artifact's record and arrays are intact."""
        if self._read_concatenated(name) is None:
            self._read_recorded(name)
        else:
            self._read_record(name)

    def read_metadata(self, name: str) -> dict[str, Any]:
        """Return the metadata that an artifact was written with."""
        return self._read_record(name)["about"]

    def list_artifact_files(self, name: str) -> list[str]:
        """Return the names of the files that an artifact's record describes, itself included."""
        arrays = self._read_record(name)["arrays"]
        files = [*(f"{k}/{RECORD}", name_chunk(k, v["shape"])) for k, v in arrays.items()]
        return [f"{name}/{file}" for file in (RECORD, BYTES_CHUNK, *files)]

    def is_complete(self, name: str) -> bool:
        """Whether an artifact is complete."""
        return "" in self._find_complete(name)

    def list_complete(self, directory: str) -> dict[str, dict[str, Any]]:
        """Return the metadata of each complete artifact below ``directory``, by name."""
        return {f"{directory}/{k}": v for k, v in self._find_complete(directory).items()}

    def invalidate(self, name: str) -> None:
        """Mark an artifact as incomplete, or delete a single file, so that it is recomputed."""
        files = [f"{name}/{RECORD}", f"{name}/{BYTES_CHUNK}"]
        self.remove_files([name] if name.endswith((".json", ".parquet")) else files)

    def list_sizes(self, directory: str = "") -> dict[str, int]:
        """Return the size of every file below ``directory``, by relative name."""
        return {name: file.size for name, file in self.list_files(directory).items()}

    @retry_storage_errors
    def list_files(self, directory: str = "") -> dict[str, FileInfo]:
        """Return every file below ``directory``, by relative name."""
        fs, path = get_filesystem(self.resolve_name(directory), self.options)
        try:
            entries = _list_local_files(path) if is_local(self.url) else list_remote_files(fs, path)
        except FileNotFoundError:
            return {}
        return {
            name[len(path) + 1 :]: FileInfo(info["size"], _get_modification_time(info))
            for name, info in entries.items()
        }

    @retry_storage_errors
    def read_file(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""
        fs, path = get_filesystem(self.resolve_name(name), self.options)
        try:
            return read_whole_file(fs, path)
        except FileNotFoundError, NotADirectoryError:
            return None

    @retry_storage_errors
    def write_file(self, name: str, content: bytes | memoryview) -> None:
        """Write a file atomically."""
        fs, path = get_filesystem(self.resolve_name(name), self.options)
        try:
            if is_local(self.url):
                _write_atomically(Path(path), content)
            else:
                fs.pipe_file(path, bytes(content))
        except PATH_ERRORS as error:
            raise StorageError(
                f"Cannot write in {self.url} ({error}). Check the path; a bucket must exist."
            ) from error

    def read_json(self, name: str) -> Any:
        """Return a JSON file's value, or None if there is no such file."""
        content = self.read_file(name)
        try:
            return None if content is None else json.loads(content)
        except ValueError:
            raise CorruptArtifactError(f"{self.url}/{name}", "it is not JSON") from None

    def write_json(self, name: str, value: Any) -> None:
        """Write a JSON file, unless its content is unchanged."""
        self.update_file(name, serialise_json(value))

    def read_table(self, name: str) -> pa.Table | None:
        """Return a Parquet file's table, or None if it is missing or corrupt."""
        content = io.BytesIO(self.read_file(name) or b"")
        try:
            return pq.ParquetFile(content, page_checksum_verification=True).read().combine_chunks()
        except OSError, pa.ArrowException:
            return None

    def write_table(self, name: str, table: pa.Table) -> None:
        content = io.BytesIO()
        pq.write_table(table, content, compression="zstd", write_page_checksum=True)
        self.write_file(name, content.getbuffer())

    def update_file(self, name: str, content: bytes) -> None:
        """Write a file, unless its content is unchanged."""
        if content != self.read_file(name):
            self.write_file(name, content)

    def remove(self, name: str) -> None:
        """Delete a directory, if it exists. ``""`` names the store itself."""
        self.remove_files([f"{name}/{file}" for file in self.list_files(name)])

    def remove_files(self, names: Iterable[str]) -> None:
        """Delete files, and the directories that this leaves empty."""
        # One by one, because fs.rm would take brackets in a path for a pattern.
        self._map_names(self._remove_file, list(names))

    @retry_storage_errors
    def _remove_file(self, name: str) -> None:
        fs, path = get_filesystem(self.resolve_name(name.lstrip("/")), self.options)
        with suppress(FileNotFoundError):
            fs.rm_file(path)
        if is_local(self.url):
            with suppress(OSError):  # at the first that is not empty
                for directory in Path(path).parents[: name.count("/")]:
                    directory.rmdir()

    def _find_complete(self, directory: str) -> dict[str, dict[str, Any]]:
        sizes = self.list_sizes(directory)
        groups = {posixpath.dirname(file) for file in sizes if file.endswith(RECORD)}
        names = sorted(name for name in groups if not name or posixpath.dirname(name) not in groups)
        paths = [posixpath.join(directory, name, RECORD) for name in names]
        complete = {}
        for name, content in zip(names, self._map_names(self.read_file, paths), strict=True):
            record = parse_record(content)
            if record and all(
                sizes.get(posixpath.join(name, file), 0) == size
                for file, size in compute_chunk_sizes(record).items()
            ):
                complete[name] = record["about"]
        return complete

    def _map_names[T](self, request: Callable[[str], T], names: list[str]) -> list[T]:
        if is_local(self.url):
            return list(map(request, names))
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(request, names))

    def _read_record(self, name: str) -> dict[str, Any]:
        if record := parse_record(self.read_file(f"{name}/{RECORD}")):
            return record
        raise CorruptArtifactError(f"{self.url}/{name}", "its record is missing or altered")

    def _read_concatenated(self, name: str) -> dict[str, np.ndarray] | None:
        """Read a concatenated artifact in one request. Return None if there is no such chunk."""
        try:
            content = self.read_file(f"{name}/{BYTES_CHUNK}")
        except StorageError as error:
            if is_outage(error.__cause__ or error):
                raise
            return None  # Without permission to list a bucket, a missing object is refused.
        if content is None:
            return None
        if not (record := parse_record(content[content.rfind(b"\n") + 1 :])):
            raise CorruptArtifactError(f"{self.url}/{name}", "its chunk is truncated or altered")

        def copy_bytes(array: np.ndarray, _: str, offset: int) -> bool:
            view_bytes(array)[:] = np.frombuffer(content, np.uint8, array.nbytes, offset)
            return True

        return self._read_arrays(name, record["arrays"], copy_bytes)

    def _read_recorded(self, name: str, only: Iterable[str] | None = None) -> dict[str, np.ndarray]:
        """Read the record, and then each array on its own."""
        layout = self._read_record(name)["arrays"]
        return self._read_arrays(name, {k: layout[k] for k in only or layout}, self._read_into)

    def _read_arrays(
        self, name: str, layout: Layout, read_into: Callable[[np.ndarray, str, int], bool]
    ) -> dict[str, np.ndarray]:
        arrays, url = {}, f"{self.url}/{name}"
        for key, entry in layout.items():
            arrays[key] = array = np.empty(entry["shape"], entry["dtype"])
            file = BYTES_CHUNK if "offset" in entry else name_chunk(key, array.shape)
            if array.size and not read_into(array, f"{name}/{file}", entry.get("offset", 0)):
                raise CorruptArtifactError(url, f"its array {key!r} is missing or truncated")
            if compute_checksum(array) != entry["xxh3"]:
                raise CorruptArtifactError(url, f"its array {key!r} fails its checksum")
        return arrays

    @retry_storage_errors
    def _read_into(self, array: np.ndarray, name: str, offset: int) -> bool:
        fs, path = get_filesystem(self.resolve_name(name), self.options)
        buffer = view_bytes(array).data
        try:
            if is_local(self.url):
                with open(path, "rb") as file:
                    file.seek(offset)
                    return file.readinto(buffer) == len(buffer)
            # fs.open would first request the file's size.
            content = fs.cat_file(path, start=offset, end=offset + len(buffer))
        except FileNotFoundError:
            return False
        return io.BytesIO(content).readinto(buffer) == len(buffer)


def _list_local_files(path: str) -> dict[str, dict[str, Any]]:
    """Replace fsspec's ``find``, which omits a whole directory if a file is deleted meanwhile."""
    paths = [os.path.join(parent, name) for parent, _, names in os.walk(path) for name in names]
    entries = {}
    for name in paths:
        with suppress(FileNotFoundError):
            stat = os.stat(name)
            entries[name.replace(os.sep, "/")] = {"size": stat.st_size, "mtime": stat.st_mtime_ns}
    return entries


def _get_modification_time(info: Mapping[str, Any]) -> str:
    return next((str(info[key]) for key in ("mtime", "LastModified", "created") if key in info), "")


def _write_atomically(path: Path, content: bytes | memoryview, retries: int = 4) -> None:
    partial = Path(f"{path}.{uuid.uuid4().hex}.partial")
    try:
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(content)
        os.replace(partial, path)
    except FileExistsError, FileNotFoundError:
        # Another writer may remove the empty directory between mkdir and the write.
        if not retries:
            raise
        _write_atomically(path, content, retries - 1)
    finally:
        partial.unlink(missing_ok=True)
