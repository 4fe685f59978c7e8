"""The training sets that a run compares: sources, unions, lent negatives and subsets."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from dfisher.audit.issues import LEFT_OUT, IssueTable
from dfisher.config.settings import Settings
from dfisher.dataset.image_table import ImageTable, select_classes
from dfisher.dataset.training_set import TrainingSet
from dfisher.errors import DfisherError
from dfisher.maths.statistics.splits import hash_keys
from dfisher.sources.labels import IGNORE, POSITIVE, Labels

_CURVE_FRACTIONS = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
_MIN_CURVE_IMAGES = 8


def build_source_sets(
    settings: Settings, table: ImageTable, issues: IssueTable
) -> dict[str, TrainingSet]:
    """Return each training source's set, with any negatives lent to it.

    A source that the audit leaves with nothing to learn from is omitted, unless all are.
    """
    sets = {name: build_training_set(settings, table, issues, [name]) for name in settings.train}
    sets = {name: each for name, each in sets.items() if not _is_exhausted(each, issues)} or sets
    for training_set in sets.values():
        _validate_labels(training_set)
    return sets


def build_training_set(
    settings: Settings, table: ImageTable, issues: IssueTable, sources: Sequence[str]
) -> TrainingSet:
    """Return the union of ``sources``, with any negatives lent to it."""
    training_set = select_sources(settings, table, issues, sources)
    if lender := settings.lender:
        pool = select_sources(settings, table, issues, [lender])
        barred = table.select_sources(*sources)
        if host := find_validation_source(settings, table, settings.train):
            # The borrower will be weighed on these images.
            barred |= select_sources(settings, table, issues, [host]).held_out
        pool = pool.restrict_images(~np.isin(table.digests, table.digests[barred]))
        training_set = _lend_negatives(training_set, pool, settings.seed)
    return training_set


def select_sources(
    settings: Settings, table: ImageTable, issues: IssueTable, sources: Sequence[str]
) -> TrainingSet:
    """Return the union of ``sources``, without the images that are left out."""
    members, used = table.select_sources(*sources), issues.select_eligible(table, *sources)
    keys = np.full(len(table), np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(keys, table.duplicate_groups[members], table.digests[members])
    keys = keys[table.duplicate_groups]
    labels = _mask_labels(table.labels, used).merge_groups(table.duplicate_groups)
    labels = _mask_labels(labels, used)
    labels = select_classes(labels, list(compress(labels.classes, labels.counts)))
    for name in sources if len(sources) > 1 else ():
        labels = _ignore_unannotated(table, labels, used, name)

    held_out = used & table.holdout & ~np.isin(keys, keys[used & ~table.holdout])
    result = TrainingSet(
        "+".join(sources), table, labels, used, held_out, np.zeros_like(used), keys
    )
    has_own_split = len(sources) == 1 and held_out.any() and (used & ~held_out).any()
    return result if has_own_split or not used.any() else result.draw_held_out(settings.seed)


def find_validation_source(
    settings: Settings, table: ImageTable, sources: Iterable[str]
) -> str | None:
    """Without ``val``, return the largest of ``sources`` from the test set's collection."""
    corpora = table.corpora
    if settings.val or not settings.test or not (collection := corpora["test"].collection):
        return None
    related = [name for name in sources if corpora[name].collection == collection]
    return max(related, key=lambda name: corpora[name].present.sum(), default=None)


def draw_nested_subsets(training_set: TrainingSet, seed: int) -> dict[int, TrainingSet]:
    """Return growing fractions of every class, by image count. Borrowed negatives all stay."""
    rows, _, rank, class_size = training_set.stratify_own_images(seed)
    subsets = {}
    for fraction in _CURVE_FRACTIONS:
        dropped = rows[rank >= fraction * class_size]
        if _MIN_CURVE_IMAGES <= (size := len(rows) - len(dropped)) < len(rows):
            subsets[size] = training_set.restrict_images(~training_set.table.select_rows(dropped))
    return subsets


def equalise_sizes(
    sets: Mapping[str, TrainingSet], classes: tuple[str, ...], seed: int
) -> dict[str, TrainingSet]:
    """Give each set as many images of each of ``classes``, and of none, as the smallest has."""
    queues = {name: _list_by_class(each, classes, seed) for name, each in sets.items()}
    quotas = np.min([[len(queue) for queue in each] for each in queues.values()], axis=0)
    if np.count_nonzero(quotas) < 2:  # One class alone has no negatives.
        return {}
    return {
        name: _assign_classes(
            sets[name], classes, [q[:n] for q, n in zip(own, quotas, strict=True)]
        )
        for name, own in queues.items()
    }


