"""Picks the sources of `attnres` from its rows, as views whose gradients are added to the rows' own in one pass."""

from typing import Any

import torch
from torch import Tensor

from ..kernels.reference_only import why_reference_only


def pick(rows: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    """The earlier rows that complete a group, the last row with its axis, and all the rows again."""
    return _views(rows, group) if why_reference_only(rows) else _Pick.apply(rows, group)


def _views(rows: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
    return rows[:-1:group], rows[-1:], rows


class _Pick(torch.autograd.Function):
    """Autograd would pad the gradient of each view with zeros to the size of all the rows, and then add those."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: int) -> tuple[Tensor, Tensor, Tensor]:
        ctx.group = group
        return _views(rows, group)

    @staticmethod
    def backward(ctx: Any, grad_earlier: Tensor, grad_last: Tensor, grad_rows: Tensor) -> tuple[Tensor, None]:
        last = grad_rows.shape[0] - 1
        places = torch.arange(0, last + ctx.group, ctx.group, device=grad_rows.device).clamp(max=last)
        return grad_rows.index_add(0, places, torch.cat([grad_earlier, grad_last])), None
