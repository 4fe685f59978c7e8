"""Finding the images that come from another domain than the target's."""

import numpy as np

from dfisher.comparison.recommendations.pool import Pool
from dfisher.learners.ridge import (
    LabelledRows,
    RidgeProblem,
    RidgeSolver,
    sample_test_rows,
)
from dfisher.maths.statistics.splits import hash_keys, stratify_images
from dfisher.sources.labels import POSITIVE, Labels

_PENALTY = 3.0
_TARGET_SAMPLE_SIZE, _POOL_SAMPLE_SIZE = 512, 1024
_MIN_TARGET_IMAGES = 10
_MIN_STANDARD_ERRORS = 2
_WHOLE_SOURCE_FRACTION = 0.8
_TAIL_QUANTILE, _MIN_TAIL_FRACTION = 0.02, 0.25


def find_other_domains(solver: RidgeSolver, pool: Pool, seed: int) -> np.ndarray:
    """Return the mask of the used images, outside the baseline, that are unlike the target's.

    A ridge learns to tell target images from the rest. It never sees the target's class labels.
    """
    table = pool.table
    target = pool.issues.select_eligible(table, "val") | table.select_rows(sample_test_rows(table))
    target_rows = np.flatnonzero(target if target.any() else pool.select_used(*pool.baseline))
    target_rows = target_rows[np.argsort(hash_keys(table.digests[target_rows], seed))]
    target_rows = target_rows[:_TARGET_SAMPLE_SIZE]
    candidates = pool.used & ~table.select_sources(*pool.baseline)
    result = np.zeros(len(table), bool)
    if len(target_rows) < _MIN_TARGET_IMAGES or not candidates.any():
        return result

    # Equal numbers of each class, so that what an image shows does not reveal its side.
    distinct = pool.select_part(pool.select_distinct(candidates))
    _, ranks, _ = stratify_images(
        distinct.labels.states == POSITIVE, table.digests[distinct.rows], seed
    )
    sample = distinct.rows[np.argsort(ranks, kind="stable")[:_POOL_SAMPLE_SIZE]]
    rows, indices = np.r_[target_rows, sample], np.arange(len(target_rows))
    labels = Labels.from_entries(len(rows), ["target"], indices, np.zeros_like(indices))
    training = LabelledRows(rows, labels)

    def find_shifted(mask: np.ndarray) -> dict[str, np.ndarray]:
        """Return, by source, the rows of ``mask`` that are from another domain."""
        scored, scores = np.r_[target_rows, np.flatnonzero(mask)], np.zeros(len(table))
        problem = RidgeProblem((training,), scored, _PENALTY)
        scores[scored] = solver.solve("Comparing domains", [problem])[0][:, 0]
        shifted = {}
        for name in pool.sources:
            own = np.flatnonzero(mask & table.select_sources(name))
            count = count_shifted_images(scores[own], scores[target_rows])
            shifted[name] = own[np.argsort(scores[own], kind="stable")[:count]]
        return shifted

    # A sample settles a source that is all of one domain, so only a mixed one is scored whole.
    probed, mixed = solver.sample_images(candidates, 0), []
    for name, shifted in find_shifted(probed).items():
        own = candidates & table.select_sources(name)
        if len(shifted) == np.count_nonzero(own & probed):
            result |= own
        elif len(shifted) and (own & ~probed).any():
            mixed.append(name)
        else:
            result[shifted] = True
    if mixed:
        by_source = find_shifted(candidates & table.select_sources(*mixed))
        result[np.concatenate([*by_source.values()])] = True
    return result


def count_shifted_images(scores: np.ndarray, target_scores: np.ndarray) -> int:
    """Estimate how many ``scores`` come from a lower distribution than ``target_scores``.

    Half of the images from the target's distribution score above its median, and few others do.
    """
    if not len(scores):
        return 0
    fraction = 1 - 2 * np.mean(scores >= np.median(target_scores))
    standard_error = np.sqrt(1 / len(scores) + 1 / len(target_scores))
    if fraction < _MIN_STANDARD_ERRORS * standard_error:
        return 0
    if fraction > _WHOLE_SOURCE_FRACTION:
        return len(scores)
    # Another mix of classes shifts all scores a little. Another domain puts some far out.
    tail_fraction = np.mean(scores < np.quantile(target_scores, _TAIL_QUANTILE))
    return round(fraction * len(scores)) if tail_fraction >= _MIN_TAIL_FRACTION else 0
