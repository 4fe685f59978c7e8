"""Table files and DataFrames as Arrow tables. Delimited text is read as spreadsheets save it."""

import csv
import io
import json
import os
import re
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq
lazy import pandas as pd

from dfisher.errors import DfisherError
from dfisher.sources.class_labels import read_parquet_columns
from dfisher.sources.columns import (
    PATH_HEADINGS,
    MissingColumnError,
    find_annotation_columns,
    normalise_heading,
)
from dfisher.sources.files import IMAGE_SUFFIXES
from dfisher.sources.memory import is_pixels, serialise_image
from dfisher.storage.filesystems import decode_text

TABLE_PATTERN = r"(?i)\.(csv|tsv|txt|lst|jsonl|parquet|pq)(\?.*)?$"
MAX_ROW_BYTES = 2**20

_SEPARATORS = ",;\t|"
_FIELD_SEPARATORS = " \t\xa0,;|\"'"
_TRAILING_COMMENT = re.compile(r"""^[\s"']*#.*|\s#(?!\d).*""")
_MAX_TITLE_LINES = 50
_HEADER_REMEDY = (
    "In a header on the first line, call the column that names the images 'path', and the column "
    "of their classes 'label'."
)
_COMMENT = r"#[^.]*$|#\s|```"
_IMAGE_PATH = rf"\w+://[^\s\"]*\?[^\s\"]*?|.*?\.(?:{'|'.join(IMAGE_SUFFIXES)})|\w+://[^\s\"]*?"
_LIST_ROW = rf"(?i)^\"?(?P<path>{_IMAGE_PATH})\"?(?:[\s,;|]+(?P<label>.*?))?[\s,;|]*$"


def parse_table(content: bytes, name: str) -> pa.Table:
    """Parse Parquet, JSON Lines, delimited text or a headerless list, according to ``name``."""
    if re.search(r"(?i)\.(parquet|pq)(\?.*)?$", name):
        return _parse_parquet(content, name)
    if not (text := decode_text(content, name)) or text.isspace():
        raise DfisherError(f"{name} has no header and no rows: it is empty. Write it again.")
    if re.search(r"(?i)\.jsonl(\?.*)?$", name):
        return _parse_json_lines(text, name)
    lines = list(islice(io.StringIO(text[:65_536], newline=""), _MAX_TITLE_LINES))
    is_row = [bool(re.match(_LIST_ROW, line.strip())) for line in lines]
    if header := _find_header(lines, is_row):
        if (number := next((i for i in range(header[0]) if _has_path(lines[i])), None)) is not None:
            raise DfisherError(f"Line {number + 1} of {name} is above the header. Move it below.")
        return _parse_delimited(text, name, *header)
    if any(is_row):
        return _parse_list(text, name)
    first = text.lstrip()[:80].splitlines()[0]
    raise MissingColumnError(
        f"{name} has no header with a 'path' column: it begins {first!r}. {_HEADER_REMEDY}"
    )


def parse_fields(text: str, name: str, pattern: str, expected: str) -> list[tuple[str, ...]]:
    """The groups of ``pattern`` in each line.

    In ``pattern``, a space matches any separators and quotes, and ``\\S`` any other character.
    """
    pattern = pattern.replace(" ", f"[{_FIELD_SEPARATORS}]++")
    rows, parse = [], re.compile(pattern.replace(r"\S", f"[^{_FIELD_SEPARATORS}]")).fullmatch
    for number, line in enumerate(text.splitlines(), 1):
        if fields := _TRAILING_COMMENT.sub("", line).strip().strip(_FIELD_SEPARATORS):
            if not (match := parse(fields)):
                raise DfisherError(
                    f"Line {number} of {name} is {line[:60]!r}; expected {expected}."
                )
            rows.append(match.groups())
    return rows


def convert_frame(frame: pd.DataFrame) -> pa.Table:
    """Convert the columns that have a meaning. A named index counts as a column."""
    if any(frame.index.names) and not set(frame.index.names) & set(frame.columns):
        frame = frame.reset_index()
    names = [str(name) for name in frame.columns]
    columns = []
    for name, (_, cells) in zip(names, frame.items(), strict=True):
        is_image = name.lower().startswith(("img", "image"))
        if not (_is_meaningful(name) or is_image or cells.dtype.kind in "biuf"):
            columns.append(pa.nulls(len(frame)))
            continue
        if cells.dtype == object:
            cells = [_convert_cell(cell, index, is_image) for index, cell in enumerate(cells)]
        try:
            columns.append(pa.array(cells, from_pandas=True))
        except (pa.ArrowInvalid, pa.ArrowTypeError) as error:
            types = ", ".join(sorted({type(cell).__name__ for cell in pd.Series(cells).dropna()}))
            raise DfisherError(
                f"The {name!r} column of the DataFrame holds {types}. Give it one type: text, "
                "numbers, lists of either, or images as bytes, arrays or Pillow images."
            ) from error
    return pa.table(columns, names=names)


