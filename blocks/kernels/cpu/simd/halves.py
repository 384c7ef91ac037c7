"""LLVM code that converts vectors between float32 and the 16 bits of a half type, rounding to nearest even."""

from llvmlite import ir

from ..pipeline import processor
from .llvm import I16, I32, call, shuffle

FLOAT, HALF = ir.FloatType(), ir.HalfType()
# Without the instruction, LLVM calls a helper that Numba does not link.
CONVERTS_FLOAT16 = "+f16c" in processor()[2] or processor()[0].startswith(("aarch64", "arm64"))


def widen(builder: ir.IRBuilder, value: ir.Value, stored: str) -> ir.Value:
    """Stored bits to numbers that can be computed with."""
    if stored not in ("bfloat16", "float16"):
        return value
    floats, halves, words = (ir.VectorType(kind, value.type.count) for kind in (FLOAT, HALF, I32))
    if stored == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(value, words), words(16)), floats)
    if CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(value, halves), floats)
    bits = builder.zext(value, words)
    size = builder.and_(bits, words(0x7FFF))
    moved = builder.shl(size, words(13))
    result = builder.add(moved, words(112 << 23))  # The two exponent biases differ by 112.
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, floats), floats(2.0**-24)), words)
    result = builder.select(builder.icmp_signed("<", size, words(0x0400)), subnormal, result)
    result = builder.select(
        builder.icmp_signed(">=", size, words(0x7C00)), builder.or_(moved, words(255 << 23)), result
    )
    return builder.bitcast(builder.or_(result, builder.shl(builder.xor(bits, size), words(16))), floats)


def narrow(builder: ir.IRBuilder, value: ir.Value, stored: str) -> ir.Value:
    """Computed numbers to the bits that are stored."""
    if stored not in ("bfloat16", "float16"):
        return value
    floats, halves, shorts, words = (ir.VectorType(kind, value.type.count) for kind in (FLOAT, HALF, I16, I32))
    if stored == "float16" and CONVERTS_FLOAT16:
        return builder.bitcast(builder.fptrunc(value, halves), shorts)
    bits, is_nan = builder.bitcast(value, words), builder.fcmp_unordered("uno", value, value)
    if stored == "bfloat16":
        return builder.trunc(builder.select(is_nan, words(0x7FC0), _drop_bits(builder, bits, 16)), shorts)
    size = builder.and_(bits, words(0x7FFFFFFF))
    result = _drop_bits(builder, builder.sub(size, words(112 << 23)), 13)
    # The last place of 0.5 is float16's smallest step, so adding it rounds a subnormal.
    above_half = builder.bitcast(builder.fadd(builder.bitcast(size, floats), floats(0.5)), words)
    subnormal = builder.sub(above_half, words(126 << 23))
    result = builder.select(builder.icmp_signed("<", size, words(113 << 23)), subnormal, result)
    result = builder.select(builder.icmp_signed(">=", size, words(143 << 23)), words(0x7C00), result)
    result = builder.select(is_nan, words(0x7E00), result)
    return builder.trunc(builder.or_(result, builder.lshr(builder.xor(bits, size), words(16))), shorts)


def widen_pairs(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """bfloat16 to float32, even columns first: a shift and a mask, and no number changes lanes."""
    lanes = value.type.count
    words = ir.VectorType(I32, lanes // 2)
    pairs = builder.bitcast(value, words)
    even, odd = builder.shl(pairs, words(16)), builder.and_(pairs, words(-1 << 16))
    return builder.bitcast(shuffle(builder, even, list(range(lanes)), odd), ir.VectorType(FLOAT, lanes))


def narrow_pairs(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """The reverse of `widen_pairs`. It rounds in 16-bit lanes, so each instruction serves twice the numbers."""
    lanes = value.type.count
    words, shorts = ir.VectorType(I32, lanes // 2), ir.VectorType(I16, lanes)
    even, odd = (
        builder.bitcast(shuffle(builder, value, list(range(start, start + lanes // 2))), words)
        for start in (0, lanes // 2)
    )
    alternate = [j + j % 2 * lanes for j in range(lanes)]
    kept, dropped = (
        shuffle(builder, builder.bitcast(first, shorts), alternate, builder.bitcast(second, shorts))
        for first, second in ((builder.lshr(even, words(16)), odd), (even, builder.shl(odd, words(16))))
    )
    up = builder.icmp_unsigned(">", builder.or_(dropped, builder.and_(kept, shorts(1))), shorts(-0x8000))
    # Saturating both as signed and as unsigned keeps the NaNs 0x7FFF and 0xFFFF from wrapping to zero.
    rounded = call(builder, "llvm.ssub.sat.{}", shorts, kept, builder.sext(up, shorts))
    return builder.select(builder.icmp_unsigned(">", rounded, kept), rounded, kept)


def _drop_bits(builder: ir.IRBuilder, bits: ir.Value, count: int) -> ir.Value:
    words = bits.type
    odd = builder.and_(builder.lshr(bits, words(count)), words(1))
    return builder.lshr(builder.add(bits, builder.add(odd, words((1 << count - 1) - 1))), words(count))
