"""The CUDA kernels for one width and mix of dtypes. They run on the current device and stream, and nothing waits.

The block sizes are untuned.
"""

import functools

import torch
import triton
from torch import Tensor

from . import passes
from .compiler import Tiling, compiled

# The most numbers that a program holds in registers, without and with the sums for the parameters' gradients.
MOST_HELD, MOST_SUMMED = 16384, 8192
WIDE_BLOCK = 4096
MOST_THREADS = 1024
WIDE_SUMS, ADD_UP, ADD_UP_ROWS = Tiling(block=1024, threads=128), Tiling(block=16, threads=256), 256
Dtype = torch.dtype | None


def tiling(width: int) -> Tiling:
    block = triton.next_power_of_2(width) if width <= MOST_HELD else WIDE_BLOCK
    return Tiling(block, threads=min(block // 16, MOST_THREADS))  # Longer sums in one thread would drift.


@functools.cache
def most_tokens(width: int) -> int:
    """A launch has one program for each token. NVIDIA limits the programs, and AMD the threads of them all."""
    return (2**32 - 1) // max(tiling(width).threads, 64) if torch.version.hip else 2**31 - 1


class Forward:
    """Returns the normalized tokens and, with `keep_sum`, x + s."""

    def __init__(
        self, device: torch.device, width: int, dtypes: tuple[Dtype, ...], center: bool, keep_sum: bool
    ) -> None:
        self.width, self.keep_sum = width, keep_sum
        results = dtypes[0], dtypes[0] if keep_sum else None
        self.launch = compiled(
            passes.forward, device, tiling(width), *dtypes, *results, 0.0, WIDTH=width, CENTER=center
        )

    def __call__(
        self, x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float
    ) -> tuple[Tensor, Tensor | None]:
        y, z = torch.empty_like(x), torch.empty_like(x) if self.keep_sum else None
        tokens = x.numel() // self.width
        if tokens:
            self.launch(tokens, x, s, weight, bias, y, z, eps)
        return y, z


class Backward:
    """Returns the gradients of the normalized input `z` and, if wanted, of the weight and the bias."""

    def __init__(
        self,
        device: torch.device,
        width: int,
        dtypes: tuple[Dtype, ...],
        center: bool,
        wants_weight: bool,
        wants_bias: bool,
    ) -> None:
        token, number, parameter = dtypes[0], torch.float32, dtypes[3] or torch.float32
        self.width, self.has_sums = width, wants_weight or wants_bias
        self.gradients = parameter if wants_weight else None, parameter if wants_bias else None
        tensors, constants = (*dtypes, token, number), {"WIDTH": width, "CENTER": center}
        if width <= MOST_SUMMED:
            wanted = {"WEIGHT_SUMS": wants_weight, "BIAS_SUMS": wants_bias}
            self.launch = compiled(passes.backward, device, tiling(width), *tensors, 0, 0, 0.0, **constants, **wanted)
        else:
            self.launch = compiled(passes.wide_backward, device, tiling(width), *tensors, 0.0, **constants)
            self.sum = compiled(passes.wide_sums, device, WIDE_SUMS, token, token, number, number, 0, 0, WIDTH=width)
        self.add_up = compiled(passes.add_up, device, ADD_UP, number, *self.gradients, 0, WIDTH=width, ROWS=ADD_UP_ROWS)

    def __call__(
        self, z: Tensor, grad_y: Tensor, grad_sum: Tensor | None, weight: Tensor | None, eps: float, block_size: int = 0
    ) -> tuple[Tensor | None, ...]:
        """`block_size` lets the check send its few tokens through the loop over a block."""
        width = self.width
        tokens = z.numel() // width
        # Blocks depend on the shape alone, so every run gives the same bits. Longer ones would drift.
        block_size = block_size or min(-(-tokens // 528) or 1, 128)
        blocks = -(-tokens // block_size)
        grad_z, sums = torch.empty_like(z), z.new_empty((blocks, 2, width), dtype=torch.float32)
        if tokens and width <= MOST_SUMMED:
            self.launch(blocks, z, grad_y, grad_sum, weight, grad_z, sums, tokens, block_size, eps)
        elif tokens:
            measured = sums.new_empty((tokens, 4))
            self.launch(tokens, z, grad_y, grad_sum, weight, grad_z, measured, eps)
            if self.has_sums:
                self.sum(blocks * -(-width // WIDE_SUMS.block), z, grad_y, measured, sums, tokens, block_size)
        return grad_z, *self.added_up(sums, width)

    def added_up(self, sums: Tensor, columns: int) -> list[Tensor | None]:
        """The first `columns` of the wanted gradients of weight and bias, from sums of shape [blocks, 2, width].

        `columns` is the width, or the columns of whole programs.
        """
        gradients = [None if dtype is None else sums.new_empty(columns, dtype=dtype) for dtype in self.gradients]
        if self.has_sums:
            self.add_up(-(-columns // ADD_UP.block), sums, *gradients, len(sums))
        return gradients
