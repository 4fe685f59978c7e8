"""The HTML report, the CSV files and the terminal output, through whole runs."""

import csv
import re

import numpy as np
import pytest
from rich.console import Console
from runs import ParsedPage, open_run, read_script_data
from textures import (
    ALL_STUDIES,
    draw_image,
    draw_source,
    list_images,
    write_near_duplicate,
)

from dfisher import DfisherError


def test_report_contains_the_results_and_is_self_contained(study_run):
    root, _, run = study_run
    results, page = run.evaluate(), ParsedPage((root / "run" / "report.html").read_text("utf-8"))
    for text in (page.text, ParsedPage(results._repr_html_()).text):
        assert results.verdict in text
        assert "Learning curves" in text
        assert f"{results.table.loc['small', 'flat']:.1f}" in text
    links = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    anchors = {f"#{a['id']}" for _, a in page.tags if "id" in a}
    assert all(link in anchors or (root / "run" / link).is_file() for link in links)
    top = next(
        group["photos"][0]
        for group in read_script_data(root / "run")["issues"]["suspect-labels"]["groups"]
        if group["source"] == "small"
    )
    assert top["image"] == str(root / "small" / "flat" / "wrong.jpg")
    assert (top["labels"], top["suggested_labels"]) == (["flat"], ["steep"])


@pytest.mark.parametrize("measured_on", ["test", "val", "held-out"])
def test_class_pictures_show_the_errors_of_the_saved_model(tmp_path, measured_on):
    sources = {"a": draw_source(tmp_path / "a", 8, 1), "b": draw_source(tmp_path / "b", 8, 2)}
    target = sources["a"] if measured_on == "held-out" else draw_source(tmp_path / "t", 8, 4)
    draw_image(wrong := target / "steep" / "wrong.jpg", 0.0, np.random.default_rng(3))
    arguments = {} if measured_on == "held-out" else {measured_on: target}
    results = open_run(tmp_path / "run", train=sources, **arguments).evaluate()

    worst, *others = read_script_data(tmp_path / "run")["classes"]
    assert (worst[0]["image"], worst[0]["labels"]) == (str(wrong), ["steep"])
    assert worst[0]["caption"] == "predicted flat"
    errors = [photo for photos in (worst, *others) for photo in photos if "is_error" in photo]
    assert {photo["image"] for photo in errors} == {str(wrong)}
    assert len(errors) == 2  # a miss of one class, and a false positive of another
    assert results.confusion.query("label != predicted_label")["image_count"].sum() == 1


def test_issues_show_leaks_and_duplicates_side_by_side(tmp_path, test_set):
    source = draw_source(tmp_path / "a", 6, 1)
    original, test_image = list_images(source)[0], list_images(test_set)[0]
    copy = write_near_duplicate(original, source / "flat" / "copy.jpg")
    leak = write_near_duplicate(test_image, source / "flat" / "leak.jpg")
    open_run(tmp_path / "run", train={"a": source}, test=test_set).evaluate()

    issues = read_script_data(tmp_path / "run")["issues"]
    [pair], [group] = issues["leaks"]["groups"], issues["duplicates"]["groups"]
    assert [photo["image"] for photo in pair["photos"]] == [leak, str(test_image)]
    assert re.fullmatch(r"copy, (9\d|100)% similar: left out", pair["caption"])
    assert {photo["image"] for photo in group["photos"]} == {copy, str(original)}
    assert re.fullmatch(r"2 copies, (9\d|100)% similar", group["caption"])
    assert issues["duplicates"]["totals"] == [["a", 1]]


def test_headline_says_when_leaks_were_trained_on(tmp_path, test_set):
    source = draw_source(tmp_path / "a", 4, 1)
    write_near_duplicate(list_images(test_set)[0], source / "flat" / "leak.jpg")
    run = open_run(tmp_path / "run", {"audit.leaks": "list"}, train={"a": source}, test=test_set)
    assert "1 leaked test image (1 trained on" in run.evaluate()._repr_html_()


def test_markup_and_formulas_in_names_are_escaped(tmp_path):
    angles = {"<script>": 0.0, "=1+1": 1.0, '[red]" onload="x': 2.0}
    source, test = (
        draw_source(tmp_path / "a", 6, 1, angles),
        draw_source(tmp_path / "t", 3, 2, angles),
    )
    draw_image(source / "=1+1" / '"><b id=x>.jpg', 0.0, np.random.default_rng(3))
    write_near_duplicate(list_images(test)[0], source / "<script>" / "<i>.jpg")
    results = open_run(tmp_path / "run", ALL_STUDIES, train={"a": source}, test=test).evaluate()

    for html in ((tmp_path / "run" / "report.html").read_text("utf-8"), results._repr_html_()):
        page = ParsedPage(html)
        assert all(name in page.text for name in angles)
        assert not [t for t, a in page.tags if t == "i" or "onload" in a or a.get("id") == "x"]
        assert all("type" in a for tag, a in page.tags if tag == "script")
    with (tmp_path / "run" / "suspect_labels.csv").open(newline="") as file:
        top = next(csv.DictReader(file))
    assert (top["label"], top["suggested"]) == ("'=1+1", "<script>")
    assert top["image"] == str(source / "=1+1" / '"><b id=x>.jpg')
    console = Console(record=True, width=120)
    console.print(results)
    assert '[red]" onload="x' in console.export_text()


def test_report_is_written_with_one_image_per_class_and_no_test_set(tmp_path):
    train = {"a": draw_source(tmp_path / "a", 1, 1), "b": draw_source(tmp_path / "b", 1, 2)}
    results = open_run(tmp_path / "run", ALL_STUDIES, train=train).evaluate()
    assert "no test set" in ParsedPage((tmp_path / "run" / "report.html").read_text("utf-8")).text
    assert results.suspect_labels.empty
    with pytest.raises(DfisherError, match="--test"):
        _ = results.table
