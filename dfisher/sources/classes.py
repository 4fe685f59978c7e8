"""From the labels that sources use to the classes that a run trains."""

import difflib
import logging
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial

import numpy as np

from dfisher.errors import DfisherError
from dfisher.sources.labels import Labels
from dfisher.sources.tables import parse_fields
from dfisher.storage.filesystems import StorageOptions, read_text

MAX_SINGLETON_CLASSES = 100

# A hyphen is significant at either end (A-, -1) and between digits (1-12 is not 11-2).
_SEPARATOR = re.compile(r"(?<=[^\W_])[\s_\-‐‑‒–]+(?=[^\W_])")
_compose = partial(unicodedata.normalize, "NFC")

_log = logging.getLogger(__name__)


def _normalise_label(label: str) -> str:
    """Remove differences of case, word separators and Unicode form."""
    text = unicodedata.normalize("NFKC", label).casefold().strip()
    return _SEPARATOR.sub(lambda m: "-" * (text[m.start() - 1] + text[m.end()]).isdigit(), text)


def find_near_matches(name: str, known: Iterable[str]) -> list[str]:
    """Up to three of ``known`` that a user may have meant by ``name``, likeliest first."""
    key = _normalise_label(name)
    spelling = {_normalise_label(label): label for label in known}
    similar = difflib.get_close_matches(key, spelling, cutoff=0.7)
    nested = [
        other
        for other in spelling
        if min(len(key), len(other)) >= 3 and (key in other or other in key)
    ]
    return [spelling[other] for other in dict.fromkeys(similar + sorted(nested, key=len))][:3]


def unify_classes(
    labels: Mapping[str, Labels], mapped: Collection[str] = ()
) -> tuple[dict[str, Labels], dict[str, list[str]]]:
    """Merge the labels of different corpora that differ only in case or word separators.

    Spellings stay distinct if one corpus, or the class maps' targets (``mapped``), has two of them.
    Returns each corpus's labels, and for each merged class the spellings that it replaces.
    """
    groups: dict[str, dict[str, str]] = defaultdict(dict)  # key -> composed form -> first spelling
    ambiguous = set()
    for classes in mapped, *(each.classes for each in labels.values()):
        keys = Counter(map(_normalise_label, set(map(_compose, classes))))
        ambiguous |= {key for key, count in keys.items() if count > 1}
        for label in classes:
            groups[_normalise_label(label)].setdefault(_compose(label), label)
    if ambiguous:
        spellings = ", ".join(map(repr, groups[min(ambiguous)].values()))
        _log.warning("Keeping similar labels as distinct classes, such as %s", spellings)

    unified = {}
    merged: dict[str, dict[str, None]] = defaultdict(dict)
    for corpus, corpus_labels in labels.items():
        members = defaultdict(list)
        for column, label in enumerate(corpus_labels.classes):
            group = groups[key := _normalise_label(label)]
            name = group[_compose(label)] if key in ambiguous else next(iter(group.values()))
            members[name].append(column)
            if name != label:
                merged[name][label] = None
        unified[corpus] = _merge_columns(corpus_labels, members)
    return unified, {name: list(others) for name, others in merged.items()}


def shorten_display_names(words: Mapping[str, str], labels: Iterable[str]) -> dict[str, str]:
    """Name each of ``labels`` by the first of its comma-separated ``words``, if that is unique."""
    names = {label: words[label].partition(",")[0] for label in labels if label in words}
    counts = Counter(map(_normalise_label, names.values()))
    return {
        label: name if counts[_normalise_label(name)] == 1 else f"{name} ({label})"
        for label, name in names.items()
    }


def rename_classes(labels: Labels, names: Mapping[str, str]) -> Labels:
    members = defaultdict(list)
    for column, label in enumerate(labels.classes):
        members[names.get(label, label)].append(column)
    return _merge_columns(labels, members)


