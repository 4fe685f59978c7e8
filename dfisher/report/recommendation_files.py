"""``recommendations.csv``, and the stored table behind the curated list."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dfisher.comparison.findings import Difference
from dfisher.comparison.recommendations.pool import Pool
from dfisher.comparison.recommendations.records import Recommendations
from dfisher.sources.labels import IGNORE

CURATION_FILE = "curation.parquet"

_TEXT, _NUMBER, _COUNT = pa.string(), pa.float64(), pa.int64()
_RECOMMENDATION_COLUMNS = {
    "source": _TEXT,
    **dict.fromkeys(("gain", "gain_low", "gain_high"), _NUMBER),
    **dict.fromkeys(("recommendation", "reason"), _TEXT),
    **dict.fromkeys(("cleaned_gain", "cleaned_gain_low", "cleaned_gain_high"), _NUMBER),
    **dict.fromkeys(("images", "cleaned_images", "labelled_images_needed"), _COUNT),
    "more_would_help": _TEXT,
    "in_best_set": pa.bool_(),
}


def tabulate_recommendations(recommendations: Recommendations | None) -> pa.Table:
    """Return a row for each source that was judged."""
    rows = [
        each.model_dump()
        | _expand_gain("gain", each.gain)
        | _expand_gain("cleaned_gain", each.cleaned_gain)
        | {"source": name, "reason": ", ".join(each.reasons)}
        | {"in_best_set": name in found.best_set.sources}
        for found in filter(None, [recommendations])
        for name, each in found.sources.items()
    ]
    return pa.Table.from_pylist(rows, pa.schema(_RECOMMENDATION_COLUMNS))


def serialise_curation(pool: Pool, rows: np.ndarray, drop_reasons: np.ndarray) -> bytes:
    """Return Parquet with a row for each label of each image, and any reason to drop it."""
    table, is_kept = pool.table, pool.table.select_rows(rows[drop_reasons == ""])
    labels = table.labels
    if not pool.has_exclusive_classes:  # The one copy that stays takes the labels of the others.
        labels = labels.merge_groups(
            np.where(pool.clean, table.duplicate_groups, -1 - np.arange(len(table)))
        )
    entries = labels.take(rows).states.tocoo()
    is_shown = (
        ~is_kept[rows[entries.row]] | np.isin(labels.classes, pool.labels.classes)[entries.col]
    )
    unlabelled = np.setdiff1d(np.arange(len(rows)), entries.row[is_shown])
    indices = np.r_[entries.row[is_shown], unlabelled]
    columns = np.pad(entries.col[is_shown], (0, len(unlabelled)), constant_values=-1)
    is_ignored = np.pad(entries.data[is_shown] == IGNORE, (0, len(unlabelled)))
    texts = {
        "label": np.array([*labels.classes, ""], object)[columns],
        "source": table.get_source_names(rows[indices]),
        "state": np.where(is_ignored, "ignore", ""),
        "reason": drop_reasons[indices],
    }
    result = pa.table(
        {"path": table.get_paths(rows[indices])}
        | {name: pa.array(values, _TEXT) for name, values in texts.items()}
    )
    order, content = [(name, "ascending") for name in ("source", "path", "label")], io.BytesIO()
    pq.write_table(result.sort_by(order), content, compression="zstd")
    return content.getvalue()


def _expand_gain(name: str, gain: Difference) -> dict[str, float]:
    values = {name: gain.value, f"{name}_low": gain.low, f"{name}_high": gain.high}
    return {column: round(value, 3) for column, value in values.items()}
