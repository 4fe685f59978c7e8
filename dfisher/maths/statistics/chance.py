"""Testing whether labels carry any information that a classifier can learn."""

import numpy as np
import scipy

_SIGNIFICANT_Z = 2.6  # One set of random labels in 200 passes.
_TESTABLE_Z = 4.5  # Where perfect scores would reach less, good labels could fail by chance.


def beats_chance(scores: np.ndarray, targets: np.ndarray) -> bool | None:
    """Whether out-of-fold ``scores`` rank the positives of ``targets`` higher than chance would.

    Both are (images, classes). Returns None if the images are too few to tell.
    """
    positives = (targets > 0).astype(np.float32)
    if _compute_rank_z(scores, positives) > _SIGNIFICANT_Z:
        return True
    return False if _compute_rank_z(positives, positives) > _TESTABLE_Z else None


def _compute_rank_z(scores: np.ndarray, positives: np.ndarray) -> float:
    """Standardise the positives' rank sum by its exact variance over permutations of the images."""
    if len(scores) < 2:
        return 0
    ranks, labels = scipy.stats.rankdata(scores, axis=0), positives - positives.mean(axis=0)
    ranks -= ranks.mean(axis=0)
    variance = np.vdot(ranks.T @ ranks, labels.T @ labels) / (len(scores) - 1)
    return float(np.vdot(ranks, labels) / np.sqrt(variance)) if variance > 0 else 0
