"""Applying ``cap`` to a listing, before any image is read."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from dfisher.maths.statistics.splits import hash_keys
from dfisher.sources.labels import POSITIVE, Labels
from dfisher.sources.listing import Listing
from dfisher.sources.manifest import hash_base_names


def cap_listing(listing: Listing, cap: int, seed: int) -> tuple[Listing, pa.ChunkedArray]:
    """Keep a random ``cap`` images of each class, and also return the names of the others.

    A higher cap keeps a superset.
    """
    kept = cap_per_class(listing.labels, cap, _draw_priorities(listing.images, seed))
    capped = replace(
        listing,
        images=listing.images.filter(kept),
        labels=listing.labels.take(np.flatnonzero(kept)),
        holdout=None if listing.holdout is None else listing.holdout[kept],
    )
    return capped, listing.images["image"].filter(~kept)


def cap_per_class(labels: Labels, cap: int, priority: np.ndarray) -> np.ndarray:
    """Choose each class's ``cap`` positives of lowest ``priority``; return an (images,) mask.

    An image with several classes stays if any of them chooses it, so that a common class cannot
    starve a rare one. Images that are no class's positive all stay.
    """
    entries = labels.states.tocoo()
    positive = entries.data == POSITIVE
    rows, columns = entries.row[positive], entries.col[positive]
    order = np.lexsort((priority[rows], columns))
    rows, columns = rows[order], columns[order]
    rank = np.arange(len(rows)) - np.searchsorted(columns, columns)
    kept = np.ones(len(labels), bool)
    kept[rows] = False
    kept[rows[rank < cap]] = True
    return kept


def _draw_priorities(images: pa.Table, seed: int) -> np.ndarray:
    """Hash each file's size, which renaming and repacking keep, and its name if that is shared.

    Equal sizes alone would select files of one resolution together. Missing files come last.
    """
    sizes = images["size"].to_numpy()
    _, size_index, counts = np.unique(sizes, return_inverse=True, return_counts=True)
    keys = hash_keys(sizes) ^ (hash_base_names(images) * (counts[size_index] > 1))
    return np.where(sizes < 0, np.iinfo(np.uint64).max, hash_keys(keys, seed, 1))
