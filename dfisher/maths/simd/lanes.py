"""Fixed-length float32 vectors that live in registers, for use inside kernels.

numba vectorises long loops well, but the hot loops here are short: 8 orientations, 128 values in a
block. ``load(array, index, 128)`` gives such a run of values as one variable, with the arithmetic
operators. Only LLVM's portable vector operations are emitted, so any processor can run them.

Nothing checks bounds. An index names the first of several consecutive values of a C-ordered array.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from dfisher.maths.simd.half import emit_from_half, emit_to_half
from dfisher.maths.simd.jit import FAST_MATH, inline, kernel

_FLOAT, _INT = ir.FloatType(), ir.IntType(32)
_FLAGS = tuple(sorted(FAST_MATH))
operation: Callable[[Callable[..., Any]], Any] = intrinsic(prefer_literal=True)


class Lanes(types.Type):
    """The numba type of ``count`` values of type ``item``: float32, or a signed integer."""

    def __init__(self, count: int, item: Any = types.float32) -> None:
        self.count, self.item = count, item
        scalar = _FLOAT if item == types.float32 else ir.IntType(item.bitwidth)
        self.llvm = ir.VectorType(scalar, count)
        super().__init__(f"Lanes({count}, {item})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.llvm)


def emit_address(context: Any, builder: Any, signature: Any, arguments: Any, ir_type: Any) -> Any:
    """Point at ``arguments[0][arguments[1]]``, as a value of the LLVM type ``ir_type``."""
    array_type, index_type = signature.args[:2]
    is_tuple = isinstance(index_type, types.BaseTuple)
    values = cgutils.unpack_tuple(builder, arguments[1]) if is_tuple else [arguments[1]]
    indices = zip(values, index_type if is_tuple else [index_type], strict=True)
    index = [context.cast(builder, value, source, types.intp) for value, source in indices]
    array = context.make_array(array_type)(context, builder, arguments[0])
    pointer = cgutils.get_item_pointer(context, builder, array_type, array, index)
    return builder.bitcast(pointer, ir_type.as_pointer())


def emit_shuffle(builder: Any, first: Any, order: Any, second: Any = None) -> Any:
    mask = ir.Constant(ir.VectorType(_INT, len(order)), list(order))
    return builder.shuffle_vector(first, first if second is None else second, mask)


def _emit_broadcast(context: Any, builder: Any, value: Any, source: Any, lanes: Lanes) -> Any:
    """Broadcast a scalar to all lanes."""
    if isinstance(source, Lanes):
        return value
    scalar = context.cast(builder, value, source, lanes.item)
    first = builder.insert_element(ir.Constant(lanes.llvm, None), scalar, _INT(0))
    return emit_shuffle(builder, first, [0] * lanes.count)


def emit_call(builder: Any, name: str, *values: Any) -> Any:
    ir_type = values[0].type
    function_type = ir.FunctionType(ir_type, [ir_type] * len(values))
    name = f"llvm.{name}.v{ir_type.count}{ir_type.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def define_binary(emit: Callable[..., Any]) -> Any:
    """Make a binary operation on lanes, either side of which may be a scalar."""

    def resolve(_: Any, left: Any, right: Any) -> Any:
        lanes = left if isinstance(left, Lanes) else right

        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            pairs = zip(arguments, signature.args, strict=True)
            return emit(
                builder, *(_emit_broadcast(context, builder, *pair, lanes) for pair in pairs)
            )

        return lanes(left, right), generate

    return intrinsic(resolve)


def _define_unary(emit: Callable[..., Any], result: Any = None) -> Any:
    def resolve(_: Any, lanes: Any) -> Any:
        return (result or lanes)(lanes), lambda _, builder, __, values: emit(builder, *values)

    return intrinsic(resolve)


def _emit_arithmetic(name: str, builder: Any, left: Any, right: Any) -> Any:
    if left.type.element == _FLOAT:
        return getattr(builder, f"f{name}")(left, right, flags=_FLAGS)
    return getattr(builder, name)(left, right)


_emit_add = partial(_emit_arithmetic, "add")


def _emit_min(builder: Any, left: Any, right: Any) -> Any:
    compare = builder.fcmp_ordered if left.type.element == _FLOAT else builder.icmp_signed
    return builder.select(compare("<", left, right), left, right)


def _emit_max(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def emit_fold(builder: Any, value: Any, combine: Callable[..., Any], count: int) -> Any:
    """Combine the two halves of ``value`` until ``count`` lanes are left."""
    while (size := value.type.count) > count:
        halves = range(size // 2), range(size // 2, size)
        value = combine(builder, *(emit_shuffle(builder, value, half) for half in halves))
    return value


def _define_reduction(combine: Callable[..., Any]) -> Any:
    return _define_unary(
        lambda b, x: b.extract_element(emit_fold(b, x, combine, 1), _INT(0)), types.float32
    )


def _overload_operator(symbols: tuple[Any, ...], emit: Callable[..., Any]) -> None:
    apply = define_binary(emit)

    def select(left, right):  # type: ignore[no-untyped-def]  # numba compares the two signatures
        if isinstance(left, Lanes) or isinstance(right, Lanes):
            return lambda left, right: apply(left, right)
        return None

    for symbol in symbols:
        overload(symbol, jit_options={"forceinline": True})(select)


_overload_operator((operator.add, operator.iadd), _emit_add)
_overload_operator((operator.sub, operator.isub), partial(_emit_arithmetic, "sub"))
_overload_operator((operator.mul, operator.imul), partial(_emit_arithmetic, "mul"))
_overload_operator((operator.truediv,), lambda b, x, y: b.fdiv(x, y, flags=_FLAGS))

maximum = define_binary(_emit_max)
minimum = define_binary(_emit_min)
copysign = define_binary(lambda b, x, y: emit_call(b, "copysign", x, y))
absolute = _define_unary(lambda b, x: emit_call(b, "fabs", x))
floor = _define_unary(lambda b, x: emit_call(b, "floor", x))
rint = _define_unary(lambda b, x: emit_call(b, "rint", x))
sqrt = _define_unary(lambda b, x: emit_call(b, "sqrt", x))
reduce_sum = _define_reduction(_emit_add)
reduce_max = _define_reduction(_emit_max)


@_define_unary
def _compute_power_of_two(builder: Any, exponents: Any) -> Any:
    """2ⁿ for whole numbers from -126 to 127, and zero for -127."""
    integers = ir.VectorType(_INT, exponents.type.count)
    biased = builder.add(builder.fptosi(exponents, integers), integers(127))
    return builder.bitcast(builder.shl(biased, integers(23)), exponents.type)


@inline
def exp(x: Any) -> Any:
    """eˣ for ``x`` of at most 88, as 2ⁿ times the Taylor series of the remainder."""
    x = maximum(-88, x)
    n = rint(x * (1 / math.log(2)))
    r = x - n * math.log(2)
    series = 1 + r * (1 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * _compute_power_of_two(n)


@operation
def zeros(_: Any, count: Any) -> Any:
    """``count`` lanes of zero."""
    lanes = Lanes(count.literal_value)
    return lanes(count), lambda *_: ir.Constant(lanes.llvm, None)


# The LLVM type of an array's items, and the emitters that convert them to and from float32.
_CONVERSIONS: dict[Any, tuple[Any, Callable[..., Any], Callable[..., Any]]] = {
    types.float32: (_FLOAT, lambda _, b, x, t: x, lambda _, b, x, t: x),
    types.uint16: (ir.IntType(16), emit_from_half, emit_to_half),  # numba has no float16 arrays
    types.int16: (ir.IntType(16), lambda _, b, *x: b.sitofp(*x), lambda _, b, *x: b.fptosi(*x)),
    types.int8: (ir.IntType(8), lambda _, b, *x: b.sitofp(*x), lambda _, b, *x: b.fptosi(*x)),
    types.uint8: (ir.IntType(8), lambda _, b, *x: b.uitofp(*x), lambda _, b, *x: b.fptoui(*x)),
}


@operation
def load(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Read ``count`` values of a float32, int16 or byte array, or of float16 viewed as uint16."""
    lanes, (item, widen, _) = Lanes(count.literal_value), _CONVERSIONS[array.dtype]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        ir_type = ir.VectorType(item, lanes.count)
        address = emit_address(context, builder, signature, arguments, ir_type)
        values = builder.load(address, align=1)
        return widen(context, builder, values, lanes.llvm)

    return lanes(array, index, count), generate


