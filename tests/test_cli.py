import json
import subprocess
import sys

import pandas as pd
import pytest
from click.testing import CliRunner

from dfisher.cli import main


def run_dfisher(*arguments, **options):
    command = [sys.executable, "-m", "dfisher", *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_cli_import_loads_no_heavy_library():
    code = (
        "import sys, dfisher.cli; print(*{'numpy', 'dask', 'rich', 'pydantic'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --out r", "--train NAME=SOURCE"),
        ("run --train photos --out r", "give each source a name"),
        ("run --train a=x --train a=y --out r", "two sources are called 'a'"),
        ("run --train a=nowhere --out r", "nowhere"),
        ("run --train a=x --out documents", "is not a dfisher run"),
        ("run --train a=x --out documents/notes.txt", "is not a dfisher run"),
        ("run --train a=x --out r --set seed", "KEY=VALUE"),
        ("run --train a=x --out r --config documents/notes.txt", "not a valid experiment file"),
        ("run --train a=x --out r --workers 2 --scheduler s", "not both"),
        ("predict documents x --out p.csv", "neither a run nor a model"),
        ("demo --out documents", "is not a dfisher run"),
    ],
)
def test_invalid_command_reports_its_cause_and_writes_nothing(
    command, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents" / "notes.txt").write_text("my notes")
    result = CliRunner().invoke(main, command.split(), catch_exceptions=False)
    assert result.exit_code > 0
    assert message in result.output
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["documents", "notes.txt"]


def test_run_and_predict_commands_classify_real_photos(sample_data, tmp_path):
    voc, output_directory = sample_data / "VOC2007", tmp_path / "run"
    sources = "--train", f"voc={voc}#trainval", "--train", f"web={sample_data / 'imagenet'}"
    small_settings = (
        "--set",
        "vocabulary.gaussians=32",
        "--set",
        "sample.descriptors=60000",
        "--set",
        "study={labels=false,curves=false,equal_size=false}",
    )
    options = "--test", f"{voc}#test", "--preset", "paper", "--out", output_directory
    run_dfisher("run", *sources, *options, *small_settings)
    results = json.loads((output_directory / "results.json").read_text())
    assert results["mAP"]["voc"] > 45  # Chance is about 15.

    options = "--out", tmp_path / "p.csv", "--using", "web"
    run_dfisher("predict", output_directory, sample_data / "imagenet", *options)
    scores = pd.read_csv(tmp_path / "p.csv", index_col="image")
    assert scores.shape == (120, 4)
    assert (scores.idxmax(axis=1) == [path.split("/")[-2] for path in scores.index]).all()


def test_kernels_compile_without_a_writable_cache(monkeypatch):
    from numba.core import caching

    from dfisher.maths.simd.jit import kernel

    monkeypatch.setattr(caching.CacheImpl, "_locator_classes", [])
    assert kernel(lambda x: 2 * x)(21) == 42


@pytest.mark.slow
def test_demo_writes_a_verdict_and_a_report(tmp_path):
    output = run_dfisher("demo", cwd=tmp_path)
    assert "synthetic" in output
    results = json.loads((tmp_path / "dfisher-demo" / "results.json").read_text())
    assert results["mAP"]["field"] > max(results["mAP"]["studio"], 85)
    assert results["verdict"] in (tmp_path / "dfisher-demo" / "report.html").read_text("utf-8")


def test_run_import_does_not_load_distributed():
    code = "import sys, dfisher.api.runs; print('distributed' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
def test_command_that_has_loaded_triton_reports_no_leaks(tmp_path):
    pytest.importorskip("triton")
    program = "import triton; from dfisher.cli import main; main()"
    arguments = "predict", tmp_path, "photo.jpg", "--out", tmp_path / "scores.csv"
    command = sys.executable, "-c", program, *arguments
    [line] = subprocess.run(command, capture_output=True, text=True).stderr.splitlines()
    assert line.startswith("Error: ")
