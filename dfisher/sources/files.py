"""Finding files, with their sizes and stamps, in as few requests as the storage allows."""

import contextlib
import os
import posixpath
import re
import stat
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, islice
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError, StorageError, redact_url
from dfisher.storage.filesystems import (
    REMOTE_REQUESTS,
    StorageOptions,
    get_filesystem,
    is_local,
    is_web,
    retry_storage_errors,
)

HIDDEN_PATH = re.compile(
    r"(^|/)(\.[^/.]|__MACOSX(/|$)|@eaDir(/|$)|\$RECYCLE\.BIN|lost\+found(/|$))"
)
"""Matches relative paths that pass through something hidden, or left by an operating system."""

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "gif", "webp", "avif", "heic", "heif", "hif"),
    *("tif", "tiff", "bmp", "ppm", "pgm", "jp2"),
)
IMAGE_PATTERN = rf"(?i)\.({'|'.join(IMAGE_SUFFIXES)})$"

INODE_PATTERN = r"@[0-9a-f]+\.[0-9a-f]+$"
"""Matches the inode and ctime that follow the mtime in a local file's stamp."""

MAX_EXPANSION = 1_000_000
MAX_DEPTH = 100
MAX_LINKS = 64
"""The most paths by which links may reach one directory, or one tar within a tar."""

_SCHEMA = pa.schema({"url": pa.string(), "size": pa.int64(), "stamp": pa.string()})
_STAMP_KEYS = (
    "ETag",
    "etag",
    "md5Hash",
    "mtime",
    "LastModified",
    "last_modified",
    "created",
    "Last-Modified",
)
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"[*?\[{]")
_BATCH_SIZE = 65_536


class FileInfo(NamedTuple):
    """A size of -1 means that the file does not exist."""

    url: str
    size: int = -1
    stamp: str = ""


class Location(NamedTuple):
    """A row of ``Listing.images``, with its URL's query restored."""

    url: str
    offset: int
    size: int
    stamp: str | None = None
    control_urls: str | None = None
    """Other URLs, one a line, that show whether a failure is this image's or the storage's."""
    content: bytes | None = None
    """The encoded image, if it is in memory."""


class Member(NamedTuple):
    """A file in an open archive."""

    name: str
    offset: int
    size: int
    read: Callable[[], bytes]
    stamp: str = ""


def get_path_type(url: str, storage_options: StorageOptions) -> str | None:
    """``"file"`` or ``"directory"``, or None if there is nothing at ``url``."""
    if is_local(url):
        return "directory" if os.path.isdir(url) else "file" if os.path.exists(url) else None
    if re.search(rf"{_BRACES.pattern}|\*", url.partition("?")[0]):
        return None
    fs, path = get_filesystem(url, storage_options)
    try:
        return retry_storage_errors(fs.info)(path)["type"]
    except FileNotFoundError:
        return None


@retry_storage_errors
def walk_directory(directory: str, storage_options: StorageOptions) -> pa.Table:
    """Every file under ``directory`` except hidden ones: ``url``, ``size`` and ``stamp``."""
    if is_local(directory):
        return _build_table(_scan_directory(directory.rstrip("/"), (), Counter()))
    fs, path = get_filesystem(directory, storage_options)
    inside = (
        (name[len(path) :].lstrip("/"), info) for name, info in fs.find(path, detail=True).items()
    )
    return _build_table(
        _parse_remote_info(f"{directory}/{name}", info)
        for name, info in inside
        if not HIDDEN_PATH.search(name)
    )


def stat_files(urls: pa.Array, storage_options: StorageOptions) -> pa.Table:
    """The ``url``, ``size`` and ``stamp`` of each of ``urls``, in order."""
    remote = urls.filter(pc.match_substring(urls, "://")).to_pylist()
    known = _stat_remote_files([url for url in remote if not is_local(url)], storage_options)

    @retry_storage_errors
    def stat_batch(batch: list[str]) -> pa.Table:
        return _build_table(known.get(url) or _find_local_file(url) for url in batch)

    starts = range(0, max(len(urls), 1), _BATCH_SIZE)
    return pa.concat_tables(stat_batch(urls[i : i + _BATCH_SIZE].to_pylist()) for i in starts)