@operation
def store(_: Any, array: Any, index: Any, lanes: Any) -> Any:
    """The inverse of :func:`load`. For integers, the values must be within their range."""
    item, _, narrow = _CONVERSIONS[array.dtype]

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        ir_type = ir.VectorType(item, lanes.count)
        address = emit_address(context, builder, signature, arguments, ir_type)
        builder.store(narrow(context, builder, arguments[2], ir_type), address, align=1)

    return types.void(array, index, lanes), generate


@operation
def gather_pairs(_: Any, array: Any, indices: Any) -> Any:
    """``array[indices]`` and ``array[indices + 1]``, of a flat float32 array."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        count, pair = indices.count, ir.IntType(64)
        values = context.make_array(array)(context, builder, arguments[0]).data
        offsets = builder.fptosi(arguments[1], ir.VectorType(_INT, count))
        pairs = ir.Constant(ir.VectorType(pair, count), None)
        for lane in map(_INT, range(count)):
            address = builder.gep(values, [builder.extract_element(offsets, lane)])
            loaded = builder.load(builder.bitcast(address, pair.as_pointer()), align=4)
            pairs = builder.insert_element(pairs, loaded, lane)
        pairs = builder.bitcast(pairs, ir.VectorType(_FLOAT, 2 * count))
        halves = [emit_shuffle(builder, pairs, range(first, 2 * count, 2)) for first in (0, 1)]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(indices, 2)(array, indices), generate


@operation
def prefetch(_: Any, array: Any, index: Any, lines: Any) -> Any:
    """Prefetch ``lines`` cache lines. The index may safely lie past the array's end."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        start = emit_address(context, builder, signature, arguments, ir.IntType(8))
        ir_type = ir.FunctionType(ir.VoidType(), [start.type, _INT, _INT, _INT])
        fetch = cgutils.get_or_insert_function(builder.module, ir_type, "llvm.prefetch.p0")
        for line in range(lines.literal_value):
            builder.call(fetch, [builder.gep(start, [_INT(64 * line)]), _INT(0), _INT(2), _INT(1)])

    return types.void(array, index, lines), generate


