"""The results of a comparison, as models that round-trip through JSON. Values are percentages."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, ConfigDict

Weighting = Literal["single", "learned", "cross-fitted", "equal"]


class Record(BaseModel):
    """A frozen model that rejects unknown fields and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Estimate(Record):
    """A value with its 95% interval and standard error."""

    value: float
    low: float
    high: float
    error: float

    def __str__(self) -> str:
        return f"{self.value:.1f} ({self.low:.1f} to {self.high:.1f})"


class Difference(Estimate):
    """One row's mAP minus another's. The intervals of all differences are simultaneous."""

    classes: int
    """How many classes both rows have: both means are over those."""

    @property
    def clear(self) -> bool:
        """Whether the interval excludes zero."""
        return self.low > 0 or self.high < 0

    def __str__(self) -> str:
        return "{} ({} to {})".format(*map(format_signed, (self.value, self.low, self.high)))


class Row(Record):
    """One line of Table 4: a source, or a combination under one weighting."""

    sources: tuple[str, ...]
    weighting: Weighting

    mAP: Estimate | None
    """Over `Findings.classes`; None if the row lacks any of them."""

    mAP_shared: Estimate | None
    """Over `Findings.shared_classes`, which every row has."""

    accuracy: Estimate | None
    """Mean per-class accuracy over `Findings.classes`, for a single-label test set."""

    gain: Difference | None
    """Over `Verdict.baseline`."""

    ap: dict[str, float | None]

    def format_label(self, all_sources: Sequence[str]) -> str:
        """Return a short label for the combination, however many sources it has."""
        if len(self.sources) <= 4:
            return "+".join(self.sources)
        absent = [name for name in all_sources if name not in self.sources]
        return f"all but {', '.join(absent)}" if absent else f"all {len(self.sources)} together"


class PairwiseDifference(Record):
    """Two sources, each alone, on the classes that both have. The winner is named first."""

    winner: str
    loser: str
    lead: Difference


class MarginalGain(Record):
    """A source's marginal gain over the fusion of all the others."""

    gain: Difference | None
    """Over the classes that the others have; None if the test set has none of those."""

    only_source_of: tuple[str, ...]


class Verdict(Record):
    """The conclusion, in words and for scripts."""

    sentence: str

    best: str
    """The row with the highest mAP, equal weights aside."""

    tied: tuple[str, ...]
    """The other rows that are not clearly worse than the best."""

    baseline: str
    """The single source that combinations are measured against: the best with most classes."""

    notes: tuple[str, ...]
    """Where the weights came from, and what the intervals cover."""


class Findings(Record):
    """The comparison of the sources on a test set."""

    verdict: Verdict
    test_images: int

    classes: tuple[str, ...]
    """The classes that are scored: those with test images and at least one source."""

    shared_classes: tuple[str, ...]
    """Those of them that every source has."""

    uncovered_classes: tuple[str, ...]
    """Test classes that no source has."""

    rows: dict[str, Row]
    duels: tuple[PairwiseDifference, ...]
    worth: dict[str, MarginalGain]

    weights: dict[str, dict[str, float | None]]
    """By source and class, the share of the weight in the fusion of all sources."""

    @property
    def sources(self) -> list[str]:
        """The sources' names."""
        return [name for name, row in self.rows.items() if row.weighting == "single"]

    @property
    def margin(self) -> float:
        """The least change, in points, that makes some difference clear or no longer clear."""
        gains = [row.gain for row in self.rows.values() if row.weighting != "equal"]
        differences = [*filter(None, gains), *(pair.lead for pair in self.duels)]
        ends = (abs(end) for each in differences for end in (each.low, each.high))
        return min(filter(None, ends), default=100.0)


def format_signed(value: float) -> str:
    """Format a difference to one decimal, or two where one would hide its sign."""
    return f"{value:+.2f}" if 0.005 <= abs(value) < 0.05 else f"{value:+z.1f}"
