"""Sinkhorn's iteration, which makes the mix of `mhc`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..kernels.reference_only import why_reference_only
from ..kernels.steps import gradients_of


def sinkhorn(logits: Tensor, e: float, rounds: int) -> Tensor:
    """A positive matrix whose columns sum to 1, and whose rows nearly do."""
    mix = logits.softmax(-1) + e
    if why_reference_only(mix):
        return _balanced(mix, e, rounds, first_axis=-2)
    tokens_last = mix.movedim((-2, -1), (0, 1)).contiguous()  # Eager sums are quicker so, and compiled ones slower.
    return _Balanced.apply(tokens_last, e, rounds).movedim((0, 1), (-2, -1))


def _divisions(mix: Tensor, e: float, rounds: int, first_axis: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Each result and its divisor. Columns come first, and rows take turns with them."""
    for division in range(2 * rounds - 1):
        divisor = mix.sum(first_axis + division % 2, keepdim=True) + e
        mix = mix / divisor
        yield mix, divisor


def _balanced(mix: Tensor, e: float, rounds: int, first_axis: int = 0) -> Tensor:
    return list(_divisions(mix, e, rounds, first_axis))[-1][0]


class _Balanced(torch.autograd.Function):
    """It goes back through a division in four operators, where autograd takes seven."""

    @staticmethod
    def forward(ctx: Any, mix: Tensor, e: float, rounds: int) -> Tensor:
        results, divisors = zip(*_divisions(mix, e, rounds), strict=True)
        ctx.options = e, rounds
        ctx.save_for_backward(mix, *results, *divisors)
        return results[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mix, *kept = ctx.saved_tensors
        if torch.is_grad_enabled():  # What was kept has no graph for a second derivative.
            return *gradients_of(lambda mix: _balanced(mix, *ctx.options), (mix,), (grad,)), None, None
        count, grad = len(kept) // 2, grad.contiguous()
        for division in reversed(range(count)):
            result, divisor = kept[division], kept[count + division]
            grad = (grad - (grad * result).sum(division % 2, keepdim=True)) / divisor
        return grad, None, None
