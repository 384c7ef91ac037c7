"""Explicit vectors for Numba, so that the CPU kernels choose the order of every sum themselves.

Nothing here lets LLVM reorder arithmetic. A comparison gives an integer with one bit for each lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from .llvm import I1, I32, I64, Plain, call, inline, shuffle

NUMBERS = {types.float32: ir.FloatType(), types.float64: ir.DoubleType()}
EXP_LIMITS = {types.float32: 50.0, types.float64: 300.0}
LN2_HIGH, LN2_LOW = 355 / 512, -2.1219444005469058e-4  # The first is so short that its multiples are exact.


class Vector(Plain):
    def __init__(self, number: types.Float, lanes: int) -> None:
        self.number, self.lanes = number, lanes
        super().__init__(f"Vector({number}, {lanes})", ir.VectorType(NUMBERS[number], lanes))


def convert(builder: ir.IRBuilder, value: ir.Value, number: types.Float) -> ir.Value:
    """A vector in another precision."""
    if value.type.element == NUMBERS[number]:
        return value
    change = builder.fpext if number == types.float64 else builder.fptrunc
    return change(value, ir.VectorType(NUMBERS[number], value.type.count))


def _spread(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, vector: Vector) -> ir.Value:
    """A scalar operand takes the vector's precision and fills its lanes."""
    if isinstance(kind, Vector):
        return value
    first = builder.insert_element(vector.llvm(None), context.cast(builder, value, kind, vector.number), I32(0))
    return shuffle(builder, first, [0] * vector.lanes)


def _operands(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[ir.Value]:
    return [_spread(context, builder, *pair, signature.args[0]) for pair in zip(args, signature.args, strict=True)]


def _define_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda left, right: left if isinstance(left, Vector) else None)
    lower_builtin(function, Vector, types.Any)(
        lambda context, builder, *call: getattr(builder, instruction)(*_operands(context, builder, *call))
    )


def _define_comparison(function: Callable[..., Any], symbol: str) -> None:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        holds = builder.fcmp_ordered(symbol, *_operands(context, builder, signature, args))
        return builder.zext(builder.bitcast(holds, ir.IntType(holds.type.count)), I64)

    type_callable(function)(lambda _: lambda left, right: types.int64 if isinstance(left, Vector) else None)
    lower_builtin(function, Vector, types.Any)(emit)


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
_define_arithmetic(operator.truediv, "fdiv")
_define_comparison(operator.eq, "==")
_define_comparison(operator.ge, ">=")
_define_comparison(operator.le, "<=")


@intrinsic(prefer_literal=True)
def full(_: Any, lanes: Any, number: Any) -> Any:
    """A float64 vector of one number."""
    vector = Vector(types.float64, lanes.literal_value)
    return vector(lanes, number), lambda context, builder, _, args: _spread(context, builder, args[1], number, vector)


@intrinsic
def fma(_: Any, left: Vector, right: Any, addend: Any) -> Any:
    """left * right + addend, in one instruction where the processor has it."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return call(builder, "llvm.fmuladd.{}", left.llvm, *_operands(context, builder, signature, args))

    return left(left, right, addend), emit


@intrinsic
def sqrt(_: Any, vector: Vector) -> Any:
    return vector(vector), lambda context, builder, _, args: call(builder, "llvm.sqrt.{}", vector.llvm, *args)


@intrinsic
def exp(_: Any, vector: Vector) -> Any:
    """exp(x) = 2^k exp(r), by Taylor's series. It saturates early, so that products with it do not become subnormal."""
    wide, kind = vector.number == types.float64, vector.llvm
    limit = EXP_LIMITS[vector.number]
    terms, digits, bias = (14, 52, 1023) if wide else (8, 23, 127)
    words = ir.VectorType(I64 if wide else I32, vector.lanes)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        def fma(*operands: ir.Value) -> ir.Value:
            return call(builder, "llvm.fmuladd.{}", kind, *operands)

        x = builder.select(builder.fcmp_ordered(">", args[0], kind(limit)), kind(limit), args[0])
        rounder = kind(1.5 * 2.0**digits)  # Adding it leaves the nearest integer in the last bits.
        shifted = fma(x, kind(1 / math.log(2)), rounder)
        k = builder.fsub(shifted, rounder)
        r = fma(k, kind(-LN2_LOW), fma(k, kind(-LN2_HIGH), x))
        series = kind(0.0)
        for power in reversed(range(terms)):
            series = fma(series, r, kind(1 / math.factorial(power)))
        exponent = builder.shl(builder.add(builder.bitcast(shifted, words), words(bias)), words(digits))
        result = builder.fmul(series, builder.bitcast(exponent, kind))
        return builder.select(builder.fcmp_ordered("<", x, kind(-limit)), kind(0.0), result)

    return vector(vector), emit


