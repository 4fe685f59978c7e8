"""The detectors of images that occur more than once, in one source or in several.

Every member of a group has a row. ``related_image`` is the group's first, and ``score`` its size.
"""

from collections.abc import Sequence
from itertools import combinations, permutations

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from dfisher.audit.issues import IssueTable, IssueType
from dfisher.audit.matching import Matches, find_identical_files, link_copies, match_images
from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import Context
from dfisher.maths.matching.verification import Edit

_MIN_CONTAINED_FRACTION = 0.5


def link_duplicates(context: Context, table: ImageTable, source: str) -> Matches:
    """Return pairs that connect the groups of duplicates within ``source``."""
    return _drop_variants(table, link_copies(context, table, source))


def link_sources(context: Context, table: ImageTable) -> Matches:
    """Return pairs of duplicates between the sources that are trained on."""
    masks = {name: table.select_sources(name) for name in _list_trainable_sources(table)}

    def match_pair(pair: tuple[str, str]) -> Matches:
        smaller, larger = pair  # Only the smaller is indexed.
        return match_images(context, larger, table, masks[larger], masks[smaller], duplicates=True)

    pairs = combinations(sorted(masks, key=lambda name: masks[name].sum()), 2)
    parts = context.map_stages(match_pair, pairs, table.max_corpus_size)
    return _drop_variants(table, Matches.concatenate(parts))


def find_duplicate_groups(table: ImageTable, links: Sequence[Matches]) -> np.ndarray:
    """Return each image's first copy in any corpus, given ``links`` and identical files."""
    rows = np.flatnonzero(table.usable)
    twins = find_identical_files(table, rows, table.usable)
    images, originals, *_ = Matches.concatenate(links)
    return _find_groups(len(table), np.r_[images, rows], np.r_[originals, twins])


def measure_copy_similarities(table: ImageTable, links: Sequence[Matches]) -> np.ndarray:
    """Return each image's highest similarity among ``links``."""
    pairs, similarities = Matches.concatenate(links), np.zeros(len(table), np.float32)
    for rows in pairs.image, pairs.original:
        np.maximum.at(similarities, rows, pairs.similarity)
    return similarities


def detect_duplicates(table: ImageTable, links: Matches) -> IssueTable:
    """List the groups that ``links`` connect."""
    groups = _find_groups(len(table), links.image, links.original)
    sizes = np.bincount(groups)[groups]
    rows = np.lexsort((groups, -sizes))[: np.count_nonzero(sizes > 1)]
    return IssueTable.from_rows(
        table, IssueType.DUPLICATE, rows, score=sizes[rows], related_image=groups[rows]
    )


def detect_shared_images(table: ImageTable) -> IssueTable:
    """List the images whose duplicate group begins in another source that is trained on."""
    rows = np.flatnonzero(table.select_sources(*_list_trainable_sources(table)))
    _, first, group, sizes = np.unique_all(table.duplicate_groups[rows])
    first_copies = rows[first][group]
    shared = table.source_indices[rows] != table.source_indices[first_copies]
    return IssueTable.from_rows(
        table,
        IssueType.SHARED_IMAGE,
        rows[shared],
        score=sizes[group][shared],
        related_image=first_copies[shared],
    )


def describe_containment(table: ImageTable) -> list[str]:
    """Return a sentence for each source of whose images another has copies of most."""
    names = _list_trainable_sources(table)
    groups = {name: table.duplicate_groups[table.select_sources(name)] for name in names}
    return [
        f"{outer} largely contains {inner}: it has copies of {count:,} of its "
        f"{len(groups[inner]):,} images, so they are not independent sources. See duplicates.csv."
        for outer, inner in permutations(names, 2)
        if (count := np.isin(groups[inner], groups[outer]).sum())
        > _MIN_CONTAINED_FRACTION * len(groups[inner])
    ]


def _list_trainable_sources(table: ImageTable) -> list[str]:
    return [name for name, corpus in table.corpora.items() if corpus.role not in ("test", "val")]


def _drop_variants(table: ImageTable, links: Matches) -> Matches:
    """Drop the pairs whose difference may be what their labels record.

    Those are colour variants of a product, and edited copies in different classes, such as an
    arrow and its mirror image.
    """
    is_single_label = np.array([corpus.labels.single_label for corpus in table.corpora.values()])
    first, second = (table.labels.take(rows).states for rows in links[:2])
    is_class = np.diff((first != second).indptr) > 0
    is_class &= is_single_label[table.source_indices[[links.image, links.original]]].all(axis=0)
    return links.take((links.edits == 0) | ~(is_class | (links.edits & Edit.RECOLOURED > 0)))


def _find_groups(row_count: int, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the lowest row that each row is connected to."""
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(row_count, row_count))
    _, component = connected_components(graph, directed=False)
    return np.unique(component, return_index=True)[1][component]
