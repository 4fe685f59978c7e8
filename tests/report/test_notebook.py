"""The results as Jupyter shows them."""

import json
import zipfile
from pathlib import Path

from runs import ParsedPage

from dfisher.comparison.summary import Summary
from dfisher.report import render_notebook
from dfisher.report.headline import write_headline


def test_results_of_the_first_release_render_without_a_script():
    with zipfile.ZipFile(Path(__file__).parents[1] / "stored" / "run.zip") as archive:
        [name] = (name for name in archive.namelist() if name.endswith("results.json"))
        saved = json.loads(archive.read(name))
    summary = Summary.from_json(saved)
    page = ParsedPage(render_notebook(summary))
    assert write_headline(summary)[0] in page.text
    assert saved["verdict"] in page.text
    assert all(f"{value:.1f}" in page.text for value in filter(None, saved["mAP"].values()))
    assert "script" not in dict(page.tags)
