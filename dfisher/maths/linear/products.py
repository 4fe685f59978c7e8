"""The two products of linear training, straight from packed vectors.

Weights have the shape (blocks, classes, 128). One block of every class's weights stays in the L1
cache, while that block of each row is decoded into registers and combined with the classes that
the row is paired with. So no row ever exists as floats, and empty blocks, screened pairs and zero
steps cost nothing.
"""

from functools import cache
from typing import NamedTuple, Self

import numpy as np

from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.strips import STRIP, multiply_weights
from dfisher.maths.linear.tiles import (
    MAX_INTEGER,
    TERM_COUNT,
    add_row,
    decode_row,
    multiply_row,
    store_factor,
)
from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import REGISTER, inline, kernel
from dfisher.maths.simd.lanes import aligned_zeros, load, prefetch, store

BATCH = 256
"""Rows that share one pass over the weights."""

_SKETCH_SLOTS, _SLOT_WIDTH = 128, 8
_DENSE_FRACTION = 0.68  # of a strip's pairs, above which scoring all of them is quicker
_MIN_ESTIMATED_CLASSES = STRIP // 2
_PART = 2 * REGISTER
_PREFETCH_LINES = 4  # of the next block's weights, for each row
_PREFETCH_VALUES = _PREFETCH_LINES * 16


class _Pairs(NamedTuple):
    """The (row, class) pairs of a batch, as compressed sparse rows."""

    rows: np.ndarray  # sorted by pair count so that branches are predictable
    filled: np.ndarray  # (blocks, len(rows))
    offsets: np.ndarray  # the index of each row's first code
    bounds: np.ndarray  # rows[i] has the pairs from bounds[i] to bounds[i + 1]
    classes: np.ndarray

    @classmethod
    def from_mask(
        cls, batch: Packed, weights: np.ndarray, mask: np.ndarray, listed: np.ndarray
    ) -> Self:
        """``listed`` marks the rows to visit, which include those with a pair."""
        fits = weights.shape == (batch.filled.shape[1], mask.shape[1], BLOCK)
        if not (fits and weights.dtype == np.float32 and weights.flags.c_contiguous):
            raise ValueError(f"weights {weights.shape} do not fit {batch.filled.shape[1]} blocks")
        counts, rows = np.count_nonzero(mask, axis=1), np.flatnonzero(listed)
        # Only integer sums can be reordered without one class's result depending on the others.
        if batch.max_level:
            rows = rows[np.argsort(counts[rows], kind="stable")]
        bounds = np.append(0, counts[rows].cumsum())
        indices = batch.compute_offsets()[rows], bounds, np.nonzero(mask[rows])[1]
        filled = _transpose_rows(batch.filled, rows)
        return cls(rows, filled, *(each.astype(np.uint64) for each in indices))

    @property
    def indices(self) -> tuple[np.ndarray, np.ndarray]:
        """The row and the class of each pair."""
        return self.rows.repeat(np.diff(self.bounds).astype(np.intp)), self.classes


class Sketcher(NamedTuple):
    """A random projection of centred rows that preserves inner products (Charikar et al. 2002).

    Each block is multiplied by random signs and folded into a slot of the sketch: the cost of one
    more class. Where there are fewer blocks than slots, each is used several times.
    """

    signs: np.ndarray  # (blocks, repeats, 128)
    centre: np.ndarray  # (slots, slot width): its sketch

    @classmethod
    def from_centre(cls, centre: np.ndarray, vectors: Packed) -> Self:
        """The sketcher for rows with the type of codes that ``vectors`` has."""
        signs = _draw_signs(len(centre))
        adjacent = 4 if vectors.max_level else 1  # products in one partial sum
        lane = np.arange(BLOCK)[:, None] // adjacent % _SLOT_WIDTH == np.arange(_SLOT_WIDTH)
        folded = (signs * centre[:, None]).reshape(-1, BLOCK) @ lane.astype(np.float32)
        sketch = np.zeros((_SKETCH_SLOTS, _SLOT_WIDTH), np.float32)
        np.add.at(sketch, np.arange(len(folded)) % _SKETCH_SLOTS, folded)
        return cls(signs, sketch)


def compute_scores(vectors: Packed, weights: np.ndarray) -> np.ndarray:
    """``vectors · weights``, shape (rows, classes)."""
    mask, batches = np.ones((BATCH, weights.shape[1]), bool), vectors.split(BATCH)
    return np.concatenate([compute_products(b, weights, mask[: len(b.filled)])[0] for b in batches])


def estimate_scores(vectors: Packed, weights: np.ndarray) -> np.ndarray:
    """As :func:`compute_scores`, but only as exact as training, where that is quicker."""
    class_count = weights.shape[1]
    if not vectors.max_level or class_count < _MIN_ESTIMATED_CLASSES:
        return compute_scores(vectors, weights)
    starts = np.arange(0, class_count, STRIP)
    strips = multiply_weights(*vectors, vectors.compute_offsets(), weights, starts)
    return np.hstack(strips)[:, :class_count]


