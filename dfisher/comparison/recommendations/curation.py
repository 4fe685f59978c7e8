"""Choosing the images to train on, across all the sources."""

from collections.abc import Callable

import numpy as np

from dfisher.comparison.recommendations.evaluator import UnionEvaluator, unite_parts
from dfisher.comparison.recommendations.pool import Pool
from dfisher.learners.ridge import LabelledRows


def curate_images(
    pool: Pool,
    other_domain: np.ndarray,
    build_evaluator: Callable[[LabelledRows], UnionEvaluator | None],
) -> tuple[np.ndarray, UnionEvaluator | None]:
    """Return each image's reason to be dropped, or an empty string, and what measured the harm.

    Clean images like the target's stay unless they clearly harm it. Those from another domain
    stay only if they help the rest, because a network spends its training steps on them.
    """
    reasons, distinct = pool.drop_reasons.copy(), pool.select_distinct(pool.clean)
    reasons[pool.clean & ~distinct] = "redundant copy"
    fixed = distinct & pool.table.select_sources(*pool.baseline)
    baseline = pool.select_part(fixed)
    if not (evaluator := build_evaluator(baseline)):
        return reasons, None

    def split_sources(mask: np.ndarray) -> list[LabelledRows]:
        parts = (pool.select_part(mask & pool.select_used(name)) for name in pool.sources)
        return list(filter(len, parts))

    optional = distinct & ~fixed & ~pool.decided
    near, far = split_sources(optional & ~other_domain), split_sources(optional & other_domain)
    kept = unite_parts(baseline, pool.select_part(distinct & ~fixed & pool.decided), *near)
    gains = evaluator.estimate_gains([(kept, kept - {part}) for part in near])
    for gain, part in sorted(zip(gains, near, strict=True), key=lambda pair: pair[0].value):
        if (
            gain.high < 0
            and len(kept) > 1
            and evaluator.estimate_gain(kept, kept - {part}).high < 0
        ):
            kept, reasons[part.rows] = kept - {part}, "harms the target"
    gains = evaluator.estimate_gains([(kept | {part}, kept) for part in far])
    for _, part in sorted(zip(gains, far, strict=True), key=lambda pair: -pair[0].value):
        gain = evaluator.estimate_gain(kept | {part}, kept)
        if gain.value > gain.error or not kept:
            kept |= {part}
        else:
            reasons[part.rows] = "another domain"
    return reasons, evaluator
