"""Explicit vectors for Numba, so that the CPU kernels choose the order of every sum themselves.

A `Row` points at tensor memory. Indexing it with `wide(token, j)` reads or writes a vector and with `single(j)` one
number, so the same line of a kernel serves a token's body and its tail. Half types become float32 as they are read.
Nothing here lets LLVM reorder arithmetic.

bfloat16 converts fastest in pairs, which puts the even columns in the first lanes and the odd ones after them.
An index into a bfloat16 token is therefore `paired`, and reads every other row in that order too.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from .halves import narrow, narrow_pairs, shuffle, widen, widen_pairs

LANES, MOST_LANES = 16, 32
# Pairs that fill only half of a register have to be shuffled after all.
PAIRED_LANES = MOST_LANES if "+avx512bw" in cpu_target.target_context.codegen().magic_tuple()[2] else LANES
PAIRED_ORDER = [*range(0, PAIRED_LANES, 2), *range(1, PAIRED_LANES, 2)]
I32, I64 = ir.IntType(32), ir.IntType(64)
STORED = {"float64": ir.DoubleType(), "float32": ir.FloatType(), "bfloat16": ir.IntType(16), "float16": ir.IntType(16)}


class Vector(types.Type):
    def __init__(self, number: types.Float, lanes: int) -> None:
        self.number, self.lanes = number, lanes
        self.llvm = ir.VectorType(STORED[number.name], lanes)
        super().__init__(f"Vector({number}, {lanes})")


class Row(types.Type):
    def __init__(self, stored: str) -> None:
        self.present, self.stored = not stored.startswith("no_"), stored.removeprefix("no_")
        self.number = types.float64 if self.stored == "float64" else types.float32
        self.lanes = PAIRED_LANES if self.stored == "bfloat16" else LANES
        self.llvm = STORED[self.stored].as_pointer()
        super().__init__(f"Row({stored})")


class Index(types.Type):
    def __init__(self, lanes: int, paired: bool = False) -> None:
        self.lanes, self.paired, self.llvm = lanes, paired, I64
        super().__init__(f"Index({lanes}, {paired})")


for _kind in Vector, Row, Index:
    register_model(_kind)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def _spread(context: Any, builder: ir.IRBuilder, value: ir.Value, kind: types.Type, vector: Vector) -> ir.Value:
    """A scalar operand takes the vector's precision and fills its lanes."""
    if isinstance(kind, Vector):
        return value
    first = builder.insert_element(vector.llvm(None), context.cast(builder, value, kind, vector.number), I32(0))
    return shuffle(builder, first, [0] * vector.lanes)


