"""Reports of any size from made-up figures and pictures, without a run."""

from itertools import combinations, cycle, islice

import cv2
import numpy as np

from dfisher.comparison.findings import (
    Difference,
    Estimate,
    Findings,
    MarginalGain,
    PairwiseDifference,
    Row,
    Verdict,
)
from dfisher.comparison.performance import ModelSummary
from dfisher.comparison.recommendations.records import (
    BestSet,
    Recommendations,
    SourceRecommendation,
)
from dfisher.comparison.sizes import CurvePoint, LearningCurve
from dfisher.comparison.summary import SourceSummary, Summary
from dfisher.report import render_page
from dfisher.report.contents import (
    SAVED_MODEL,
    ClassExhibit,
    Exhibits,
    IssueGroup,
    IssueList,
    Photo,
    Provenance,
)

PROVENANCE = Provenance("1.0", {"seed": 0}, {"Encoding": 12.0})


def build_estimate(value, margin=2.0):
    return Estimate(value=value, low=value - margin, high=value + margin, error=margin / 2)


def build_difference(value, margin=2.0):
    return Difference(**dict(build_estimate(value, margin)), classes=3)


def build_curve(*values):
    """Return a curve whose size doubles at each point."""
    points = [
        CurvePoint(images=100 * 2**index, mAP=build_estimate(value, 1.0))
        for index, value in enumerate(values)
    ]
    return LearningCurve(classes=("a",), points=points)


def build_source(**counts):
    zeros = dict.fromkeys(SourceSummary.model_fields, 0)
    return SourceSummary(**zeros | {"listed": 10_000, "trained_on": 9_900} | counts)


def build_recommendation(recommendation, gain, *reasons, more_would_help="unclear"):
    return SourceRecommendation(
        recommendation=recommendation,
        reasons=reasons,
        gain=build_difference(gain),
        cleaned_gain=build_difference(gain + 1),
        images=10_000,
        cleaned_images=9_000,
        labelled_images_needed=None,
        last_half_gain=None,
        more_would_help=more_would_help,
    )


def build_recommendations(sources, best, gain, baseline=(), cleaned=()):
    return Recommendations(
        baseline=baseline,
        metric="accuracy",
        measured_on="test",
        image_count=500,
        features="SIFT",
        sources=sources,
        best_set=BestSet(sources=best, cleaned=cleaned, gain=build_difference(gain)),
    )


def build_findings(sources, classes):
    """Return the rows of a real comparison: all combinations of up to four sources."""
    sizes = range(2, len(sources) + 1) if len(sources) <= 4 else (len(sources) - 1, len(sources))
    fused = [*combinations(sources, size) for size in sizes]
    members = {name: ((name,), "single") for name in sources}
    members |= {"+".join(each): (each, "learned") for each in fused}
    members |= {"+".join(each) + " (equal)": (each, "equal") for each in fused}
    rng = np.random.default_rng(0)
    rows = {
        name: Row(
            sources=own,
            weighting=weighting,
            **dict.fromkeys(("mAP", "mAP_shared", "accuracy"), build_estimate(50 + len(own))),
            gain=build_difference(len(own) - 1) if name != sources[0] else None,
            ap=dict(zip(classes, rng.uniform(0, 105, len(classes)).clip(max=100), strict=True)),
        )
        for name, (own, weighting) in members.items()
    }
    return Findings(
        verdict=Verdict(
            sentence="Fusion helps.", best="+".join(sources), tied=(), baseline=sources[0], notes=()
        ),
        test_images=5000,
        classes=classes,
        shared_classes=classes,
        uncovered_classes=(),
        rows=rows,
        duels=[
            PairwiseDifference(winner=winner, loser=loser, lead=build_difference(1))
            for winner, loser in combinations(sources, 2)
        ],
        worth=dict.fromkeys(sources, MarginalGain(gain=build_difference(3), only_source_of=())),
        weights={name: dict.fromkeys(classes, 100 / len(sources)) for name in sources},
    )


def build_summary(sources=("a", "b"), classes=("cat", "dog"), has_test_set=True, **fields):
    """The recall of ``classes`` rises, and their AP falls."""
    recalls = dict(zip(classes, np.linspace(5, 100, len(classes)), strict=True))
    model = ModelSummary(
        using="union:" + "+".join(sources),
        mAP=71.0,
        accuracy=64.2,
        intervals={"mAP": build_estimate(71.0), "accuracy": build_estimate(64.2)},
        measured_on="test" if has_test_set else "held-out",
        image_count=5000,
        at_chance=(),
        ap={name: 105 - recall for name, recall in recalls.items()},
        recall=recalls,
    )
    defaults = {
        "sources": {name: build_source() for name in sources},
        "notes": (),
        "findings": build_findings(sources, classes) if has_test_set else None,
        "learning_curves": {},
        "equal_size": None,
        "model": model,
    }
    return Summary(**defaults | fields)


def build_exhibits(summary, issue_count=40, photos_per_class=4, prefix="/data/image-"):
    """Each list of issues holds ``issue_count`` of its 1,234 groups."""
    classes, sources = list(summary.model.recall), list(summary.sources)
    names = (
        (f"{prefix}{index}.jpg", source, classes[index % len(classes)])
        for index, source in enumerate(cycle(sources))
    )
    photos = (
        Photo(path, source, [label]).add_suggestion(f"predicted {classes[-1]}", classes[-1:])
        for path, source, label in names
    )
    curves = dict.fromkeys([SAVED_MODEL, *sources], np.linspace(1, 0.3, 101))

    def build_list(photo_count):
        groups = [list(islice(photos, photo_count)) for _ in range(issue_count)]
        totals = dict.fromkeys(sources, 100) | {sources[0]: 1334 - 100 * len(sources)}
        return IssueList([IssueGroup(g[0].source, g, "97% similar") for g in groups], totals)

    return Exhibits(
        [
            ClassExhibit(
                name,
                25,
                [(other, 3) for other in classes[-3:]],
                list(islice(photos, photos_per_class)),
                curves if index < 20 else {},
            )
            for index, name in enumerate(classes)
        ],
        {"leaks": build_list(2), "suspect-labels": build_list(1), "duplicates": build_list(4)},
        classes,
    )


def render_report(summary, exhibits, jpeg=None):
    jpeg = jpeg or cv2.imencode(".jpg", np.full((48, 64), 128, np.uint8))[1].tobytes()
    thumbnails = {photo.image: jpeg for photo in exhibits.iterate_photos()}
    return render_page(summary, exhibits, thumbnails, PROVENANCE)
