"""LLVM code that converts between float32 lanes and the bits of float16, on any processor.

Without a conversion instruction (F16C on x86), LLVM calls a runtime library that numba does not
link, and the process aborts. On those processors, integer arithmetic gives the same bits.
"""

from typing import Any

from llvmlite import ir

_HALF, _INT = ir.HalfType(), ir.IntType(32)
_SHIFT = 23 - 10  # the difference in mantissa bits
_REBIAS = 127 - 15  # the difference in exponent bias
_FLOAT_INFINITY, _HALF_INFINITY, _HALF_NAN, _HALF_SIGN = 0x7F800000, 0x7C00, 0x7E00, 0x8000


def emit_from_half(context: Any, b: Any, bits: Any, result_type: Any) -> Any:
    """Convert a vector of uint16 ``bits`` to float32, exactly."""
    halves, ints = (ir.VectorType(item, bits.type.count) for item in (_HALF, _INT))
    if _has_half_instructions(context):
        return b.fpext(b.bitcast(bits, halves), result_type)
    bits = b.zext(bits, ints)
    magnitude = b.and_(bits, ints(_HALF_SIGN - 1))
    shifted = b.shl(magnitude, ints(_SHIFT))
    # The multiplication corrects the exponent's bias, and also normalises subnormal values.
    finite = b.bitcast(b.fmul(b.bitcast(shifted, result_type), result_type(2.0**_REBIAS)), ints)
    is_finite = b.icmp_unsigned("<", magnitude, ints(_HALF_INFINITY))
    result = b.select(is_finite, finite, b.or_(shifted, ints(_FLOAT_INFINITY)))
    return b.bitcast(b.or_(result, b.shl(b.xor(bits, magnitude), ints(16))), result_type)


def emit_to_half(context: Any, b: Any, values: Any, result_type: Any) -> Any:
    """Convert a vector of float32 ``values`` to uint16 bits, rounding to the nearest even."""
    halves, ints = (ir.VectorType(item, values.type.count) for item in (_HALF, _INT))
    if _has_half_instructions(context):
        return b.bitcast(b.fptrunc(values, halves), result_type)
    bits, one_half = b.bitcast(values, ints), values.type(0.5)
    magnitude = b.and_(bits, ints(0x7FFFFFFF))
    # In [0.5, 1), float32 has the spacing of subnormal float16, so the addition does the rounding.
    aligned = b.bitcast(b.fadd(b.bitcast(magnitude, values.type), one_half), ints)
    subnormal = b.sub(aligned, b.bitcast(one_half, ints))
    is_odd = b.and_(b.lshr(magnitude, ints(_SHIFT)), ints(1))
    offset = b.add(is_odd, ints(2 ** (_SHIFT - 1) - 1 - (_REBIAS << 23)))
    result = b.lshr(b.add(magnitude, offset), ints(_SHIFT))
    for comparison, limit, value in (
        ("<", _REBIAS + 1 << 23, subnormal),  # below 2⁻¹⁴
        (">=", 127 + 16 << 23, ints(_HALF_INFINITY)),  # from 2¹⁶
        (">", _FLOAT_INFINITY, ints(_HALF_NAN)),
    ):
        result = b.select(b.icmp_unsigned(comparison, magnitude, ints(limit)), value, result)
    return b.trunc(b.or_(result, b.lshr(b.xor(bits, magnitude), ints(16))), result_type)


def _has_half_instructions(context: Any) -> bool:
    """Query numba's target, which ``NUMBA_CPU_NAME`` can set to less than the host."""
    triple, _, features = context.codegen().magic_tuple()
    return "+f16c" in features or triple.startswith(("aarch64", "arm64"))
