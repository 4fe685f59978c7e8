"""The cosines between two sets of packed vectors.

1-bit and 4-bit codes are multiplied as bytes, which is exact and several times faster than BLAS.
"""

from collections.abc import Iterator

import numpy as np

from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.strips import ROW_OFFSET, STRIP, add_strip_products, decode_next_blocks
from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load

_SLAB_BLOCKS = 32  # of each row, unpacked at a time


def compute_cosines(first: Packed, second: Packed) -> np.ndarray:
    """Return the cosine of each row of ``first`` with each of ``second``, or 0 for a zero row.

    If the rows of ``first`` have more blocks, only their leading ones are compared.
    """
    if first.max_level and second.max_level:
        offsets = [each.compute_offsets() for each in (first, second)]
        strips, first_squares, second_squares = _multiply_levels(
            *first, offsets[0], *second, offsets[1], first is second
        )
        products = np.hstack(strips)[:, : len(second.filled)]
        if first is second:
            products = np.tril(products) + np.tril(products, -1).T
    else:
        products, first_squares, second_squares = _multiply_floats(first, second)
    norms = np.sqrt(np.outer(first_squares, second_squares))
    return np.divide(products, norms, out=np.zeros_like(products), where=norms > 0)


def _multiply_floats(first: Packed, second: Packed) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The products, and the squared norms of the rows of each side."""
    products = np.zeros((len(first.filled), len(second.filled)), np.float32)
    first_squares, second_squares = (np.zeros(count, np.float32) for count in products.shape)
    first_slabs = _iterate_slabs(first, block_count := second.filled.shape[1])
    for right in _iterate_slabs(second, block_count):
        left = right if second is first else next(first_slabs)  # BLAS then computes one triangle.
        products += left @ right.T
        first_squares += np.vecdot(left, left)
        second_squares += np.vecdot(right, right)
    return products, first_squares, second_squares


def _iterate_slabs(vectors: Packed, block_count: int) -> Iterator[np.ndarray]:
    """Yield ranges of columns as float32, because whole rows would take too much memory."""
    indices = vectors.filled.cumsum(dtype=np.int32).reshape(vectors.filled.shape) - 1
    for start in range(0, block_count, _SLAB_BLOCKS):
        columns = np.s_[:, start : min(start + _SLAB_BLOCKS, block_count)]
        selected = indices[columns][vectors.filled[columns]]
        slab = Packed(vectors.filled[columns], vectors.scales[selected], vectors.codes[selected])
        yield slab.unpack()


@kernel
def _add_squares(levels: np.ndarray, offset: int, scales: np.ndarray, squares: np.ndarray) -> None:
    for row in lanes.find_nonzero(scales):
        values = load(levels, (row, 0), BLOCK) - offset
        squares[row] += lanes.reduce_sum(values * values) * scales[row] ** 2


@kernel
def _multiply_levels(
    row_filled: np.ndarray,
    row_scales: np.ndarray,
    row_codes: np.ndarray,
    row_cursors: np.ndarray,
    column_filled: np.ndarray,
    column_scales: np.ndarray,
    column_codes: np.ndarray,
    column_cursors: np.ndarray,
    is_symmetric: bool,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """As :func:`_multiply_floats`, with the products as (strips, rows, columns of a strip).

    If ``is_symmetric``, only the lower triangle is complete.
    """
    row_count, width = len(row_filled), len(column_filled) + -len(column_filled) % STRIP
    products = lanes.aligned_zeros(row_count * width).reshape(-1, row_count, STRIP)
    rows, columns = np.zeros((row_count, BLOCK), np.int8), np.zeros((width, BLOCK), np.int8)
    row_units, row_squares = np.zeros(row_count, np.float32), np.zeros(row_count, np.float32)
    column_units, column_squares = np.zeros(width, np.float32), np.zeros(width, np.float32)
    for block in range(column_filled.shape[1]):
        first = row_filled[:, block], row_scales, row_codes, row_cursors
        decode_next_blocks(*first, ROW_OFFSET, rows, row_units)
        _add_squares(rows, ROW_OFFSET, row_units, row_squares)
        second = column_filled[:, block], column_scales, column_codes, column_cursors
        decode_next_blocks(*second, 0, columns, column_units)
        _add_squares(columns, 0, column_units, column_squares)
        present = lanes.find_nonzero(row_units)
        for start in range(0, width, STRIP):
            while is_symmetric and len(present) and present[0] < start:
                present = present[1:]
            strip = columns[start:], column_units[start:], products[start // STRIP]
            add_strip_products(rows, row_units, present, *strip)
    return products, row_squares, column_squares[: len(column_filled)]
