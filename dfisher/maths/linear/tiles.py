"""The arithmetic on one block of a row and a *tile*: one block of each class, in the L1 cache.

For 1-bit and 4-bit codes, tiles hold integers, so that a register has more lanes: int16, or for the
scores of a training pass, int8. For other codes they hold float32. Each function
here selects its implementation by the tile's type, and is for kernels only.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import overload

from dfisher.maths.linear.codes import BLOCK, decode_block, decode_levels
from dfisher.maths.linear.strips import ROW_OFFSET
from dfisher.maths.simd import lanes
from dfisher.maths.simd.bits import multiply_adjacent, multiply_bytes
from dfisher.maths.simd.integers import convert_to_float, load_integers, store_integers
from dfisher.maths.simd.jit import FAST_MATH
from dfisher.maths.simd.lanes import load, store

MAX_INTEGER = 2**15 - 1
TERM_COUNT = 32
"""The floats that go with each block of a tile: two registers of the widest kind."""

# numba requires an implementation's signature, annotations included, to match its selector's.
# mypy: disable-error-code="no-untyped-def"


def _define_by_tile(select: Any) -> Any:
    """Make a kernel function from one that returns the implementation for a tile's type."""

    def function(*arguments: Any) -> Any:
        raise NotImplementedError

    overload(
        function,
        jit_options={"forceinline": True, "fastmath": set(FAST_MATH), "error_model": "numpy"},
        prefer_literal=True,
    )(select)
    return function


@_define_by_tile
def decode_row(tile, codes, index):
    """Block ``index`` of the codes, without its scale."""
    offset = ROW_OFFSET * (tile.dtype == types.int8)
    if tile.dtype == types.float32:
        return lambda tile, codes, index: decode_block(codes, index, 1)
    return lambda tile, codes, index: decode_levels(codes, index) + offset


@_define_by_tile
def store_factor(tile, terms, index, values, count):
    """Write float lanes as block ``index`` of ``tile``, for products with ``count`` partial sums.

    ``terms`` receives the unit of the integers, and their product with the rows' offset.
    """
    limit, width = 127 if tile.dtype == types.int8 else MAX_INTEGER, count.literal_value

    def store_rounded(tile, terms, index, values, count):
        peak = max(lanes.reduce_max(lanes.absolute(values)), np.float32(1e-30))
        start, first_term = np.intp(index) * BLOCK, np.intp(index) * TERM_COUNT
        store(tile, start, lanes.rint(values * (np.float32(limit) / peak)))
        store(terms, first_term, lanes.zeros(width) + peak * np.float32(1 / limit))
        if limit == 127:
            stored = load_integers(tile, start, BLOCK)
            offsets = multiply_bytes(stored * 0 + ROW_OFFSET, stored, width)
            store(terms, first_term + width, convert_to_float(offsets))

    def store_floats(tile, terms, index, values, count):
        store(tile, np.intp(index) * BLOCK, values)

    return store_floats if tile.dtype == types.float32 else store_rounded


@_define_by_tile
def multiply_row(tile, terms, index, row, count):
    """The product of block ``index`` of ``tile`` and ``row``, as ``count`` float32 partial sums."""
    width = count.literal_value

    def multiply_int8(tile, terms, index, row, count):
        sums = multiply_bytes(row, load_integers(tile, np.intp(index) * BLOCK, BLOCK), width)
        first_term = np.intp(index) * TERM_COUNT
        centred = convert_to_float(sums) - load(terms, first_term + width, width)
        return centred * load(terms, first_term, width)

    def multiply_int16(tile, terms, index, row, count):
        products = multiply_adjacent(row, load_integers(tile, np.intp(index) * BLOCK, BLOCK))
        unit = load(terms, np.intp(index) * TERM_COUNT, width)
        return convert_to_float(lanes.fold(products, width)) * unit

    def multiply_floats(tile, terms, index, row, count):
        return lanes.fold(load(tile, np.intp(index) * BLOCK, BLOCK) * row, width)

    return {types.int8: multiply_int8, types.int16: multiply_int16}.get(tile.dtype, multiply_floats)


@_define_by_tile
def add_row(tile, index, row, factor):
    """Add ``row`` times ``factor`` to block ``index`` of ``tile``. For int16, it is rounded."""

    def add_integers(tile, index, row, factor):
        start, multiple = np.intp(index) * BLOCK, np.int32(np.rint(factor))
        store_integers(tile, start, load_integers(tile, start, BLOCK) + row * multiple)

    def add_floats(tile, index, row, factor):
        start = np.intp(index) * BLOCK
        store(tile, start, load(tile, start, BLOCK) + row * factor)

    return add_integers if tile.dtype == types.int16 else add_floats
