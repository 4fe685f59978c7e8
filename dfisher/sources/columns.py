"""The meaning of a table's columns: paths, labels, states and splits."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.errors import DfisherError
from dfisher.sources.labels import IGNORE, NEGATIVE, POSITIVE, encode_sorted, wrap_in_lists
from dfisher.sources.splits import get_keyword, normalise_split

# Normalised headings, in order of preference.
PATH_HEADINGS = (
    *("path", "filepath", "imagepath", "file", "filename", "image", "url"),
    *("imagefilename", "imageurl", "imagename", "imageid", "img", "filepaths", "imageindex"),
)
_LABEL_HEADINGS = ("label", "labels", "class", "category")
_STATE_HEADINGS = ("state", "ignore", "difficult")
_SPLIT_HEADINGS = ("split", "subset", "set", "dataset", "partition", "phase", "usage", "isvalid")

_STATES = {"": POSITIVE, "positive": POSITIVE, "negative": NEGATIVE}
_STATES |= {"ignore": IGNORE, "difficult": IGNORE}
_FLAGS = dict.fromkeys(("", "0", "0.0", "false", "no", "n", "f"), POSITIVE)
_FLAGS |= dict.fromkeys(("1", "1.0", "true", "yes", "y", "t", "x"), IGNORE)
_ZEROS, _ONES = ("0", "0.0", "false"), ("1", "1.0", "true")
_LIST_SEPARATOR = r"\s*[;|,]\s*"
_FLOAT = re.compile(r"-?[0-9]+(\.0+|(\.[0-9]+)?[eE]\+[0-9]+)")
_NUMBERS = re.compile(r"-?[\d.]+( +-?[\d.]+)+")

_log = logging.getLogger(__name__)


class MissingColumnError(DfisherError):
    """A table lacks the path column or the label column."""


def normalise_heading(cell: str) -> str:
    """A column's name without the case, spacing and punctuation that people vary."""
    return re.sub(r"[\W_]+", "", cell).casefold()


def find_annotation_columns(names: Sequence[str], labels_only: bool = False) -> list[str]:
    """Those of ``names`` that ``parse_annotations`` reads."""
    headings = _LABEL_HEADINGS + (() if labels_only else _STATE_HEADINGS + _SPLIT_HEADINGS)
    return [name for name in names if normalise_heading(name) in headings]


def append_columns(table: pa.Table, columns: Mapping[str, pa.Array]) -> pa.Table:
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | dict(columns))


def parse_paths(table: pa.Table, source: str) -> tuple[pa.Table, pa.Array]:
    """Return the rows of ``table`` that name an image, and their paths with forward slashes."""
    heading, cells = next(iter(_find_columns(table, PATH_HEADINGS, source).items()), ("", None))
    if cells is None:
        raise _build_missing_column_error("path", table, source)
    if pa.types.is_struct(cells.type) and "path" in cells.type.names:
        cells = cells.field("path")
    paths = _cast_to_text(cells, heading, source)
    for labels in _find_columns(table, _LABEL_HEADINGS, source).values():
        is_empty = pc.equal(paths, "")
        if count := sum(map(bool, labels.filter(is_empty).to_pylist())):
            _log.warning("Ignoring %d rows of %s that have a label but no path", count, source)
            break
    # Blank rows, comments, a spreadsheet's totals, and the header again in concatenated files.
    headings = "|".join([*map(re.escape, table.column_names), "(Grand )?Total:?", "TOTAL:?"])
    is_noise = pc.match_substring_regex(paths, rf"^(#[^.]*|#\s.*|```\w*|\x{{feff}}?({headings})|)$")
    table, paths = table.filter(pc.invert(is_noise)), paths.filter(pc.invert(is_noise))
    if not len(table):
        raise DfisherError(f"{source} lists no images. Add a row for each below the header.")
    paths = pc.replace_substring(paths, "\\", "/")
    return table, pc.if_else(pc.starts_with(paths, "./"), pc.utf8_slice_codeunits(paths, 2), paths)


