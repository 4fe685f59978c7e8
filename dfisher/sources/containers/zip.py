"""Zip archives. A record's ``offset`` is that of its local file header.

Workers inflate a member from its own byte range. ``zipfile`` would first parse the central
directory, which takes seconds and hundreds of megabytes for a million members.
"""

import posixpath
import struct
import zipfile
import zlib
from functools import partial
from typing import IO

from dfisher.errors import BadImageError, DfisherError, StorageError
from dfisher.sources.files import HIDDEN_PATH, Location, Member, read_range
from dfisher.storage.filesystems import StorageOptions

SUFFIXES = "zip"

# Signature, compression method, name length and extra field length (APPNOTE.TXT, section 4.3.7).
_LOCAL_HEADER = struct.Struct("<4s4xH16xHH")
_ENCRYPTED_FLAG = 1


def list_members(file: IO[bytes], url: str) -> list[Member]:
    """The files of a zip archive. Each one's stamp is its CRC-32."""
    try:
        archive = zipfile.ZipFile(file, metadata_encoding="utf-8")
    except zipfile.BadZipFile as error:
        raise DfisherError(f"{url} is not a whole zip file ({error}). Copy it again.") from error
    except UnicodeDecodeError as error:
        raise DfisherError(f"The name {error.object!r} in {url} is not UTF-8. Unpack it.") from None
    members = {}
    for info in archive.infolist():
        name = posixpath.normpath(info.filename.replace("\\", "/"))
        if info.filename.endswith(("/", "\\")) or HIDDEN_PATH.search(name):
            continue
        is_supported = info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
        if info.flag_bits & _ENCRYPTED_FLAG or not is_supported:
            raise DfisherError(
                f"{url}#{name} is encrypted, or compressed by a method other than deflate, so it "
                "cannot be read in place. Unpack the archive."
            )
        read = partial(_read_content, archive, info)
        members[name] = Member(name, info.header_offset, info.file_size, read, f"{info.CRC:08x}")
    return list(members.values())


def read_record(location: Location, storage_options: StorageOptions) -> bytes:
    url, offset, size = location.url, location.offset, location.size
    header = read_range(url, offset, _LOCAL_HEADER.size, storage_options)
    signature, method, name_length, extra_length = _LOCAL_HEADER.unpack(header)
    if signature != b"PK\x03\x04":
        raise StorageError(f"{url} has changed since it was listed. Run the same command again.")
    start = offset + len(header) + name_length + extra_length
    if method == zipfile.ZIP_STORED or not size:
        content = read_range(url, start, size, storage_options)
    else:
        # The header may lack the compressed size, but deflate adds at most a bit to each byte.
        deflated = read_range(url, start, size + size // 8 + 64, storage_options, exact=False)
        try:
            content = zlib.decompressobj(-zlib.MAX_WBITS).decompress(deflated, size)
        except zlib.error as error:
            raise BadImageError(f"corrupt zip member ({error})") from error
    if f"{zlib.crc32(content):08x}" != location.stamp:
        raise BadImageError("corrupt zip member (wrong CRC-32)")
    return content


def _read_content(archive: zipfile.ZipFile, info: zipfile.ZipInfo) -> bytes:
    try:
        return archive.read(info)
    except (zipfile.BadZipFile, zlib.error) as error:
        raise DfisherError(f"{info.filename} is corrupt ({error}). Copy its zip again.") from error
