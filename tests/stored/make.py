"""Store tiny runs and exported models of the installed release: ``python tests/stored/make.py``.

Arguments name the presets; the default is all. Runs are made at a remote URL, and models in a
directory, so that both layouts of artifacts are stored.

It uses only the public API, so that any release can run it. An archive is never regenerated.
"""

import sys
import tempfile
import zipfile
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path

import fsspec
from distributed import Client
from PIL import Image

import dfisher
from dfisher.demo import draw_corpus

CORPUS = "memory://released-corpus"  # in memory, so that the runs record no local path
TIMESTAMP = datetime(2020, 1, 1, tzinfo=UTC)
IMAGE_PATTERNS = (
    "field/[bf]*/00[0-4].jpg",
    "studio/f*/00[0-4].jpg",
    "val/[bf]*/00[0-1].jpg",
    "test/[bf]*/00[0-1].jpg",
)

SHARED_SETTINGS = {
    "vocabulary.dimensions": 8,
    "sample.descriptors": 128,
    "study": {"labels": False, "curves": False, "equal_size": False},
}
FISHER_SETTINGS = {"vocabulary.gaussians": 4, "classifier.c": 4}
HISTOGRAM_SETTINGS = {
    "channels": {"phow_hsv": False, "phog_360": False},
    "words": {"count": 8, "neighbours": 2},
    "histograms.levels": 1,
}
SETTINGS_BY_PRESET = {
    "default": FISHER_SETTINGS,
    "paper": FISHER_SETTINGS | {"images.mirror": True, "negatives": "field"},
    "bosch": HISTOGRAM_SETTINGS,
    "bosch-forest": HISTOGRAM_SETTINGS | {"forest.size": 3},
}


def build_run_arguments(preset):
    return {
        "train": {name: f"{CORPUS}/{name}" for name in ("field", "studio")},
        "val": f"{CORPUS}/val" if preset == "paper" else None,
        "test": f"{CORPUS}/test",
        "preset": preset,
        "settings": SHARED_SETTINGS | SETTINGS_BY_PRESET[preset],
        "progress": False,
    }


def load_corpus(directory):
    """Copy the images to ``CORPUS``, with a fixed timestamp, which is part of their cache keys."""
    memory = fsspec.filesystem("memory")
    for path in directory.rglob("*.jpg"):
        url = f"{CORPUS}/{path.relative_to(directory).as_posix()}"
        memory.pipe_file(url, path.read_bytes())
        memory.store[url.removeprefix("memory:/")].created = TIMESTAMP


def predict_scores(model, preset):
    """Return the fused scores of the test images, beside those of one source alone."""
    fused = model.predict(f"{CORPUS}/test", windows=preset.startswith("bosch"))
    return fused.join(model.predict(f"{CORPUS}/test", using="studio").add_suffix(" by studio"))


def draw_small_corpus(directory):
    with tempfile.TemporaryDirectory() as full_corpus:
        draw_corpus(full_corpus)
        for path in (*Path(full_corpus).glob(pattern) for pattern in IMAGE_PATTERNS):
            target = directory / path.relative_to(full_corpus)
            target.parent.mkdir(parents=True, exist_ok=True)
            with Image.open(path) as image:
                image.reduce(2).save(target, quality=60, optimize=True)


def store_preset(preset, directory, client):
    results = dfisher.run(url := f"memory://{preset}", client=client, **build_run_arguments(preset))
    fsspec.filesystem("memory").get(url, str(directory / "run"), recursive=True)
    results.table.to_csv(directory / "table.csv")
    (directory / "run" / "report.html").unlink()
    model = dfisher.Model.load(directory / "run")
    model.save(directory / "model")
    predict_scores(model, preset).to_csv(directory / "scores.csv")


def main():
    with (
        tempfile.TemporaryDirectory() as root,
        Client(processes=False, n_workers=1, dashboard_address="127.0.0.1:0") as client,
    ):
        draw_small_corpus(Path(root, "corpus"))
        load_corpus(Path(root, "corpus"))
        for preset in sys.argv[1:] or SETTINGS_BY_PRESET:
            store_preset(preset, Path(root, preset), client)
        target = Path(__file__).with_name(f"presets-{version('dfisher')}.zip")
        with zipfile.ZipFile(target, "x", zipfile.ZIP_DEFLATED) as archive:
            for path in sorted(filter(Path.is_file, Path(root).rglob("*"))):
                archive.writestr(path.relative_to(root).as_posix(), path.read_bytes())


if __name__ == "__main__":
    main()
