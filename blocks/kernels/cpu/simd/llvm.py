"""Small helpers for writing LLVM code from Numba."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from ..pipeline import inline as inline

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))


class Plain(types.Type):
    """A Numba type that is one LLVM value."""

    def __init__(self, name: str, llvm: ir.Type) -> None:
        self.llvm = llvm
        super().__init__(name)

    def __init_subclass__(cls) -> None:
        register_model(cls)(lambda manager, kind: models.PrimitiveModel(manager, kind, kind.llvm))


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call a function by name. `{}` in the name stands for the first vector type among the result and the arguments."""
    kinds = [argument.type for argument in arguments]
    if "{}" in name:
        vector = next(kind for kind in (result, *kinds) if isinstance(kind, ir.VectorType))
        name = name.format(f"v{vector.count}{vector.element.intrinsic_name}")
    function = builder.module.globals.get(name) or ir.Function(builder.module, ir.FunctionType(result, kinds), name)
    return builder.call(function, arguments)


def shuffle(builder: ir.IRBuilder, value: ir.Value, lanes: list[int], more: ir.Value | None = None) -> ir.Value:
    """Pick lanes from `value` followed by `more`."""
    mask = ir.Constant(ir.VectorType(I32, len(lanes)), lanes)
    return builder.shuffle_vector(value, value if more is None else more, mask)


def stack_space(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """A pointer to a copy of the value, which lasts until the function returns."""
    with builder.goto_entry_block():
        pointer = builder.alloca(value.type)
    pointer.align = 64 if isinstance(value.type, ir.VectorType) else None
    builder.store(value, pointer, align=pointer.align)
    return pointer


@intrinsic
def opaque(_: Any, count: Any) -> Any:
    """The same integer, hidden so that LLVM cannot unroll its loop, which costs a narrow token more than it gains."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", args, side_effect=False)

    return types.int64(types.int64), emit


@intrinsic(prefer_literal=True)
def with_field(_: Any, record: Any, name: Any, count: Any) -> Any:
    """A named tuple with another integer in one field."""
    place = record.fields.index(name.literal_value)
    signature = record(record, name, types.int64)
    return signature, lambda context, builder, _, args: builder.insert_value(args[0], args[2], place)


def last_argument(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
    return args[-1]
