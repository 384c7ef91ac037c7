"""The read of Attention Residuals by fla-core's `fused_attnres`.

It adds nothing atomically. But it picks its block sizes by timing them, so two runs may sum in different orders.
"""

from typing import Any

import torch
from fla.ops.attnres import fused_attnres
from torch import Tensor

from ..steps import Tensors
from .adapter import Adapter


class SoftmaxRead(Adapter):
    token_axes = slice(1, -1), None, slice(1, -1)

    def suits(self, *inputs: Tensor) -> bool:
        """Its kernels take every token to start at a multiple of 16 bytes."""
        return inputs[0].shape[-1] * inputs[0].itemsize % 16 == 0

    def _read(self, rows: Tensor, query: Tensor, *more: Tensor, checkpoint_level: int) -> Tensor:
        sources = [source for part in (rows, *more) for source in part]
        gain, eps = torch.ones_like(query), self.options["eps"]
        return fused_attnres(query, sources, gain, rms_eps=eps, checkpoint_level=checkpoint_level)

    def forward(self, *inputs: Tensor) -> tuple[Any, Tensors]:
        return self._read(*inputs, checkpoint_level=1).detach(), ()

    def backward(self, inputs: Tensors, kept: Tensors, *upstream: Tensor) -> Tensors:
        """Reading again costs the pass that level 1 would make here anyway, and level 0 then saves that pass."""
        inputs = tuple(tensor.detach().requires_grad_() for tensor in inputs)
        with torch.enable_grad():
            return torch.autograd.grad(self._read(*inputs, checkpoint_level=0), inputs, upstream)
