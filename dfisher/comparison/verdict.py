"""The comparison in words. Nothing is called better unless its interval excludes zero."""

from collections.abc import Mapping, Sequence

from dfisher.comparison.findings import PairwiseDifference, Row, format_signed
from dfisher.comparison.fusing import FOLDS
from dfisher.comparison.scores import ValidationScores

_AP_DEFINITION = (
    "AP is VOC07's: the interpolated precision at 11 recalls. On a small test set it is a few "
    "points above scikit-learn's average_precision_score."
)


def write_sentence(
    rows: Mapping[str, Row], pairs: Sequence[PairwiseDifference], baseline: str
) -> str:
    """State which single source is best, and whether fusing sources beats one alone."""
    singles = {name: row for name, row in rows.items() if row.weighting == "single"}
    if len(singles) == 1:
        return _describe_single_source(baseline, rows[baseline])
    fusion = _describe_fusion(rows, baseline, list(singles))
    return f"{_describe_ranking(singles, pairs)}; {fusion}."


def write_notes(
    *,
    sources: int,
    validation: ValidationScores | None,
    standardised: bool,
    resamples: int,
    seeds: int,
) -> tuple[str, ...]:
    """State the origin of the fusion weights, and what the intervals cover."""
    noise = (
        f"and the training's own noise ({seeds} seeds, each with its own vocabulary and splits)"
        if seeds > 1
        else "but not the training's own noise"
    )
    coverage = f"95% intervals cover the choice of test images ({resamples:,} resamples), {noise}."
    if sources == 1:
        return coverage, _AP_DEFINITION

    if validation is None:
        weights = (
            f"With no validation data, weights were cross-fitted within the test set ({FOLDS} "
            "folds). `predict --using` never sees test labels, so it uses equal weights: "
            "give --val to learn its weights."
        )
    else:
        origin = f"held out of {validation.split_of}" if validation.split_of else "given by --val"
        weights = (
            f"Weights were learned per class on {len(validation.targets):,} validation images "
            f"{origin}, scored by models that never saw them."
        )
    return (
        weights,
        f"{coverage} Those of differences are paired and hold all at once, which allows for "
        "picking the best row.",
        "Rows marked (equal) use the paper's equal weights, on "
        f"{'standardised' if standardised else 'raw'} scores. They do not enter the verdict.",
        _AP_DEFINITION,
    )


def _describe_single_source(name: str, row: Row) -> str:
    assert row.mAP is not None
    accuracy = f" and a mean per-class accuracy of {row.accuracy}" if row.accuracy else ""
    classes = _format_class_count(len(row.ap))
    return f"{name} has an 11-point mAP of {row.mAP}{accuracy} over {classes}."


def _describe_ranking(singles: Mapping[str, Row], pairs: Sequence[PairwiseDifference]) -> str:
    if not pairs:
        return "The sources share no class, so they cannot be ranked"
    scope = "" if all(row.mAP for row in singles.values()) else " on shared classes"
    significant = [pair for pair in pairs if pair.lead.clear]
    for name in singles:
        if sum(pair.winner == name for pair in significant) == len(singles) - 1:
            return f"{name} is the best single source{scope}"

    unbeaten = set(singles) - {pair.loser for pair in significant}
    tied_pairs = [pair for pair in pairs if {pair.winner, pair.loser} <= unbeaten]
    if not tied_pairs:
        return "No single source is clearly better than all the others"
    names = [name for name in singles if any(name in (d.winner, d.loser) for d in tied_pairs)]
    listed = f"{', '.join(names[:-1])} and {names[-1]}"
    return f"Singly, there is no clear difference between {listed}{scope}"


def _describe_fusion(rows: Mapping[str, Row], baseline: str, sources: Sequence[str]) -> str:
    fused = [row for row in rows.values() if row.weighting in ("learned", "cross-fitted")]
    row = max(fused, key=lambda row: row.mAP.value if row.mAP else -1)
    gain, alone = row.gain, rows[baseline].mAP
    assert gain is not None
    assert row.mAP is not None
    qualifier = " with cross-fitted weights" if row.weighting == "cross-fitted" else ""
    result = f"{row.format_label(sources)} reaches {row.mAP.value:.1f} mAP"
    value, low, high = map(format_signed, (gain.value, gain.low, gain.high))
    figures = f"({value}, 95% interval {low} to {high})"
    outcome = (
        "makes no clear difference" if not gain.clear else "helps" if gain.value > 0 else "hurts"
    )
    effect = f"fusion{qualifier} {outcome}"
    if alone is None:
        return (
            f"none has all {len(row.ap)} classes, on which {result}; on the "
            f"{_format_class_count(gain.classes)} of {baseline}, {effect} {figures}"
        )
    result = "at best, " * (len(fused) > 1 and outcome != "helps") + result
    return f"{effect}: {result} against {alone.value:.1f} for {baseline} alone {figures}"


def _format_class_count(count: int) -> str:
    return f"{count:,} class{'' if count == 1 else 'es'}"