def _convert_cell(cell: object, index: int, is_image: bool) -> object:
    if isinstance(cell, os.PathLike):
        return os.fspath(cell)
    return serialise_image(cell, index) if is_image and is_pixels(cell) else cell


def _is_meaningful(column: str) -> bool:
    return normalise_heading(column) in PATH_HEADINGS or bool(find_annotation_columns([column]))


def _has_path(line: str) -> bool:
    """Whether a line has a cell that is an image's path, and not a sentence about one."""
    pattern = rf"(?i)(^|[,;\t|])[ \"]*[^\s#,;|]+\.({'|'.join(IMAGE_SUFFIXES)})[ \"]*([,;\t|]|$)"
    return not re.match(_COMMENT, line) and bool(re.search(pattern, line.strip()))


def _parse_parquet(content: bytes, name: str) -> pa.Table:
    try:
        file = pq.ParquetFile(pa.py_buffer(content))
        names = file.schema_arrow.names
        has_labels = find_annotation_columns(names, labels_only=True)
        return read_parquet_columns(
            file, filter(_is_meaningful, names) if has_labels else names, name
        )
    except (pa.ArrowInvalid, OSError) as error:
        raise DfisherError(f"Cannot read {name} ({error}). Write it again.") from error


def _parse_json_lines(text: str, name: str) -> pa.Table:
    """Arrow's reader would reject any column, used or not, whose type varies between lines."""
    rows = []
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            if line.strip():
                rows.append(dict(json.loads(line).items()))
        except (ValueError, AttributeError, RecursionError) as error:
            raise DfisherError(
                f"Line {number} of {name} is not a JSON object: {line.strip()[:60]!r}. "
                "Write one object on each line."
            ) from error
    columns: dict[str, list] = {}
    for key in dict.fromkeys(key for row in rows for key in row):
        cells = [row.get(key) if _is_meaningful(key) else None for row in rows]
        if any(isinstance(cell, list) for cell in cells):
            lists = (cell if isinstance(cell, list) else [cell] for cell in cells)
            columns[key] = [[_format_value(value, key, name) for value in each] for each in lists]
        else:
            columns[key] = [_format_value(cell, key, name) for cell in cells]
    return pa.table(columns)


def _format_value(value: object, key: str, name: str) -> str:
    if isinstance(value, dict | list):
        raise DfisherError(f"{key!r} in {name} holds {str(value)[:60]}. Make it text or a number.")
    return "" if value is None else value if isinstance(value, str) else json.dumps(value)


def _parse_list(text: str, name: str) -> pa.Table:
    """Parse headerless lines of a path and, optionally, a label."""
    lines = pc.split_pattern_regex(pa.array([text], pa.large_string()), r"\r\n?|\n").flatten()
    lines = pc.utf8_trim_whitespace(lines)
    is_row = pc.invert(pc.match_substring_regex(lines, rf"^({_COMMENT}|[\s,;|]*$)"))
    numbers, lines = np.flatnonzero(is_row) + 1, lines.filter(is_row)
    rows = pc.extract_regex(lines, _LIST_ROW)
    labels = pc.struct_field(rows, "label")
    is_quoted = pc.match_substring_regex(labels, '^"[^"]*"$')
    has_fields = pc.and_not(pc.match_substring_regex(labels, r'[,;|\t"]'), is_quoted)
    if len(invalid := np.flatnonzero(has_fields.fill_null(True))):
        raise DfisherError(
            f"Line {numbers[invalid[0]]} of {name} is {lines[invalid[0]].as_py()[:80]!r}; without "
            f"a header, expected an image's path and one label. {_HEADER_REMEDY}"
        )
    columns = {"path": pc.struct_field(rows, "path"), "label": pc.utf8_trim(labels, '"')}
    return pa.table(columns).select([0, 1] if pc.max(labels).as_py() else [0])


