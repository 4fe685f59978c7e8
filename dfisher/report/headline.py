"""What to do, in plain words. The page, the notebook and the terminal all begin with it."""

from collections.abc import Iterable, Mapping, Sequence
from math import log2
from typing import NamedTuple

from dfisher.comparison.findings import Findings
from dfisher.comparison.recommendations.records import Recommendations, SourceRecommendation
from dfisher.comparison.selection import UNION_PREFIX
from dfisher.comparison.sizes import LearningCurve
from dfisher.comparison.summary import Summary

_MAX_NAMES = 4
_MAX_REASONS = 2
_CLEANABLE_REASONS = "wrong labels", "leaks"
_RELEVANT_GAIN = 1.0  # points of mAP, for each doubling of a source
_RANDOM_LABELS = "labels no better than chance"


class IssueCounts(NamedTuple):
    """Totals over the training sources. None means that the check did not run."""

    leaks: int | None
    leaks_trained_on: int
    possible_leaks: int | None
    wrong_labels: int | None
    duplicates: int | None


def count_issues(summary: Summary) -> IssueCounts:
    def sum_fields(*fields: str) -> int | None:
        counts = [getattr(each, field) for each in summary.sources.values() for field in fields]
        return None if set(counts) <= {None} else sum(filter(None, counts))

    wrong_labels = sum_fields("suspect_labels", "conflicts")
    return IssueCounts(
        leaks=sum_fields("copies"),
        leaks_trained_on=sum_fields("copies_trained_on") or 0,
        possible_leaks=sum_fields("suspects"),
        wrong_labels=None if sum_fields("suspect_labels") is None else wrong_labels,
        duplicates=sum_fields("duplicates"),
    )


def write_headline(summary: Summary) -> list[str]:
    """Return up to three sentences: what to train on, the saved model, and the issues."""
    sentences = _describe_sources(summary), _describe_model(summary), _describe_issues(summary)
    return list(filter(None, sentences))


def describe_growth(summary: Summary) -> str:
    """Say whether more images from each source would help."""
    answers = {name: _judge_curve(curve) for name, curve in summary.learning_curves.items()}
    if summary.recommendations:  # These are paired, and measure the pooled model.
        sources = summary.recommendations.sources.items()
        answers |= {name: each.more_would_help for name, each in sources}
    if not answers:
        remedy = "set study.curves=true" if summary.findings else "give --test"
        return f"This run did not measure whether more data would help: {remedy}."
    templates = {
        "yes": "More images from {} would help.",
        "no": "More images from {} would not help.",
        "unclear": "It is unclear whether more images from {} would help.",
    }
    return " ".join(
        template.format(_join_names(names))
        for answer, template in templates.items()
        if (names := [name for name in answers if answers[name] == answer])
    )


def _judge_curve(curve: LearningCurve) -> str:
    """Judge by the last step of the curve, scaled to a doubling of the images."""
    if len(curve.points) < 2:
        return "unclear"
    before, last = curve.points[-2:]
    gain, doublings = last.mAP.value - before.mAP.value, log2(last.images / before.images)
    if gain > max(_RELEVANT_GAIN * doublings, last.mAP.error):
        return "yes"
    return "no" if gain + last.mAP.error < _RELEVANT_GAIN * doublings else "unclear"


def _describe_sources(summary: Summary) -> str:
    if len(summary.sources) == 1:
        return ""
    excluded = {
        name: "too few usable images" for name, s in summary.sources.items() if not s.trained_on
    }
    excluded |= dict.fromkeys(summary.model.at_chance if summary.model else (), _RANDOM_LABELS)
    if summary.recommendations:
        return _describe_recommendations(summary.recommendations, excluded)
    if summary.findings:
        return _describe_fusion(summary.findings, excluded)
    chosen = [name for name in summary.sources if name not in excluded]
    advice = _write_advice(f"Train on {_join_names(chosen)}", {}, excluded)
    return f"{advice}; to compare the sources, give --test or --baseline."


