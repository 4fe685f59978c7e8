"""CSV files that are safe to open in a spreadsheet."""

import csv
import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterable
from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from dfisher.errors import DfisherError
from dfisher.storage.filesystems import (
    PATH_ERRORS,
    StorageOptions,
    get_filesystem,
    retry_storage_errors,
)

_FORMULA = r"^\s*[=+\-@]\s*\S"
_NUMBER = r"^\s*[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_NEEDS_QUOTES = '[",;\t\r\n]'  # semicolons and tabs also delimit cells, in some locales


@retry_storage_errors
def _copy_to_url(content: IO[bytes], url: str, storage_options: StorageOptions) -> None:
    fs, path = get_filesystem(url, storage_options)
    content.seek(0)
    try:
        with fs.open(path, "wb") as file:
            shutil.copyfileobj(content, file, 2**23)
    except PATH_ERRORS as error:
        raise DfisherError(f"Cannot write {url} ({error}). Name another file.") from error


def write_csv(
    url: str | os.PathLike[str],
    table: pa.Table | Iterable[pa.Table],
    storage_options: StorageOptions = None,
) -> None:
    """Write one table, or several with the same columns, as a UTF-8 CSV file.

    Text that a spreadsheet would run as a formula gets a leading apostrophe. The file is not
    opened until the last table has been serialised.
    """
    with tempfile.SpooledTemporaryFile(max_size=2**27) as content:
        for index, part in enumerate([table] if isinstance(table, pa.Table) else table):
            if index == 0:
                content.write(_serialise_header(part.column_names))
            _write_rows(part, content)
        _copy_to_url(content, os.fspath(url), storage_options)


def serialise_csv(table: pa.Table) -> bytes:
    """Return the bytes that :func:`write_csv` would write."""
    content = io.BytesIO()
    content.write(_serialise_header(table.column_names))
    _write_rows(table, content)
    return content.getvalue()


def unescape_formula(cell: str) -> str:
    """Remove the apostrophe that :func:`write_csv`, or the report, puts before a formula."""
    return re.sub(r"^'(?=\s*[=+\-@])", "", cell)


def _serialise_header(names: list[str]) -> bytes:
    cells = pa.array(names, pa.string())
    line = io.StringIO()
    writer = csv.writer(
        line, lineterminator="\n", quoting=csv.QUOTE_ALL if _needs_quotes(cells) else csv.QUOTE_NONE
    )
    writer.writerow(_escape_formulas(cells).to_pylist())
    return line.getvalue().encode()


def _write_rows(table: pa.Table, file: IO[bytes]) -> None:
    columns, quoted = [], False
    # Given a table that starts with an empty chunk, pyarrow writes a block of NUL bytes.
    for column in table.combine_chunks().columns:
        if column.type in (pa.string(), pa.large_string()) or pa.types.is_dictionary(column.type):
            column = _escape_formulas(column.cast(pa.string()))
            quoted |= _needs_quotes(column)
        columns.append(column)
    options = pyarrow.csv.WriteOptions(
        include_header=False, quoting_style="needed" if quoted else "none"
    )
    pyarrow.csv.write_csv(pa.Table.from_arrays(columns, table.column_names), file, options)


def _needs_quotes(cells: pa.Array) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, _NEEDS_QUOTES)).as_py())


def _escape_formulas(cells: pa.Array) -> pa.Array:
    formula = pc.and_not(
        pc.match_substring_regex(cells, _FORMULA), pc.match_substring_regex(cells, _NUMBER)
    )
    return pc.if_else(formula, pc.utf8_replace_slice(cells, 0, 0, "'"), cells)
