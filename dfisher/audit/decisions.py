"""The user's own choices to keep, drop or relabel images, which override the detectors.

In the issue table, ``detail`` is the decision.
"""

import difflib
import posixpath
import unicodedata
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.audit.issues import KEPT, IssueTable, IssueType
from dfisher.dataset.corpus import Corpus
from dfisher.dataset.image_table import ImageTable, select_classes
from dfisher.errors import DfisherError
from dfisher.sources.columns import normalise_heading, parse_paths
from dfisher.sources.labels import Labels
from dfisher.sources.tables import parse_table
from dfisher.storage.csv_files import unescape_formula
from dfisher.storage.filesystems import StorageOptions, normalise_url, read_bytes

_ACTIONS = ("keep", "drop", "relabel")


class Decision(NamedTuple):
    action: str
    labels: frozenset[str]
    """The new classes of a relabelled image."""


type Decisions = Mapping[tuple[str, int], Decision]
"""By the name of a corpus and a row of its manifest."""


def read_decisions(
    url: str, corpora: Mapping[str, Corpus], storage_options: StorageOptions
) -> Decisions:
    """Read and validate a decisions file. It needs only the listings, so mistakes show early."""
    lines = list(_iterate_lines(url, storage_options))
    directory = posixpath.dirname(url)
    spellings = {
        image: (image, normalise_url(posixpath.join(directory, unescape_formula(image))))
        for image, *_ in lines
    }
    names = {*each for each in spellings.values()}
    locations, queries = _locate_images(names, corpora), pa.array(names, pa.string())
    capped = {*c.capped.filter(pc.is_in(c.capped, queries)).to_pylist() for c in corpora.values()}
    classes = {*corpus.labels.classes for corpus in corpora.values()}
    decisions: dict[tuple[str, int], Decision] = {}
    for image, action, label, source in lines:
        found = locations[image] or locations[spellings[image][1]]
        found = [each for each in found if source in ("", each[0])]
        if not found and capped.isdisjoint(spellings[image]):
            raise DfisherError(
                f"{url} names the image {image!r}, which is not in {source or 'any source'}. "
                "Give its path as the run's CSV files do, or relative to the decisions file."
            )
        labels = frozenset([_find_class(label, classes, url)] if action == "relabel" else [])
        for location in found:
            earlier = decisions.get(location, Decision(action, labels))
            if earlier.action != action:
                raise DfisherError(
                    f"{url} says both {earlier.action} and {action} for {image!r}. Remove one."
                )
            decisions[location] = Decision(action, earlier.labels | labels)
    return decisions


def apply_decisions(
    table: ImageTable, issues: IssueTable, decisions: Decisions
) -> tuple[ImageTable, IssueTable]:
    """Return the audited ``table`` and ``issues`` as the ``decisions`` change them."""
    if not decisions:
        return table, issues
    offsets = np.searchsorted(table.source_indices, range(len(table.corpora)))
    offset_of = dict(zip(table.corpora, offsets.tolist(), strict=True))
    by_row = dict(sorted((offset_of[name] + row, each) for (name, row), each in decisions.items()))
    rows, actions = np.array(list(by_row)), np.array([each.action for each in by_row.values()])
    rows, actions = rows[table.usable[rows]], actions[table.usable[rows]]
    is_overridden = np.isin(issues.image, rows[actions != "drop"])
    issues = replace(issues, action=np.where(is_overridden, KEPT, issues.action))
    decided = IssueTable.from_rows(
        table, IssueType.DECISION, rows, left_out=actions == "drop", detail=actions
    )
    # Every figure is measured on all the usable test images, whatever their issues.
    removed = table.select_rows(rows[actions == "drop"]) & table.select_sources("test")
    table = replace(table, usable=table.usable & ~removed)
    new_labels = {row: each.labels for row, each in by_row.items() if each.labels}
    return _relabel_images(table, new_labels), IssueTable.concatenate(table, [issues, decided])


def remove_reviewed_labels(issues: IssueTable) -> IssueTable:
    """Drop the doubts about labels that the user has decided on."""
    is_doubt = np.isin(issues.issue_type, [IssueType.SUSPECT_LABEL, IssueType.LABEL_CONFLICT])
    return issues.take(~(is_doubt & np.isin(issues.image, issues.select(IssueType.DECISION).image)))


