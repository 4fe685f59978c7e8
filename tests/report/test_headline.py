"""The sentences of the first screen."""

import pytest
from reports import (
    build_curve,
    build_recommendation,
    build_recommendations,
    build_source,
    build_summary,
)
from rich.console import Console

from dfisher.report.headline import describe_growth, write_headline
from dfisher.report.terminal import render_summary

HELPFUL = build_recommendation("add", 5, more_would_help="yes")
HARMFUL = build_recommendation("leave out", -5, more_would_help="no")
NOISY = build_recommendation("add after cleaning", 1, "wrong labels", "leaks")
UNCLEAR = build_recommendation("no clear effect", 0)


@pytest.mark.parametrize(
    ("recommendations", "expected"),
    [
        (
            build_recommendations({"a": HELPFUL, "b": NOISY, "c": HARMFUL}, ["a"], 4),
            "Train on a, and leave out b (wrong labels, leaks) and c (it does harm): "
            "the evidence is clear.",
        ),
        (
            build_recommendations({"b": NOISY, "c": HELPFUL}, ["a", "b", "c"], 1, ["a"], ["b"]),
            "Add b and c to a, but clean b (wrong labels, leaks) first: "
            "the evidence is too weak to be sure.",
        ),
        (
            build_recommendations({"b": HARMFUL, "c": UNCLEAR}, ["a"], 0, ["a"]),
            "Train on a alone, and leave out b (it does harm) and c (no further gain): "
            "the evidence is too weak to be sure.",
        ),
        (
            build_recommendations(dict.fromkeys("abc", HELPFUL), ["a", "b", "c"], 0),
            "Train on a, b and c: the evidence is clear.",
        ),
    ],
)
def test_first_sentence_follows_the_recommendations(recommendations, expected):
    summary = build_summary(("a", "b", "c"), recommendations=recommendations)
    assert write_headline(summary)[0] == expected


def test_source_with_random_labels_is_named_without_a_test_set():
    summary = build_summary(has_test_set=False)
    model = summary.model.model_copy(update={"using": "a", "at_chance": ("b",)})
    assert write_headline(summary.model_copy(update={"model": model}))[:2] == [
        "Train on a, and leave out b (labels no better than chance); to compare the sources, give "
        "--test or --baseline.",
        "The saved model, from a, is right 64.2% of the time on 5,000 held-out images.",
    ]


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        ({}, "no leaked test images and no likely wrong labels"),
        (
            {"copies": 1, "suspects": 2, "suspect_labels": 1000, "conflicts": 5},
            "1 leaked test image (left out), 2 possible leaks and 1,005 likely wrong labels",
        ),
        (
            {"copies": 4, "copies_trained_on": 4, "suspect_labels": None},
            "4 leaked test images (4 trained on, which inflates the scores)",
        ),
    ],
)
def test_last_sentence_counts_only_the_checks_that_ran(counts, expected):
    summary = build_summary(["a"]).model_copy(update={"sources": {"a": build_source(**counts)}})
    assert write_headline(summary)[-1] == f"The training data has {expected}."


def test_growth_is_judged_from_the_last_doubling_unless_recommendations_measured_it():
    curves = {"a": (40, 50, 54), "b": (40, 50, 50.2), "c": (40, 50, 50.8), "d": (40, 50, 60)}
    summary = build_summary(
        learning_curves={name: build_curve(*values) for name, values in curves.items()},
        recommendations=build_recommendations({"d": HARMFUL}, ["a"], 0, ["a"]),
    )
    assert describe_growth(summary) == (
        "More images from a would help. More images from b and d would not help. "
        "It is unclear whether more images from c would help."
    )
    assert "study.curves=true" in describe_growth(build_summary())


def test_terminal_begins_with_the_headline():
    console, summary = Console(record=True, width=200), build_summary()
    console.print(render_summary(summary))
    assert console.export_text().splitlines()[:3] == write_headline(summary)
