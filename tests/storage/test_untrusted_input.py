"""Models, names and settings that someone else wrote."""

import io
import json
import logging
import shutil
import subprocess
import sys

import numpy as np
import pixel_vectors
import pytest
from click.testing import CliRunner
from rich.console import Console
from runs import open_run

import dfisher
from dfisher.cli import main
from dfisher.config.experiment import resolve_settings
from dfisher.errors import DfisherError
from dfisher.execution import progress
from dfisher.storage.records import write_record
from dfisher.storage.store import Store

ESCAPES = "\x1b]0;title\x07\x9b2J"
ESCAPED = r"\x1b]0;title\x07\x9b2J"
MODULE = """
import pathlib, dataclasses, pixel_vectors
pathlib.Path(__file__).with_name("imported").touch()

@dataclasses.dataclass(frozen=True)
class Row(pixel_vectors.PixelRow):
    pass
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A source with escape sequences in its names, a run on it, and the exported model."""
    root = tmp_path_factory.mktemp("untrusted")
    labels, vectors = pixel_vectors.draw_vectors(per_class=8, separation=60, seed=0)
    source = pixel_vectors.write_source(root / f"a{ESCAPES}", labels, vectors)
    (source / "positive").rename(source / f"b{ESCAPES}")
    (source / f"negative/c{ESCAPES}.png").touch()
    settings = pixel_vectors.build_settings("signal")
    open_run(root / "run", settings, train={"a": source}, test=source).model.save(root / "model")
    return root


def alter_model(root, directory, old, new):
    shutil.copytree(root / "model", directory)
    text = (directory / "model.json").read_text("utf-8")
    assert old in text
    record = json.loads(text.replace(old, new))
    del record["xxh3"]
    write_record(Store(str(directory)), "model.json", record)
    return directory


def invoke_cli(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False, color=True)


def test_descriptor_module_is_imported_only_on_request(root, tmp_path, monkeypatch):
    model = alter_model(root, tmp_path / "model", "pixel_vectors:PixelRow", "shipped:Row")
    (model / "shipped.py").write_text(MODULE)
    monkeypatch.syspath_prepend(model)
    images = root / f"a{ESCAPES}/negative/0.png"
    commands = [
        ["predict", model, images, "--out", tmp_path / "scores.csv"],
        ["encode", model, images, "--out", tmp_path / "vectors"],
        ["export", model, tmp_path / "copy"],
    ]
    for command in commands:
        assert "--import shipped" in invoke_cli(*command).output
    assert invoke_cli("inspect", model, "--verify").exit_code == 0
    assert not (model / "imported").exists()
    try:
        assert [invoke_cli(*each, "--import", "shipped").exit_code for each in commands] == [0] * 3
    finally:
        sys.modules.pop("shipped", None)


@pytest.mark.parametrize(
    "name",
    ["os:system", "subprocess:Popen", "dfisher.storage.store:Store", "os:path.join", "os", ":x"],
)
def test_imported_object_that_is_not_a_descriptor_is_refused(root, tmp_path, name):
    model = alter_model(root, tmp_path / "model", "pixel_vectors:PixelRow", name)
    with pytest.raises(DfisherError, match=r"not a dataclass with a describe|is not imported"):
        dfisher.Model.load(model)


def test_module_attribute_hook_is_not_called(root, tmp_path, monkeypatch):
    model = alter_model(root, tmp_path / "model", ":PixelRow", ":Lazy")
    monkeypatch.setattr(pixel_vectors, "__getattr__", pytest.fail, raising=False)
    with pytest.raises(DfisherError, match="is not imported"):
        dfisher.Model.load(model)


def test_export_refuses_an_artifact_outside_the_model(root, tmp_path):
    model = alter_model(root, tmp_path / "in/model", '"classifiers/', '"../classifiers/')
    (model / "classifiers").rename(tmp_path / "in/classifiers")
    assert "outside it" in invoke_cli("export", model, tmp_path / "out/model").output
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["../x", "a/../../x", "/../x", "a\\..\\..\\x", "..", "x\0"])
def test_store_refuses_names_outside_its_directory(tmp_path, name):
    store, arrays = Store(str(tmp_path / "store")), {"values": np.arange(2)}
    operations = store.read, store.read_file, store.list_files, store.remove, store.__truediv__
    for operation in *operations, lambda name: store.write(name, arrays):
        with pytest.raises(DfisherError, match="outside it"):
            operation(name)
    assert not list(tmp_path.iterdir())


def test_commands_print_escape_sequences_as_text(root, tmp_path):
    source = root / f"a{ESCAPES}"
    results, console = dfisher.Results.load(root / "run"), Console(file=io.StringIO(), width=500)
    console.print(results)
    outputs = [
        console.file.getvalue(),
        invoke_cli("inspect", root / "run").output,
        invoke_cli("predict", root / "model", source, "--out", tmp_path / "scores.csv").output,
        invoke_cli("predict", root / "model", source / "x", "--out", tmp_path / "x.csv").output,
    ]
    for output in outputs:
        assert "\x1b]" in output.replace(r"\x1b", "\x1b")
        assert not {*output} & {*"\x1b\x07\x9b"}


def test_progress_and_library_logs_print_escape_sequences_as_text(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    logging.getLogger("dfisher.sources").warning("Skipped %s", ESCAPES)
    with progress.show_progress(True) as report:
        report(ESCAPES, 1, 2)
    assert capsys.readouterr().err.count(ESCAPED) == 2


EXCESSIVE_SETTINGS = {
    "channels.sift.scales": 100_000_000,
    "channels.sift.patch": 4 * 10**9,
    "channels.sift.step": 10**30,
    "channels.sift.min_side": 10**9,
    "channels.sift.zoom": float("nan"),
    "channels.colour.scale_step": float("inf"),
    "channels.phow.patches": [8] * 100_000,
    "fisher.pyramid": ["8x8"] * 100_000,
    "vocabulary": {"gaussians": 8192, "dimensions": 1024},
    "classifier.c": 1e300,
    "images.max_side": 10**30,
    "sample.descriptors": 10**30,
    "seed": 2**64,
}


@pytest.mark.parametrize("key", EXCESSIVE_SETTINGS)
def test_excessive_setting_is_refused_by_name(key):
    with pytest.raises(DfisherError, match=key.rpartition(".")[2]):
        resolve_settings({key: EXCESSIVE_SETTINGS[key]})


@pytest.mark.slow
def test_excessive_settings_are_refused_under_limits_on_memory_and_cpu_time():
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
import numpy, pytest, dfisher
from dfisher.config.experiment import resolve_settings
from dfisher.sources.decoding import DecodedImage
from {__name__} import EXCESSIVE_SETTINGS

for key, value in EXCESSIVE_SETTINGS.items():
    pytest.raises(dfisher.DfisherError, resolve_settings, {{key: value}})
image = DecodedImage.from_array(numpy.zeros((1024, 1024), numpy.uint8), 1024)
for options in dict(step=1, zoom=4), dict(step=1024, zoom=4, scales=100, scale_step=1.000001):
    with pytest.raises(dfisher.DfisherError, match="The limits are"):
        next(dfisher.Sift(**options).describe([image]))
"""
    subprocess.run([sys.executable, "-c", f"import sys; sys.path = {sys.path}{script}"], check=True)
