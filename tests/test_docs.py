import inspect
import os
import pkgutil
import re
import shlex
import subprocess
import sys
from itertools import chain
from pathlib import Path

import click
import numpy as np
import pytest

import dfisher
from dfisher.cli import main
from dfisher.config.experiment import resolve_settings
from dfisher.config.reference import format_settings
from dfisher.demo import draw_corpus

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("deploy/*.md")])
RELEASED_PAGES = sorted(ROOT.glob("tests/stored/manual-0.1.0/*.md"))
"""The examples in the manual of release 0.1.0. They must keep working, so never edit them."""


def read_examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), anchor


def test_the_settings_page_is_current(tmp_path):
    example, reference = read_examples("docs/settings.md", "toml")
    assert reference.strip() == format_settings(
        resolve_settings({"preset": "paper", "train.photos": "/photos"})
    )
    (tmp_path / "example.toml").write_text(example, "utf-8")
    channels = resolve_settings(config=tmp_path / "example.toml").channels
    assert [each.vocabulary.gaussians for each in channels.values()] == [128, 64]


def test_the_api_page_names_every_public_function():
    named = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text("utf-8")))
    classes = dfisher.Run, dfisher.Model
    members = {name for cls in classes for name, _ in inspect.getmembers(cls, inspect.isroutine)}
    public = {name for name in members if not name.startswith("_")} - {
        "reader",
        "channels",
        "to_json",
    }
    assert {*dfisher.__all__, *public} <= named


def test_no_submodule_shadows_an_export():
    # Importing a submodule binds its name in the package, which would replace the export.
    submodules = {module.name for module in pkgutil.iter_modules(dfisher.__path__)}
    assert not submodules & set(dfisher.__all__)


def test_help_imports_neither_numba_nor_dask():
    command = [sys.executable, "-X", "importtime", "-m", "dfisher", "--help"]
    import_log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    packages = set(re.findall(r"\| +(\w+)", import_log))
    assert packages & {"click", "dask", "distributed", "numba"} == {"click"}


@pytest.mark.parametrize("pages", [PAGES, RELEASED_PAGES], ids=["current", "0.1.0"])
def test_documented_commands_parse(pages):
    """This covers the commands that need data sets or clusters, and so cannot run here."""
    script = "".join([*read_examples(page, "sh") for page in pages]).replace("\\\n", "")
    lines = re.findall(r"^dfisher (.*)", script, re.MULTILINE)
    assert len(lines) > 10
    for line in lines:
        command, arguments = main, shlex.split(line.partition(" #")[0])
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        command.make_context(command.name, arguments)


def test_released_experiment_files_resolve(tmp_path):
    sources = []
    for text in (*read_examples(page, "toml") for page in RELEASED_PAGES):
        (tmp_path / "experiment.toml").write_text(text, "utf-8")
        sources += resolve_settings(config=tmp_path / "experiment.toml").train
    assert sources == ["voc", "caltech", "photos", "imagenet"]


def collect_examples(pages):
    """Return the runnable shell and Python examples. Other pages build on those of usage.md."""
    pages = sorted(pages, key=lambda page: page.stem != "usage")
    commands = [*read_examples(page, "sh") for page in pages if page.stem in ("usage", "vectors")]
    return commands, [*read_examples(page, "python") for page in pages]


def list_manuals():
    """The released examples need no run of their own while the manual has them all, in order."""
    current, released = collect_examples(PAGES), collect_examples(RELEASED_PAGES)
    remaining = chain(*current)
    if all(example in remaining for example in chain(*released)):
        return [pytest.param(*current, id="current-and-0.1.0")]
    return [pytest.param(*current, id="current"), pytest.param(*released, id="0.1.0")]


@pytest.mark.slow
@pytest.mark.parametrize(("commands", "snippets"), list_manuals())
def test_examples_run(commands, snippets, tmp_path):
    draw_corpus(tmp_path / "dfisher-demo" / "images")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": tmp_path, "env": {**os.environ, "PATH": path}, "text": True}
    subprocess.run(["bash", "-ec", "".join(commands)], check=True, **options)
    assert len((tmp_path / "boats.csv").read_text().splitlines()) == 41
    assert len(np.load(tmp_path / "val.npz")["vectors"]) == 120

    check = "print(scores.shape, vectors.shape, search.best_score_ > 0.5, heat.values.shape)"
    (tmp_path / "script.py").write_text("\n".join([*snippets, check]))
    printed = subprocess.check_output([sys.executable, "script.py"], **options)
    assert len(re.findall(r"field.* (8|9)\d\.\d mAP", printed)) == 2  # the two verdicts
    assert printed.endswith("(200, 5) (200, 4096) True (144, 192)\n")