def _describe_recommendations(found: Recommendations, excluded: Mapping[str, str]) -> str:
    best, sources = found.best_set, found.sources
    added = [name for name in best.sources if name not in found.baseline]
    reasons = {name: _explain_exclusion(each) for name, each in sources.items()} | dict(excluded)
    unused = {name: reason for name, reason in reasons.items() if name not in best.sources}
    cleaned = {
        name: ", ".join(each for each in sources[name].reasons if each in _CLEANABLE_REASONS)
        for name in added
        if name in best.cleaned
    }
    if not found.baseline:
        action = f"Train on {_join_names(added)}"
    elif added:
        action = f"Add {_join_names(added)} to {_join_names(found.baseline)}"
    else:
        action = f"Train on {_join_names(found.baseline)} alone"
    # The set's gain is against the baseline, or all sources. Where it is that set, each source's
    # own interval is the only evidence.
    is_reference = not added if found.baseline else not unused and not cleaned
    expected = "leave out" if found.baseline else "add"
    is_clear = (
        all(each.recommendation == expected for each in sources.values())
        if is_reference
        else best.gain.low > 0
    )
    return _write_advice(action, cleaned, unused) + _describe_confidence(is_clear)


def _describe_fusion(findings: Findings, excluded: Mapping[str, str]) -> str:
    verdict = findings.verdict
    chosen = [name for name in findings.rows[verdict.best].sources if name not in excluded]
    unused = {name: "no gain" for name in findings.sources if name not in chosen} | dict(excluded)
    action = f"Train on {_join_names(chosen)}" if chosen else "Find better data"
    return _write_advice(action, {}, unused) + _describe_confidence(not verdict.tied)


def _describe_confidence(is_clear: bool) -> str:
    return f": the evidence is {'clear' if is_clear else 'too weak to be sure'}."


def _write_advice(action: str, cleaned: Mapping[str, str], unused: Mapping[str, str]) -> str:
    clauses = [action]
    if cleaned:
        clauses.append(f"{'' if unused else 'but '}clean {_join_explained_names(cleaned)} first")
    if unused:
        clauses.append(f"and leave out {_join_explained_names(unused)}")
    return ", ".join(clauses)


def _explain_exclusion(source: SourceRecommendation) -> str:
    effect = "it does harm" if source.gain.high < 0 else "no further gain"
    return ", ".join(source.reasons[:_MAX_REASONS]) or effect


def _describe_model(summary: Summary) -> str:
    if not (model := summary.model):  # The results of release 0.1.0 have only the rows.
        return "" if len(summary.sources) > 1 else summary.verdict
    subject, names = "The saved model", model.using.removeprefix(UNION_PREFIX).split("+")
    if len(summary.sources) > 1:
        origin = "every source" if len(names) == len(summary.sources) else _join_names(names)
        subject += f", from {origin},"
    images = _format_count(model.image_count, f"{model.measured_on} image")
    if model.accuracy is not None:
        return f"{subject} is right {model.accuracy:.1f}% of the time on {images}."
    if model.mAP is not None:
        return f"{subject} scores {model.mAP:.1f} out of 100 (mAP) on {images}."
    return f"{subject} could not be measured: there are too few labelled images."


def _describe_issues(summary: Summary) -> str:
    counts, found = count_issues(summary), []
    if counts.leaks is not None:
        text = _format_count(counts.leaks, "leaked test image")
        if counts.leaks_trained_on:
            text += f" ({counts.leaks_trained_on:,} trained on, which inflates the scores)"
        elif counts.leaks and summary.model:
            text += " (left out)"
        found.append(text)
    if counts.possible_leaks:
        found.append(_format_count(counts.possible_leaks, "possible leak"))
    if counts.wrong_labels is not None:
        found.append(_format_count(counts.wrong_labels, "likely wrong label"))
    return f"The training data has {_join_names(found)}." if found else ""


def _format_count(count: int, noun: str) -> str:
    return f"{f'{count:,}' if count else 'no'} {noun}{'s' * (count != 1)}"


def _join_explained_names(reasons: Mapping[str, str]) -> str:
    return _join_names(f"{name} ({why})" if why else name for name, why in reasons.items())


def _join_names(names: Iterable[str]) -> str:
    shown: Sequence[str] = list(names)
    if len(shown) > _MAX_NAMES:
        shown = [*shown[: _MAX_NAMES - 1], f"{len(shown) - _MAX_NAMES + 1} other sources"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))
