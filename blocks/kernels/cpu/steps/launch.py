"""Compiles the steps' kernels, and runs them on PyTorch's threads over blocks of tokens.

On a small model each line of Python costs as much as a kernel, so all that follows from the shapes is planned once.
"""

import ctypes
import functools
import math
import struct
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ....checks import check_memory
from ...private import unwatched
from ...step_operators import ATTEND, GATE, HC_READ, MHC_READ, ROTATE, WRITE, Form, Operator, rotary_angles
from ..compiler import kernel_address
from ..interface import HUGE, advise_huge_pages, library
from ..norm import passes
from ..simd.rows import MOST_LANES
from . import attending, coefficients, gating, mixing, rotating
from .tokens import BLOCK, Arguments

GRAIN = 16384  # Fewer numbers than this are not worth waking a thread for.
CPU = torch.device("cpu")
# The function that builds each operator's kernel, and its further arguments.
KERNELS: dict[Operator, tuple[Any, ...]] = {
    HC_READ.forward: (mixing.read, "hc"),
    HC_READ.backward: (mixing.read_backward, "hc"),
    MHC_READ.forward: (mixing.read, "mhc"),
    MHC_READ.backward: (mixing.read_backward, "mhc"),
    WRITE.forward: (mixing.write,),
    WRITE.backward: (mixing.write_backward,),
    ATTEND.forward: (attending.attend,),
    ATTEND.backward: (attending.attend_backward,),
    GATE.forward: (gating.gate,),
    GATE.backward: (gating.gate_backward,),
    ROTATE.forward: (rotating.rotate,),
    ROTATE.backward: (rotating.rotate_backward,),
}
# A parameter's gradient is summed for each block of tokens, and the blocks in one order on any number of threads.
SUMS = {f"grad_{name}": f"{name}_sums" for name in ("query", "bias", "scale", "gain")}
TURNS = Arguments._fields.index("turns")
RECORD = struct.Struct("".join("d" if kind is float else "q" for kind in Arguments.__annotations__.values()))
ADD_UP = struct.Struct(f"{len(passes.AddUp._fields)}q")
_parallel_for = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 4, ctypes.c_char_p)(
    ("torch_parallel_for", library)
)


class Plan(NamedTuple):
    kernels: tuple[int, int]
    blocks: int
    grain: int
    record: Arguments
    """All but the addresses, which go to `slots`: first the inputs', and then those of the `allocated` tensors."""
    slots: list[int]
    allocated: list[Form]
    sums: list[tuple[int, int, int]]
    """For each parameter: its size, and the slots of its sums and of its gradient."""
    turns: tuple[Any, ...] | None
    """The arguments of `_turns`, for a kernel that reads its table."""


@functools.cache
def prepare(operator: Operator, dtype: torch.dtype) -> tuple[int, int]:
    """The kernel, and the one that adds up its blocks' sums."""
    token, number = str(dtype).removeprefix("torch."), "float64" if dtype == torch.float64 else "float32"
    build, *design = KERNELS[operator]
    adding = kernel_address(passes.add_up, passes.AddUp, number, number, number)
    return kernel_address(build, Arguments, token, number, *design), adding


@functools.lru_cache(maxsize=4096)
def _plan(operator: Operator, forms: tuple[Form, ...], options: tuple[Any, ...]) -> Plan:
    sizes = operator.checked_sizes(forms, options)
    given, tokens = dict(sizes.options), math.prod(sizes.tokens)
    blocks, scratch = -(-tokens // BLOCK), 0
    if "z" in operator.inputs:
        scratch = coefficients.scratch_size(sizes.entries, given.get("rounds", 0))
    elif "rows" in operator.inputs:
        scratch = attending.scratch_size(sizes.entries, sizes.width)
    turns = None
    if "base" in given:
        given["length"] = sizes.tokens[-1]
        turns = given.pop("start"), given["length"], sizes.width // 2, given.pop("base"), sizes.number
    allocated = {own: sizes.of(own) for own in operator.results}
    if scratch:  # A thread works in the scratch of its first block, so most of it is never touched.
        allocated["scratch"] = (blocks, scratch), sizes.number
    slot, sums = Arguments._fields.index, []
    for gradient in SUMS.keys() & operator.results:
        (size,), _ = allocated[gradient]
        allocated[SUMS[gradient]] = (blocks, passes.padded(size)), sizes.number
        sums.append((size, slot(SUMS[gradient]), slot(gradient)))
    return Plan(
        kernels=prepare(operator, sizes.dtype),
        blocks=blocks,
        grain=GRAIN // (BLOCK * sizes.entries * sizes.width),
        record=Arguments(tokens=tokens, entries=sizes.entries, width=sizes.width, scratch_size=scratch, **given),
        slots=[slot(own) for own in (*operator.inputs, *allocated)],
        allocated=list(allocated.values()),
        sums=sums,
        turns=turns,
    )


@functools.lru_cache(maxsize=8)
def _turns(start: int, tokens: int, pairs: int, base: float, dtype: torch.dtype) -> Tensor:
    """Each token's cosines and then its sines. All blocks and steps of a run share the table."""
    with unwatched():
        angles = rotary_angles(start, tokens, pairs, base, dtype, CPU)
        return torch.cat([angles.cos(), angles.sin()], -1)


def run(operator: Operator, *arguments: Any) -> Any:
    count = len(operator.inputs)
    inputs, options = arguments[:count], arguments[count:]
    plan = _plan(operator, tuple([(tensor.shape, tensor.dtype) for tensor in inputs]), options)
    allocated = [torch.empty(size=shape, dtype=dtype, device=CPU) for shape, dtype in plan.allocated]
    for tensor in allocated:
        if tensor.nbytes >= HUGE:
            advise_huge_pages(tensor.data_ptr(), tensor.nbytes)
    record: list[Any] = list(plan.record)
    tensors = [*map(_readable, inputs), *allocated]
    for slot, tensor in zip(plan.slots, tensors, strict=True):
        record[slot] = tensor.data_ptr()
    if plan.turns:
        turns = _turns(*plan.turns)  # Held here, since another thread could push it out of the cache.
        record[TURNS] = turns.data_ptr()
    kernel, adding = plan.kernels
    _launch(kernel, plan.blocks, plan.grain, RECORD.pack(*record))
    for size, sums, gradient in plan.sums:
        arguments = passes.AddUp(width=size, blocks=plan.blocks, sums=record[sums], gradient=record[gradient])
        _launch(adding, -(-size // MOST_LANES), GRAIN // (plan.blocks * MOST_LANES + 1), ADD_UP.pack(*arguments))
    results = allocated[: len(operator.results)]  # The rest is scratch.
    return tuple(results) if len(results) > 1 else results[0]


def _readable(tensor: Tensor) -> Tensor:
    end = tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    if tensor.is_contiguous() and end <= tensor.untyped_storage().nbytes():
        return tensor
    check_memory(tensor=tensor)
    return tensor.contiguous()


def _launch(kernel: int, count: int, grain: int, record: bytes) -> None:
    if _parallel_for(0, count, max(grain, 1), kernel, record):
        raise RuntimeError("PyTorch could not run the kernel on its threads.")
