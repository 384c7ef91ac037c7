"""The CUDA side of `torch.ops.addnorm`.

It launches the Triton kernels on the tensors' device and its current stream, without waiting for them.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from ...checks import check_tensors
from . import passes

# The most numbers a program holds in registers. The backward pass keeps four values for each.
HELD_FORWARD, HELD_BACKWARD, WIDE_BLOCK = 16384, 8192, 4096
MOST_PROGRAMS = 2**31 - 1


def norm(*arguments: Any) -> Tensor:
    return _forward(False, *arguments)[0]


def add_norm(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    return _forward(True, *arguments)


def _forward(
    keep_sum: bool,
    x: Tensor,
    s: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool = True,  # The dispatcher leaves out an argument that has its default.
) -> tuple[Tensor, Tensor | None]:
    """The normalized tokens and, if asked for, `x + s`."""
    check_tensors(x, s, weight, bias)
    x, s, weight, bias = _dense(x, s, weight, bias)
    y, z = torch.empty_like(x), torch.empty_like(x) if keep_sum else None
    width = x.shape[-1]
    tokens = x.numel() // width
    with torch.cuda.device_of(x):
        for first in range(0, tokens, MOST_PROGRAMS):
            rows = [t.view(-1, width)[first:] if first and t is not None else t for t in (x, s, y, z)]
            launch = passes.forward[(min(tokens - first, MOST_PROGRAMS),)]
            launch(*rows[:2], weight, bias, *rows[2:], width, eps, CENTER=center, **tiling(width, HELD_FORWARD))
    return y, z


def backward(
    z: Tensor,
    grad_y: Tensor,
    grad_sum: Tensor | None,
    weight: Tensor | None,
    eps: float,
    center: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the normalized input `z` and, if wanted, of the weight and the bias."""
    check_tensors(z, grad_y, weight, None)
    z, grad_y, grad_sum, weight = _dense(z, grad_y, grad_sum, weight)
    width = z.shape[-1]
    tokens = z.numel() // width
    # Blocks depend on the shape alone, so every run gives the same bits. Longer ones would drift.
    block_size = min(triton.cdiv(tokens, 512) or 1, 128)
    blocks = triton.cdiv(tokens, block_size)
    options = tiling(width, HELD_BACKWARD)
    grad_z = torch.empty_like(z)
    allocate = z.new_zeros if options["WIDE"] else z.new_empty
    sums = [allocate((blocks, width), dtype=torch.float32) if wanted else None for wanted in (wants_weight, wants_bias)]
    if blocks:
        with torch.cuda.device_of(z):
            launch = passes.backward[(blocks,)]
            launch(z, grad_y, grad_sum, weight, grad_z, *sums, tokens, block_size, width, eps, CENTER=center, **options)
    dtype = torch.float32 if weight is None else weight.dtype
    grad_weight, grad_bias = (None if rows is None else rows.sum(0).to(dtype) for rows in sums)
    return grad_z, grad_weight, grad_bias


def _dense(*tensors: Tensor | None) -> list[Any]:
    """Contiguous and aligned. For a pointer that is not, Triton would compile another kernel, unchecked."""
    dense = [None if tensor is None else tensor.contiguous() for tensor in tensors]
    return [tensor.clone() if tensor is not None and tensor.data_ptr() % 16 else tensor for tensor in dense]


def tiling(width: int, most_held: int) -> dict[str, Any]:
    block = triton.next_power_of_2(width) if width <= most_held else WIDE_BLOCK
    return {
        "BLOCK": block,
        "WIDE": width > most_held,
        "num_warps": min(max(block // 256, 1), 32 if block > 8192 else 16),  # No thread sums more than 16 numbers.
        "enable_fp_fusion": False,  # Threads branch on the sums, so all must round them alike.
    }