def expand_pattern(pattern: str, storage_options: StorageOptions) -> pa.Table:
    """The files that match a glob or a range such as ``{000..127}``, or are in such directories."""
    if not _has_wildcard(pattern):
        raise DfisherError(f"There is no file or directory {pattern}. Check the path.")
    names = list(islice(_expand_braces(pattern), MAX_EXPANSION + 1))
    if len(names) > MAX_EXPANSION:
        raise DfisherError(f"{pattern} names over {MAX_EXPANSION:,} files. Check its ranges.")

    root = get_pattern_root(pattern)
    matches = {url for name in names for url in _expand_glob(name, storage_options)}
    urls = sorted(url for url in matches if not HIDDEN_PATH.search(url[len(root) :]))
    found = stat_files(pa.array(urls, pa.string()), storage_options)
    absent = pc.less(found["size"], 0)
    tables = [found.filter(pc.invert(absent))]
    for url in found["url"].filter(absent).to_pylist():
        if get_path_type(url, storage_options) == "directory":
            tables.append(walk_directory(url, storage_options))
        elif url in names:
            raise DfisherError(f"There is no file {url}, which {pattern} names. Check the range.")
    if not any(map(len, tables)):
        raise DfisherError(f"No file matches {pattern}. Check the pattern.")
    # A pattern with ** matches both a directory and the files in it.
    return pa.concat_tables(tables).group_by(_SCHEMA.names).aggregate([])


def get_pattern_root(pattern: str) -> str:
    """The deepest directory that holds everything ``pattern`` can match."""
    return _WILDCARD.split(pattern)[0].rpartition("/")[0]


def stat_web_files(files: pa.Table, storage_options: StorageOptions) -> pa.Table:
    """Request the size and stamp of each file, which ``stat_files`` omits on a web server."""

    def stat_file(url: str) -> FileInfo:
        fs, path = get_filesystem(url, storage_options)
        try:
            return _parse_remote_info(url, retry_storage_errors(fs.info)(path))
        except FileNotFoundError:
            raise DfisherError(f"There is no file {url}. Check the URL.") from None

    with ThreadPoolExecutor(REMOTE_REQUESTS) as pool:
        return _build_table(pool.map(stat_file, files["url"].to_pylist()))


def redact_urls(urls: pa.ChunkedArray) -> pa.ChunkedArray:
    """Apply ``redact_url`` to each value."""
    if not pc.any(pc.match_substring(urls, "?")).as_py():
        return urls
    return pa.chunked_array([list(map(redact_url, urls.to_pylist()))], pa.string())


def open_file(url: str, storage_options: StorageOptions, block_size: int = 2**22) -> IO[bytes]:
    """Open a file for reading. A remote one is fetched ``block_size`` bytes at a time."""
    if is_local(url):
        return open(url, "rb")
    fs, path = get_filesystem(url, storage_options)
    return fs.open(path, block_size=block_size)


def read_range(
    url: str, offset: int, size: int, storage_options: StorageOptions, exact: bool = True
) -> bytes:
    """Read ``size`` bytes from ``offset``. Unless ``exact``, the file may end sooner."""
    if is_local(url):
        with open(url, "rb", buffering=0) as file:
            file.seek(offset)
            content = file.read(size)
    else:
        fs, path = get_filesystem(url, storage_options)
        # An empty range would fetch the whole file.
        content = fs.cat_file(path, start=offset, end=offset + size) if size else b""
    if exact and len(content) != size:
        raise StorageError(
            f"{url} returned {len(content)} bytes for a range of {size}. If it has changed, run "
            "the same command again. If its server does not support byte ranges, download it."
        )
    return content


def get_stamp(info: Mapping[str, Any]) -> str:
    """The first field of fsspec's ``info`` that changes with a file's content."""
    return next((str(info[key]).strip('"') for key in _STAMP_KEYS if info.get(key)), "")


def _build_table(files: Iterable[FileInfo]) -> pa.Table:
    batches = []
    for batch in batched(files, _BATCH_SIZE, strict=False):
        try:
            batches.append(pa.record_batch(list(zip(*batch, strict=True)), schema=_SCHEMA))
        except UnicodeEncodeError as error:
            raise DfisherError(f"The name {error.object!a} is not UTF-8. Rename it.") from error
    return pa.Table.from_batches(batches, _SCHEMA)