@intrinsic
def _share_of_one(_: Any, rest: Vector) -> Any:
    """1 / (1 + rest), and 0 if `rest` is as large as `exp` gets."""
    kind, saturated = rest.llvm, math.exp(EXP_LIMITS[rest.number] - 0.01)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        share = builder.fdiv(kind(1.0), builder.fadd(args[0], kind(1.0)))
        return builder.select(builder.fcmp_ordered(">", args[0], kind(saturated)), kind(0.0), share)

    return rest(rest), emit


@inline
def sigmoid(x: Any) -> Any:
    """It reaches 0, so that its product with a hugely negative x stays small."""
    return _share_of_one(exp(x * -1.0))


@intrinsic
def where(_: Any, bits: Any, chosen: Any, otherwise: Vector) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        mask = builder.bitcast(builder.trunc(args[0], ir.IntType(otherwise.lanes)), ir.VectorType(I1, otherwise.lanes))
        return builder.select(mask, _spread(context, builder, args[1], chosen, otherwise), args[2])

    return otherwise(types.int64, chosen, otherwise), emit


@intrinsic
def lowest_bit(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, _, args: builder.cttz(args[0], I1(1))


@intrinsic
def join(_: Any, first: Vector, second: Vector) -> Any:
    """One vector of both, so that several sums advance in one addition."""
    lanes = list(range(2 * first.lanes))
    joined = Vector(first.number, len(lanes))
    return joined(first, second), lambda context, builder, _, args: shuffle(builder, args[0], lanes, args[1])


@intrinsic(prefer_literal=True)
def fold(_: Any, vector: Vector, parts: Any, lanes: Any) -> Any:
    """Add the halves of each of the `parts` joined vectors, until `lanes` are left in all."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return _fold(builder, args[0], parts.literal_value, lanes.literal_value)

    return Vector(vector.number, lanes.literal_value)(vector, parts, lanes), emit


@intrinsic
def total(_: Any, vector: Vector) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.extract_element(_fold(builder, args[0], 1, 1), I32(0))

    return vector.number(vector), emit


def _fold(builder: ir.IRBuilder, value: ir.Value, parts: int, lanes: int) -> ir.Value:
    while value.type.count > lanes:
        half = value.type.count // parts // 2
        lower = [lane for lane in range(value.type.count) if lane // half % 2 == 0]
        upper = [lane + half for lane in lower]
        value = builder.fadd(shuffle(builder, value, lower), shuffle(builder, value, upper))
    return value


@intrinsic(prefer_literal=True)
def deal(_: Any, vector: Vector, hands: Any) -> Any:
    """Deal the lanes out in turn into a tuple of float64 vectors."""
    count = hands.literal_value
    dealt = types.UniTuple(Vector(types.float64, vector.lanes // count), count)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        picks = [shuffle(builder, args[0], list(range(hand, vector.lanes, count))) for hand in range(count)]
        return context.make_tuple(builder, dealt, [convert(builder, pick, types.float64) for pick in picks])

    return dealt(vector, hands), emit