def parse_annotations(table: pa.Table, source: str, labelled: bool) -> dict[str, pa.Array]:
    """The ``split`` of each row if the table has one, and ``labels`` and ``state`` if needed."""
    columns = {}
    for heading, cells in _find_columns(table, _SPLIT_HEADINGS, source).items():
        if pa.types.is_nested(cells.type):
            continue
        splits = _cast_to_text(cells, heading, source)
        if heading == "isvalid":  # fastai's convention
            is_valid = pc.is_in(pc.utf8_lower(splits), pa.array(["true", "1"]))
            splits = pc.if_else(is_valid, "valid", "train")
        distinct, indices = encode_sorted(splits)
        names = [normalise_split(name) or None for name in distinct.to_pylist()]
        if heading == "split" or any(name and get_keyword(name) for name in names):
            columns["split"] = pa.array(names, pa.string()).take(indices)
            break
    if labelled:
        columns |= {"labels": _parse_labels(table, source), "state": _parse_states(table, source)}
    return columns


def _find_columns(table: pa.Table, headings: Sequence[str], source: str) -> dict[str, pa.Array]:
    """The cells under each of ``headings`` that the table has, in the order of ``headings``."""
    present = [normalise_heading(name) for name in table.column_names]
    found = [heading for heading in headings if heading in present]
    if found and present.count(found[0]) > 1:
        raise DfisherError(f"{source} has several {found[0]!r} columns. Keep one of them.")
    return {heading: table.column(present.index(heading)).combine_chunks() for heading in found}


def _build_missing_column_error(heading: str, table: pa.Table, source: str) -> DfisherError:
    return MissingColumnError(
        f"{source} has no {heading!r} column, only {', '.join(map(repr, table.column_names[:8]))}. "
        f"Rename the column that holds each image's {heading} to {heading!r}"
        + (", or give each class a column of only 0 and 1." if heading == "label" else ".")
    )


def _cast_to_text(cells: pa.Array, heading: str, source: str) -> pa.Array:
    try:
        return pc.utf8_trim_whitespace(cells.cast(pa.string()).fill_null(""))
    except (pa.ArrowNotImplementedError, pa.ArrowInvalid) as error:
        raise DfisherError(
            f"The {heading!r} column of {source} holds {cells.type}. Make it text."
        ) from error


def _parse_labels(table: pa.Table, source: str) -> pa.Array:
    """A list of class names for each row."""
    candidates = _find_columns(table, _LABEL_HEADINGS, source)
    if not candidates:
        return _parse_indicator_columns(table, source)
    heading, cells = next(iter(candidates.items()))
    _check_label_columns(candidates, source)
    if not pa.types.is_nested(cells.type) or pa.types.is_struct(cells.type):
        cells = _cast_to_text(cells, heading, source)
        distinct = set(cells.unique().to_pylist()) - {""}
        is_bracketed = all(re.fullmatch(r"\[.*\]", cell) for cell in distinct)
        if not is_bracketed:
            _check_label_cells(distinct, heading, source)
        if heading != "labels" and not is_bracketed:
            if all(map(_FLOAT.fullmatch, distinct)) and all(
                float(c).is_integer() for c in distinct
            ):
                # pandas and NumPy write integers as 1.0 and 1.000e+00.
                numbers = pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.float64())
                cells = numbers.cast(pa.string()).fill_null("")
            return wrap_in_lists(cells)
        # Python's and NumPy's lists, but not the apostrophe in "potter's wheel".
        cells = pc.replace_substring_regex(cells, r"""['"] +['"]""", ",")
        cells = pc.replace_substring_regex(cells, r"""^\[?\s*['"]?|['"]?\s*\]?$""", "")
        cells = pc.split_pattern_regex(cells, rf"""['"]?{_LIST_SEPARATOR}['"]?""")
    lengths = pc.list_value_length(cells).fill_null(0).to_numpy()
    names = _cast_to_text(cells.flatten(), heading, source)
    is_binary = set(names.unique().to_pylist()) <= {*_ZEROS, *_ONES}
    if is_binary and len(lengths) and lengths.min() == lengths.max() > 1:
        raise DfisherError(
            f"The {heading!r} column of {source} holds one-hot vectors. Replace each by the names "
            "or the indices of its classes."
        )
    return pa.ListArray.from_arrays(np.append(0, np.cumsum(lengths)), names)


