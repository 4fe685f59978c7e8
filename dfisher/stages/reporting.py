"""The last stage: ``results.json``, the CSV files and ``report.html``.

All are cheap to derive from stored artifacts, so they are derived every time, and published only if
they differ. A finished run is then left untouched, and a deleted file is restored.
"""

import re
from collections import Counter
from dataclasses import replace
from operator import itemgetter

from dfisher.audit.decisions import remove_reviewed_labels
from dfisher.audit.duplicates import describe_containment
from dfisher.audit.issues import IssueTable, IssueType
from dfisher.audit.leaks import SUSPECT, describe_leaks
from dfisher.comparison import EvaluationScores, Findings
from dfisher.comparison.outputs import TrainingOutputs
from dfisher.comparison.summary import SourceSummary, Summary
from dfisher.execution.context import Context
from dfisher.features.networks import Network
from dfisher.features.reading import Channels
from dfisher.report import render_page
from dfisher.report.class_exhibits import choose_class_exhibits
from dfisher.report.contents import Exhibits, Provenance
from dfisher.report.issue_exhibits import choose_issue_exhibits, list_decisions
from dfisher.report.issue_files import build_issue_files
from dfisher.report.overlays import add_heat_maps, add_windows
from dfisher.report.predictions import tabulate_confusion
from dfisher.report.recommendation_files import (
    CURATION_FILE,
    serialise_curation,
    tabulate_recommendations,
)
from dfisher.report.thumbnails import make_thumbnails
from dfisher.stages.recommendation import Advice
from dfisher.stages.selection import Selection
from dfisher.stages.studies import Studies
from dfisher.storage.csv_files import serialise_csv
from dfisher.storage.publishing import RESULTS
from dfisher.storage.records import get_version_header
from dfisher.storage.store import serialise_json


def build_result_files(
    outputs: TrainingOutputs,
    channels: Channels,
    scores: EvaluationScores,
    findings: Findings | None,
    selection: Selection,
    studies: Studies,
    advice: Advice,
    notes: list[str],
) -> tuple[Summary, dict[str, bytes]]:
    """Return the summary, and the content of each file that a person or a script reads."""
    context, table, performance = outputs.context, outputs.table, selection.summary
    issues = IssueTable.concatenate(table, [outputs.issues, *studies.label_issues])
    outputs = replace(outputs, issues=(issues := remove_reviewed_labels(issues)))
    summary = Summary(
        sources={
            name: _summarise_source(outputs, name, studies) for name in context.settings.train
        },
        model=performance,
        recommendations=advice.recommendations,
        curation=advice.curation,
        notes=(*filter(None, [performance.collapse_note]), *notes, *_list_notes(outputs, studies)),
        findings=findings,
        learning_curves=studies.learning_curves,
        equal_size=studies.equal_size,
        leak_statement=describe_leaks(table, issues, findings.margin) if findings else "",
    )
    files = {f"{k}.csv": serialise_csv(v) for k, v in build_issue_files(table, issues).items()}
    files["confusion.csv"] = serialise_csv(tabulate_confusion(performance))
    files["recommendations.csv"] = serialise_csv(tabulate_recommendations(advice.recommendations))
    files[CURATION_FILE] = serialise_curation(advice.pool, advice.rows, advice.drop_reasons)
    files[RESULTS] = serialise_json({**summary.to_json(), **get_version_header()})
    exhibits = _choose_exhibits(outputs, channels, scores, selection)
    thumbnails = make_thumbnails(context, table, {each.image for each in exhibits.iterate_photos()})
    page = render_page(summary, exhibits, thumbnails, _build_provenance(context))
    return summary, files | {"report.html": page.encode()}


def _choose_exhibits(
    outputs: TrainingOutputs, channels: Channels, scores: EvaluationScores, selection: Selection
) -> Exhibits:
    table, fusion = outputs.table, selection.model.fusion
    classes = choose_class_exhibits(table, scores, *selection)
    if not outputs.context.settings.histogram_channels:
        classes = add_heat_maps(outputs, channels, fusion, classes)
    elif scores.test:
        classes = add_windows(outputs, fusion.sources, classes)
    return Exhibits(
        classes,
        choose_issue_exhibits(table, outputs.issues),
        table.labels.classes,
        [name for name, corpus in table.corpora.items() if not corpus.labels.single_label],
        list_decisions(table, outputs.issues),
    )


