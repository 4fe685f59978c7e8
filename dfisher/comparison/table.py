"""Table 4 of the Fisher paper for any sources, with intervals and marginal gains."""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from dfisher.comparison import verdict
from dfisher.comparison.findings import Findings, MarginalGain, Row, Verdict, Weighting
from dfisher.comparison.fusing import (
    FusedScores,
    fit_fusion,
    get_usable_validation,
    iterate_fused_rows,
)
from dfisher.comparison.intervals import (
    Bootstrap,
    Measure,
    compare_pairs,
    compute_joint_multiplier,
    draw_bootstrap,
    estimate_difference,
    estimate_mean,
    measure_accuracy,
    measure_ap,
)
from dfisher.comparison.scores import EvaluationScores, LabelledScores
from dfisher.errors import DfisherError
from dfisher.maths.statistics.fusion import Fusion, normalise_weights
from dfisher.maths.statistics.metrics import (
    compute_average_precision,
    compute_class_accuracy,
)


class Comparison(NamedTuple):
    """The result of `compare`."""

    fusion: Fusion
    """For the model. It is independent of the test labels."""

    findings: Findings | None
    """None without a test set, or if no class has both positives and negatives there."""


class _RowMetrics(NamedTuple):
    sources: tuple[str, ...]
    weighting: Weighting
    weights: np.ndarray
    ap: Measure
    accuracy: Measure | None


def compare(
    evaluation: EvaluationScores, *, repeats: Sequence[EvaluationScores] = (), seed: int = 0
) -> Comparison:
    """Fit the fusion, and compare the sources and their combinations on the test set.

    ``repeats`` holds the scores of the same experiment under other training seeds. They widen
    the intervals; the figures themselves stay those of the model that is saved.
    """
    fusion = fit_fusion(evaluation, seed)
    if (test := evaluation.test) is None:
        return Comparison(fusion, None)
    tested = (test.targets > 0).any(axis=0) & np.any(list(evaluation.covered.values()), axis=0)
    if tested.any() and not (test.targets[:, tested] < 0).any():
        return Comparison(fusion, None)

    bootstrap = draw_bootstrap(test.targets, seed, test.groups)
    measured = {
        row.name: _measure_row(row, test.targets, bootstrap, evaluation.single_label)
        for row in iterate_fused_rows(evaluation, test, fusion, seed)
    }
    for other in repeats:
        _append_repeat(measured, other, seed)
    notes = verdict.write_notes(
        sources=len(evaluation.sources),
        validation=get_usable_validation(evaluation),
        standardised=evaluation.standardise,
        resamples=bootstrap.counts.shape[1] - 1,
        seeds=1 + len(repeats),
    )
    return Comparison(fusion, _build_findings(evaluation, test, measured, notes))


def _measure_row(
    row: FusedScores, targets: np.ndarray, bootstrap: Bootstrap, single_label: bool
) -> _RowMetrics:
    ap, accuracy = measure_ap(row.scores, targets, bootstrap), None
    if single_label:
        accuracy = measure_accuracy(row.scores, targets, bootstrap)
    return _RowMetrics(row.sources, row.weighting, row.weights, ap, accuracy)


def _append_repeat(
    measured: dict[str, _RowMetrics], evaluation: EvaluationScores, seed: int
) -> None:
    """Append another seed's metrics to every row."""
    test = evaluation.test
    assert test is not None
    for row in iterate_fused_rows(evaluation, test, fit_fusion(evaluation, seed), seed):
        *_, ap, accuracy = measured[row.name]
        ap = ap.append_repeat(compute_average_precision(row.scores, test.targets))
        if accuracy:
            accuracy = accuracy.append_repeat(compute_class_accuracy(row.scores, test.targets))
        measured[row.name] = measured[row.name]._replace(ap=ap, accuracy=accuracy)


def _build_findings(
    evaluation: EvaluationScores,
    test: LabelledScores,
    measured: dict[str, _RowMetrics],
    notes: tuple[str, ...],
) -> Findings:
    sources = evaluation.sources
    ap = {name: entry.ap for name, entry in measured.items()}
    known = [ap[source].known for source in sources]
    scored, shared = np.any(known, axis=0), np.all(known, axis=0)
    if not scored.any():
        raise DfisherError(
            "No test image belongs to a class that a source has, so there is nothing to score. "
            "Map the sources' labels to the test set's classes."
        )

    def select_classes(mask: np.ndarray) -> tuple[str, ...]:
        return tuple(compress(evaluation.classes, mask))

    def index_by_class(values: np.ndarray) -> dict[str, float | None]:
        percentages = [None if np.isnan(value) else float(value) for value in values[scored]]
        return dict(zip(select_classes(scored), percentages, strict=True))

    multiplier = compute_joint_multiplier(list(ap.values()))
    duels = compare_pairs({source: ap[source] for source in sources}, multiplier)

    def compute_net_lead(source: str) -> float:
        return sum(d.lead.value * ((d.winner == source) - (d.loser == source)) for d in duels)

    baseline = max(sources, key=lambda source: (ap[source].known.sum(), compute_net_lead(source)))
    gains = {n: estimate_difference(ap[n], ap[baseline], multiplier) for n in ap if n != baseline}
    rows = {
        name: Row(
            sources=entry.sources,
            weighting=entry.weighting,
            mAP=estimate_mean(entry.ap, scored),
            mAP_shared=estimate_mean(entry.ap, shared),
            accuracy=entry.accuracy and estimate_mean(entry.accuracy, scored),
            gain=gains.get(name),
            ap=index_by_class(entry.ap.value),
        )
        for name, entry in measured.items()
    }

    # Rows run from small combinations to large, so a tie goes to the one with fewer sources.
    means = {n: row.mAP.value for n, row in rows.items() if row.mAP and row.weighting != "equal"}
    best = max(means, key=means.__getitem__)
    deficits = {name: estimate_difference(ap[best], ap[name], multiplier) for name in means}
    tied = tuple(name for name, gap in deficits.items() if name != best and gap and not gap.clear)

    whole = measured["+".join(sources)]
    worth = {}
    for source in sources if len(sources) > 1 else ():
        rest = ap["+".join(other for other in sources if other != source)]
        worth[source] = MarginalGain(
            gain=estimate_difference(whole.ap, rest, multiplier),
            only_source_of=select_classes(scored & ~rest.known),
        )

    weights = np.where(known, 100 * normalise_weights(whole.weights), np.nan)
    sentence = verdict.write_sentence(rows, duels, baseline)
    return Findings(
        verdict=Verdict(sentence=sentence, best=best, tied=tied, baseline=baseline, notes=notes),
        test_images=len(test.targets),
        classes=select_classes(scored),
        shared_classes=select_classes(shared),
        uncovered_classes=select_classes((test.targets > 0).any(axis=0) & ~scored),
        rows=rows,
        duels=duels,
        worth=worth,
        weights={source: index_by_class(row) for source, row in zip(sources, weights, strict=True)},
    )
