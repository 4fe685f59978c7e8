"""The findings for a terminal. Names go in as `Text`, so that brackets are never markup."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from dfisher.comparison.findings import Difference, Estimate, Findings, format_signed
from dfisher.comparison.recommendations.records import Recommendations
from dfisher.comparison.sizes import EqualSize
from dfisher.comparison.summary import Summary
from dfisher.report.headline import describe_growth, write_headline

_MAX_CLASSES = 30
_MAX_COLUMNS = 7


def render_summary(summary: Summary) -> RenderableType:
    """Render the headline, the verdict, AP by class where that fits a screen, and the means."""
    tables: list[Table] = []
    notes = summary.notes
    if findings := summary.findings:
        notes = findings.verdict.notes + notes
        if len(findings.classes) <= _MAX_CLASSES:
            tables.append(_build_class_table(findings))
        tables.append(_build_means_table(findings))
        if findings.worth:
            tables.append(_build_gain_table(findings, summary.equal_size))
    if (advice := summary.recommendations) and summary.curation:
        tables.append(_build_recommendation_table(advice))
        notes = (advice.describe_method(), summary.curation.describe(), *notes)
    return Group(
        *(Text(sentence, "bold") for sentence in write_headline(summary)),
        Text(f"{describe_growth(summary)}\n"),
        Text(summary.verdict),
        *tables,
        *(Text(note, "dim") for note in notes),
    )


def _build_class_table(findings: Findings) -> Table:
    shown = [*findings.sources[: _MAX_COLUMNS - 1], findings.verdict.best]
    rows = {name: findings.rows[name] for name in shown}
    table = _create_table("AP", *(row.format_label(findings.sources) for row in rows.values()))
    for name in findings.classes:
        values = [row.ap[name] for row in rows.values()]
        top = max((value for value in values if value is not None), default=None)
        cells = (
            Text("" if ap is None else f"{ap:.1f}", "bold" if ap == top and len(rows) > 1 else "")
            for ap in values
        )
        table.add_row(Text(name), *cells)
    return table


def _build_means_table(findings: Findings) -> Table:
    rows = findings.rows.values()
    columns: dict[str, list[Estimate | None]] = {
        f"mAP, all {len(findings.classes)}": [row.mAP for row in rows],
        "accuracy": [row.accuracy for row in rows],
    }
    if findings.shared_classes != findings.classes:
        columns[f"mAP, {len(findings.shared_classes)} shared"] = [row.mAP_shared for row in rows]
    columns[f"against {findings.verdict.baseline}"] = [row.gain for row in rows]
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}

    table = _create_table("trained on", *columns)
    for (name, row), *cells in zip(findings.rows.items(), *columns.values(), strict=True):
        style = "bold" if name == findings.verdict.best else ""
        label = row.format_label(findings.sources)
        if row.weighting in ("cross-fitted", "equal"):
            label += f" ({row.weighting})"
        table.add_row(Text(label), *(_format_cell(cell, findings) for cell in cells), style=style)
    return table


def _build_gain_table(findings: Findings, equal: EqualSize | None) -> Table:
    at_equal_size = [f"mAP at equal size, {len(equal.positives)} shared"] if equal else []
    table = _create_table("source", "adds to the others", "classes it alone has", *at_equal_size)
    for name, worth in findings.worth.items():
        cells = [_format_cell(worth.gain, findings), Text(str(len(worth.only_source_of)))]
        table.add_row(
            Text(name), *cells, *([_format_cell(equal.mAP[name], findings)] if equal else [])
        )
    return table


def _build_recommendation_table(advice: Recommendations) -> Table:
    reference = "+".join(advice.baseline) or "the others"
    table = _create_table(f"pooled with {reference}", f"{advice.metric} gained", "after cleaning")
    table.add_column("recommendation")
    for name, each in advice.sources.items():
        remarks = each.describe_remarks()
        table.add_row(
            Text(name, "bold" if name in advice.best_set.sources else ""),
            *(_format_difference(gain) for gain in (each.gain, each.cleaned_gain)),
            Text.assemble(each.recommendation, (f" ({remarks})" * bool(remarks), "dim")),
        )
    return table


def _create_table(first: str, *values: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.add_column(first, overflow="fold")
    for heading in values:
        table.add_column(Text(heading), justify="right", overflow="fold")
    return table


def _format_cell(estimate: Estimate | None, findings: Findings) -> Text:
    if estimate is None:
        return Text()
    if not isinstance(estimate, Difference):
        return Text.assemble(f"{estimate.value:.1f}", (_format_margin(estimate), "dim"))
    scope = "" if estimate.classes == len(findings.classes) else f" on {estimate.classes}"
    return _format_difference(estimate).append(scope, "dim")


def _format_difference(gain: Difference) -> Text:
    colour = ("green" if gain.value > 0 else "red") if gain.clear else ""
    return Text.assemble((format_signed(gain.value), colour), (_format_margin(gain), "dim"))


def _format_margin(estimate: Estimate) -> str:
    return f" ±{max(estimate.high - estimate.value, estimate.value - estimate.low):.1f}"
