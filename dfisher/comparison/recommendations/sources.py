"""Judging each source by what it adds to the baseline, and searching for the best set."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import ndtri

from dfisher.audit.issues import IssueType
from dfisher.audit.leaks import SUSPECT
from dfisher.comparison.findings import Difference
from dfisher.comparison.intervals import MARGINAL_MULTIPLIER
from dfisher.comparison.recommendations.evaluator import Union, UnionEvaluator, unite_parts
from dfisher.comparison.recommendations.pool import RANDOM_LABELS, Pool
from dfisher.comparison.recommendations.records import Action, BestSet, SourceRecommendation
from dfisher.learners.ridge import LabelledRows
from dfisher.maths.statistics.splits import hash_keys

_RELEVANT_GAIN = 1.0  # points; a smaller effect is not worth labelling or collecting images for
_MIN_SEARCH_GAIN = 0.25  # points that a change to the best set must bring
_POWER = 0.8
_MIN_NOISE_RATE = 0.1
_MIN_NEW_FRACTION = 0.25
_MIN_CLEANED_FRACTION = 0.02  # Dropping fewer of a source's images is not worth another fit.


class _Candidate(NamedTuple):
    """The variants of one source."""

    as_is: LabelledRows
    cleaned: LabelledRows
    """The same object as ``as_is``, if cleaning changes too little to matter."""
    half: LabelledRows
    cleaned_count: int
    is_redundant: bool


def judge_sources(
    evaluator: UnionEvaluator, pool: Pool, other_domain: np.ndarray, seed: int
) -> tuple[dict[str, SourceRecommendation], BestSet]:
    """Return a recommendation for each source outside the baseline, best first."""
    baseline = unite_parts(pool.select_part(pool.select_used(*pool.baseline)))
    names = [name for name in pool.sources if name not in pool.baseline]
    candidates = {name: _build_candidate(pool, name, seed) for name in names}

    def list_comparisons(name: str) -> list[tuple[Union, Union]]:
        others = (each.as_is for other, each in candidates.items() if other != name)
        reference = baseline if pool.baseline else unite_parts(*others)
        as_is, cleaned, half = (reference | unite_parts(part) for part in candidates[name][:3])
        return [(as_is, reference), (cleaned, reference), (cleaned, as_is), (cleaned, half)]

    comparisons = {name: list_comparisons(name) for name in names}
    evaluator.measure_unions(u for pairs in comparisons.values() for pair in pairs for u in pair)
    results = {}
    for name, candidate in candidates.items():
        gain, cleaned_gain, cleaning, last_half = evaluator.estimate_gains(comparisons[name])
        reasons = _list_reasons(pool, name, candidate, other_domain)
        action = choose_action(gain, cleaned_gain, cleaning, reasons)
        needed = None
        if action == "no clear effect":
            better = max(gain, cleaned_gain, key=lambda each: each.value)
            needed = estimate_images_needed(better, len(evaluator.images))
        results[name] = SourceRecommendation(
            recommendation=action,
            reasons=reasons,
            gain=gain,
            cleaned_gain=cleaned_gain,
            images=len(candidate.as_is),
            cleaned_images=candidate.cleaned_count,
            labelled_images_needed=needed,
            last_half_gain=last_half if len(candidate.half) else None,
            more_would_help="no" if action == "leave out" else _judge_growth(last_half),
        )
    results = dict(sorted(results.items(), key=lambda item: -item[1].gain.value))
    return results, _search_best_set(evaluator, pool, baseline, candidates, results)


def choose_action(
    gain: Difference, cleaned_gain: Difference, cleaning: Difference, reasons: tuple[str, ...]
) -> Action:
    """Decide from the gains as it is and after cleaning, and the gain from ``cleaning`` itself."""
    if "nothing new" in reasons:
        return "leave out"
    has_leaks = "leaks" in reasons
    if cleaned_gain.low > 0 and (gain.low <= 0 or cleaning.low > 0 or has_leaks):
        return "add after cleaning"
    if gain.low > 0 and not has_leaks:
        return "add"
    return "leave out" if gain.high < 0 or cleaned_gain.high < 0 else "no clear effect"


def estimate_images_needed(gain: Difference, image_count: int) -> int:
    """Return how many more images give an 80% chance of showing the gain, if it is as measured.

    A gain of under a point counts as one point. The result has two significant digits.
    """
    required_error = max(abs(gain.value), _RELEVANT_GAIN) / (MARGINAL_MULTIPLIER + ndtri(_POWER))
    return int(float(f"{max(image_count * ((gain.error / required_error) ** 2 - 1), 0):.2g}"))


def _build_candidate(pool: Pool, name: str, seed: int) -> _Candidate:
    used, table = pool.select_used(name), pool.table
    scope = pool.select_used(*pool.baseline, name) if pool.baseline else pool.used
    as_is, cleaned = pool.select_part(used), used & pool.select_distinct(scope & pool.clean)
    is_changed = (
        cleaned.sum() < (1 - _MIN_CLEANED_FRACTION) * len(as_is)
        or used[pool.select_issues(IssueType.LEAK, name).image].any()
    )
    part = pool.select_part(cleaned) if is_changed else as_is
    half = part.select(hash_keys(table.digests[part.rows], seed, 3) % 2 == 0)
    is_redundant = (used & pool.select_distinct(scope)).sum() <= _MIN_NEW_FRACTION * len(as_is)
    return _Candidate(as_is, part, half, int(cleaned.sum()), bool(is_redundant))


def _list_reasons(
    pool: Pool, name: str, candidate: _Candidate, other_domain: np.ndarray
) -> tuple[str, ...]:
    rows = candidate.as_is.rows
    suspects = pool.select_issues(IssueType.SUSPECT_LABEL, name).image
    noise_rate = np.count_nonzero(pool.used[suspects]) / max(len(rows), 1)
    findings = {
        "wrong labels": noise_rate >= _MIN_NOISE_RATE or RANDOM_LABELS in pool.drop_reasons[rows],
        "another domain": 2 * other_domain[rows].sum() > len(rows),
        "missing classes": len(rows) and not candidate.as_is.labels.counts.all(),
        "nothing new": candidate.is_redundant,
        "leaks": (pool.select_issues(IssueType.LEAK, name).detail != SUSPECT).any(),
    }
    return tuple(reason for reason, is_found in findings.items() if is_found)


def _judge_growth(last_half: Difference) -> Literal["yes", "no", "unclear"]:
    return "yes" if last_half.low > 0 else "no" if last_half.high < _RELEVANT_GAIN else "unclear"


def _search_best_set(
    evaluator: UnionEvaluator,
    pool: Pool,
    baseline: Union,
    candidates: Mapping[str, _Candidate],
    results: Mapping[str, SourceRecommendation],
) -> BestSet:
    """Try each source once: add to the baseline, best first, or remove from all, worst first."""
    parts, values = {}, {}
    for name, result in results.items():
        prefers_cleaned = (
            result.cleaned_gain.value > result.gain.value + _MIN_SEARCH_GAIN
            or result.recommendation == "add after cleaning"
            or "leaks" in result.reasons
        )
        if result.recommendation != "leave out":
            parts[name] = candidates[name].cleaned if prefers_cleaned else candidates[name].as_is
            values[name] = (result.cleaned_gain if prefers_cleaned else result.gain).value
    everything = unite_parts(*(each.as_is for each in candidates.values()))
    if not (parts or pool.baseline):  # Each source harms the others, but one must stay.
        name = next(iter(results))
        parts[name], values[name] = candidates[name].as_is, 0.0
    best = baseline if pool.baseline else unite_parts(*parts.values())
    for name in sorted(parts, key=values.__getitem__, reverse=bool(pool.baseline)):
        changed = best ^ unite_parts(parts[name])
        is_promising = values[name] > 0 if pool.baseline else values[name] < _RELEVANT_GAIN
        is_other_domain = "another domain" in results[name].reasons
        if changed and (is_promising or is_other_domain):
            gain, threshold = evaluator.estimate_gain(changed, best), _MIN_SEARCH_GAIN
            if is_other_domain:  # As on the curated list, it must help by a standard error.
                threshold = max(gain.error, threshold) if pool.baseline else -gain.error
            if gain.value > threshold:
                best = changed
    chosen = [name for name, part in parts.items() if part in best]
    return BestSet(
        sources=(*pool.baseline, *chosen),
        cleaned=tuple(
            name
            for name in chosen
            if parts[name] is not candidates[name].as_is or "leaks" in results[name].reasons
        ),
        gain=evaluator.estimate_gain(best, baseline if pool.baseline else everything),
    )
