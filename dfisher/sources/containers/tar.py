"""Uncompressed tar files. A record's ``offset`` is that of its first byte."""

import posixpath
import tarfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import IO

from dfisher.errors import DfisherError
from dfisher.sources.files import HIDDEN_PATH, MAX_LINKS, Location, Member, read_range
from dfisher.storage.filesystems import StorageOptions

SUFFIXES = r"tar|tgz|tar\.(?:gz|bz2|xz|zst)"
MAX_NESTING = 4

_COMPRESSION_MAGIC = (b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")


def list_members(file: IO[bytes], url: str) -> list[Member]:
    """The regular files of a tar, and of any tars within it."""
    if file.read(6).startswith(_COMPRESSION_MAGIC):
        raise DfisherError(
            f"{url} is compressed, so its images cannot be read in place. Unpack it with "
            "'tar -xf', or decompress it to a plain .tar, with gunzip for a .tgz or .tar.gz."
        )
    visits = Counter[int]()

    def iterate_members(start: int, prefix: str, depth: int) -> Iterator[Member]:
        visits[start] += 1
        if depth > MAX_NESTING or visits[start] > MAX_LINKS:
            raise DfisherError(
                f"{url} exceeds the limits for tars within tars at {prefix}: {MAX_NESTING} levels, "
                f"and {MAX_LINKS} hard links to one tar. Unpack it."
            )
        for name, info in _read_headers(file, start):
            if name.lower().endswith(".tar"):
                yield from iterate_members(info.offset_data, f"{prefix}{name}/", depth + 1)
            else:
                read = partial(_read_content, file, info.offset_data, info.size)
                yield Member(prefix + name, info.offset_data, info.size, read)

    try:
        return list(iterate_members(0, "", 1))
    except tarfile.TarError as error:
        raise DfisherError(f"{url} is not a whole tar file ({error}). Copy it again.") from error


def read_record(location: Location, storage_options: StorageOptions) -> bytes:
    return read_range(location.url, location.offset, location.size, storage_options)


def _read_headers(file: IO[bytes], start: int) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """Yield the regular files of the tar at byte ``start``, with hard links resolved."""
    file.seek(start)
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8", errors="replace") as tar:
        infos = {posixpath.normpath(info.name): info for info in tar}
        # tarfile treats a truncated or corrupt header as the end of the archive.
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError(f"truncated at byte {tar.offset}")
    for name, info in infos.items():
        target = infos.get(posixpath.normpath(info.linkname), info) if info.islnk() else info
        if target.isfile() and not HIDDEN_PATH.search(name):
            yield name, target


def _read_content(file: IO[bytes], offset: int, size: int) -> bytes:
    file.seek(offset)
    return file.read(size)
