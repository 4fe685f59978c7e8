"""Lanes of int16, of which a register holds twice as many as of float32, and their int32 sums.

``+``, ``-``, ``*``, ``minimum`` and ``join`` of :mod:`lanes` apply to them too. Overflow wraps.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from dfisher.maths.simd.lanes import (
    Lanes,
    define_binary,
    emit_address,
    emit_call,
    emit_shuffle,
    operation,
)

# By x86 feature: a register's bits, and LLVM's names for the multiply-add instructions on int16
# and on bytes. LLVM does not reliably find these instructions in the portable form.
_PAIR_INSTRUCTIONS = {
    "+avx512bw": (512, "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
    "+avx2": (256, "avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    "+ssse3": (128, "sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
}

shift_right = define_binary(lambda b, x, y: b.ashr(x, y))
subtract_saturating = define_binary(lambda b, x, y: emit_call(b, "usub.sat", x, y))
"""``max(x - y, 0)``, for lanes that are not negative."""


@operation
def load_integers(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Read ``count`` values of an int16 or int32 array, or of a uint8 array as int16."""
    is_byte = array.dtype == types.uint8
    lanes = Lanes(count.literal_value, types.int16 if is_byte else array.dtype)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ir_type = Lanes(lanes.count, array.dtype).llvm
        values = builder.load(
            emit_address(context, builder, signature, arguments, ir_type), align=1
        )
        return builder.zext(values, lanes.llvm) if is_byte else values

    return lanes(array, index, count), generate


@operation
def load_window(_: Any, array: Any, index: Any) -> Any:
    """Read 16 values of a uint8 array, for :func:`gather_bytes`."""
    lanes = Lanes(16, types.int8)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(
            emit_address(context, builder, signature, arguments, lanes.llvm), align=1
        )

    return lanes(array, index), generate


@operation
def store_integers(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """Write lanes to an array of their type, or truncate them to a narrower one."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        ir_type = Lanes(lanes.count, array.dtype).llvm
        address = emit_address(context, builder, signature, arguments, ir_type)
        builder.store(builder.trunc(arguments[2], ir_type), address, align=1)

    return types.void(array, index, lanes), generate


@operation
def zero_sums(_: Any, count: Any) -> Any:
    """``count`` int32 lanes of zero."""
    lanes = Lanes(count.literal_value, types.int32)
    return lanes(count), lambda *_: ir.Constant(lanes.llvm, None)


@operation
def convert_to_float(_: Any, lanes: Any) -> Any:
    """Integer lanes as float32."""
    result = Lanes(lanes.count)
    return result(lanes), lambda _, b, __, x: b.sitofp(x[0], result.llvm)


@operation
def transpose(_: Any, lanes: Any, rows: Any) -> Any:
    """Transpose lanes that hold a matrix of ``rows`` rows, a power of two, in C order."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Each perfect shuffle rotates the bits of a lane's index by one.
        order = [index // 2 + index % 2 * lanes.count // 2 for index in range(lanes.count)]
        value = arguments[0]
        for _ in range(rows.literal_value.bit_length() - 1):
            value = emit_shuffle(builder, value, order)
        return value

    return lanes(lanes, rows), generate


@operation
def gather_bytes(_: Any, values: Any, offsets: Any) -> Any:
    """``values[offsets[:8]]`` as int16, for two results of :func:`load_window`."""
    result = Lanes(8, types.int16)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        source, order = arguments
        if "+ssse3" in _list_features(context):
            name = "llvm.x86.ssse3.pshuf.b.128"
            gathered = _emit_instruction(builder, name, source.type, source, order)
        else:
            gathered = source
            for lane in map(ir.IntType(32), range(result.count)):
                value = builder.extract_element(source, builder.extract_element(order, lane))
                gathered = builder.insert_element(gathered, value, lane)
        return builder.zext(emit_shuffle(builder, gathered, range(result.count)), result.llvm)

    return result(values, offsets), generate


@define_binary
def multiply_high(builder: Any, left: Any, right: Any) -> Any:
    """``left * right >> 16``, of int16 lanes."""
    wide = Lanes(left.type.count, types.int32).llvm
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    return builder.trunc(builder.ashr(products, wide(16)), left.type)


@operation
def multiply_pairs(_: Any, pairs: Any, other: Any) -> Any:
    """The dot product of each int32 lane of ``pairs``, read as two int16, with a pair of ``other``.

    ``other`` is lanes of int16, or one int32 that holds a pair for all lanes.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        left, right = (
            builder.bitcast(arguments[0], Lanes(2 * pairs.count, types.int16).llvm),
            arguments[1],
        )
        if not isinstance(other, Lanes):
            pair = builder.bitcast(right, Lanes(2, types.int16).llvm)
            right = emit_shuffle(builder, pair, [0, 1] * pairs.count)
        return emit_pair_products(context, builder, left, right)

    return pairs(pairs, other), generate


def emit_pair_products(context: Any, builder: Any, left: Any, right: Any) -> Any:
    """Multiply two vectors, and add each two adjacent products in integers of twice the width.

    They hold int16, or else bytes that are unsigned in ``left``, with sums that fit an int16.
    """
    count, bits, features = left.type.count, left.type.element.width, _list_features(context)
    wide = ir.IntType(2 * bits)
    supported = (each for feature, each in _PAIR_INSTRUCTIONS.items() if feature in features)
    width, *names = next((each for each in supported if each[0] <= count * bits), (0,))
    if not width:
        wide_type, extend = ir.VectorType(wide, count), builder.zext if bits == 8 else builder.sext
        products = builder.mul(extend(left, wide_type), builder.sext(right, wide_type))
        return builder.add(*(emit_shuffle(builder, products, range(i, count, 2)) for i in (0, 1)))
    if width == count * bits:
        name = f"llvm.x86.{names[bits == 8]}"
        return _emit_instruction(builder, name, ir.VectorType(wide, count // 2), left, right)
    low, high = (
        emit_pair_products(
            context, builder, *(emit_shuffle(builder, x, half) for x in (left, right))
        )
        for half in (range(count // 2), range(count // 2, count))
    )
    return emit_shuffle(builder, low, range(count // 2), high)


def _emit_instruction(builder: Any, name: str, result_type: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result_type, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _list_features(context: Any) -> list[str]:
    """Query numba's target, which ``NUMBA_CPU_NAME`` can set to less than the host."""
    return context.codegen().magic_tuple()[2].split(",")
