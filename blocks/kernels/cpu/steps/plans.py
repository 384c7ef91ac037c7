"""Compiles the steps' kernels, and plans their launches for `executing.py`.

On a small model each line of Python costs as much as a kernel, so all that follows from the shapes is planned once.
"""

import ctypes
import functools
import math
import secrets
import struct
from typing import Any

import llvmlite.binding
import torch
from torch import Tensor

from ....private import unwatched
from ...step_operators import (
    ATTEND,
    GATE,
    HC_READ,
    IHC_READ,
    MHC_READ,
    ROTATE,
    SWIGLU,
    WRITE,
    Operator,
    Plan,
    rotary_angles,
)
from ..compiler import kernel_address
from ..interface import DTYPES
from ..norm import passes
from . import attending, coefficients, executing, gating, mixing, rotating, swiglu
from .tokens import BLOCK, FIELDS, SUMS, Arguments

# The function that builds each operator's kernel, and its further arguments.
KERNELS: dict[Operator, tuple[Any, ...]] = {
    HC_READ.forward: (mixing.read, "hc"),
    HC_READ.backward: (mixing.read_backward, "hc"),
    MHC_READ.forward: (mixing.read, "mhc"),
    MHC_READ.backward: (mixing.read_backward, "mhc"),
    IHC_READ.forward: (mixing.read, "ihc"),
    IHC_READ.backward: (mixing.read_backward, "ihc"),
    WRITE.forward: (mixing.write,),
    WRITE.backward: (mixing.write_backward,),
    ATTEND.forward: (attending.attend,),
    ATTEND.backward: (attending.attend_backward,),
    GATE.forward: (gating.gate,),
    GATE.backward: (gating.gate_backward,),
    ROTATE.forward: (rotating.rotate,),
    ROTATE.backward: (rotating.rotate_backward,),
    SWIGLU.forward: (swiglu.swiglu,),
    SWIGLU.backward: (swiglu.swiglu_backward,),
}
RECORD = struct.Struct("".join("d" if kind is float else "q" for kind in FIELDS.values()))
_seal = ctypes.c_int64(secrets.randbits(62))
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_seal))  # The operators read it until the process ends.
llvmlite.binding.add_symbol(executing.SEAL, ctypes.addressof(_seal))


@functools.cache
def kernels(operator: Operator, dtype: torch.dtype) -> tuple[int, int]:
    """The kernel, and the one that adds up its blocks' sums."""
    token, number = str(dtype).removeprefix("torch."), "float64" if dtype == torch.float64 else "float32"
    build, *design = KERNELS[operator]
    adding = kernel_address(passes.add_up, passes.AddUp, number, number, number)
    return kernel_address(build, Arguments, token, number, *design), adding


def plan(operator: Operator, shape: tuple[int, ...], dtype: torch.dtype, options: tuple[Any, ...]) -> Plan:
    """The plan for a first input of that shape and dtype."""
    sizes = operator.sizes(shape, dtype, options)
    given, tokens, turns = dict(sizes.options), math.prod(sizes.tokens), None
    blocks, scratch = -(-tokens // BLOCK), 0
    if "z" in operator.inputs:
        scratch = coefficients.scratch_size(sizes.entries, given.get("rounds", 0))
    elif "rows" in operator.inputs:
        scratch = attending.scratch_size(sizes.entries, sizes.width)
    elif operator in ROTATE:
        turns = _turns(given.pop("start"), sizes.tokens[-1], sizes.width // 2, given.pop("base"), sizes.number)
        given |= {"length": len(turns), "turns": turns.data_ptr()}
    given |= {"tokens": tokens, "entries": sizes.entries, "width": sizes.width, "scratch_size": scratch}
    record = Arguments(**dict.fromkeys(FIELDS, 0) | given)

    allocated = {name: sizes.of(name) for name in operator.results}
    if scratch:  # A thread works in the scratch of its first block, so most of it is never touched.
        allocated["scratch"] = (blocks, scratch), sizes.number
    slot, summed, parameters = Arguments._fields.index, [name for name in operator.results if name in SUMS], []
    for gradient in summed:
        (size,), _ = allocated[gradient]
        allocated[SUMS[gradient]] = (blocks, passes.padded(size)), sizes.number
        parameters += [size, slot(SUMS[gradient]), slot(gradient)]
    tensors = []
    for name, (own_shape, own_dtype) in ({name: sizes.of(name) for name in operator.inputs} | allocated).items():
        tensors += [slot(name), DTYPES.index(own_dtype), len(own_shape), *own_shape]

    counts = len(operator.inputs), len(allocated), len(summed)
    grain = executing.GRAIN // (BLOCK * sizes.entries * sizes.width)
    header = executing.Header(_seal.value, *counts, *kernels(operator, dtype), blocks, grain)
    words = _packed(*header) + RECORD.pack(*record) + _packed(*tensors, *parameters)
    with unwatched():
        return Plan(torch.frombuffer(bytearray(words), dtype=torch.float64), turns)


def _packed(*words: int) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


@functools.lru_cache(maxsize=8)
def _turns(start: int, tokens: int, pairs: int, base: float, dtype: torch.dtype) -> Tensor:
    """Each token's cosines and then its sines. All blocks and steps of a run share the table."""
    with unwatched():
        angles = rotary_angles(start, tokens, pairs, base, dtype, "cpu")
        return torch.cat([angles.cos(), angles.sin()], -1)