def map_labels(
    labels: Labels,
    class_map: Mapping[str, Sequence[str]],
    is_a: str | None = None,
    storage_options: StorageOptions = None,
    display_names: Mapping[str, str] | None = None,
) -> Labels:
    """Turn a source's labels into the classes of ``class_map`` (class to labels), literally.

    With ImageNet's ``is_a`` file, a synset stands for its descendants too. Images of unmapped
    labels stay, as negatives. An empty map keeps every label.
    """
    if not class_map:
        return labels
    children = _read_is_a(is_a, storage_options) if is_a else {}
    columns_of = defaultdict(list)
    for column, label in enumerate(labels.classes):
        for name in {label, (display_names or {}).get(label, label)}:
            columns_of[_compose(name)].append(column)

    members: dict[str, set[int]] = defaultdict(set)
    for target, mapped in class_map.items():
        for label in mapped:
            synsets = _find_descendants(_compose(label), children)
            if not (found := {*columns_of.get(name, ()) for name in synsets}):
                raise _build_unknown_label_error(label, target, list(columns_of), is_a)
            members[target] |= found
    unmapped = set(range(len(labels.classes))) - {*columns for columns in members.values()}
    similar = {_normalise_label(labels.classes[column]): column for column in unmapped}
    for target in class_map:
        if found := unmapped.intersection(columns_of.get(_compose(target), ())):
            members[target] |= found
        elif (index := similar.get(_normalise_label(target))) is not None:
            _log.warning("The class map leaves %r out of %r", labels.classes[index], target)
    return _merge_columns(labels, {name: sorted(columns) for name, columns in members.items()})


def check_class_sizes(labels: Labels, source: str) -> None:
    """Reject training labels that identify images, and not classes."""
    singletons = np.flatnonzero(labels.counts == 1)
    if len(singletons) > max(MAX_SINGLETON_CLASSES, 0.9 * len(labels.classes)):
        raise DfisherError(
            f"{len(singletons):,} of the {len(labels.classes):,} classes of {source} have only one "
            f"image, such as {labels.classes[singletons[0]][:60]!r}: the labels look like IDs. "
            "Put the classes in the 'label' column, or select some with a class map."
        )


def _merge_columns(labels: Labels, members: Mapping[str, Sequence[int]]) -> Labels:
    """Make each named class the union of some columns of ``labels``."""
    classes = sorted(members)
    old = np.array([column for name in classes for column in members[name]], np.int64)
    new = np.repeat(np.arange(len(classes)), [len(members[name]) for name in classes])
    entries = labels.states[:, old].tocoo()
    return Labels.from_entries(len(labels), classes, entries.row, new[entries.col], entries.data)


def _read_is_a(url: str, storage_options: StorageOptions) -> dict[str, list[str]]:
    """Map each synset to its children, from lines of ``parent child``."""
    children = defaultdict(list)
    expected = "a parent and a child, such as 'n02084071 n02085374'"
    text = read_text(url, storage_options)
    for parent, child in parse_fields(text, url, r"(\S+) (\S+)", expected):
        children[parent].append(child)
    if not children:
        raise DfisherError(f"The is-a file {url} is empty. Download it again.")
    return children


def _find_descendants(root: str, children: Mapping[str, Sequence[str]]) -> set[str]:
    synsets, pending = {root}, [root]
    while pending:
        new = set(children.get(pending.pop(), ())) - synsets
        synsets |= new
        pending.extend(new)
    return synsets


def _build_unknown_label_error(
    label: str, target: str, known: Sequence[str], is_a: str | None
) -> DfisherError:
    if matches := find_near_matches(label, known):
        advice = f"Did you mean {' or '.join(map(repr, matches))}?"
    else:
        advice = f"Its labels include {', '.join(map(repr, known[:5]))}."
    if not is_a and re.fullmatch(r"n\d{8}", label):
        advice += " To take a synset's descendants, name ImageNet's is-a file."
    return DfisherError(
        f"The class map sends {label!r} to {target!r}, but the source has no such label"
        f"{', nor any descendant of it' if is_a else ''}. {advice}"
    )