def _find_header(lines: list[str], is_row: list[bool]) -> tuple[int, str, list[str]] | None:
    """Return the number of lines above the header, its separator, and its cells."""
    candidates = [
        (number, separator, cells)
        for number, line in enumerate(lines)
        if not is_row[number]
        for separator in _SEPARATORS
        for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        if any(normalise_heading(cell) in PATH_HEADINGS for cell in cells)
    ]
    # A title may well be one of the headings, but the header has more cells filled in.
    return max(candidates, key=lambda found: min(sum(map(bool, found[2])), 2), default=None)


def _parse_delimited(
    text: str, name: str, title_line_count: int, separator: str, names: list[str]
) -> pa.Table:
    """Parse the rows below the header. Every cell is trimmed text."""
    content = text.encode()
    _check_row_lengths(content, name)
    ends = list(islice(re.finditer(rb"\r\n|\r|\n", content), title_line_count + 1))
    content = content[ends[-1].end() :] if len(ends) > title_line_count else b""
    if not content:
        return pa.table([pa.array([], pa.string())] * len(names), names=names)
    if f'{separator} "' in text:  # Arrow honours a quote only at the very start of a cell
        content = re.sub(rb'("[^"]*")|(?<=[,;\t|]) +(?=")', rb"\1", content)

    ragged: list[str] = []
    keys = [str(index) for index in range(len(names))]

    def keep_ragged(row: pyarrow.csv.InvalidRow) -> str:
        ragged.append(row.text)
        return "skip"

    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(content),
            pyarrow.csv.ReadOptions(column_names=keys, use_threads=False, block_size=2**30),
            pyarrow.csv.ParseOptions(
                delimiter=separator, newlines_in_values=True, invalid_row_handler=keep_ragged
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(keys, pa.string())),
        )
    except pa.ArrowInvalid as error:
        raise DfisherError(f"Cannot read {name} ({error}). Look for an unclosed quote.") from error
    cells = pa.chunked_array([*[*column.chunks for column in table.columns], ragged], pa.string())
    if b'"' in content and pc.any(pc.match_substring_regex(cells, r"[\r\n].")).as_py():
        _check_quotes(content.decode(), separator, title_line_count + 2, name)
    rows = [
        _split_ragged_row(row, len(names), separator, name)
        for row in ragged
        if not re.match(_COMMENT, row.lstrip())
    ]
    if rows:
        table = pa.concat_tables([table, pa.table(list(zip(*rows, strict=True)), names=keys)])
    return pa.table([pc.utf8_trim_whitespace(column) for column in table.columns], names=names)


def _check_row_lengths(content: bytes, name: str) -> None:
    terminator = ord("\n" if b"\n" in content else "\r")
    ends = np.append(np.flatnonzero(np.frombuffer(content, np.uint8) == terminator), len(content))
    lengths = np.diff(ends, prepend=0)
    if lengths.max() > MAX_ROW_BYTES:
        raise DfisherError(
            f"Line {lengths.argmax() + 1} of {name} has {lengths.max():,} bytes, and the limit for "
            f"a row is {MAX_ROW_BYTES:,}. Remove the column with the oversized cell."
        )


def _check_quotes(text: str, separator: str, first_line: int, name: str) -> None:
    """A stray quote makes one cell of all the rows up to the next quote, or to the end."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, strict=True)
    while True:
        start = reader.line_num
        try:
            hidden_lines = [*cell.splitlines()[1:] for cell in next(reader)]
            is_stray = any(map(_is_swallowed_row, hidden_lines))
        except csv.Error:  # Text follows the closing quote, or there is none.
            is_stray = reader.line_num > start + 1
        except StopIteration:
            return
        if is_stray:
            raise DfisherError(
                f"Line {first_line + start} of {name} has an unclosed quote, which hides the rows "
                f"up to line {first_line + reader.line_num - 1}. Close or remove it."
            )


def _is_swallowed_row(line: str) -> bool:
    return _has_path(line) or bool(re.search(r"(^|[,;\t|])[^\s,;|]*\w/+\w[^\s,;|]*[,;\t|]\S", line))


def _split_ragged_row(row: str, width: int, separator: str, name: str) -> list[str]:
    """Give a row the header's width, by adding or dropping empty cells at its end."""
    try:
        cells = next(csv.reader([row], delimiter=separator))
    except csv.Error as error:
        raise DfisherError(f"Cannot read the row {row[:120]!r} of {name} ({error}).") from error
    if any(cell.strip() for cell in cells[width:]):
        raise DfisherError(
            f"The row {row[:120]!r} of {name} has {len(cells)} cells, and the header has {width}. "
            f"Put quotes round any cell that holds {separator!r}, and give an image with several "
            "labels one row for each."
        )
    return (cells + [""] * width)[:width]
