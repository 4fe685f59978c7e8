"""Packed vectors: the one codec through which vectors are stored and read.

A vector is cut into blocks of 128 values, which at 64 dimensions is one Gaussian in one region.
A block of zeros costs one bit. Any other has a float32 scale and a code for each value.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numba import types
from numba.extending import overload

from dfisher.maths.simd import lanes
from dfisher.maths.simd.bits import expand_signs, split_nibbles
from dfisher.maths.simd.integers import convert_to_float, load_integers
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load, store

BLOCK = 128
_HALF = BLOCK // 2

Codes = Literal["1bit", "4bit", "8bit", "float16", "float32"]

# Kernels distinguish the formats by the dtype and the number of a block's items.
_LAYOUTS: dict[str, tuple[type[np.generic], int]] = {
    "1bit": (np.uint64, 2),
    "4bit": (np.uint8, _HALF),
    "8bit": (np.uint8, BLOCK),
    "float16": (np.uint16, BLOCK),
    "float32": (np.float32, BLOCK),
}


class Packed(NamedTuple):
    """Rows of vectors. The filled blocks lie one after another, row by row."""

    filled: np.ndarray  # (rows, blocks) bool
    scales: np.ndarray  # (filled blocks,) float32
    codes: np.ndarray  # (filled blocks, items)

    @classmethod
    def from_vectors(
        cls, vectors: Iterable[np.ndarray], rows: int, length: int, kind: Codes
    ) -> Self:
        """Pack exactly ``rows`` vectors, each with ``length`` values in any shape."""
        dtype, items = _LAYOUTS[kind]
        filled = np.empty((rows, -(-length // BLOCK)), bool)
        scales, codes = np.empty(filled.size, np.float32), np.empty((filled.size, items), dtype)
        end = 0
        for row, vector in zip(filled, vectors, strict=True):
            values = np.ascontiguousarray(vector, np.float32).reshape(length)
            if length % BLOCK:
                values = np.pad(values, (0, -length % BLOCK))
            end = _pack_blocks(values.reshape(-1, BLOCK), row, scales, codes, end)
        return cls(filled, scales[:end], codes[:end])

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """The rows of all ``parts``, in order."""
        return cls._make(np.concatenate(arrays) for arrays in zip(*parts, strict=True))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """The inverse of :meth:`to_arrays`."""
        filled = np.unpackbits(arrays["filled"], axis=1, count=int(arrays["blocks"]))
        return cls(filled.view(bool), arrays["scales"], arrays["codes"])

    def to_arrays(self) -> dict[str, np.ndarray]:
        """The form that is stored."""
        blocks, filled = np.array(self.filled.shape[1]), np.packbits(self.filled, axis=1)
        return {"blocks": blocks, "filled": filled, "scales": self.scales, "codes": self.codes}

    @property
    def max_level(self) -> int | None:
        """The largest magnitude from :func:`decode_levels`, or None if that does not apply."""
        return {2: 1, _HALF: 7}.get(self.codes.shape[1])

    def compute_offsets(self) -> np.ndarray:
        """The index of each row's first filled block, and then the number of filled blocks."""
        return _compute_offsets(self.filled)

    def take(self, rows: np.ndarray) -> Self:
        """A copy of the given rows."""
        offsets = self.compute_offsets()
        counts = np.diff(offsets)[rows]
        blocks = np.repeat(offsets[rows] - counts.cumsum() + counts, counts)
        blocks += np.arange(len(blocks))
        return type(self)(self.filled[rows], self.scales[blocks], self.codes.take(blocks, axis=0))

    def truncate(self, block_count: int) -> Self:
        """A copy of the first ``block_count`` blocks of each row."""
        kept = np.flatnonzero(self.filled.nonzero()[1] < block_count)
        filled = self.filled[:, :block_count].copy()
        return type(self)(filled, self.scales[kept], self.codes.take(kept, axis=0))

    def split(self, size: int = 1) -> list[Self]:
        """Views of ``size`` rows at a time."""
        starts = self.compute_offsets().tolist()
        parts = []
        for row in range(0, len(self.filled), size):
            blocks = slice(starts[row], starts[min(row + size, len(self.filled))])
            filled = self.filled[row : row + size]
            parts.append(type(self)(filled, self.scales[blocks], self.codes[blocks]))
        return parts

    def unpack(self) -> np.ndarray:
        """The vectors as float32 (rows, blocks × 128)."""
        values = np.zeros((*self.filled.shape, BLOCK), np.float32)
        indices = np.flatnonzero(self.filled)
        _unpack_blocks(indices, self.scales, self.codes, values.reshape(-1, BLOCK))
        return values.reshape(len(values), -1)


