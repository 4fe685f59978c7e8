"""JPEG files: the EXIF orientation, and distinguishing harmless defects from lost pixels.

A lenient decoder conceals corruption; a strict one also rejects files whose pixels are complete.
So a file that the strict decoder rejects is decoded again without its known harmless defects.
If that fails too, it is corrupt.
"""

import re
import struct
from collections.abc import Iterator

MAGIC = b"\xff\xd8\xff"

_START, _END = b"\xff\xd8", b"\xff\xd9"
_APP0, _APP1, _ADOBE, _COMMENT, _SCAN = 0xE0, 0xE1, 0xEE, 0xFE, 0xDA
_QUANTISATION_TABLES = 0xDB
_LOWEST_FREQUENCIES = [0, 1, 2, 3, 4, 5, 7, 8, 12]  # the zigzag indices of a block's first 3 × 3
_SEQUENTIAL_FRAMES = (0xC0, 0xC1)
_PROGRESSIVE_FRAME = 0xC2
_ORIENTATION_TAG = 0x0112
_SEGMENT = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]..", re.DOTALL)

# A few stray bytes before the end marker are an encoder's padding. Many are the rest of the
# image, left over because the decoder lost synchronisation.
_MAX_STRAY_BYTES = 16


def read_orientation(content: bytes) -> int:
    """The EXIF orientation, 1 to 8. It is 1, upright, where EXIF is absent or corrupt."""
    for marker, start, end in _iterate_segments(content):
        if marker == _APP1 and content.startswith(b"Exif\0\0", start + 4):
            return _read_tiff_orientation(memoryview(content)[start + 10 : end])
    return 1


def read_quantisation_step(content: bytes) -> float:
    """The mean of the nine lowest luma quantisers of a valid file. It is 0 for other formats."""
    for marker, start, end in _iterate_segments(content) if content.startswith(MAGIC) else ():
        tables = content[start + 4 : end] if marker == _QUANTISATION_TABLES else b""
        while tables:
            is_16_bit, table_id = divmod(tables[0], 16)
            layout = struct.Struct(">x64H" if is_16_bit else ">x64B")
            if table_id == 0 and len(tables) >= layout.size:
                quantisers = layout.unpack_from(tables)
                return sum(quantisers[i] for i in _LOWEST_FREQUENCIES) / len(_LOWEST_FREQUENCIES)
            tables = tables[layout.size :]
    return 0.0


def iterate_repairs(content: bytes) -> Iterator[bytes]:
    """Yield the file without its harmless defects, each time with more trailing bytes removed."""
    header, scans = _split_header(content)
    end = scans.find(_END)
    if end >= 0:
        scans = scans[:end]
    elif _lacks_scans(content):
        return
    yield header + scans + _END
    # All padding is removed. Otherwise a truncated, zero-filled download would decode.
    unpadded = scans.rstrip(scans[-1:])
    for length in dict.fromkeys(
        [len(unpadded) + 1, len(unpadded), *range(len(scans) - 4, 0, -4)[: _MAX_STRAY_BYTES // 4]]
    ):
        yield header + scans[:length] + _END


def _iterate_segments(content: bytes, until: int | None = _SCAN) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment, skipping any bytes between them."""
    end = len(_START)
    while found := _SEGMENT.search(content, end):
        start = found.start()
        end = start + 2 + (content[start + 2] << 8 | content[start + 3])
        yield content[start + 1], start, end
        if content[start + 1] == until:
            return


def _lacks_scans(content: bytes) -> bool:
    """Whether a progressive file stops before every coefficient has its last bit."""
    missing = 0
    for marker, start, end in _iterate_segments(content, until=None):
        if end > len(content) or end - start < 10:
            continue
        if marker == _PROGRESSIVE_FRAME:
            missing = 64 * content[start + 9]
        elif marker == _SCAN and content[end - 1] & 0x0F == 0:
            component_count, first, last = content[start + 4], content[end - 3], content[end - 2]
            missing -= component_count * (last - first + 1)
    return missing > 0


def _split_header(content: bytes) -> tuple[bytes, bytes]:
    """Split a file into a header with only what decoding needs, and all that follows it."""
    kept, sequential, end = [_START], False, len(content)
    for marker, start, end in _iterate_segments(content):
        segment = content[start:end]
        sequential |= marker in _SEQUENTIAL_FRAMES
        if marker == _SCAN and sequential:
            # These three bytes mean nothing in a sequential file, and some phones leave them zero.
            segment = segment[:-3] + b"\x00\x3f\x00"
        if marker == _ADOBE or not _APP0 <= marker <= _COMMENT:
            kept.append(segment)
    return b"".join(kept), content[end:]


def _read_tiff_orientation(tiff: memoryview) -> int:
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entry_count,) = struct.unpack_from(order + "H", tiff, directory)
        entries = tiff[directory + 2 : directory + 2 + 12 * entry_count]
        for tag, value in struct.iter_unpack(order + "H6xH2x", entries):
            if tag == _ORIENTATION_TAG:
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1
