"""Tables 1 and 2 of Perronnin et al.: what each improvement is worth on PASCAL VOC 2007."""

import os
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dfisher.api.runs import Run
from dfisher.audit.issues import IssueType
from dfisher.dataset.corpus import fingerprint_labels
from dfisher.execution.context import CacheKey
from dfisher.learners.scoring import predict_images
from dfisher.maths.statistics.metrics import compute_average_precision
from dfisher.protocols.common import Path, open_run, save_table, write_leaks
from dfisher.storage.artifacts import Arrays
from dfisher.storage.fingerprints import compute_fingerprint


class _Variant(NamedTuple):
    power: bool
    l2: bool
    pyramid: bool

    @property
    def settings(self) -> dict[str, Any]:
        changes = {"fisher.power": 0.5 if self.power else 1, "fisher.l2": self.l2}
        return changes if self.pyramid else {**changes, "fisher.pyramid": ["1x1"]}


_COLUMNS = "SIFT", "colour", "SIFT + colour"
_PUBLISHED = {
    _Variant(False, False, False): (47.9, 34.2, 45.9),
    _Variant(True, False, False): (54.2, 45.9, 57.6),
    _Variant(False, True, False): (51.8, 40.6, 53.9),
    _Variant(False, False, True): (50.3, 37.5, 49.0),
    _Variant(True, True, False): (55.3, 47.1, 58.0),
    _Variant(True, False, True): (55.3, 46.5, 57.5),
    _Variant(False, True, True): (55.5, 45.8, 56.9),
    _Variant(True, True, True): (58.3, 50.9, 60.3),
}
_STANDARD, *_, _IMPROVED = _PUBLISHED


def table1(voc: Path, out: Path, **arguments: Any) -> pd.DataFrame:
    """Test mAP with and without each of the three improvements, for SIFT, colour and both.

    The rows share their descriptors and vocabularies.
    """
    rows = []
    with _open_voc_run(voc, out, arguments) as run:
        for variant, published in _PUBLISHED.items():
            row: dict[str, Any] = dict(zip(("PN", "L2", "SP"), variant, strict=True))
            for name, ours, theirs in zip(
                _COLUMNS, _measure_variant(run, variant), published, strict=True
            ):
                row |= {name: ours, f"{name} (paper)": theirs}
            rows.append(row)
        return save_table(run, "table1.csv", pd.DataFrame(rows))


def table2(voc: Path, out: Path, **arguments: Any) -> pd.DataFrame:
    """The paper's own three rows of its comparison with the state of the art."""
    methods = {
        "Standard FK (SIFT)": (_STANDARD, 0),
        "IFK (SIFT)": (_IMPROVED, 0),
        "IFK (SIFT + colour)": (_IMPROVED, 2),
    }
    with _open_voc_run(voc, out, arguments) as run:
        rows = [
            (name, _measure_variant(run, variant)[column], _PUBLISHED[variant][column])
            for name, (variant, column) in methods.items()
        ]
        return save_table(run, "table2.csv", pd.DataFrame(rows, columns=["method", "mAP", "paper"]))


def _open_voc_run(voc: Path, out: Path, arguments: dict[str, Any]) -> Run:
    root = os.fspath(voc).partition("#")[0]
    run = open_run(out, arguments, train={"voc": f"{root}#trainval"}, test=f"{root}#test")
    return run.vary(
        {"channels.colour": True, "images.store_descriptors": True, "audit.leaks": "list"}
    )


def _measure_variant(run: Run, variant: _Variant) -> np.ndarray:
    """The three figures of one row. They are stored, so that its vectors need not be."""
    corpora = run.list_images().by_name.values()
    images = [(each.manifest.chunk_names, fingerprint_labels(each.labels)) for each in corpora]
    run = run.vary(variant.settings)
    channels = [channel.description for channel in run.settings.channels.values()]
    inputs = {"settings": run.settings.model_dump(mode="json"), "channels": channels}
    key = CacheKey("protocols", {**inputs, "images": compute_fingerprint(images)})

    def compute_row() -> Arrays:
        row = {"mAP": run.attempt(_compute_mean_aps)}
        if not (variant.power and variant.l2):  # Float vectors take up to 8 GB a row.
            for encoded in run.encode().values():
                for directory in encoded.directories.values():
                    run.store.remove(directory)
        return row

    return run.context.cache_arrays("Measuring a variant", key, compute_row)["mAP"]


def _compute_mean_aps(run: Run) -> np.ndarray:
    model, (table, issues) = run.train()["voc"].model, run._audit_images()
    write_leaks(run, [issues.select(IssueType.LEAK)])
    by_channel, test = (
        {each.channels: each for each in model.classifiers},
        table.select_sources("test"),
    )
    scores = [
        predict_images(run.context, f"Scoring test ({name})", by_channel[name,], table, test).scores
        for name in ("sift", "colour")
    ]
    targets = table.labels.to_targets(np.flatnonzero(test), model.classes)
    scores.append(np.mean(scores, axis=0))
    return np.array([100 * np.nanmean(compute_average_precision(each, targets)) for each in scores])
