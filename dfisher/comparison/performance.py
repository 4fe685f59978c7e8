"""How good the saved model is."""

from collections.abc import Sequence
from itertools import compress
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from dfisher.comparison.findings import Estimate, Record
from dfisher.comparison.intervals import (
    Measure,
    draw_bootstrap,
    estimate_mean,
    measure_accuracy,
    measure_ap,
)
from dfisher.comparison.scores import LabelledScores
from dfisher.comparison.selection import UNION_PREFIX

type MeasuredOn = Literal["test", "validation", "held-out"]

_TOP_K = 5
# Predictions have collapsed if one class takes this much more than its share of the images.
_COLLAPSE_EXCESS = 0.3
_MIN_COLLAPSE_IMAGES = 20


class ScoredImages(NamedTuple):
    """Labelled images, and the saved model's scores of them."""

    rows: np.ndarray
    """Of the image table."""
    targets: np.ndarray
    scores: np.ndarray


class Confusion(Record):
    label: str
    predicted_label: str
    image_count: int


class ModelSummary(Record):
    """The figures of what plain ``predict`` uses. Means are over the classes that it has."""

    using: str
    mAP: float | None = None
    accuracy: float | None = None
    """Mean per-class accuracy, if the images have one label each."""
    top5_accuracy: float | None = None
    intervals: dict[str, Estimate] = Field(default_factory=dict)
    """Of ``mAP`` and ``accuracy``."""
    measured_on: MeasuredOn
    image_count: int
    at_chance: tuple[str, ...]
    """The sources that it ignores, because their labels are no better than chance."""
    ap: dict[str, float] = Field(default_factory=dict)
    recall: dict[str, float] = Field(default_factory=dict)
    confusion: tuple[Confusion, ...] = ()

    @property
    def sentence(self) -> str:
        *others, last = self.using.removeprefix(UNION_PREFIX).split("+")
        origin = f"{', '.join(others)} and {last}" if others else last
        if others and not self.using.startswith(UNION_PREFIX):
            text = f"The saved model fuses {origin}."
        else:
            text = f"The saved model is trained on {origin}{' together' * bool(others)}."
        names = {"accuracy": "a mean per-class accuracy", "mAP": "an 11-point mAP"}
        if figures := [f"{names[k]} of {self.intervals[k]}" for k in names if k in self.intervals]:
            text += " On" if self.measured_on == "test" else " With no test set, on"
            text += f" {self.image_count:,} {self.measured_on} images it has "
            text += f"{' and '.join(figures)}."
        elif self.measured_on != "test":
            text += " There is no test set to measure it on."
        if self.at_chance:
            text += (
                f" It ignores {', '.join(self.at_chance)}, whose labels are no better than chance."
            )
        return text

    @property
    def collapse_note(self) -> str | None:
        """A warning, if one class attracts far more predictions than it has images."""
        excess = dict.fromkeys((cell.predicted_label for cell in self.confusion), 0)
        for cell in self.confusion:
            excess[cell.predicted_label] += cell.image_count
            excess[cell.label] = excess.get(cell.label, 0) - cell.image_count
        name = max(excess, key=excess.__getitem__, default="")
        if (
            self.image_count < _MIN_COLLAPSE_IMAGES
            or excess.get(name, 0) < _COLLAPSE_EXCESS * self.image_count
        ):
            return None
        count = sum(cell.image_count for cell in self.confusion if cell.predicted_label == name)
        return (
            f"Predictions collapse onto one class: {count:,} of the {self.image_count:,} "
            f"{self.measured_on} images are called {name!r}, and {count - excess[name]:,} have "
            "that label. This is typical of a change of domain. A few labelled target images of "
            "each class, given as --val, correct it."
        )


def measure_model(
    summary: ModelSummary,
    images: LabelledScores,
    classes: Sequence[str],
    seed: int,
    *,
    single_label: bool,
) -> ModelSummary:
    """Add to ``summary`` the figures of its scores in ``images``."""
    scores, targets = images.scores[summary.using], images.targets
    if not len(targets):
        return summary
    bootstrap = draw_bootstrap(targets, seed, images.groups)

    def index_by_class(measure: Measure) -> dict[str, float]:
        return dict(compress(zip(classes, measure.value.tolist(), strict=True), measure.known))

    measures = {"mAP": measure_ap(scores, targets, bootstrap)}
    fields: dict[str, object] = {"ap": index_by_class(measures["mAP"])}
    if single_label:
        measures["accuracy"] = recall = measure_accuracy(scores, targets, bootstrap)
        rows, labels = np.nonzero(targets > 0)
        finite = np.nan_to_num(scores[rows], nan=-np.inf)
        in_top = (finite > finite[np.arange(len(rows)), labels, None]).sum(axis=1) < _TOP_K
        by_class = np.bincount(labels, in_top, len(classes)) / np.maximum(
            np.bincount(labels, None, len(classes)), 1
        )
        pairs, counts = np.unique([labels, finite.argmax(axis=1)], axis=1, return_counts=True)
        fields |= {
            "recall": index_by_class(recall),
            "top5_accuracy": 100 * by_class[recall.known].mean()
            if recall.known.sum() > _TOP_K
            else None,
            "confusion": [
                Confusion(
                    label=classes[label], predicted_label=classes[predicted], image_count=count
                )
                for label, predicted, count in zip(*pairs, counts, strict=True)
            ],
        }
    intervals = {name: mean for name, m in measures.items() if (mean := estimate_mean(m, m.known))}
    fields |= {name: mean.value for name, mean in intervals.items()}
    return ModelSummary.model_validate(dict(summary) | fields | {"intervals": intervals})
