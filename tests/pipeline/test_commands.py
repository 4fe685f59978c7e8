"""`dfisher reproduce` and `dfisher run --dry-run`, from the arguments to the output."""

import re
import shutil

import pandas as pd
import pytest
import stripes
import textures
from click.testing import CliRunner

from dfisher.cli import main

SETTINGS = [
    "channels.sift={patch=16,step=12,scales=1}",
    "vocabulary={gaussians=2,dimensions=8}",
    "sample.descriptors=2000",
    "classifier.c=4",
]


@pytest.fixture
def invoke(client, tmp_path):
    """Call a command with the output directory `tmp_path / "run"`, on the shared cluster."""

    def invoke(*arguments, settings=SETTINGS):
        arguments += ("--out", tmp_path / "run", "--scheduler", client.scheduler.address)
        arguments += tuple(f"--set={assignment}" for assignment in settings)
        return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)

    return invoke


@pytest.fixture
def source(tmp_path):
    return textures.draw_source(tmp_path / "source", 8, 1)


def read_printed_table(result, path):
    """Read the CSV file at `path`, after checking that its rows are the last lines printed."""
    assert result.exit_code == 0, result.output
    table = pd.read_csv(path)
    lines = result.stdout.splitlines()[-len(table) :]
    for line, row in zip(lines, table.select_dtypes("number").to_numpy(), strict=True):
        printed = [float(number) for number in re.findall(r"\d+\.\d+", line)]
        assert printed == pytest.approx(row, abs=0.06)
    return table


def test_dry_run_prints_the_remaining_work_and_writes_nothing(invoke, source, tmp_path):
    command = "run", "--train", f"a={source}", "--preset", "paper"
    result = invoke(*command, "--dry-run")
    assert result.exit_code == 0
    assert re.search(r"a +24 \(24 to encode\)", result.stdout)
    assert all(section in result.stdout for section in ("Disk", "Memory", "Estimated time"))
    assert not (tmp_path / "run").exists()

    assert invoke(*command, settings=[*SETTINGS, "study.labels=false"]).exit_code == 0
    textures.draw_source(source, 1, 2, {"flat": 0.0})  # too few to change the vocabulary
    modification_times = stripes.get_modification_times(tmp_path / "run")
    assert re.search(r"a +25 \(1 to encode\)", invoke(*command, "--dry-run").stdout)
    assert stripes.get_modification_times(tmp_path / "run") == modification_times


def test_dry_run_fails_when_the_disk_is_too_small(invoke, source, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    result = invoke("run", "--train", f"a={source}", "--preset", "paper", "--dry-run")
    assert result.exit_code == 1
    assert "24 to encode" in result.stdout
    assert "disk" in result.stderr
    assert not (tmp_path / "run").exists()


def test_reproduce_table2_and_table1_agree_and_quote_the_paper(invoke, tmp_path):
    root = textures.draw_voc(tmp_path / "voc", 4)
    table1, table2 = (
        read_printed_table(invoke("reproduce", name, root), tmp_path / "run" / f"{name}.csv")
        for name in ("table1", "table2")
    )
    assert table2["paper"].tolist() == [47.9, 58.3, 60.3]
    assert table2["mAP"].tolist() == [
        *table1["SIFT"].iloc[[0, -1]],
        table1["SIFT + colour"].iloc[-1],
    ]
    assert len(table1.drop_duplicates(["PN", "L2", "SP"])) == 8
    assert table1["SIFT"].iloc[-1] > 90


def test_reproduce_table3_has_a_row_for_each_training_size(invoke, source, tmp_path):
    result = invoke("reproduce", "table3", source, "--train-images", "3,6", "--splits", 2)
    assert result.exit_code == 0
    table = pd.read_csv(tmp_path / "run" / "table3.csv")
    assert table["training images"].tolist() == [3, 6]
    assert table["accuracy"].min() > 80
    assert f"{table['accuracy'][1]:.1f}" in result.stdout.splitlines()[-1]


def test_reproduce_figure1_prints_the_path_of_its_image(invoke, source, tmp_path):
    result = invoke("reproduce", "figure1", source)
    assert result.stdout.endswith(f"Wrote {tmp_path}/run/figure1.png\n")
    assert (tmp_path / "run" / "figure1.png").read_bytes().startswith(b"\x89PNG")


def test_reproduce_bosch_computes_only_the_selected_table(invoke, source, tmp_path):
    options = "--only table3 --method svm --train-images 5 --splits 1 --regions 0 --jitter 0"
    settings = ["words.count=8", "vocabulary.dimensions=8", "sample.descriptors=2000"]
    settings += ["channels.phow_hsv=false", "channels.phog_360=false"]
    result = invoke("reproduce", "bosch", source, *options.split(), settings=settings)
    [path] = (tmp_path / "run").glob("bosch-*")
    assert f"table3: {path}" in result.stdout
    [accuracy] = pd.read_csv(path)["accuracy"]
    assert accuracy > 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("table3 --train-images 3,x", "'x' is not a valid integer"),
        ("table3 --train-images 8", "--train-images below 8"),
        ("bosch --only table9", "table9"),
    ],
)
def test_reproduce_rejects_invalid_options(invoke, source, tmp_path, options, message):
    result = invoke("reproduce", *options.split(), source, settings=[])
    assert result.exit_code > 0
    assert message in result.stderr
    assert not (tmp_path / "run" / "vectors").exists()