def _operands(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> list[ir.Value]:
    return [_spread(context, builder, *pair, signature.return_type) for pair in zip(args, signature.args, strict=True)]


def _pointer(builder: ir.IRBuilder, row: ir.Value, at: ir.Value, lanes: int) -> ir.Value:
    return builder.bitcast(builder.gep(row, [at]), ir.VectorType(row.type.pointee, lanes).as_pointer())


def _define_arithmetic(function: Callable[..., Any], instruction: str) -> None:
    type_callable(function)(lambda _: lambda left, right: left if isinstance(left, Vector) else None)
    lower_builtin(function, Vector, types.Any)(
        lambda context, builder, *call: getattr(builder, instruction)(*_operands(context, builder, *call))
    )


_define_arithmetic(operator.add, "fadd")
_define_arithmetic(operator.sub, "fsub")
_define_arithmetic(operator.mul, "fmul")
type_callable(operator.getitem)(
    lambda _: lambda row, at: Vector(row.number, at.lanes) if isinstance(row, Row) else None
)
type_callable(operator.setitem)(lambda _: lambda row, at, value: types.none if isinstance(row, Row) else None)


@lower_builtin(operator.getitem, Row, Index)
def _load(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    row, at = signature.args
    value = builder.load(_pointer(builder, args[0], args[1], at.lanes), align=1)
    if at.paired and row.stored == "bfloat16":
        return widen_pairs(builder, value)
    value = widen(context, builder, value, row.stored)
    return shuffle(builder, value, PAIRED_ORDER) if at.paired else value


@lower_builtin(operator.setitem, Row, Index, Vector)
def _store(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    row, at, _ = signature.args
    if at.paired and row.stored == "bfloat16":
        value = narrow_pairs(builder, args[2])
    else:
        value = shuffle(builder, args[2], [PAIRED_ORDER.index(j) for j in range(at.lanes)]) if at.paired else args[2]
        value = narrow(context, builder, value, row.stored)
    builder.store(value, _pointer(builder, args[0], args[1], at.lanes), align=1)


def _last_argument(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return args[-1]


@intrinsic
def lanes_of(_: Any, token: Row) -> Any:
    return types.int64(token), lambda *_: I64(token.lanes)


@intrinsic
def wide(_: Any, token: Row, column: Any) -> Any:
    return Index(token.lanes, paired=token.stored == "bfloat16")(token, types.int64), _last_argument


@intrinsic
def single(_: Any, column: Any) -> Any:
    return Index(1)(types.int64), _last_argument


@intrinsic
def in_lane_order(_: Any, at: Index) -> Any:
    """The same place without pairing, for scratch rows that may hold their numbers in any order."""
    return Index(at.lanes)(at), _last_argument


@intrinsic(prefer_literal=True)
def row_at(_: Any, stored: Any, address: Any, offset: Any) -> Any:
    """The row `offset` numbers after `address`."""
    row = Row(stored.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.gep(builder.inttoptr(args[1], row.llvm), [args[2]])

    return row(stored, types.int64, types.int64), emit


@intrinsic
def advance(_: Any, row: Row, offset: Any) -> Any:
    return row(row, types.int64), lambda context, builder, signature, args: builder.gep(args[0], [args[1]])


@intrinsic
def clear(_: Any, row: Row, count: Any) -> Any:
    """Set the first `count` numbers to zero, unless the row is absent."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if row.present:
            cgutils.memset(builder, args[0], builder.mul(args[1], I64(context.get_abi_sizeof(STORED[row.stored]))), 0)

    return types.none(row, types.int64), emit


@intrinsic
def as_float(_: Any, bits: Any) -> Any:
    return types.float64(bits), lambda context, builder, signature, args: builder.bitcast(args[0], ir.DoubleType())


@intrinsic
def present(_: Any, row: Row) -> Any:
    return types.boolean(row), lambda *_: ir.IntType(1)(row.present)


@intrinsic
def prefetch(_: Any, row: Row, at: Index, ahead: Any) -> Any:
    """Start to read `ahead` numbers further on. It never faults, so it may pass the tensor's end."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, I32, I32, I32])
        target = builder.bitcast(builder.gep(args[0], [builder.add(*args[1:])]), cgutils.voidptr_t)
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        if row.present:
            builder.call(function, [target, I32(0), I32(3), I32(1)])

    return types.none(row, at, types.int64), emit


@intrinsic
def fma(_: Any, left: Vector, right: Any, addend: Any) -> Any:
    """left * right + addend, in one instruction where the processor has it."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        name = f"llvm.fmuladd.v{left.lanes}f{left.number.bitwidth}"
        function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(left.llvm, [left.llvm] * 3), name)
        return builder.call(function, _operands(context, builder, signature, args))

    return left(left, right, addend), emit


@intrinsic
def rounded_like(_: Any, row: Row, number: Any) -> Any:
    """A scalar rounded to the precision in which the row is computed."""
    return row.number(row, row.number), _last_argument


@intrinsic(prefer_literal=True)
def zeros(_: Any, like: Any, count: Any) -> Any:
    """Zeros for `count` joined vectors of a row, or for `count` scalars."""
    number, lanes = (like.number, like.lanes) if isinstance(like, Row) else (like, 1)
    vector = Vector(number, lanes * count.literal_value)
    return vector(like, count), lambda *_: vector.llvm(None)


@intrinsic
def join(_: Any, first: Vector, second: Vector) -> Any:
    """One vector of both, so that several sums advance in one addition."""
    lanes = list(range(2 * first.lanes))
    joined = Vector(first.number, len(lanes))
    return joined(first, second), lambda context, builder, signature, args: shuffle(builder, args[0], lanes, args[1])


@intrinsic(prefer_literal=True)
def fold(_: Any, vector: Vector, parts: Any) -> Any:
    """The pairwise sum of each of the `parts` joined vectors, as float64."""
    sums = Vector(types.float64, parts.literal_value)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        value = args[0]
        while (half := value.type.count // sums.lanes // 2) > 0:
            lower = [lane for lane in range(value.type.count) if lane // half % 2 == 0]
            upper = [lane + half for lane in lower]
            value = builder.fadd(shuffle(builder, value, lower), shuffle(builder, value, upper))
        return builder.fpext(value, sums.llvm)

    return sums(vector, parts), emit


@intrinsic
def lane(_: Any, vector: Vector, index: Any) -> Any:
    return vector.number(vector, types.int32), lambda context, builder, signature, args: builder.extract_element(*args)
