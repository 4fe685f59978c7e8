"""Dense products of 1-bit or 4-bit rows with strips of columns, as bytes, a block at a time.

A strip's sums stay in registers, so a pair costs under half of what it does in a sparse product.
"""

import numpy as np

from dfisher.maths.linear.codes import BLOCK, decode_levels
from dfisher.maths.simd import lanes
from dfisher.maths.simd.bits import multiply_adjacent, multiply_quads
from dfisher.maths.simd.integers import convert_to_float, load_integers, store_integers
from dfisher.maths.simd.jit import inline, kernel
from dfisher.maths.simd.lanes import aligned_zeros, load, prefetch, store

STRIP = 32
"""The columns of a strip."""
ROW_OFFSET = 7
"""Makes a row's levels unsigned, as one side of a product of bytes must be."""

_MAX_COLUMN_LEVEL = 36  # An int16 holds the sum of 64 products of this and a row's 14.
_QUADS = BLOCK // 4  # int32 that each hold four levels


@kernel
def multiply_weights(
    filled: np.ndarray,
    scales: np.ndarray,
    codes: np.ndarray,
    cursors: np.ndarray,
    weights: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """The products (strips, rows, STRIP) with the strips of classes from each of ``starts``.

    ``weights`` (blocks, classes, 128) are rounded, each block to 73 levels.
    """
    row_count, class_count = len(filled), weights.shape[1]
    products = aligned_zeros(len(starts) * row_count * STRIP).reshape(-1, row_count, STRIP)
    rows, row_scales = np.zeros((row_count, BLOCK), np.int8), np.zeros(row_count, np.float32)
    columns, column_scales = np.zeros((STRIP, BLOCK), np.int8), np.zeros(STRIP, np.float32)
    for block in range(len(weights)):
        decode_next_blocks(filled[:, block], scales, codes, cursors, ROW_OFFSET, rows, row_scales)
        present = lanes.find_nonzero(row_scales)
        for strip, start in enumerate(starts):
            for column in range(min(STRIP, class_count - start)):
                prefetch(weights, (block + 1, start + column, 0), 8)
                values = load(weights, (block, start + column, 0), BLOCK)
                peak = max(lanes.reduce_max(lanes.absolute(values)), np.float32(1e-30))
                store(columns, (column, 0), lanes.rint(values * (_MAX_COLUMN_LEVEL / peak)))
                column_scales[column] = peak / _MAX_COLUMN_LEVEL
            add_strip_products(rows, row_scales, present, columns, column_scales, products[strip])
    return products


@kernel
def decode_next_blocks(
    filled: np.ndarray,
    scales: np.ndarray,
    codes: np.ndarray,
    cursors: np.ndarray,
    offset: int,
    levels: np.ndarray,
    level_scales: np.ndarray,
) -> None:
    """Decode the next block of each ``filled`` row into ``levels``, plus ``offset``.

    ``level_scales`` receives its scale, or zero if it is empty.
    """
    level_scales[:] = 0
    for row in lanes.find_nonzero(filled):
        index = cursors[row]
        cursors[row] += 1
        prefetch(codes, (index + 2, 0), 1)
        store_integers(levels, (row, 0), decode_levels(codes, index) + offset)
        level_scales[row] = scales[index]


@kernel
def add_strip_products(
    rows: np.ndarray,
    row_scales: np.ndarray,
    present: np.ndarray,
    columns: np.ndarray,
    column_scales: np.ndarray,
    products: np.ndarray,
) -> None:
    """Add to ``products`` (rows, STRIP) one block of the ``present`` rows times the columns'."""
    row_quads, column_quads = rows.view(np.int32), columns.view(np.int32)
    tile = aligned_zeros(_QUADS * STRIP).view(np.int32).reshape(_QUADS, STRIP)
    for column in range(STRIP):
        for quad in range(_QUADS):
            tile[quad, column] = column_quads[column, quad]
    excess = _multiply_row(tile, np.full((1, _QUADS), ROW_OFFSET * 0x01010101, np.int32), 0)
    scales = load(column_scales, 0, STRIP)
    for row in present:
        exact = _multiply_row(tile, row_quads, row) - excess
        store(
            products, (row, 0), load(products, (row, 0), STRIP) + exact * scales * row_scales[row]
        )


@inline
def _multiply_row(tile: np.ndarray, row_quads: np.ndarray, row: int) -> lanes.Lanes:
    sums = multiply_quads(load_integers(tile, (0, 0), STRIP), row_quads[row, 0])
    for quad in range(1, _QUADS):
        sums += multiply_quads(load_integers(tile, (quad, 0), STRIP), row_quads[row, quad])
    return convert_to_float(multiply_adjacent(sums, sums * 0 + 1))
