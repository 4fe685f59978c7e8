"""Predictions as tables. NaN scores, of an unreadable image, give empty cells."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dfisher.maths.statistics.calibration import Calibration
lazy from dfisher.comparison.performance import ModelSummary

WINDOW_COLUMNS = tuple(f"window {side}" for side in ("left", "top", "right", "bottom"))


def tabulate_scores(columns: Sequence[str], scores: np.ndarray) -> pa.Table:
    # The file's first column is called "image".
    names = ["image (class)" if name == "image" else name for name in columns]
    return pa.table([pa.array(each, mask=np.isnan(each)) for each in scores.T], names)


def tabulate_confusion(model: ModelSummary) -> pa.Table:
    schema = {"label": pa.string(), "predicted_label": pa.string(), "image_count": pa.int64()}
    return pa.Table.from_pylist([*map(dict, model.confusion)], pa.schema(schema))


def tabulate_labels(
    classes: Sequence[str], calibration: Calibration, top_k: int, scores: np.ndarray
) -> pa.Table:
    """Return the ``top_k`` likeliest classes. Any window columns of ``scores`` come last."""
    scores, windows = np.hsplit(scores, [len(classes)])
    probabilities = calibration.compute_probabilities(scores)
    if calibration.thresholds is None:  # Scores also order the probabilities that round to 0.
        order = np.argsort(-scores, axis=1, kind="stable")
    else:
        probabilities[probabilities < calibration.thresholds] = np.nan
        order = np.argsort(-probabilities, axis=1, kind="stable")
    columns = {}
    for rank, indices in enumerate(order.T[:top_k], 1):
        values, suffix = probabilities[np.arange(len(scores)), indices], f"_{rank}" * (rank > 1)
        columns[f"label{suffix}"] = pa.array(classes).take(pa.array(indices, mask=np.isnan(values)))
        columns[f"probability{suffix}"] = pa.array(values, mask=np.isnan(values))
    return pa.table(columns | dict(zip(WINDOW_COLUMNS, windows.T, strict=False)))
