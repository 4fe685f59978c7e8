"""Validation of estimators' parameters, and operations on NumPy or Dask matrices."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import pydantic
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
lazy import dask

from dfisher.errors import DfisherError

Matrix = Any
"""A NumPy array, or a Dask array whose blocks are whole rows of known number."""

Seed = int | np.random.RandomState | None

DTYPES = [np.float64, np.float32, np.uint8]
"""The types that are read as they are. Any other becomes the first."""

_BLOCK_VALUES = 2**21  # A block and its float32 copy stay in the last-level cache


class BadInputError(DfisherError, ValueError):
    """A bad parameter or array. It is a ``ValueError``, as scikit-learn expects."""


@contextmanager
def validating_parameters(estimator: BaseEstimator, **renamed: str) -> Iterator[None]:
    """Raise settings errors as BadInputError, with parameter names mapped by ``renamed``."""
    owner = type(estimator).__name__
    try:
        yield
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        given = [f"{renamed.get(str(name), name)}={first['input']!r}" for name in first["loc"][:1]]
        reason = first["msg"].removeprefix("Value error, ")
        raise BadInputError(f"{owner} cannot have {''.join(given) or 'these'}: {reason}.") from None
    except ValueError as error:
        raise BadInputError(f"{owner} has a bad parameter: {error}.") from None


def create_generator(random_state: Seed) -> np.random.Generator:
    """NumPy's generator, from scikit-learn's kinds of seed."""
    return np.random.default_rng(check_random_state(random_state).randint(2**31))


def is_lazy(x: Any) -> bool:
    return "dask.array" in sys.modules and isinstance(x, sys.modules["dask.array"].Array)


def validate_matrix(estimator: BaseEstimator, x: Any, *, reset: bool, **checks: Any) -> Matrix:
    """Validate ``x``. A Dask array stays lazy, and each block is checked when it is computed."""
    if not reset:
        check_is_fitted(estimator)
    if not is_lazy(x):
        return validate_data(estimator, x, reset=reset, dtype=DTYPES, **checks)
    if np.isnan(x.shape).any():
        x = x.copy().compute_chunk_sizes()
    if x.ndim != 2 or not x.size:
        raise BadInputError(f"Expected a 2D array with rows and columns, got shape {x.shape}.")
    validate_data(estimator, x, reset=reset, skip_check_array=True)
    dtype = x.dtype if x.dtype in DTYPES else DTYPES[0]
    check = partial(check_array, dtype=dtype, ensure_min_samples=0)
    return x.rechunk({1: -1}).map_blocks(check, meta=np.empty((0, 0), dtype))


def map_row_blocks[T](function: Callable[[np.ndarray], T], x: Matrix) -> list[T]:
    """Apply ``function`` to each block of rows, in order. Dask blocks run on their workers."""
    if is_lazy(x):
        return [*results for results in _map_blocks(x, partial(map_row_blocks, function))]
    step = max(_BLOCK_VALUES // x.shape[1], 1)
    return [function(x[start : start + step]) for start in range(0, x.shape[0], step)]


def map_rows(function: Callable[[np.ndarray], np.ndarray], x: Matrix) -> Matrix:
    """Apply a function that gives a value or a row for each row. A Dask array stays lazy."""
    if not is_lazy(x):
        return np.concatenate(map_row_blocks(function, x) or [function(x)])
    meta = function(np.empty((0, x.shape[1]), x.dtype))
    layout = {"chunks": (x.chunks[0], meta.shape[1:])} if meta.ndim == 2 else {"drop_axis": 1}
    return x.map_blocks(partial(map_rows, function), meta=meta, **layout)


def sample_rows(x: Matrix, max_rows: int, rng: np.random.Generator) -> np.ndarray:
    """Up to ``max_rows`` rows in random order: the same ones however ``x`` is chunked."""
    rows = rng.choice(x.shape[0], min(max_rows, x.shape[0]), replace=False)
    if not is_lazy(x):
        return x[rows]
    order, starts = np.argsort(rows), np.cumsum([0, *x.chunks[0]])
    groups = np.split(rows[order], np.searchsorted(rows[order], starts[1:-1]))
    offsets = [group - start for group, start in zip(groups, starts[:-1], strict=True)]
    sample = np.empty((len(rows), x.shape[1]), x.dtype)
    sample[order] = np.concatenate(_map_blocks(x, partial(np.take, axis=0), offsets))
    return sample


def _map_blocks[T](x: Matrix, function: Callable[..., T], *extras: list[Any]) -> tuple[T, ...]:
    blocks = x.to_delayed().ravel()
    return dask.compute(*map(dask.delayed(function), blocks, *extras, strict=True))
