"""Launches the CPU kernels. Tensors arrive checked and contiguous, in the dtypes that `fused.py` gives them.

Python runs several times slower after a kernel has emptied the caches, so all that a shape decides is planned once.
"""

import functools
import struct
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, empty_like

from . import cpu_passes
from .cpu_runtime import Launch, compiled, empty_on_huge_pages, launcher
from .simd import MOST_LANES

GRAIN = 16384  # Fewer numbers than this are not worth waking a thread for.
LARGE = 1 << 20  # From this many numbers on, an output can span a huge page.
_pack_forward, _pack_backward, _pack_sums = (struct.Struct(layout).pack for layout in ("qd7q", "qd10q", "6q"))


def forward(
    x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool, keep_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """The normalized tokens and, if asked for, `x + s`."""
    launch, width, fresh = _plan_forward(
        x.shape,
        x.dtype,
        None if s is None else s.dtype,
        None if weight is None else weight.dtype,
        None if bias is None else bias.dtype,
    )
    z, y = fresh(x) if keep_sum else None, fresh(x)
    x_at, y_at = x.data_ptr(), y.data_ptr()
    s_at = 0 if s is None else s.data_ptr()
    weight_at = 0 if weight is None else weight.data_ptr()
    bias_at = 0 if bias is None else bias.data_ptr()
    z_at = x_at
    if s is not None:
        z_at = y_at if z is None else z.data_ptr()  # A sum that is not kept waits in y.
    launch(_pack_forward(width, eps, center, x_at, s_at, weight_at, bias_at, y_at, z_at))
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
    weight_dtype = None if weight is None else weight.dtype
    plan = _plan_backward(z.shape, z.dtype, weight_dtype, grad_sum is not None, wants_weight, wants_bias)
    launch, add_up, width, tokens, block_size, blocks, fresh, like_parameter, like_sums, sums_bytes = plan
    grad_z = fresh(z)
    grad_weight = empty_like(like_parameter) if wants_weight else None
    grad_bias = empty_like(like_parameter) if wants_bias else None
    weight_sums = grad_weight_at = 0 if grad_weight is None else grad_weight.data_ptr()
    bias_sums = grad_bias_at = 0 if grad_bias is None else grad_bias.data_ptr()
    if add_up:
        sums = empty_like(like_sums)
        if wants_weight:
            weight_sums = sums.data_ptr()
        if wants_bias:  # Its sums follow the weight's.
            bias_sums = weight_sums + sums_bytes if wants_weight else sums.data_ptr()
    weight_at = 0 if weight is None else weight.data_ptr()
    grad_sum_at = 0 if grad_sum is None else grad_sum.data_ptr()
    rows = z.data_ptr(), grad_y.data_ptr(), weight_at, grad_sum_at, grad_z.data_ptr(), weight_sums, bias_sums
    launch(_pack_backward(width, eps, center, tokens, block_size, *rows))
    if add_up:
        add_up(_pack_sums(width, blocks, weight_sums, bias_sums, grad_weight_at, grad_bias_at))
    return grad_z, grad_weight, grad_bias


@functools.lru_cache(1024)
def _plan_forward(shape: torch.Size, *dtypes: torch.dtype | None) -> tuple[Launch, int, Callable[[Tensor], Tensor]]:
    width = shape[-1]
    launch = launcher(compiled(cpu_passes.forward, *dtypes), shape.numel() // width, GRAIN // width)
    return launch, width, _allocator(shape)


class _BackwardPlan(NamedTuple):
    launch: Launch
    add_up: Launch | None
    """Adds the blocks' sums, unless a single block can write the parameters' gradients itself."""
    width: int
    tokens: int
    block_size: int
    blocks: int
    fresh: Callable[[Tensor], Tensor]
    like_parameter: Tensor
    like_sums: Tensor
    sums_bytes: int


@functools.lru_cache(1024)
def _plan_backward(
    shape: torch.Size, token: torch.dtype, weight: torch.dtype | None, carries: bool, *wants: bool
) -> _BackwardPlan:
    width, tokens = shape[-1], shape[:-1].numel()
    # Blocks depend on the shape alone, so every thread count gives the same bits. Longer ones would drift.
    block_size = min(max(tokens // 16, 8), 128)
    blocks = -(-tokens // block_size) or 1
    number = torch.promote_types(token, torch.float32)
    sums = [number if wanted else None for wanted in wants]
    kernel = compiled(cpu_passes.backward, token, weight, token if carries else None, *sums)
    launch = launcher(kernel, blocks, GRAIN // (block_size * width))
    add_up = None
    if any(wants) and (blocks > 1 or token != number or weight not in (None, number)):
        kernel = compiled(cpu_passes.parameter_gradients, token, number, weight or number)
        add_up = launcher(kernel, -(-width // MOST_LANES), GRAIN // (blocks * MOST_LANES))
    # Patterns for `empty_like`, the quickest way to allocate. Expanded from one number, they hold no memory.
    like_parameter = torch.empty((), dtype=weight or number, device="cpu").expand(width)
    like_sums = torch.empty((), dtype=number, device="cpu").expand(sum(wants) * blocks * width)
    sizes = width, tokens, block_size, blocks
    sums_bytes = blocks * width * number.itemsize
    return _BackwardPlan(launch, add_up, *sizes, _allocator(shape), like_parameter, like_sums, sums_bytes)


def _allocator(shape: torch.Size) -> Callable[[Tensor], Tensor]:
    return empty_like if shape.numel() < LARGE else empty_on_huge_pages
