"""Tensor memory as vectors, for Numba.

A `Row` points at tensor memory, and `row[at]` reads or writes a vector. `at` is `whole` in a token's body and
`partial` in its tail, so the same line of a kernel serves both. Half types become float32 as they are read.

bfloat16 converts fastest in pairs, which puts the even columns in the first lanes and the odd ones after them.
An index into a bfloat16 token is therefore `paired`, and reads every other row in that order too.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, type_callable

from ..pipeline import processor
from .halves import narrow, narrow_pairs, widen, widen_pairs
from .llvm import I1, I8, I32, I64, Plain, call, last_argument, shuffle, stack_space
from .vectors import Vector, convert

LANES, MOST_LANES = 16, 32
# Pairs that fill only half of a register have to be shuffled after all.
PAIRED_LANES = MOST_LANES if "+avx512bw" in processor()[2] else LANES
PAIRED_ORDER = [*range(0, PAIRED_LANES, 2), *range(1, PAIRED_LANES, 2)]
STORED = {"float64": ir.DoubleType(), "float32": ir.FloatType(), "bfloat16": ir.IntType(16), "float16": ir.IntType(16)}


class Row(Plain):
    """A tensor of tokens or, if `shared`, one row such as a weight that serves them all."""

    def __init__(self, stored: str, shared: bool = False) -> None:
        self.present, self.stored, self.shared = not stored.startswith("no_"), stored.removeprefix("no_"), shared
        self.number = types.float64 if self.stored == "float64" else types.float32
        self.lanes = PAIRED_LANES if self.stored == "bfloat16" else LANES
        super().__init__(f"Row({stored}, {shared})", STORED[self.stored].as_pointer())


class Index(Plain):
    """Where a token starts, a column of it, and how many lanes lie inside the token."""

    def __init__(self, lanes: int, paired: bool = False, partial: bool = False) -> None:
        self.lanes, self.paired, self.partial = lanes, paired, partial
        super().__init__(f"Index({lanes}, {paired}, {partial})", ir.LiteralStructType([I64] * 3))


def _index(builder: ir.IRBuilder, kind: Index, *fields: ir.Value) -> ir.Value:
    index = kind.llvm(None)
    for place, field in enumerate(fields):
        index = builder.insert_value(index, field, place)
    return index


def _pointer(builder: ir.IRBuilder, row: Row, at: Index, args: Any) -> ir.Value:
    start, column = (builder.extract_value(args[1], place) for place in (0, 1))
    first = builder.gep(args[0], [column if row.shared else builder.add(start, column)])
    return builder.bitcast(first, ir.VectorType(STORED[row.stored], at.lanes).as_pointer())


def _lanes_inside(builder: ir.IRBuilder, index: ir.Value, columns: list[int]) -> ir.Value:
    words = ir.VectorType(I32, len(columns))
    count = builder.insert_element(words(None), builder.trunc(builder.extract_value(index, 2), I32), I32(0))
    return builder.icmp_signed("<", words(columns), shuffle(builder, count, [0] * len(columns)))


def _if_half(builder: ir.IRBuilder, at: Index, index: ir.Value) -> Any:
    """Most tails are half a vector, and need no mask. Before AVX-512, masks are slow, and for half types very slow."""
    return builder.if_else(builder.icmp_signed("==", builder.extract_value(index, 2), I64(at.lanes // 2)))


def _decode(builder: ir.IRBuilder, row: Row, at: Index, value: ir.Value) -> ir.Value:
    if at.paired and row.stored == "bfloat16":
        return widen_pairs(builder, value)
    value = widen(builder, value, row.stored)
    return shuffle(builder, value, PAIRED_ORDER) if at.paired else value


def _encode(builder: ir.IRBuilder, row: Row, at: Index, value: ir.Value) -> ir.Value:
    if at.paired and row.stored == "bfloat16":
        return narrow_pairs(builder, value)
    if at.paired:
        value = shuffle(builder, value, [PAIRED_ORDER.index(column) for column in range(at.lanes)])
    return narrow(builder, value, row.stored)


@type_callable(operator.getitem)
def _type_read(context: Any) -> Any:
    def result(row: Any, at: Any) -> Any:
        if not isinstance(row, Row):
            return None
        return Vector(row.number, at.lanes) if isinstance(at, Index) else row.number

    return result


type_callable(operator.setitem)(lambda _: lambda row, at, value: types.none if isinstance(row, Row) else None)
lower_builtin(operator.getitem, Row, types.Integer)(
    lambda context, builder, signature, args: builder.load(builder.gep(args[0], [args[1]]))
)


@lower_builtin(operator.setitem, Row, types.Integer, types.Float)
def _assign_number(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    builder.store(args[2], builder.gep(args[0], [args[1]]))


@lower_builtin(operator.getitem, Row, Index)
def _read(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    row, at = signature.args
    pointer = _pointer(builder, row, at, args)
    if not at.partial:
        return _decode(builder, row, at, builder.load(pointer, align=1))
    kind, lanes = pointer.type.pointee, list(range(at.lanes))
    half, result = ir.VectorType(kind.element, at.lanes // 2), stack_space(builder, kind(None))
    with _if_half(builder, at, args[1]) as (plain, masked):
        with plain:
            value = builder.load(builder.bitcast(pointer, half.as_pointer()), align=1)
            builder.store(shuffle(builder, value, lanes, half(None)), result)
        with masked:
            mask = _lanes_inside(builder, args[1], lanes)
            builder.store(call(builder, "llvm.masked.load.{}.p0", kind, pointer, I32(1), mask, kind(None)), result)
    return _decode(builder, row, at, builder.load(result))


def _write(builder: ir.IRBuilder, row: Row, at: Index, args: Any) -> ir.Value:
    pointer, value = _pointer(builder, row, at, args), _encode(builder, row, at, args[2])
    if not at.partial:
        builder.store(value, pointer, align=1)
        return value
    with _if_half(builder, at, args[1]) as (plain, masked):
        with plain:
            half = shuffle(builder, value, list(range(at.lanes // 2)))
            builder.store(half, builder.bitcast(pointer, half.type.as_pointer()), align=1)
        with masked:
            mask = _lanes_inside(builder, args[1], list(range(at.lanes)))
            call(builder, "llvm.masked.store.{}.p0", ir.VoidType(), value, pointer, I32(1), mask)
    return value


@lower_builtin(operator.setitem, Row, Index, Vector)
def _assign(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
    _write(builder, signature.args[0], signature.args[1], args)


@intrinsic
def stored(_: Any, row: Row, at: Index, vector: Vector) -> Any:
    """Write the vector, and return it as the row's dtype has rounded it."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return _decode(builder, row, at, _write(builder, row, at, args))

    return vector(row, at, vector), emit