def decode_block(codes: np.ndarray, index: int, scale: float) -> Any:
    """The 128 lanes of block ``index``. For kernels only."""
    raise NotImplementedError


def decode_levels(codes: np.ndarray, index: int) -> Any:
    """Block ``index`` of 1-bit or 4-bit codes as unscaled int16 lanes. For kernels only."""
    raise NotImplementedError


def _encode_block(
    blocks: np.ndarray, block: int, peak: float, codes: np.ndarray, index: int
) -> float:
    """Write the codes of a block whose largest magnitude is ``peak``. Return its scale."""
    raise NotImplementedError


# numba requires an implementation's signature, annotations included, to match its selector's.
@overload(decode_levels, jit_options={"forceinline": True})
def _select_level_decoder(codes, index):  # type: ignore[no-untyped-def]
    def decode_signs(codes, index):  # type: ignore[no-untyped-def]
        return lanes.join(expand_signs(codes[index, 0]), expand_signs(codes[index, 1]))

    def decode_nibbles(codes, index):  # type: ignore[no-untyped-def]
        return split_nibbles(load_integers(codes, (index, 0), _HALF)) - 7

    return decode_signs if codes.dtype == types.uint64 else decode_nibbles


@overload(decode_block, jit_options={"forceinline": True})
def _select_decoder(codes, index, scale):  # type: ignore[no-untyped-def]
    def decode_signs(codes, index, scale):  # type: ignore[no-untyped-def]
        return convert_to_float(decode_levels(codes, index)) * scale

    def decode_integers(codes, index, scale):  # type: ignore[no-untyped-def]
        if codes.shape[1] == BLOCK:
            return (load(codes, (index, 0), BLOCK) - 127) * scale
        return convert_to_float(decode_levels(codes, index)) * scale

    def decode_floats(codes, index, scale):  # type: ignore[no-untyped-def]
        return load(codes, (index, 0), BLOCK) * scale

    decoders = {types.uint64: decode_signs, types.uint8: decode_integers}
    return decoders.get(codes.dtype, decode_floats)


@overload(_encode_block, jit_options={"forceinline": True})
def _select_encoder(blocks, block, peak, codes, index):  # type: ignore[no-untyped-def]
    def encode_signs(blocks, block, peak, codes, index):  # type: ignore[no-untyped-def]
        codes[index, 0] = lanes.mask_positive(load(blocks, (block, 0), _HALF))
        codes[index, 1] = lanes.mask_positive(load(blocks, (block, _HALF), _HALF))
        # The mean magnitude minimises the squared error.
        return lanes.reduce_sum(lanes.absolute(load(blocks, (block, 0), BLOCK))) / BLOCK

    def encode_integers(blocks, block, peak, codes, index):  # type: ignore[no-untyped-def]
        if codes.shape[1] == BLOCK:
            scaled = load(blocks, (block, 0), BLOCK) * (127 / peak)
            store(codes, (index, 0), lanes.rint(scaled) + 127)
            return peak / 127
        low = lanes.rint(load(blocks, (block, 0), _HALF) * (7 / peak)) + 7
        high = lanes.rint(load(blocks, (block, _HALF), _HALF) * (7 / peak)) + 7
        store(codes, (index, 0), low + high * 16)
        return peak / 7

    def encode_floats(blocks, block, peak, codes, index):  # type: ignore[no-untyped-def]
        # Scaling keeps float16 from overflowing, and a power of two loses no bit of a float32.
        scale = 2.0 ** np.floor(np.log2(peak))
        store(codes, (index, 0), load(blocks, (block, 0), BLOCK) * (1 / scale))
        return scale

    encoders = {types.uint64: encode_signs, types.uint8: encode_integers}
    return encoders.get(codes.dtype, encode_floats)


@kernel
def _compute_offsets(filled: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(filled) + 1, np.intp)
    for row in range(len(filled)):
        count = 0
        for block in range(filled.shape[1]):
            count += filled[row, block]
        offsets[row + 1] = offsets[row] + count
    return offsets


@kernel
def _pack_blocks(
    blocks: np.ndarray, filled: np.ndarray, scales: np.ndarray, codes: np.ndarray, end: int
) -> int:
    for block in range(len(blocks)):
        peak = lanes.reduce_max(lanes.absolute(load(blocks, (block, 0), BLOCK)))
        filled[block] = peak > 1e-30  # Smaller reciprocals risk float32 overflow.
        if filled[block]:
            scales[end] = _encode_block(blocks, block, peak, codes, end)
            end += 1
    return end


@kernel
def _unpack_blocks(
    indices: np.ndarray, scales: np.ndarray, codes: np.ndarray, blocks: np.ndarray
) -> None:
    for index in range(len(indices)):
        store(blocks, (indices[index], 0), decode_block(codes, index, scales[index]))