def _parse_indicator_columns(table: pa.Table, source: str) -> pa.Array:
    """The labels of a table that has a column of 0 and 1 for each class, and no others."""
    reserved = ("", *PATH_HEADINGS, *_SPLIT_HEADINGS)
    names, indicators, problems = [], [], []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        if normalise_heading(name) not in reserved:
            if pa.types.is_nested(cells.type) or pa.types.is_binary(cells.type):
                continue
            text = pc.utf8_lower(_cast_to_text(cells, name, source))
            text = pc.replace_substring_regex(text, r"^([01])(\.0*)?(e[+-]?0+)?$", r"\1")
            if len(invalid := text.filter(pc.invert(pc.is_in(text, pa.array(_ZEROS + _ONES))))):
                problems.append(f" The column {name!r} holds {invalid[0].as_py()[:40]!r}.")
                continue
            names.append(name.strip())
            indicators.append(np.asarray(pc.is_in(text, pa.array(_ONES))))
    if problems or len(names) < 2:
        error = _build_missing_column_error("label", table, source)
        raise MissingColumnError(f"{error}{problems[0]}") if names and problems else error
    rows, columns = np.nonzero(np.transpose(indicators))
    offsets = np.searchsorted(rows, np.arange(len(table) + 1))
    return pa.ListArray.from_arrays(offsets, pa.array(names).take(columns))


def _check_label_columns(candidates: Mapping[str, pa.Array], source: str) -> None:
    """Reject a second label column that may be the one that holds the classes."""
    (heading, cells), *others = candidates.items()
    for other, other_cells in others:
        if not (pa.types.is_nested(cells.type) or pa.types.is_nested(other_cells.type)):
            pairs = pa.table({"first": cells, "second": other_cells}).group_by(["first", "second"])
            firsts, seconds = pairs.aggregate([]).to_pydict().values()
            is_flag = {str(value).lower() for value in firsts} <= {"-1", *_FLAGS}
            is_one_to_one = len(firsts) == len(set(firsts)) == len(set(seconds))
            # 'label' is the documented name, and may go with a coarser 'category'.
            if is_one_to_one or not any(seconds) or (other != "labels" and not is_flag):
                continue
        elif other != "labels":
            continue
        raise DfisherError(
            f"{source} has both a {heading!r} and a {other!r} column, and either may hold the "
            "classes. Rename the other one. If it says whether the class applies, make it a "
            "'state' column of 'positive' and 'negative'."
        )


def _check_label_cells(cells: set[str], heading: str, source: str) -> None:
    """Reject cells that could be either one label or several."""
    parts_of = {cell: re.split(_LIST_SEPARATOR, cell) for cell in sorted(cells)}
    cell_counts = Counter(part for parts in parts_of.values() for part in set(parts))
    lists = {cell: parts for cell, parts in parts_of.items() if len(parts) > 1}
    if heading == "labels":
        # ImageNet's names are synonyms joined by commas, which occur in no other combination.
        names = [cell for cell in lists if ", " in cell and not re.search("[;|]", cell)]
        names = [cell for cell in names if all(cell_counts[part] == 1 for part in lists[cell])]
        if names and len(names) >= 0.9 * len(lists):
            raise DfisherError(
                f"{names[0]!r} in {source} may be one class or several. If it is one, rename the "
                "column from 'labels' to 'label'; if not, separate the labels with ';'."
            )
        words = Counter(word for cell in cells for word in cell.split())
        suspects = [
            cell
            for cell in parts_of
            if not lists and " " in cell and all(words[word] > 1 for word in cell.split())
            if any(word in cells for word in cell.split())
        ]
    else:
        suspects = [
            cell
            for cell, parts in lists.items()
            if cells.issuperset(parts)
            or (re.search("[;|]", cell) and any(cell_counts[part] > 1 for part in parts))
        ]
    if suspects := suspects + [cell for cell in parts_of if _NUMBERS.fullmatch(cell)]:
        raise DfisherError(
            f"The label {suspects[0][:60]!r} in {source} looks like several. If it is, call the "
            "column 'labels' and separate them with ';'; if not, take the separator out of it."
        )


def _parse_states(table: pa.Table, source: str) -> pa.Array:
    heading, cells = next(iter(_find_columns(table, _STATE_HEADINGS, source).items()), ("", None))
    if cells is None:
        return pa.array(np.full(len(table), POSITIVE, np.int8))
    meanings = _STATES if heading == "state" else _FLAGS
    words, indices = encode_sorted(pc.utf8_lower(_cast_to_text(cells, heading, source)))
    if unknown := [word for word in words.to_pylist() if word not in meanings]:
        allowed = "positive, negative or ignore" if heading == "state" else "true or false"
        raise DfisherError(
            f"The {heading!r} column of {source} holds {unknown[0]!r}. It may hold {allowed}; "
            "if it means something else, rename it."
        )
    return pa.array(np.array([meanings[word] for word in words.to_pylist()], np.int8)[indices])