def _iterate_lines(url: str, storage_options: StorageOptions) -> Iterator[tuple[str, ...]]:
    """Yield the image, action, label and source of each row that holds a decision."""
    table = parse_table(read_bytes(url, storage_options), url)
    headings = list(map(normalise_heading, table.column_names))
    if headings.count("decision") != 1 or max(map(headings.count, ("label", "source"))) > 1:
        raise DfisherError(
            f"{url} has the columns {', '.join(table.column_names)}. It needs one each of image "
            "and decision, and to relabel one of label."
        )
    if not len(table):
        return
    table, paths = parse_paths(table, url)
    columns = [paths.to_pylist()] + [
        table[headings.index(name)].cast(pa.string()).fill_null("").to_pylist()
        if name in headings
        else [""] * len(table)
        for name in ("decision", "label", "source")
    ]
    for image, action, label, source in zip(*columns, strict=True):
        if not (action := action.lower()):
            continue
        if action not in _ACTIONS:
            raise DfisherError(
                f"{url} has the decision {action!r} for {image!r}. Use keep, drop or relabel, "
                "or leave the cell empty."
            )
        if action == "relabel" and not label:
            raise DfisherError(f"{url} relabels {image!r} without a class. Fill in its 'label'.")
        yield image, action, label, source


def _locate_images(
    paths: set[str], corpora: Mapping[str, Corpus]
) -> dict[str, list[tuple[str, int]]]:
    # macOS decomposes the accents in file names, and a spreadsheet may compose them.
    spellings, locations = defaultdict(list), defaultdict(list)
    for path in paths:
        spellings[unicodedata.normalize("NFD", path)].append(path)
    sought = pa.array(list(spellings), pa.string())
    for name, corpus in corpora.items():
        # parse_paths has read each backslash as a separator, though a POSIX name may hold one.
        images = pc.replace_substring(corpus.manifest.table["image"], "\\", "/")
        images = pc.utf8_normalize(images, "NFD")
        rows = np.flatnonzero(pc.is_in(images, sought).to_numpy() & corpus.present)
        for image, row in zip(images.take(rows).to_pylist(), rows.tolist(), strict=True):
            for path in spellings[image]:
                locations[path].append((name, row))
    return locations


def _find_class(label: str, classes: set[str], url: str) -> str:
    if label in classes:
        return label
    if (label := unescape_formula(label)) in classes:
        return label
    matches = [name for name in classes if name.strip().casefold() == label.strip().casefold()]
    if len(matches) == 1:
        return matches[0]
    similar = difflib.get_close_matches(label, classes, 1)
    hint = f"Did you mean {similar[0]!r}?" if similar else "Give one class of the run in each row."
    raise DfisherError(f"{url} has the label {label!r}, which no source has. {hint}")


def _relabel_images(table: ImageTable, new_labels: Mapping[int, frozenset[str]]) -> ImageTable:
    """Replace the labels of some rows, and of their copies in the same source."""
    if not new_labels:
        return table
    keys = table.duplicate_groups * len(table.corpora) + table.source_indices
    by_key = {keys[row]: names for row, names in new_labels.items()}
    is_changed, classes = np.isin(keys, list(by_key)), table.labels.classes
    column_of = {name: column for column, name in enumerate(classes)}
    entries = [
        (row, column_of[name])
        for row in np.flatnonzero(is_changed).tolist()
        for name in new_labels.get(row, by_key[keys[row]])
    ]
    unchanged = table.labels.take(np.where(is_changed, -1, np.arange(len(table))))
    changed = Labels.from_entries(len(table), classes, *np.array(entries).T)
    labels, corpora = Labels(classes, unchanged.states + changed.states), {}
    for index, (name, corpus) in enumerate(table.corpora.items()):
        own = labels.take(np.flatnonzero(table.source_indices == index))
        names = sorted({*corpus.labels.classes, *(classes[i] for i in np.flatnonzero(own.counts))})
        corpora[name] = replace(corpus, labels=select_classes(own, names))
    return replace(table, labels=labels, corpora=corpora)
