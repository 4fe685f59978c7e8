"""Lanes of small integers: their expansion from bits and nibbles, and their dot products."""

from typing import Any

from numba import types

from dfisher.maths.simd.integers import emit_pair_products
from dfisher.maths.simd.lanes import Lanes, emit_fold, emit_shuffle, operation


@operation
def expand_signs(_: Any, bits: Any) -> Any:
    """The inverse of ``lanes.mask_positive``: a uint64 as 64 lanes of 1 or -1."""
    lanes = Lanes(64, types.int16)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Without mask registers, LLVM would extract a vector of i1 bit by bit.
        narrow = Lanes(64, types.int8).llvm
        octets = builder.bitcast(arguments[0], Lanes(8, types.int8).llvm)
        octets = emit_shuffle(builder, octets, [lane // 8 for lane in range(64)])
        masked = builder.and_(octets, narrow([1 << lane % 8 for lane in range(64)]))
        is_clear = builder.sext(builder.icmp_signed("==", masked, narrow(0)), narrow)
        return builder.sext(builder.or_(is_clear, narrow(1)), lanes.llvm)

    return lanes(types.uint64), generate


@operation
def split_nibbles(_: Any, lanes: Any) -> Any:
    """The low four bits of each byte in ``lanes``, and then the high four."""
    result = Lanes(2 * lanes.count, lanes.item)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        low = builder.and_(arguments[0], lanes.llvm(15))
        high = builder.lshr(arguments[0], lanes.llvm(4))
        return emit_shuffle(builder, low, range(result.count), high)

    return result(lanes), generate


@operation
def multiply_adjacent(_: Any, left: Any, right: Any) -> Any:
    """The products of int16 lanes, with each two adjacent ones added in int32."""
    result = Lanes(left.count // 2, types.int32)
    return result(left, right), lambda context, b, _, x: emit_pair_products(context, b, *x)


@operation
def multiply_bytes(_: Any, unsigned: Any, signed: Any, count: Any) -> Any:
    """The products of lanes that hold uint8 and int8 values, as ``count`` int32 partial sums.

    Each adds four adjacent products of every ``4 * count``, and its halves must fit an int16.
    """
    result, narrow = Lanes(count.literal_value, types.int32), Lanes(signed.count, types.int8).llvm

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pairs = emit_pair_products(
            context, builder, *(builder.trunc(each, narrow) for each in arguments[:2])
        )
        sums = emit_fold(builder, pairs, type(builder).add, 2 * result.count)
        return emit_pair_products(context, builder, sums, sums.type(1))

    return result(unsigned, signed, count), generate


@operation
def multiply_quads(_: Any, signed: Any, unsigned: Any) -> Any:
    """Each int32 lane of ``signed``, read as four int8, times the four uint8 of one int32.

    Each two adjacent products are added in int16, so a lane becomes two.
    """
    result, count = Lanes(2 * signed.count, types.int16), 4 * signed.count

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        quad = builder.bitcast(arguments[1], Lanes(4, types.int8).llvm)
        repeated = emit_shuffle(builder, quad, [index % 4 for index in range(count)])
        octets = builder.bitcast(arguments[0], Lanes(count, types.int8).llvm)
        return emit_pair_products(context, builder, repeated, octets)

    return result(signed, types.int32), generate
