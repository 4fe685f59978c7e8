"""The bytes of listed images, from files, containers or memory."""

import errno
import posixpath
import zlib
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import repeat

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import BadImageError, DfisherError, StorageError
from dfisher.sources.containers import read_record
from dfisher.sources.files import Location
from dfisher.storage.filesystems import (
    REMOTE_REQUESTS,
    StorageOptions,
    format_error,
    get_filesystem,
    get_http_status,
    is_local,
    is_outage,
    is_web,
    read_whole_file,
    retry_storage_errors,
)

MAX_FILE_BYTES = 2**29
NOT_FOUND = "file not found"

_CONTROL_COUNT = 16
_MAIN_HOST_SHARE = 0.25
_MINOR_HOST_TIMEOUT = 0.5


def read_files(
    images: pa.Table, storage_options: StorageOptions = None
) -> Iterator[bytes | BadImageError]:
    """Yield the content of each row of a listing, or the error for that image.

    A storage outage is retried until the timeout, and then raises ``StorageError``.
    """
    pending: deque[Future[bytes | BadImageError]] = deque()
    pool = ThreadPoolExecutor(REMOTE_REQUESTS)  # starts no thread until it is given work
    try:
        for location in _iterate_locations(images):
            if not pending and is_local(location.url):
                yield _read_local_image(location)
                continue
            pending.append(pool.submit(_read_image, location, storage_options))
            if len(pending) > REMOTE_REQUESTS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def choose_control_urls(urls: pa.ChunkedArray) -> pa.Array | None:
    """For each URL, others to request if it fails, joined by newlines. None if all are local.

    A host with a large share of the list is tested on its own URLs, so that its failure stops the
    run. Any other host is tested against the whole list, so that its failure is its images' alone.
    """
    if not pc.any(pc.match_substring(urls, "://")).as_py():
        return None
    hosts = pc.replace_substring_regex(urls, r"^(\w+://[^/?]*)?.*$", r"\1").combine_chunks()
    hosts = hosts.dictionary_encode().indices.to_numpy()
    counts = np.bincount(hosts)
    is_main = (counts >= max(_MAIN_HOST_SHARE * len(urls), _CONTROL_COUNT)) | (
        2 * counts > len(urls)
    )
    groups = [np.flatnonzero(hosts == host) for host in np.flatnonzero(is_main)]
    groups.insert(0, np.flatnonzero(pc.match_substring(urls, "://")))
    controls = [
        "\n".join(urls.take(rows[:: -(-len(rows) // _CONTROL_COUNT)]).to_pylist())
        for rows in groups
    ]
    return pa.DictionaryArray.from_arrays((np.cumsum(is_main) * is_main)[hosts], controls)


def _iterate_locations(images: pa.Table) -> Iterator[Location]:
    if "request_url" in images.column_names:
        urls = pc.coalesce(images["request_url"], images["url"])
        images = images.drop_columns("url").append_column("url", urls)
    for batch in images.to_batches(256):
        columns = (
            batch[name].to_pylist() if name in batch.schema.names else repeat(None)
            for name in Location._fields
        )
        yield from map(Location, *columns, strict=False)


def _read_local_image(location: Location) -> bytes | BadImageError:
    """A fast path for a readable local file. ``_read_image`` handles every other case."""
    if location.content is not None:
        return location.content
    if location.offset < 0 <= location.size <= MAX_FILE_BYTES:
        with suppress(OSError), open(location.url, "rb", buffering=0) as file:
            return file.readall()
    return _read_image(location, None)


def _read_image(location: Location, storage_options: StorageOptions) -> bytes | BadImageError:
    try:
        if location.control_urls and not is_local(location.url):
            return _read_with_controls(location, location.control_urls, storage_options)
        return retry_storage_errors(_read_once)(location, storage_options)
    except BadImageError as error:
        return error


def _read_with_controls(location: Location, lines: str, storage_options: StorageOptions) -> bytes:
    """Blame the image for a failure only if it fails again after another URL has succeeded."""
    urls = lines.split("\n")
    is_main_host = all(_get_host(url) == _get_host(location.url) for url in urls)
    try:
        timeout = None if is_main_host else _MINOR_HOST_TIMEOUT
        return retry_storage_errors(_read_once, timeout)(location, storage_options)
    except Exception as error:
        if isinstance(error, DfisherError) and not isinstance(error, StorageError):
            raise
        failure = error if isinstance(error, StorageError) else StorageError(format_error(error))

    # A different first control for each image, so that one slow control does not delay them all.
    controls = np.roll(
        [url for url in urls if url != location.url], zlib.crc32(location.url.encode())
    )
    check_controls = retry_storage_errors(_is_any_readable, 0 if is_main_host else None)
    with suppress(StorageError):
        if check_controls(controls.tolist(), is_main_host, storage_options):
            try:
                return _read_once(location, storage_options)
            except Exception as error:
                raise BadImageError(f"cannot be fetched ({format_error(error)})") from error
    raise StorageError(f"{failure} Other URLs of the source fail too, so none was skipped.")


def _is_any_readable(urls: list[str], same_host: bool, storage_options: StorageOptions) -> bool:
    """Raises the error of an outage, so that the caller can retry."""
    outage = None
    for url in urls:
        try:
            _read_once(Location(url, -1, 0), storage_options)
        except Exception as error:
            outage = error if is_outage(error) else outage
            if outage and same_host and get_http_status(error) is None:  # no connection
                break
        else:
            return True
    if outage:
        raise outage
    return False


def _get_host(url: str) -> str:
    return url.partition("?")[0].split("/")[2]


def _read_once(location: Location, storage_options: StorageOptions) -> bytes:
    """Raises ``BadImageError`` where the fault is certain to be the image's."""
    url, size, is_file = location.url, location.size, location.offset < 0
    if size < 0:
        raise BadImageError(NOT_FOUND)
    if size > MAX_FILE_BYTES:
        raise BadImageError(f"file of {size >> 20} MiB; the limit is {MAX_FILE_BYTES >> 20} MiB")
    try:
        if not is_file:
            return read_record(location, storage_options)
        return read_whole_file(*get_filesystem(url, storage_options))
    except FileNotFoundError:
        if is_file and (is_web(url) or _has_siblings(url, storage_options)):
            raise BadImageError(NOT_FOUND) from None
    except Exception as error:
        if is_file and is_local(url) and isinstance(error, PermissionError):
            raise BadImageError("no permission to read the file") from None
        if is_file and is_web(url) and get_http_status(error) in (400, 410, 451):
            raise BadImageError("the web server no longer offers the file") from None
        raise
    missing = posixpath.dirname(url) if is_file else url
    raise OSError(errno.ESTALE, f"{missing} has vanished since it was listed")


def _has_siblings(url: str, storage_options: StorageOptions) -> bool:
    """Distinguish a deleted file from a lost mount or bucket, whose directories are empty."""
    fs, directory = get_filesystem(posixpath.dirname(url), storage_options)
    try:
        return bool(fs.ls(directory, detail=False))
    except FileNotFoundError:
        return False
