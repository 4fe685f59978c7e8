"""The contents of ``results.json``. It holds no paths or times, so equal runs give equal files."""

from typing import Any, Self

from dfisher.comparison.findings import Findings, Record
from dfisher.comparison.performance import ModelSummary
from dfisher.comparison.recommendations.records import CurationSummary, Recommendations
from dfisher.comparison.sizes import EqualSize, LearningCurve


class SourceSummary(Record):
    """One source's image counts, by outcome. None means that the check did not run."""

    listed: int
    skipped: int

    copies: int | None
    """Of test images."""

    suspects: int | None
    """Images that resemble a test image, but are not verified copies."""

    in_validation: int
    """Excluded as copies of ``--val`` images."""

    duplicates: int | None
    """Images that repeat another of the source, placeholders aside."""

    placeholders: int | None

    conflicts: int | None = None
    """Excluded because their copies have other labels."""

    capped: int
    trained_on: int
    borrowed: int
    classes: int

    labels_checked: int
    """How many images have out-of-fold scores, and so could be in ``suspect_labels.csv``."""

    noise_rate: float | None = None
    """The estimated percentage of those whose label is wrong."""

    suspect_labels: int | None = None

    copies_trained_on: int = 0
    """Those of ``copies`` that were not left out."""


class Summary(Record):
    """All the results of a run."""

    sources: dict[str, SourceSummary]
    notes: tuple[str, ...]
    findings: Findings | None
    learning_curves: dict[str, LearningCurve]
    equal_size: EqualSize | None

    leak_statement: str = ""
    """What the verdict says about copies of test images."""

    model: ModelSummary | None = None
    """None in the results of release 0.1.0."""

    recommendations: Recommendations | None = None
    curation: CurationSummary | None = None

    @property
    def verdict(self) -> str:
        """The saved model's figures, the comparison of the sources, and what to train on."""
        sentences = [self.model.sentence] if self.model else []
        if self.findings and (len(self.findings.rows) > 1 or not self.model):
            sentences.append(self.findings.verdict.sentence)
        if advice := self.recommendations:  # A baseline makes this the run's question.
            sentences.insert(0 if advice.baseline else len(sentences), advice.describe_verdict())
        return (
            " ".join([*sentences, self.leak_statement]).strip()
            or f"Trained on {', '.join(self.sources)}, with no test set."
        )

    def to_json(self) -> dict[str, Any]:
        """Return the verdict, mAP and accuracy by row, followed by every field."""
        rows = self.findings.rows if self.findings else {}
        return {
            "verdict": self.verdict,
            "mAP": {name: row.mAP and row.mAP.value for name, row in rows.items()},
            "accuracy": {name: row.accuracy.value for name, row in rows.items() if row.accuracy},
            **self.model_dump(mode="json"),
        }

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        """Invert `to_json`."""
        return cls(**{name: saved[name] for name in cls.model_fields if name in saved})
