"""Ridge regression over the image table's stored vectors, for any rows and labels."""

import numpy as np

from dfisher.config.settings import Settings
from dfisher.dataset.image_table import ImageTable
from dfisher.execution.context import Context
from dfisher.features.analysis_channels import list_analysis_channels
from dfisher.learners.ridge.gram import GramSolver
from dfisher.learners.ridge.moments import MomentSolver
from dfisher.learners.ridge.problems import (
    LabelledRows,
    RidgeProblem,
    RidgeSolver,
    sample_test_rows,
)
from dfisher.learners.ridge.streaming import StreamingSolver
from dfisher.maths.linear.codes import BLOCK

__all__ = [
    "GramSolver",
    "LabelledRows",
    "MomentSolver",
    "RidgeProblem",
    "RidgeSolver",
    "choose_ridge_solver",
    "open_ridge_solver",
    "sample_test_rows",
]

_MAX_MOMENT_LENGTH = 4096  # XᵀX is then 134 MB
_MAX_GRAM_COLUMNS = 8192
_MAX_GRAM_CELLS = 10**8  # 400 MB
_MAX_GRAM_PRODUCTS = 2**42  # multiplications: about half a minute of one core, with 4-bit codes


def open_ridge_solver(context: Context, table: ImageTable) -> RidgeSolver | None:
    """Return the solver that suits the table's size, or None if no channel stores vectors.

    This may run a stage, so call it outside any cached one: a resumed run must record it too.
    """
    settings = context.settings
    channels = tuple(list_analysis_channels(settings))
    if not channels:
        return None
    chunk = table.find_chunks(table.usable)[0]
    artifacts = (table.vector_artifacts[name][chunk] for name in channels)
    length = BLOCK * sum(int(context.store.read(name, ["blocks"])["blocks"]) for name in artifacts)
    test_count = int(np.count_nonzero(table.select_sources("test")))
    counts = int(np.count_nonzero(table.usable)) - test_count, test_count
    if (solver_type := choose_ridge_solver(settings, *counts, length)) is not GramSolver:
        return solver_type(context, table, channels)
    solver = GramSolver(context, table, channels)
    _ = solver.tiles
    return solver


def choose_ridge_solver(
    settings: Settings, column_count: int, test_count: int, length: int
) -> type:
    """Return the solver's class, for ``column_count`` images to train on, of ``length`` values."""
    # With one source there is nothing to recommend, and only the label check would use it.
    is_comparison = len(settings.train) > 1
    cell_count = (column_count + test_count * is_comparison) * column_count
    max_products = _MAX_GRAM_PRODUCTS // (1 if is_comparison else 4)
    is_short = length <= _MAX_MOMENT_LENGTH
    if (
        column_count <= (_MAX_MOMENT_LENGTH if is_short else _MAX_GRAM_COLUMNS)
        and cell_count <= _MAX_GRAM_CELLS
        and (cell_count - column_count**2 // 2) * length <= max_products
    ):
        return GramSolver
    return MomentSolver if is_short else StreamingSolver
