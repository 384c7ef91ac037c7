"""Compiles the designs' kernels, and runs them on PyTorch's threads over blocks of tokens."""

import ctypes
import functools
import math
import struct
from typing import Any

import torch
from torch import Tensor

from ..step_operators import Sizes
from . import attending, mixing, passes, sinkhorn
from .compiler import kernel_address
from .interface import library
from .rows import MOST_LANES
from .tokens import BLOCK, Arguments

GRAIN = 16384  # Fewer numbers than this are not worth waking a thread for.
KERNELS = {
    "mix": mixing.mix,
    "mix_backward": mixing.mix_backward,
    "write": mixing.write,
    "write_backward": mixing.write_backward,
    "sinkhorn": sinkhorn.sinkhorn,
    "sinkhorn_backward": sinkhorn.sinkhorn_backward,
    "attend": attending.attend,
    "attend_backward": attending.attend_backward,
}
_parallel_for = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 4, ctypes.c_char_p)(
    ("torch_parallel_for", library)
)


@functools.cache
def prepare(name: str, dtype: torch.dtype) -> tuple[int, int | None]:
    """The kernel, and the one that adds up its blocks' sums if it has any."""
    token, number = str(dtype).removeprefix("torch."), "float64" if dtype == torch.float64 else "float32"
    adding = kernel_address(passes.add_up, passes.AddUp, token, number, number) if name == "attend_backward" else None
    return kernel_address(KERNELS[name], Arguments, token, number), adding


def run(name: str, sizes: Sizes, tensors: dict[str, Tensor], options: dict[str, Any]) -> None:
    """The tensors are checked and contiguous, and include the results."""
    (kernel, adding), tokens = prepare(name, sizes.dtype), math.prod(sizes.tokens)
    blocks, padded = -(-tokens // BLOCK), passes.padded(sizes.width)
    numbers, scratch = BLOCK * sizes.entries * sizes.width, 0
    if "logits" in tensors:
        numbers = scratch = sinkhorn.scratch_size(sizes.entries, options["rounds"])
    elif "rows" in tensors:
        scratch = attending.scratch_size(sizes.entries, padded)
    # A thread works in the scratch of its first block, so most of it is never touched.
    number = sizes.of("query")[1]
    if scratch:
        tensors["scratch"] = torch.empty(blocks, scratch, dtype=number, device="cpu")
    if adding:
        tensors["query_sums"] = torch.empty(blocks, padded, dtype=number, device="cpu")
    addresses = {own: tensor.data_ptr() for own, tensor in tensors.items()}
    arguments = Arguments(
        tokens=tokens, entries=sizes.entries, width=sizes.width, scratch_size=scratch, **options, **addresses
    )
    _launch(kernel, blocks, GRAIN // numbers, arguments)
    if adding:
        sums = passes.AddUp(sizes.width, blocks, addresses["query_sums"], addresses["grad_query"])
        _launch(adding, padded // MOST_LANES, GRAIN // (max(blocks, 1) * MOST_LANES), sums)


def _launch(kernel: int, count: int, grain: int, arguments: Any) -> None:
    if _parallel_for(0, count, max(grain, 1), kernel, _layout(type(arguments)).pack(*arguments)):
        raise RuntimeError("PyTorch could not run the kernel on its threads.")


@functools.cache
def _layout(record: Any) -> struct.Struct:
    return struct.Struct("".join("d" if kind is float else "q" for kind in record.__annotations__.values()))