def compute_products(
    batch: Packed, weights: np.ndarray, mask: np.ndarray, sketcher: Sketcher | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """A batch's scores (rows, classes) where ``mask`` is set, and an estimated Gram matrix.

    That is of the centred rows that have a score, and is empty without a ``sketcher``. With one,
    the scores of 1-bit and 4-bit codes are only as exact as training needs: to about 2%.
    """
    listed, starts = mask.any(axis=1), np.arange(0, mask.shape[1], STRIP)
    is_dense = np.add.reduceat(mask.sum(axis=0), starts) > _DENSE_FRACTION * STRIP * len(mask)
    is_dense &= bool(sketcher and batch.max_level)
    dense_classes = is_dense.repeat(STRIP)[: mask.shape[1]]
    mask = mask & ~dense_classes
    pairs = _Pairs.from_mask(batch, weights, mask, listed)
    signs = sketcher.signs if sketcher else np.empty((len(weights), 0, BLOCK), np.float32)
    tile = _allocate_tile(batch, mask.shape[1] + signs.shape[1], np.int8 if sketcher else np.int16)
    used = np.flatnonzero(mask.any(axis=0)).astype(np.uint64)
    sums, sketches = _compute_products(*batch[1:], weights, *pairs[1:], used, tile, signs)
    scores = np.zeros(mask.shape, np.float32)
    scores[pairs.indices] = sums
    if is_dense.any():
        strips = multiply_weights(*batch, batch.compute_offsets(), weights, starts[is_dense])
        scores[:, dense_classes] = np.hstack(strips)[:, : dense_classes.sum()]
    if sketcher:
        centred = np.zeros((len(mask), sketcher.centre.size), np.float32)
        centred[pairs.rows] = (sketches - sketcher.centre).reshape(-1, centred.shape[1])
        return scores, centred @ centred.T / signs.shape[1]
    return scores, np.empty((0, 0), np.float32)


def add_rows(
    weights: np.ndarray, batch: Packed, steps: np.ndarray, centre: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Add to each class's weights the rows minus ``centre``, each times its step (rows, classes).

    Return the squared norm of each class's change, and the change's product with ``centre``.
    """
    steps = steps.astype(np.float32)
    pairs = _Pairs.from_mask(batch, weights, steps != 0, steps.any(axis=1))
    tile = _allocate_tile(batch, steps.shape[1], np.int16)
    magnitudes = np.zeros((steps.shape[1], BATCH), np.float32)
    magnitudes[:, : len(steps)] = np.abs(steps.T)
    # An int16 sum cannot overflow if its factors, which are rounded, add up to this at most.
    budget = MAX_INTEGER // (batch.max_level or 1) - BATCH
    sizes = steps[pairs.indices], steps.sum(axis=0), magnitudes / budget, pairs.rows
    changed = np.flatnonzero(steps.any(axis=0)).astype(np.uint64)
    sums = _add_rows(*batch[1:], weights, *pairs[1:], changed, tile, *sizes, centre)
    return sums[0].sum(axis=1, dtype=np.float64), sums[1].sum(axis=1, dtype=np.float64)


def _allocate_tile(batch: Packed, block_count: int, integer: type[np.integer]) -> np.ndarray:
    """A flat array, so that a block's index needs no multiplication by a variable stride."""
    size = block_count * BLOCK
    return aligned_zeros(size).view(integer if batch.max_level else np.float32)[:size]


@cache
def _draw_signs(block_count: int) -> np.ndarray:
    shape = block_count, -(-_SKETCH_SLOTS // block_count), BLOCK
    return (np.random.default_rng(0).integers(2, size=shape) * 2 - 1).astype(np.float32)


@kernel
def _transpose_rows(filled: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """``filled[rows].T`` in C order, a cache line of each row at a time."""
    result = np.empty((filled.shape[1], len(rows)), np.bool_)
    for first in range(0, len(result), 64):
        for i in range(len(rows)):
            source, target = filled[rows[i], first : first + 64], result[first : first + 64, i]
            for block in range(len(source)):
                target[block] = source[block]
    return result


@inline
def _list_rows(filled: np.ndarray, block: int, present: np.ndarray) -> int:
    """List in ``present`` the rows that have this block, and return their number."""
    count = np.uint64(0)
    for row in range(filled.shape[1]):  # branchless, since the branch would be unpredictable
        present[count] = row
        count += np.uint64(filled[block, row])
    return np.intp(count)  # type: ignore[return-value]


@inline
def _advance_cursor(scales: np.ndarray, codes: np.ndarray, cursors: np.ndarray, row: int) -> int:
    """Return the index of the row's next block, and prefetch its later ones."""
    index = cursors[row]
    cursors[row] = index + np.uint64(1)
    prefetch(codes, (index + np.uint64(4), 0), 1)
    prefetch(scales, index + np.uint64(4), 1)
    return index


@inline
def _prefetch_weights(weights: np.ndarray, block: int, part: int) -> None:
    if part * _PREFETCH_VALUES < weights.shape[1] * BLOCK:
        prefetch(weights, (block, 0, part * _PREFETCH_VALUES), _PREFETCH_LINES)


@kernel
def _compute_products(
    scales: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    filled: np.ndarray,
    cursors: np.ndarray,
    bounds: np.ndarray,
    classes: np.ndarray,
    used: np.ndarray,
    tile: np.ndarray,
    signs: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """The product of each pair, and the rows' sketches."""
    (block_count, row_count), class_count, repeats = filled.shape, weights.shape[1], signs.shape[1]
    sums = aligned_zeros(len(classes) * REGISTER)
    slot_count = _SKETCH_SLOTS if repeats else 0
    slots = aligned_zeros(slot_count * row_count * _SLOT_WIDTH)
    sketches = slots.reshape(slot_count, row_count, _SLOT_WIDTH)
    terms = aligned_zeros((class_count + repeats) * TERM_COUNT)
    present = np.empty(row_count, np.uint32)
    for block in range(block_count):
        count = _list_rows(filled, block, present)
        if not count:
            continue
        for c in used:
            store_factor(tile, terms, c, load(weights, (block, c, 0), BLOCK), REGISTER)
        for k in range(repeats):
            factor = load(signs, (block, k, 0), BLOCK)
            store_factor(tile, terms, np.uint64(class_count + k), factor, _SLOT_WIDTH)
        for i in range(count):
            row = present[i]
            if len(used):
                _prefetch_weights(weights, block + 1, i)
            index = _advance_cursor(scales, codes, cursors, row)
            values, scale = decode_row(tile, codes, index), scales[index]
            for k in range(repeats):
                position = ((block * repeats + k) % _SKETCH_SLOTS, row, 0)
                part = multiply_row(tile, terms, np.uint64(class_count + k), values, _SLOT_WIDTH)
                store(sketches, position, load(sketches, position, _SLOT_WIDTH) + part * scale)
            for pair in range(bounds[row], bounds[row + np.uint32(1)]):
                products = multiply_row(tile, terms, classes[pair], values, REGISTER)
                start = np.intp(pair) * REGISTER
                store(sums, start, load(sums, start, REGISTER) + products * scale)
    result = sums.reshape(len(classes), REGISTER).sum(axis=1)
    by_row = np.empty((row_count, slot_count, _SLOT_WIDTH), np.float32)
    for slot in range(slot_count):
        for i in range(row_count):
            store(by_row, (i, slot, 0), load(sketches, (slot, i, 0), _SLOT_WIDTH))
    return result, by_row


@kernel
def _add_rows(
    scales: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    filled: np.ndarray,
    cursors: np.ndarray,
    bounds: np.ndarray,
    classes: np.ndarray,
    changed: np.ndarray,
    tile: np.ndarray,
    sizes: np.ndarray,
    totals: np.ndarray,
    magnitudes: np.ndarray,
    rows: np.ndarray,
    centre: np.ndarray,
) -> np.ndarray:
    """Sum each block's steps in ``tile``, in units that fill its range, and then add them."""
    class_count = weights.shape[1]
    sums = aligned_zeros(2 * class_count * REGISTER).reshape(2, class_count, REGISTER)
    units, inverses = np.empty(class_count, np.float32), np.empty(class_count, np.float32)
    present, row_scales = np.empty(filled.shape[1], np.uint32), aligned_zeros(BATCH)
    for block in range(len(filled)):
        count = _list_rows(filled, block, present)
        store(row_scales, 0, lanes.zeros(BATCH))
        for i in range(count):
            row_scales[np.uint64(rows[present[i]])] = scales[cursors[present[i]]]
        for c in changed:
            total = lanes.reduce_sum(load(magnitudes, (c, 0), BATCH) * load(row_scales, 0, BATCH))
            units[c] = max(total, np.float32(1e-30))
            inverses[c] = np.float32(1) / units[c]
        for i in range(count):
            row = present[i]
            _prefetch_weights(weights, block + 1, i)
            index = _advance_cursor(scales, codes, cursors, row)
            values, scale = decode_row(tile, codes, index), scales[index]
            for pair in range(bounds[row], bounds[row + np.uint32(1)]):
                other = classes[pair]
                add_row(tile, other, values, sizes[pair] * scale * inverses[other])
        for c in changed:
            square = dot = lanes.zeros(REGISTER)
            unit, total = units[c], totals[c]
            for start in range(0, BLOCK, _PART):  # A whole block would not fit the registers.
                mean, position = load(centre, (block, start), _PART), (block, c, start)
                change = load(tile, np.intp(c) * BLOCK + start, _PART) * unit - mean * total
                store(tile, np.intp(c) * BLOCK + start, lanes.zeros(_PART))
                store(weights, position, load(weights, position, _PART) + change)
                square += lanes.fold(change * change, REGISTER)
                dot += lanes.fold(change * mean, REGISTER)
            store(sums, (0, c, 0), load(sums, (0, c, 0), REGISTER) + square)
            store(sums, (1, c, 0), load(sums, (1, c, 0), REGISTER) + dot)
    return sums
