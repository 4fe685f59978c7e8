"""The recommendations, as models that round-trip through JSON. Gains are in percentage points."""

from typing import Literal

from dfisher.comparison.findings import Difference, Record, format_signed

type Action = Literal["add", "add after cleaning", "no clear effect", "leave out"]
type EvaluationSet = Literal["test", "val", "baseline"]

_IMAGE_DESCRIPTIONS = {
    "test": "test images",
    "val": "validation images",
    "baseline": "cross-validated baseline images",
}


class SourceRecommendation(Record):
    """What training on one more source would change."""

    recommendation: Action
    reasons: tuple[str, ...]
    gain: Difference
    cleaned_gain: Difference
    images: int
    cleaned_images: int

    labelled_images_needed: int | None
    """In an unclear case, about how many more labelled target images would settle it."""

    last_half_gain: Difference | None
    """What the cleaned source adds to a random half of itself."""

    more_would_help: Literal["yes", "no", "unclear"]

    def describe_remarks(self) -> str:
        remarks = list(self.reasons)
        if self.labelled_images_needed:
            remarks.append(f"{self.labelled_images_needed:,} more target labels would settle it")
        if self.more_would_help == "yes":
            remarks.append("more of it would help")
        return "; ".join(remarks)


class BestSet(Record):
    """The union that scored highest in a greedy search."""

    sources: tuple[str, ...]
    cleaned: tuple[str, ...]
    """Those of them that were used after cleaning."""

    gain: Difference
    """Over the baseline or, without one, over all the sources as they are."""


class Recommendations(Record):
    """Each source's effect on one model that is trained on the pooled images."""

    baseline: tuple[str, ...]
    """Empty if each source was judged against all the others."""

    metric: Literal["accuracy", "mAP"]
    measured_on: EvaluationSet
    image_count: int
    features: str
    sources: dict[str, SourceRecommendation]
    best_set: BestSet

    sampled_fraction: float = 1
    """Of the training images. It is below one only in large runs of long vectors."""

    def describe_verdict(self) -> str:
        """Say what to train on, and on what evidence."""
        best, baseline = self.best_set, "+".join(self.baseline)
        names = [
            f"{name} (cleaned)" if name in best.cleaned else name
            for name in best.sources
            if name not in self.baseline
        ]
        value, low, high = map(format_signed, (best.gain.value, best.gain.low, best.gain.high))
        figures = f"{value} points of {self.metric}, 95% interval {low} to {high}"
        if baseline and not names:
            advice = f"No source helps {baseline}"
        elif baseline and best.gain.clear:
            advice = f"Add {_join_names(names)} to {baseline}: {figures}"
        elif baseline:
            advice = f"No source clearly helps {baseline}; {_join_names(names)} may: {figures}"
        elif len(names) == len(self.sources) and not best.cleaned:
            advice = "To train one model, pool all the sources"
        else:
            advice = f"To train one model, use {_join_names(names)}: against pooling all, {figures}"
        images = f"{self.image_count:,} {_IMAGE_DESCRIPTIONS[self.measured_on]}"
        return f"{advice}. This rests on {self.features}, and on {images}."

    def describe_method(self) -> str:
        reference = "+".join(self.baseline) or "all the other sources"
        sampling = (
            f" To bound their cost, these models saw {self.sampled_fraction:.0%} of the images."
        )
        return (
            f"A gain is from training one linear model on {reference} plus the source. It stands "
            "in for your own training, where a gain's sign and rank carry over better than its "
            "size. The best set is chosen and measured on the same images, which flatters it."
            + sampling
            * (self.sampled_fraction < 1)
        )


class CurationSummary(Record):
    """The size of the curated list."""

    kept: dict[str, int]
    """Images by source."""

    dropped: dict[str, int]
    """Images by reason."""

    chosen_on: EvaluationSet | None
    """The labelled images that decided which sources harm the target."""

    def describe(self) -> str:
        kept_count = sum(self.kept.values())
        image_count = kept_count + sum(self.dropped.values())
        caveat = " Test labels chose its sources; give --val to avoid that."
        unused = [name for name, count in self.kept.items() if not count]
        omission = f", and omits all of {_join_names(unused)}" if unused else ""
        return (
            f"`dfisher curate` lists {kept_count:,} of the {image_count:,} images{omission}."
            + caveat * (self.chosen_on == "test")
        )


def _join_names(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
