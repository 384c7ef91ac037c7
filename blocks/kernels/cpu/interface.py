"""PyTorch's stable C interface (torch/csrc/stable/c/shim.h), as Numba functions.

A tensor is a handle, which its owner must release. A call that fails raises, for the operator to catch.
These run without the GIL, so nothing here may touch Python.
"""

import ctypes
import mmap
from pathlib import Path
from typing import Any, NamedTuple

import llvmlite.binding
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .pipeline import inline, shared
from .simd.llvm import I64, stack_space

WORD, INT = types.int64, types.int32
WORDS = types.CPointer(WORD)
MOST_AXES, MOST_RESULTS = 64, 8
HUGE = 1 << 21  # From this many bytes on, an output can span a huge page.
PAGE, MADV_HUGEPAGE = mmap.PAGESIZE, getattr(mmap, "MADV_HUGEPAGE", 0)

_folder = Path(torch.__file__).parent / "lib"
library = ctypes.CDLL(str(next(path for path in _folder.glob("*torch_cpu.*") if path.suffix != ".lib")))
# Our code for a dtype is its place here, and 0 stands for an absent tensor.
DTYPES = (None, torch.float32, torch.float64, torch.bfloat16, torch.float16)
ABSENT, FLOAT32, FLOAT64 = 0, 1, 2
ITEM_SIZES = (0, 4, 8, 2, 2)
_NUMBERS = (-1, *(getattr(library, str(dtype).replace("torch.", "aoti_torch_dtype_"))() for dtype in DTYPES[1:]))
_CPU = library.aoti_torch_device_type_cpu()


def _external(name: str, *arguments: Any, source: ctypes.CDLL = library) -> Any:
    # By name, because an address in cached code would be stale in the next process.
    llvmlite.binding.add_symbol(name, ctypes.cast(getattr(source, name), ctypes.c_void_p).value)
    return types.ExternalFunction(name, INT(*arguments))


_is_defined = _external("aoti_torch_is_defined", WORD, WORDS)
_is_contiguous = _external("aoti_torch_is_contiguous", WORD, WORDS)
_get_dtype = _external("aoti_torch_get_dtype", WORD, WORDS)
_get_dim = _external("aoti_torch_get_dim", WORD, WORDS)
_get_sizes = _external("aoti_torch_get_sizes", WORD, types.CPointer(WORDS))
_get_strides = _external("aoti_torch_get_strides", WORD, types.CPointer(WORDS))
_get_storage_offset = _external("aoti_torch_get_storage_offset", WORD, WORDS)
_get_storage_size = _external("aoti_torch_get_storage_size", WORD, WORDS)
_get_data = _external("torch_get_const_data_ptr", WORD, WORDS)
_get_mutable_data = _external("torch_get_mutable_data_ptr", WORD, WORDS)
_empty_strided = _external("aoti_torch_empty_strided", WORD, WORDS, WORDS, INT, INT, INT, WORDS)
_new_undefined = _external("aoti_torch_new_uninitialized_tensor", WORDS)
_copy = _external("aoti_torch_copy_", WORD, WORD, INT)
_delete = _external("aoti_torch_delete_tensor_object", WORD)
# PyTorch's own threads. Numba's would break forked DataLoader workers.
_parallel_for = _external("torch_parallel_for", WORD, WORD, WORD, WORD, WORD)
_system: Any = ctypes.CDLL(None) if MADV_HUGEPAGE else None
_madvise = _external("madvise", WORD, WORD, INT, source=_system) if MADV_HUGEPAGE else inline(lambda *_: 0)


class Input(NamedTuple):
    """A contiguous tensor whose memory is all there."""

    dtype: int
    dim: int
    sizes: Any
    numel: int
    data: int


@intrinsic
def pointer_to(_: Any, value: Any) -> Any:
    """A pointer to a copy of the value, on the caller's stack."""
    return types.CPointer(value)(value), lambda context, builder, _, args: stack_space(builder, args[0])


@intrinsic(prefer_literal=True)
def words(_: Any, count: Any) -> Any:
    """A pointer to `count` zeros on the caller's stack."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        return builder.bitcast(stack_space(builder, ir.ArrayType(I64, count.literal_value)(None)), I64.as_pointer())

    return WORDS(count), emit


@intrinsic(prefer_literal=True)
def words_named(_: Any, name: Any) -> Any:
    """A pointer to the memory that `llvmlite.binding.add_symbol` gave this name."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        known = builder.module.globals.get(name.literal_value)
        return known or ir.GlobalVariable(builder.module, I64, name.literal_value)

    return WORDS(name), emit


@intrinsic
def words_at(_: Any, address: Any) -> Any:
    return WORDS(WORD), lambda context, builder, _, args: builder.inttoptr(args[0], I64.as_pointer())


@intrinsic
def as_float(_: Any, word: Any) -> Any:
    return types.float64(word), lambda context, builder, _, args: builder.bitcast(args[0], ir.DoubleType())


@intrinsic
def _address(_: Any, pointer: Any) -> Any:
    return WORD(pointer), lambda context, builder, _, args: builder.ptrtoint(args[0], I64)