@operation
def fold(_: Any, lanes: Any, count: Any) -> Any:
    """``count`` partial sums of the lanes: :func:`reduce_sum` without its slow last steps."""
    result = Lanes(count.literal_value, lanes.item)
    return result(lanes, count), lambda _, b, __, x: emit_fold(b, x[0], _emit_add, result.count)


@operation
def join(_: Any, first: Any, second: Any) -> Any:
    """Concatenate two vectors of equal length."""
    order = range(2 * first.count)
    result = Lanes(len(order), first.item)
    return result(first, second), lambda _, b, __, x: emit_shuffle(b, x[0], order, x[1])


@operation
def mask_positive(_: Any, lanes: Any) -> Any:
    """A uint64 whose bit ``i`` says whether lane ``i`` of at most 64 is above zero."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        above = builder.fcmp_ordered(">", arguments[0], ir.Constant(lanes.llvm, None))
        return builder.zext(builder.bitcast(above, ir.IntType(lanes.count)), ir.IntType(64))

    return types.uint64(lanes), generate


@kernel
def aligned_zeros(size: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector load spans two."""
    buffer = np.zeros(size + 16, np.float32)
    offset = -np.intp(buffer.ctypes.data) % 64 // 4
    return buffer[offset : offset + size]


@kernel
def find_nonzero(values: np.ndarray) -> np.ndarray:
    """``np.flatnonzero`` of a vector. Loading a kernel that calls that would import SciPy."""
    indices, count = np.empty(len(values) + 1, np.intp), 0
    for index in range(len(values)):
        indices[count] = index
        count += values[index] != 0
    return indices[:count]


@operation
def find_lowest_bit(_: Any, bits: Any) -> Any:
    """The position of the lowest set bit of a uint64 that is not zero."""
    return types.intp(types.uint64), lambda _, b, __, x: b.cttz(x[0], cgutils.true_bit)
