"""Whole runs on each kind of source."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import stripes
from layouts import build_hub_parquet, build_tar, build_zip, write_files
from servers import serve_directory

import dfisher
from dfisher.execution.executor import SerialExecutor

CLASSES = list(stripes.DIRECTIONS)


def open_run(output_directory, train, test):
    run = dfisher.Run(
        output_directory,
        train={"a": train},
        test=test,
        preset="paper",
        settings=stripes.SETTINGS,
        progress=False,
    )
    run.context.executor = SerialExecutor()
    return run


def predict_photos(run, root):
    run.evaluate()
    return run.model.predict(root / "photos/test", workers=1)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("formats")
    stripes.draw_source(root / "photos/train", 8, seed=0, noise=90)
    stripes.draw_source(root / "photos/test", 3, seed=1, noise=90)
    return root


@pytest.fixture(scope="module")
def frame(root):
    paths = sorted((root / "photos").glob("*/*/*.jpg"))
    rows = [(str(path), path.parts[-2], path.parts[-3], path.read_bytes()) for path in paths]
    return pd.DataFrame(rows, columns=["path", "label", "split", "content"])


@pytest.fixture(scope="module")
def expected_scores(root):
    return predict_photos(open_run(root / "run", root / "photos/train", root / "photos/test"), root)


def write_split(form, directory, split, rows):
    """Write `rows` as one split of a data set, and return the source that names it."""
    names = [path.rpartition("/")[2] for path in rows.path]
    keys = [f"{index}/{name}" for index, name in enumerate(names)]
    images, labels = dict(zip(keys, rows.content, strict=True)), list(rows.label)
    labelled = list(zip(keys, labels, strict=True))
    match form:
        case "frame of paths":
            return rows[["path", "label"]]
        case "frame of bytes":
            return pd.DataFrame(
                {"image": [{"bytes": v, "path": k} for k, v in images.items()], "label": labels}
            )
        case "list":
            lines = rows.path + " " + rows.label
            write_files(directory, {f"{split}.txt": "\n".join(lines)})
            return directory / f"{split}.txt"
        case "csv":
            with (directory / "all.csv").open("a") as file:
                rows.to_csv(file, columns=["path", "label", "split"], index=False)
            return f"{directory}/all.csv#{split}"
        case "zip":
            members = {f"{label}/{key}": images[key] for key, label in labelled}
            files = {f"{split}.zip": build_zip(members)}
        case "webdataset":
            sidecars = {key.replace(".jpg", ".cls"): label for key, label in labelled}
            files = {f"{split}-000.tar": build_tar(images | sidecars)}
        case "hub":
            label = (CLASSES, [CLASSES.index(name) for name in labels])
            files = {f"data/{split}-00000-of-00001.parquet": build_hub_parquet(images, label=label)}
        case "metadata":
            lines = [json.dumps({"file_name": key, "label": label}) for key, label in labelled]
            members = images | {"metadata.jsonl": "\n".join(lines)}
            files = {f"{split}/{name}": content for name, content in members.items()}
    write_files(directory, files)
    return f"{directory}#{split}"


@pytest.mark.parametrize(
    "form",
    ["hub", "zip", "frame of bytes"]
    + [
        pytest.param(form, marks=pytest.mark.slow)
        for form in ("frame of paths", "list", "csv", "webdataset", "metadata")
    ],
)
def test_every_format_trains_the_same_model(root, frame, expected_scores, tmp_path, form):
    (directory := tmp_path / "data").mkdir()
    train, test = (
        write_split(form, directory, split, frame[frame.split == split])
        for split in ("train", "test")
    )
    run = open_run(tmp_path / "run", train, root / "photos/test" if "bytes" in form else test)
    pd.testing.assert_frame_equal(predict_photos(run, root), expected_scores, check_exact=True)


def test_no_file_of_a_run_holds_a_query_value(root, frame, tmp_path, caplog):
    with serve_directory(root) as server:
        urls = frame.path.str.replace(str(root), server.url) + "?auth=hunter2"
        urls[len(urls) - 1] = f"{server.url}/denied.jpg?jwt=hunter2"
        server.statuses["/denied.jpg"] = 403
        frame.assign(path=urls).drop(columns="content").to_csv(root / "urls.csv")
        source = f"{server.url}/urls.csv?pwd=hunter2"
        open_run(tmp_path / "run", f"{source}#train", f"{source}#test").list_images()
        run = open_run(tmp_path / "run", f"{source}#train", f"{source}#test")
        run.evaluate()
        run.model.predict_to_csv(source, tmp_path / "scores.csv", workers=1)
    assert all(path.endswith("=hunter2") for path in server.requests)
    assert "denied.jpg" in (tmp_path / "run/skipped.csv").read_text()
    assert "hunter2" not in caplog.text
    for file in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
        text = pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_bytes()
        assert "hunter2" not in str(text), file


def test_similar_class_names_are_columns_of_their_own(root, frame, tmp_path):
    names = {"across": "A", "down": "A-", "slanted": "image"}
    labels = frame.label.map(names).where(frame.index % 2 | (frame.label != "across"), "a")
    graded = frame.assign(label=labels).drop(columns="split")
    run = open_run(tmp_path / "run", graded, None)
    run.evaluate()
    run.model.predict_to_csv(graded, tmp_path / "scores.csv", workers=1)
    header, *rows = csv.reader((tmp_path / "scores.csv").read_text().splitlines())
    assert header == ["image", "A", "A-", "a", "image (class)"]
    scores = run.model.predict(graded, workers=1)
    np.testing.assert_allclose([float(row[4]) for row in rows], scores["image"], rtol=1e-6)


def test_synsets_get_readable_names_in_every_source(tmp_path):
    files = {"tiny/train/n00000001/a.jpg": "1", "tiny/train/n00000002/a.jpg": "2"}
    files |= {"tiny/words.txt": "n00000001\ttench, Tinca\nn00000002\teel\n", "tiny/train/x.dng": ""}
    write_files(tmp_path, files | {"test/n00000001/a.jpg": "3", "test/eel/a.jpg": "4"})
    corpora = open_run(tmp_path / "run", f"{tmp_path}/tiny#train", tmp_path / "test").list_images()
    assert corpora["a"].labels.classes == corpora["test"].labels.classes == ("eel", "tench")
    assert "Files of a that were passed over: 1 .dng." in corpora.notes
