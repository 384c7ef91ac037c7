"""Launches the CPU kernels. Tensors arrive checked and contiguous, in the dtypes that `fused.py` gives them."""

import struct

import torch
from torch import Tensor

from . import cpu_passes
from .cpu_runtime import compiled, request_huge_pages
from .simd import LANES

GRAIN = 16384  # Fewer numbers than this are not worth waking a thread for.
LARGE = 1 << 20  # From this many numbers on, an output can span a huge page.
_pack_forward, _pack_backward, _pack_sums = (struct.Struct(layout).pack for layout in ("qd7q", "qd10q", "6q"))


def forward(
    x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool, keep_sum: bool
) -> tuple[Tensor, Tensor | None]:
    """The normalized tokens and, if asked for, `x + s`."""
    size, width, dtype = x.numel(), x.shape[-1], x.dtype
    fresh = torch.empty_like if size < LARGE else _on_huge_pages
    y, z = fresh(x), fresh(x) if keep_sum else None
    parameter = weight if weight is not None else bias if bias is not None else x
    launch = compiled(cpu_passes.forward, dtype, None if s is None else s.dtype, parameter.dtype)
    x_at, y_at = x.data_ptr(), y.data_ptr()
    args = _pack_forward(
        width,
        eps,
        center,
        x_at,
        0 if s is None else s.data_ptr(),
        0 if weight is None else weight.data_ptr(),
        0 if bias is None else bias.data_ptr(),
        y_at,
        x_at if s is None else y_at if z is None else z.data_ptr(),  # A sum that is not kept waits in y.
    )
    launch(size // width, GRAIN // width or 1, args)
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
    width = z.shape[-1]
    tokens = z.numel() // width
    # Blocks depend on the shape alone, so every thread count gives the same bits. Longer ones would drift.
    block_size = min(max(tokens // 16, 8), 128)
    blocks = -(-tokens // block_size) or 1
    number = torch.float64 if z.dtype == torch.float64 else torch.float32
    parameter = number if weight is None else weight.dtype
    grad_z = torch.empty_like(z) if tokens * width < LARGE else _on_huge_pages(z)
    like = z.new_empty(width, dtype=number) if weight is None else weight
    grad_weight = torch.empty_like(like) if wants_weight else None
    grad_bias = torch.empty_like(like) if wants_bias else None
    results = weight_sums, bias_sums = _address(grad_weight), _address(grad_bias)
    adds_up = (wants_weight or wants_bias) and (blocks > 1 or z.dtype != number)
    if adds_up:
        sums = z.new_empty((wants_weight + wants_bias) * blocks * width, dtype=number)
        weight_sums = sums.data_ptr() if wants_weight else 0
        bias_sums = sums.data_ptr() + wants_weight * blocks * width * number.itemsize if wants_bias else 0
    rows = z.data_ptr(), grad_y.data_ptr(), _address(weight), _address(grad_sum), grad_z.data_ptr()
    args = _pack_backward(width, eps, center, tokens, block_size, *rows, weight_sums, bias_sums)
    launch = compiled(cpu_passes.backward, z.dtype, z.dtype if weight is None else parameter)
    launch(blocks, GRAIN // (block_size * width) or 1, args)
    if adds_up:
        launch = compiled(cpu_passes.parameter_gradients, z.dtype, parameter)
        launch(
            -(-width // LANES),
            GRAIN // (blocks * LANES) or 1,
            _pack_sums(width, blocks, weight_sums, bias_sums, *results),
        )
    return grad_z, grad_weight, grad_bias


def _on_huge_pages(like: Tensor) -> Tensor:
    tensor = torch.empty_like(like)
    request_huge_pages(tensor)
    return tensor


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