def _build_provenance(context: Context) -> Provenance:
    timings: Counter[str] = Counter()
    for record in sorted(context.records.values(), key=itemgetter("stage", "folder")):
        timings[re.sub(r"^Scoring .*", "Scoring", record["stage"])] += record["seconds"]
    settings = context.settings.model_dump(mode="json")
    return Provenance(get_version_header()["dfisher"], settings, dict(timings.most_common()))


def _summarise_source(outputs: TrainingOutputs, name: str, studies: Studies) -> SourceSummary:
    settings, issues = outputs.context.settings, outputs.issues.select(source=name)
    leaks, duplicates = issues.select(IssueType.LEAK), issues.select(IssueType.DUPLICATE)
    placeholders = issues.select(IssueType.PLACEHOLDER)
    repeats = {*duplicates.image} - {*duplicates.related_image, *placeholders.image}
    copy_count = len(leaks) - len(leaks.select(detail=SUSPECT))
    has_leak_audit = settings.test and settings.audit.leaks != "off"
    is_trained_on = issues.select_eligible(outputs.table, name)
    suspect_count = len(issues.select(IssueType.SUSPECT_LABEL))
    checked_count = studies.checked_label_counts.get(name)
    return SourceSummary(
        listed=outputs.table.corpora[name].listed_count,
        capped=len(outputs.table.corpora[name].capped),
        skipped=len(issues.select(IssueType.SKIPPED)),
        copies=copy_count if has_leak_audit else None,
        suspects=len(leaks) - copy_count if has_leak_audit else None,
        in_validation=len(issues.select(IssueType.VALIDATION_COPY)),
        duplicates=len(repeats) if settings.audit.duplicates else None,
        placeholders=len(placeholders) if settings.audit.duplicates else None,
        conflicts=len(issues.select(IssueType.LABEL_CONFLICT))
        if settings.audit.duplicates
        else None,
        noise_rate=100 * suspect_count / checked_count if checked_count else None,
        suspect_labels=suspect_count if checked_count else None,
        copies_trained_on=is_trained_on[leaks.image[leaks.detail != SUSPECT]].sum(),
        **_count_training_images(outputs, name, studies),
    )


def _count_training_images(outputs: TrainingOutputs, name: str, studies: Studies) -> dict[str, int]:
    if name not in outputs.trained:
        return dict.fromkeys(("trained_on", "borrowed", "classes", "labels_checked"), 0)
    training_set = outputs.trained[name].examples
    return {
        "trained_on": len(training_set.own_rows),
        "borrowed": training_set.borrowed.sum(),
        "classes": len(training_set.classes),
        "labels_checked": studies.checked_label_counts[name],
    }


def _list_notes(outputs: TrainingOutputs, studies: Studies) -> list[str]:
    notes = [
        f"{count:,} of the {corpus.present.sum():,} {name} images were skipped, and count in "
        "no figure: see skipped.csv."
        for name, corpus in outputs.table.corpora.items()
        if corpus.role != "train"
        and (count := len(outputs.issues.select(IssueType.SKIPPED, source=name)))
    ]
    notes += [
        f"{name} is not compared: the audit left it with too few images to train on."
        for name in outputs.context.settings.train
        if name not in outputs.trained
    ]
    notes += describe_containment(outputs.table)
    used = [channel.build_descriptor() for channel in outputs.context.settings.channels.values()]
    if networks := sorted({each.network for each in used if isinstance(each, Network)}):
        notes.append(
            f"The descriptors come from {' and '.join(networks)}, pretrained on other images. "
            "Pretraining on one of these sources biases the comparison with that source: every "
            "row has already learned from it, so what it adds looks smaller, while its own "
            "held-out images look easier. Pretraining on the test images flatters every row. "
            "Most public networks have seen ImageNet."
        )
    if studies.omitted:
        notes.append(
            "Not run, because only small runs of linear classifiers run them by default: "
            f"{', '.join(studies.omitted)}. Set any to true and run again."
        )
    return notes
