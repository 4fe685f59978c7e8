"""Figure 1 of Perronnin et al.: vectors grow sparser with K, and the power undoes it."""

import io
from typing import Any

import numpy as np
import pandas as pd
lazy from matplotlib.figure import Figure

from dfisher.api.runs import Run
from dfisher.learners.protocol import EncodedChunk
from dfisher.learners.scoring import map_vectors
from dfisher.maths.linear.codes import Packed
from dfisher.protocols.common import Path, open_run, save_table

_PANELS = (16, 1.0), (64, 1.0), (256, 1.0), (256, 0.5)
_NEAR = 0.1  # of the values' root mean square


def figure1(source: Path, out: Path, **arguments: Any) -> pd.DataFrame:
    """Plot the first value of each image's L2-normalised vector into ``figure1.png``.

    The table gives the share of those values that lie near zero.
    """
    figure, rows = Figure(figsize=(11, 2.7), layout="constrained"), []
    with open_run(out, arguments, train={"images": source}) as run:
        for axes, (gaussians, power) in zip(figure.subplots(1, len(_PANELS)), _PANELS, strict=True):
            fisher = {"pyramid": ["1x1"], "power": power, "codes": "float16"}
            panel = run.vary({"vocabulary.gaussians": gaussians, "fisher": fisher})
            values = panel.attempt(_gather_first_values)
            limit = np.percentile(np.abs(values), 99.5)
            axes.hist(values, bins=61, range=(-limit, limit))
            axes.set_title(f"K = {gaussians}" + ", power 0.5" * (power < 1))
            axes.locator_params(nbins=4)
            near = np.abs(values) < _NEAR * np.sqrt(np.mean(values**2))
            rows.append((gaussians, power, 100 * near.mean()))
        figure.supylabel("images", fontsize="medium")
        figure.savefig(png := io.BytesIO(), format="png", dpi=100)
        run.store.write_file("figure1.png", png.getvalue())
        return save_table(
            run, "figure1.csv", pd.DataFrame(rows, columns=["K", "power", "% near zero"])
        )


def _gather_first_values(run: Run) -> np.ndarray:
    table, channel = run._build_table(), next(iter(run.settings.channels))
    parts = map_vectors(
        run.context, "Reading vectors", _read_first_values, table, [channel], table.usable
    )
    return np.concatenate(parts)


def _read_first_values(chunk: EncodedChunk) -> np.ndarray:
    return Packed.from_arrays(*chunk.vectors.values()).unpack()[:: len(chunk.views), 0][
        chunk.images
    ]
