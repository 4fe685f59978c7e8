"""Random choices that depend on the seed and the images, but not on their order."""

import numpy as np
lazy from scipy import sparse

_FRACTION = 0.2
_MAX_HELD_OUT = 5000
_MIN_PER_CLASS = 5


def hash_keys(keys: np.ndarray, *seeds: int) -> np.ndarray:
    """Hash integer ``keys`` into uint64 priorities (the finaliser of SplitMix64)."""
    z = keys.astype(np.uint64) + np.random.SeedSequence(seeds).generate_state(1, np.uint64)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return z ^ z >> 31


def count_held_out(image_count: int) -> float:
    """About how many of ``image_count`` images :func:`select_held_out` marks."""
    return min(_FRACTION * image_count, _MAX_HELD_OUT)


def select_held_out(positives: sparse.csr_array, keys: np.ndarray, seed: int) -> np.ndarray:
    """Mark a fifth of each class, or less in a large set, but never all of a class.

    ``positives`` is (images, classes). Images with equal ``keys`` are duplicates, split as one.
    """
    _, rank, size = stratify_images(positives, keys, seed)
    fraction = min(_FRACTION, _MAX_HELD_OUT / max(len(np.unique(keys)), 1))
    quota = np.maximum(fraction * size, np.minimum(_FRACTION * size, _MIN_PER_CLASS))
    return rank < np.minimum(np.maximum(quota.round(), 1), size - 1)


def stratify_images(
    positives: sparse.csr_array, keys: np.ndarray, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each image's class, random rank in the class, and class size. Duplicates count once."""
    unique, first, group = np.unique(keys, return_index=True, return_inverse=True)
    entries = positives[first].tocoo()
    counts = np.bincount(entries.col, minlength=positives.shape[1])
    # A photo with several labels counts for its rarest; those with none form a class of their own.
    stratum = np.full(len(unique), len(counts))
    rarest_first = np.lexsort((counts[entries.col], entries.row))
    rows, indices = np.unique(entries.row[rarest_first], return_index=True)
    stratum[rows] = entries.col[rarest_first][indices]

    sizes = np.bincount(stratum)
    order = np.lexsort((hash_keys(unique, seed), stratum))
    rank = np.empty(len(unique), int)
    rank[order] = np.arange(len(unique)) - (sizes.cumsum() - sizes)[stratum[order]]
    return stratum[group], rank[group], sizes[stratum[group]]
