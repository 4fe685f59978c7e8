"""A run of a second or two, and the outcome that injected faults must not change."""

import json
from pathlib import Path

import numpy as np

import dfisher
from dfisher.demo import draw_corpus
from dfisher.storage.inventory import compute_artifact_stamps
from dfisher.storage.store import Store

SETTINGS = {
    "preset": "paper",
    "channels.sift.step": 12,
    "vocabulary.gaussians": 8,
    "vocabulary.dimensions": 16,
    "sample.descriptors": 20_000,
    "classifier.c": 4,
    "classifier.partitions": 2,
    "study.labels": False,
    "study.curves": False,
    "study.equal_size": False,
}


def draw_corpus_subset(directory, per_class=20):
    """Write the first `per_class` images of each demo class, and the demo's corrupt file."""
    draw_corpus(directory)
    for file in Path(directory).rglob("[0-9]*.jpg"):
        if int(file.stem) >= per_class or file.parent.parent.name in ("studio", "val"):
            file.unlink()
    return directory


def build_run_arguments(corpus, **settings):
    """The keyword arguments of `dfisher.Run`."""
    return {
        "train": {name: f"{corpus}/{name}" for name in ("field", "web")},
        "test": f"{corpus}/test",
        "settings": SETTINGS | settings,
        "progress": False,
    }


def build_command(corpus, output_directory, **settings):
    """The command-line arguments of the same run."""
    arguments = ["run", "--out", str(output_directory), "--test", f"{corpus}/test"]
    arguments += [f"--train={name}={corpus}/{name}" for name in ("field", "web")]
    return arguments + [f"--set={k}={json.dumps(v)}" for k, v in (SETTINGS | settings).items()]


def read_outcome(corpus, output_directory, **options):
    """Verify a complete run, and return its vectors and its mAP by row."""
    inspection = dfisher.inspect(output_directory, options.get("storage_options"), verify=True)
    assert (inspection.state, inspection.faults) == ("complete", {})
    with dfisher.Run(output_directory, **build_run_arguments(corpus), **options) as run:
        vectors = {
            name: [run.store.read(artifact_name) for artifact_name in encoded.pieces["sift"]]
            for name, encoded in run.encode().items()
        }
        return vectors, run.store.read_json("results.json")["mAP"]


def assert_same_outcome(actual, expected):
    np.testing.assert_equal(actual[0], expected[0])
    assert actual[1].keys() == expected[1].keys()
    for row, score in expected[1].items():
        assert score is actual[1][row] is None or abs(actual[1][row] - score) <= 0.2


def get_artifact_stamps(output_directory):
    """For each complete artifact of a local run, a hash of its files' modification times."""
    return compute_artifact_stamps(Store(str(output_directory)).list_files())


def flip_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def find_largest_chunk(output_directory, kind="vectors"):
    """The largest chunk file below `kind`, and the name of its artifact."""
    file = max(
        sorted(Path(output_directory, kind).rglob("c.*")), key=lambda file: file.stat().st_size
    )
    return file, file.parents[1].relative_to(output_directory).as_posix()
