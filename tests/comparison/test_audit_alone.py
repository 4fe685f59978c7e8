"""`Run.audit()` needs no labels, vocabulary or vectors."""

from pathlib import Path

import pandas as pd
import photos
import pytest
from runs import open_run

from dfisher import DfisherError

SETTINGS = {"audit": {"leaks": "remove", "duplicates": True}}


def write_photos(directory, seeds):
    directory.mkdir(parents=True)
    for seed in seeds:
        photos.write_jpeg(directory / f"{seed}.jpg", photos.draw_photo(seed))
    return directory


@pytest.mark.parametrize("kind", ["directory", "paths", "labelled"])
def test_audit_finds_leaks_and_duplicates_without_labels_or_vectors(kind, tmp_path):
    train, test = write_photos(tmp_path / "a", range(6)), write_photos(tmp_path / "test", [10, 11])
    photos.write_jpeg(train / "leak.jpg", photos.halve(photos.draw_photo(10)))
    photos.write_jpeg(train / "copy.jpg", photos.draw_photo(3), 70)
    (train / "empty.jpg").touch()
    frame = pd.DataFrame({"path": sorted(train.iterdir())})
    source = {"directory": train, "paths": frame, "labelled": frame.assign(label="cat")}[kind]
    run = open_run(tmp_path / "run", SETTINGS, train={"a": source}, test=test)

    issues = run.audit()["a"]
    found = {Path(row.image).name: row.issue_type for row in issues.itertuples()}
    assert found == {
        "empty.jpg": "skipped",
        "leak.jpg": "leak",
        "3.jpg": "duplicate",
        "copy.jpg": "duplicate",
    }
    assert list(issues[issues["issue_type"] == "leak"]["related_image"]) == [str(test / "10.jpg")]
    assert not {"samples", "vectors", "model"} & {
        each.name for each in (tmp_path / "run").iterdir()
    }
    with pytest.raises(DfisherError, match="has no label"):
        run.train()