@intrinsic
def _call(_: Any, kernel: Any, begin: Any, end: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> None:
        builder.call(builder.inttoptr(args[0], ir.FunctionType(ir.VoidType(), [I64] * 3).as_pointer()), args[1:])

    return types.none(WORD, WORD, WORD, WORD), emit


@inline
def require(condition: bool) -> None:
    if not condition:
        raise ValueError


@shared
def read(stack: Any, place: int) -> Input:
    """An operator's tensor argument. A strided one is replaced on the stack by a contiguous copy."""
    tensor, answer = stack[place], words(1)  # A narrower answer fills the low end of the word.
    require(_is_defined(tensor, answer) == 0)
    if not answer[0]:
        return Input(ABSENT, 0, stack, 0, 0)
    dim, offset, storage_size, data, contiguous = words(1), words(1), words(1), words(1), words(1)
    sizes, strides = pointer_to(stack), pointer_to(stack)
    require(_get_dtype(tensor, answer) | _get_dim(tensor, dim) | _is_contiguous(tensor, contiguous) == 0)
    require(_get_sizes(tensor, sizes) | _get_strides(tensor, strides) | _get_storage_offset(tensor, offset) == 0)
    require(_get_storage_size(tensor, storage_size) == 0)
    dtype, numel, last = ABSENT, 1, offset[0]
    for code in range(len(_NUMBERS)):
        if _NUMBERS[code] == answer[0]:
            dtype = code
    for axis in range(dim[0]):
        numel *= sizes[0][axis]
        last += (sizes[0][axis] - 1) * strides[0][axis]
    require(dtype != ABSENT and dim[0] > 0)
    if numel == 0:
        return Input(dtype, dim[0], sizes[0], 0, 0)
    # A view of freed storage has a pointer that is not null.
    require((last + 1) * ITEM_SIZES[dtype] <= storage_size[0] and _get_data(tensor, data) == 0 and data[0] != 0)
    if not contiguous[0]:
        data[0] = create(stack, place, dtype, dim[0], sizes[0])
        failed = _copy(stack[place], tensor, 0) | _get_sizes(stack[place], sizes)
        require(failed | _delete(tensor) == 0)
    return Input(dtype, dim[0], sizes[0], numel, data[0])


@inline
def same_shape(first: Input, second: Input) -> bool:
    if first.dim != second.dim:
        return False
    differences = 0
    for axis in range(first.dim):
        differences += first.sizes[axis] != second.sizes[axis]
    return differences == 0


@shared
def create(handles: Any, place: int, dtype: int, dim: int, sizes: Any) -> int:
    """Put a new contiguous tensor at `handles[place]`, which a failure leaves as it was, and return its memory."""
    require(dim <= MOST_AXES)
    strides, tensor, data, numel = words(MOST_AXES), words(1), words(1), 1
    for axis in range(dim - 1, -1, -1):
        strides[axis] = numel
        numel *= max(sizes[axis], 1)
    require(_empty_strided(dim, sizes, strides, _NUMBERS[dtype], _CPU, 0, tensor) == 0)
    if _get_mutable_data(tensor[0], data):
        _delete(tensor[0])
        raise ValueError
    handles[place], size = tensor[0], numel * ITEM_SIZES[dtype]
    if size >= HUGE and data[0]:  # Faulting in a large output 4 KB at a time takes longer than computing it.
        _madvise(data[0] + -data[0] % PAGE, size - PAGE, MADV_HUGEPAGE)
    return data[0]


@shared
def release(handles: Any, count: int) -> None:
    for place in range(count):
        if handles[place]:
            _delete(handles[place])
            handles[place] = 0


@inline
def hand_over(results: Any, stack: Any, count: int) -> None:
    """Move an operator's results to its stack. One that is missing arrives in Python as None."""
    for place in range(count):
        result = pointer_to(results[place])
        if not result[0]:
            _new_undefined(result)
        stack[place] = result[0]


def boxed(body: Any, tensors: int | None) -> Any:
    """`body` in the dispatcher's calling convention. Its arguments start with that many tensors, or all are tensors.

    An exception cannot leave a C function, so the operator catches it, releases all that it holds, and returns None.
    Results beyond the operator's outputs are scratch.
    """

    def operator(stack: Any, inputs: int, outputs: int) -> None:
        results = words(MOST_RESULTS)
        try:
            body(stack, inputs, results, outputs)
        except Exception:
            release(results, MOST_RESULTS)
        release(stack, inputs if tensors is None else tensors)
        hand_over(results, stack, outputs)
        for scratch in range(outputs, MOST_RESULTS):
            release(pointer_to(results[scratch]), 1)

    return operator


@inline
def launch(kernel: int, count: int, grain: int, arguments: Any) -> None:
    """Run the kernel over range(count), with `grain` or more for each thread."""
    launch_at(kernel, count, grain, pointer_to(arguments))


@inline
def launch_at(kernel: int, count: int, grain: int, arguments: Any) -> None:
    """`launch`, with a pointer to the arguments."""
    address, grain = _address(arguments), max(grain, 1)
    if count <= grain:
        _call(kernel, 0, count, address)
    else:
        require(_parallel_for(0, count, grain, kernel, address) == 0)
