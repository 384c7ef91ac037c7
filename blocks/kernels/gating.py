"""The read of `gated` as one autograd node. PyTorch multiplies the matrices, and our kernels do the rest.

It keeps only the streams and their low-rank projection, so the backward pass computes the norm and the gates again.
The gain is folded into the small matrix that follows it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from . import devices, steps
from .choice import normalize


def suits(streams: Tensor, *parameters: Tensor) -> bool:
    """Half types and autocast round between the steps, which only the definition does alike."""
    is_wide = streams.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled("cpu")
    return is_wide and all([parameter.dtype == streams.dtype for parameter in parameters])


class Gate(torch.autograd.Function):
    """The streams are an output too, so that the norm's kernel adds their later gradient as it writes its own."""

    @staticmethod
    def forward(ctx: Any, call: steps.Call, streams: Tensor, gain: Tensor, down: Tensor, up: Tensor) -> steps.Tensors:
        ctx.call = call
        units, factor = _normalized(streams, call), 1 + gain
        z = F.linear(units.flatten(-2), down * (factor / streams.shape[-2]))
        ctx.save_for_backward(streams, gain, down, up, z)
        low, injected = z.tensor_split([up.shape[1]], -1)
        read = call.step.forward.call((units, F.linear(F.silu(low), up).view_as(units), factor))
        return (read, streams, 2 * injected.sigmoid()) if injected.shape[-1] else (read,)

    @staticmethod
    def backward(ctx: Any, grad_read: Tensor, *later: Tensor) -> tuple[Tensor | None, ...]:
        streams, gain, down, up, z = saved = ctx.saved_tensors
        call, (n, width) = ctx.call, streams.shape[-2:]
        if not steps.has_backward_kernel(call.step, (*saved, grad_read, *later)):
            return None, *steps.by_definition(ctx, saved[:4], (grad_read, *later))
        with torch.autocast("cpu", enabled=False):
            units, factor = _normalized(streams, call), 1 + gain
            low, injected = z.reshape(-1, len(down)).tensor_split([up.shape[1]], -1)
            hidden = F.silu(low)
            logits = F.linear(hidden, up).view_as(units)
            grad_units, grad_logits, grad_gain = call.step.backward.call((units, logits, factor, grad_read))
            grad_logits = grad_logits.view(-1, n * width)
            grad_up = (hidden.T @ grad_logits).T.contiguous()

            grad_z = torch.ops.aten.silu_backward(grad_logits @ up, low)
            if later:
                half_post = injected.sigmoid()
                grad_z = torch.cat([grad_z, later[1].reshape(-1, n) * 2 * half_post * (1 - half_post)], -1)
            grad_z /= n
            grad_folded = grad_z.T @ units.view(-1, n * width)
            grad_units.view(-1, n * width).addmm_(grad_z, down * factor)
            grad_gain += (grad_folded * down).sum(0)

        carried, eps = later[0] if later else None, call.options[0]
        arguments = streams, grad_units, carried, None, eps, False, False, False
        grad_streams = devices.run("backward", "auto", arguments)[0]
        return None, grad_streams, grad_gain, grad_folded * factor, grad_up


def _normalized(streams: Tensor, call: steps.Call) -> Tensor:
    return normalize(streams, None, None, None, call.options[0], False, "auto")[0]