def _mask_labels(labels: Labels, mask: np.ndarray) -> Labels:
    return labels.take(np.where(mask, np.arange(len(mask)), -1))


def _lend_negatives(training_set: TrainingSet, pool: TrainingSet, seed: int) -> TrainingSet:
    """Add the pool's images, as negatives for each class that they are not known to show."""
    if not (lent := pool.used).any():
        return training_set
    shown = select_classes(_mask_labels(pool.labels, lent), training_set.classes).states
    return replace(
        training_set,
        labels=Labels(training_set.classes, training_set.labels.states + IGNORE * abs(shown)),
        used=training_set.used | lent,
        # The pool's own held-out images may have been reserved, so the lent ones are split again.
        held_out=training_set.held_out | pool.draw_held_out(seed).held_out,
        borrowed=lent,
        split_keys=np.where(lent, pool.split_keys, training_set.split_keys),
    )


def _is_exhausted(training_set: TrainingSet, issues: IssueTable) -> bool:
    """Whether the audit left the source with no class, or with one of several and no negatives."""
    name, class_count = training_set.name, len(training_set.classes)
    if not len(issues.select(source=name, action=LEFT_OUT)):
        return False
    has_negatives = training_set.labels.states.nnz < len(training_set.rows)
    listed_count = len(training_set.table.corpora[name].labels.classes)
    return not class_count or (class_count == 1 < listed_count and not has_negatives)


def _validate_labels(training_set: TrainingSet) -> None:
    if not training_set.classes:
        raise DfisherError(
            f"{training_set.name} has no labelled images left to train on. Check its class map, "
            "and that it is not the same as the validation or test set. To train on test images "
            "all the same, add --set audit.leaks=list."
        )
    validate_negatives(training_set.name, training_set.labels.take(training_set.rows))


def validate_negatives(name: str, labels: Labels) -> None:
    """Raise if every row of ``labels`` is positive or ignored for some class."""
    entry_counts = np.bincount(labels.states.indices, minlength=len(labels.classes))
    for label in compress(labels.classes, entry_counts == len(labels)):
        raise DfisherError(
            f"{name} has no negatives for {label!r}: all its images have that label. Borrow some "
            "with --set negatives=NAME, naming another training source, or with "
            "--set negatives=./PATH."
        )


def _ignore_unannotated(table: ImageTable, labels: Labels, used: np.ndarray, name: str) -> Labels:
    """A multi-label source says nothing of the classes that it lacks, so they are ignored."""
    own = table.corpora[name].labels
    columns = np.flatnonzero(~np.isin(labels.classes, own.classes) & (not own.single_label))
    rows, entries = np.flatnonzero(used & table.select_sources(name)), labels.states.tocoo()
    return Labels.from_entries(
        len(labels),
        labels.classes,
        np.append(entries.row, rows.repeat(len(columns))),
        np.append(entries.col, np.tile(columns, len(rows))),
        np.append(entries.data, np.full(len(rows) * len(columns), IGNORE)),
    )


def _list_by_class(
    training_set: TrainingSet, classes: Sequence[str], seed: int
) -> list[np.ndarray]:
    """Return, shuffled, the set's own rows of each class, and lastly those of none."""
    rows = training_set.own_rows
    rows = rows[np.argsort(hash_keys(training_set.split_keys[rows], seed, 2), kind="stable")]
    states = select_classes(training_set.labels.take(rows), classes).states.tocsc()
    positives = (states == POSITIVE).sorted_indices()
    by_class = np.split(rows[positives.indices], positives.indptr[1:-1])
    return [*by_class, np.delete(rows, states.indices)]


def _assign_classes(
    training_set: TrainingSet, classes: tuple[str, ...], chosen: list[np.ndarray]
) -> TrainingSet:
    """Use the rows ``chosen`` for each class. Any other class that one shows is ignored."""
    shown = select_classes(training_set.labels, classes).states.tocoo()
    counts = [len(rows) for rows in chosen[:-1]]
    labels = Labels.from_entries(
        len(training_set.table),
        classes,
        np.concatenate([shown.row, *chosen[:-1]]),
        np.concatenate([shown.col, np.repeat(np.arange(len(classes)), counts)]),
        np.repeat([IGNORE, POSITIVE], [shown.nnz, sum(counts)]),
    )
    used = training_set.table.select_rows(np.concatenate(chosen))
    return replace(training_set.restrict_images(used), labels=labels)