@intrinsic
def inside(_: Any, at: Index, vector: Vector) -> Any:
    """The vector with zeros in the lanes past the token's end."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        columns = PAIRED_ORDER if at.paired else list(range(at.lanes))
        return builder.select(_lanes_inside(builder, args[0], columns), args[1], vector.llvm(None))

    return vector(at, vector), emit if at.partial else last_argument


@intrinsic
def whole(_: Any, token: Row, start: Any, column: Any) -> Any:
    at = Index(token.lanes, paired=token.stored == "bfloat16")
    return at(token, types.int64, types.int64), lambda context, builder, _, args: _index(builder, at, *args[1:])


@intrinsic
def partial(_: Any, token: Row, start: Any, column: Any, count: Any) -> Any:
    at = Index(token.lanes, paired=token.stored == "bfloat16", partial=True)
    return at(token, *[types.int64] * 3), lambda context, builder, _, args: _index(builder, at, *args[1:])


@intrinsic(prefer_literal=True)
def span(_: Any, start: Any, lanes: Any) -> Any:
    at = Index(lanes.literal_value)
    return at(types.int64, lanes), lambda context, builder, _, args: _index(builder, at, args[0])


@intrinsic
def in_lane_order(_: Any, at: Index) -> Any:
    """The same place in a padded scratch row, which may hold its numbers in any order."""
    return Index(at.lanes)(at), last_argument


def _row_maker(shared: bool) -> Any:
    def row_at(_: Any, dtype: Any, address: Any, offset: Any) -> Any:
        row = Row(dtype.literal_value, shared)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            return builder.gep(builder.inttoptr(args[1], row.llvm), [args[2]])

        return row(dtype, types.int64, types.int64), emit

    return intrinsic(prefer_literal=True)(row_at)


# Each takes (dtype, address, offset), and starts `offset` numbers after the address.
tokens_at, features_at = _row_maker(shared=False), _row_maker(shared=True)


@intrinsic
def after(_: Any, row: Row, count: Any) -> Any:
    """The same row, from `count` numbers further on."""
    return row(row, types.int64), lambda context, builder, _, args: builder.gep(args[0], [args[1]])


@intrinsic
def spill(_: Any, like: Row, vector: Vector) -> Any:
    """A row on the caller's stack that holds the vector, in the precision in which `like` is computed."""
    row = Row(like.number.name)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.bitcast(stack_space(builder, convert(builder, args[1], like.number)), row.llvm)

    return row(like, vector), emit


@intrinsic
def rounded_like(_: Any, like: Row, vector: Vector) -> Any:
    """The vector, rounded to the precision in which `like` is computed."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return convert(builder, convert(builder, args[1], like.number), vector.number)

    return vector(like, vector), emit


@intrinsic(prefer_literal=True)
def zeros(_: Any, like: Row, lanes: Any) -> Any:
    vector = Vector(like.number, lanes.literal_value)
    return vector(like, lanes), lambda *_: vector.llvm(None)


@intrinsic(prefer_literal=True)
def zero_sums(_: Any, like: Row, count: Any) -> Any:
    """Zeros for `count` joined vectors of a row."""
    vector = Vector(like.number, like.lanes * count.literal_value)
    return vector(like, count), lambda *_: vector.llvm(None)


@intrinsic
def lanes_of(_: Any, token: Row) -> Any:
    return types.int64(token), lambda *_: I64(token.lanes)


@intrinsic
def present(_: Any, row: Row) -> Any:
    return types.boolean(row), lambda *_: I1(row.present)


@intrinsic
def is_float64(_: Any, row: Row) -> Any:
    return types.boolean(row), lambda *_: I1(row.stored == "float64")


@intrinsic
def prefetch(_: Any, row: Row, at: Index, ahead: Any) -> Any:
    """Bring what lies `ahead` into the second-level cache. It never faults, so it may pass the tensor's end."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        if row.present:
            pointer = _pointer(builder, row, at, [builder.gep(args[0], [args[2]]), args[1]])
            target = builder.bitcast(pointer, I8.as_pointer())
            call(builder, "llvm.prefetch.p0", ir.VoidType(), target, I32(0), I32(2), I32(1))

    return types.none(row, at, types.int64), emit
