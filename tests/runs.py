"""Opening small runs that execute in the test process, and reading what they wrote."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import textures

import dfisher
from dfisher.execution.executor import SerialExecutor


def open_run(output_directory, settings=None, **sources):
    """Open a run on the preset `paper`, with `settings` applied over `textures.SETTINGS`."""
    run = dfisher.Run(
        output_directory, preset="paper", settings=textures.SETTINGS, progress=False, **sources
    ).vary(settings or {})
    run.context.executor = SerialExecutor()
    return run


def get_mean_ap(run, row="a"):
    return run.evaluate().findings.rows[row].mAP.value


def get_used_images(run, source, held_out=False):
    examples = run.train()[source].examples
    rows = np.flatnonzero((examples.held_out if held_out else examples.used) & ~examples.borrowed)
    return set(examples.table.get_paths(rows).to_pylist())


def read_script_data(output_directory):
    """Return the pictures and issues that a run's report passes to its script."""
    html = Path(output_directory, "report.html").read_text("utf-8")
    return json.loads(re.search('id="report-data">(.*?)</script>', html)[1])


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data