def _scan_directory(
    directory: str, ancestors: tuple[tuple[int, int], ...], visits: Counter[tuple[int, int]]
) -> Iterator[FileInfo]:
    status = os.stat(f"{directory}/")
    identity = (status.st_dev, status.st_ino)
    if identity in ancestors:  # a link back up the tree
        return
    visits[identity] += 1
    if visits[identity] > MAX_LINKS:
        raise DfisherError(
            f"Links reach {os.path.realpath(directory)} by more than {MAX_LINKS} paths, such as "
            f"{directory}. Remove the links that directories have to one another."
        )
    if len(ancestors) > MAX_DEPTH:
        raise DfisherError(
            f"{directory[:200]}... is more than {MAX_DEPTH} directories deep. Remove the nesting."
        )
    with os.scandir(f"{directory}/") as entries:
        for entry in entries:
            if HIDDEN_PATH.match(entry.name):
                continue
            path = f"{directory}/{entry.name}"  # entry.path has a backslash on Windows
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                yield from _scan_directory(path, (*ancestors, identity), visits)
            else:
                yield _stat_local_file(path)


def _find_local_file(path: str) -> FileInfo:
    """macOS decomposes the accents in file names, and other systems do not."""
    file = _stat_local_file(path)
    for form in ("NFC", "NFD") if file.size < 0 and not path.isascii() else ():
        if (other := _stat_local_file(unicodedata.normalize(form, path))).size >= 0:
            return other
    return file


def _stat_local_file(path: str) -> FileInfo:
    try:
        status = os.stat(path)
    except OSError, ValueError:
        # Raises if the storage is at fault, since the directory is then unreachable too.
        with contextlib.suppress(FileNotFoundError, NotADirectoryError, ValueError):
            os.stat(os.path.join(os.path.dirname(path), os.curdir))
        return FileInfo(path)
    if not stat.S_ISREG(status.st_mode):
        return FileInfo(path)
    # chmod does not change mtime, but must still cause a skipped image to be retried.
    locked = not (status.st_mode & stat.S_IROTH or os.access(path, os.R_OK))
    # The inode tells swapped files apart, and ctime changes even if mtime is restored.
    stamp = f"{status.st_mtime_ns}{' locked' * locked}@{status.st_ino:x}.{status.st_ctime_ns:x}"
    return FileInfo(path, status.st_size, stamp)


def _parse_remote_info(url: str, info: Mapping[str, Any] | None) -> FileInfo:
    if info is None or info["type"] != "file":
        return FileInfo(url)
    return FileInfo(url, info["size"] or 0, get_stamp(info))


def _stat_remote_files(urls: list[str], storage_options: StorageOptions) -> dict[str, FileInfo]:
    """List each directory once, instead of sending a request for each file."""
    known: dict[str, FileInfo] = {}
    directories = defaultdict(list)
    for url in urls:
        if is_web(url):
            known[url] = FileInfo(url, 0)
        else:
            directories[posixpath.dirname(url)].append(url)

    @retry_storage_errors
    def stat_directory(directory: str) -> list[FileInfo]:
        fs, path = get_filesystem(directory, storage_options)
        try:
            infos = {posixpath.basename(info["name"]): info for info in fs.ls(path, detail=True)}
        except FileNotFoundError:
            infos = {}
        return [
            _parse_remote_info(url, infos.get(posixpath.basename(url)))
            for url in directories[directory]
        ]

    with ThreadPoolExecutor(REMOTE_REQUESTS) as pool:
        return known | {
            file.url: file for files in pool.map(stat_directory, directories) for file in files
        }


def _has_wildcard(url: str) -> bool:
    """On a web server, '?' starts the query."""
    return bool(_WILDCARD.search(url.partition("?")[0] if is_web(url) else url))


def _expand_braces(pattern: str) -> Iterator[str]:
    braces = _BRACES.search(pattern)
    if not braces:
        yield pattern
        return
    first, last, listed = braces.groups()
    if listed is None:
        choices: Iterable[str] = (f"{n:0{len(first)}}" for n in range(int(first), int(last) + 1))
    else:
        choices = listed.split(",")
    for choice in choices:
        yield from _expand_braces(pattern[: braces.start()] + choice + pattern[braces.end() :])


@retry_storage_errors
def _expand_glob(pattern: str, storage_options: StorageOptions) -> list[str]:
    if not _has_wildcard(pattern):
        return [pattern]
    fs, path = get_filesystem(pattern, storage_options)
    root, stripped_root = get_pattern_root(pattern), get_pattern_root(path)
    return [root + name[len(stripped_root) :] for name in fs.glob(path)]
