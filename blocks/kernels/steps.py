"""Puts a CPU kernel in the place of a design's tensor operations, which stay its definition and its fallback.

Each step keeps only its inputs for the backward pass, and measures them again there.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..checks import check_memory, has_memory
from . import devices
from .obstacles import obstacle
from .step_operators import OPERATORS


def fused(step: type["Step"]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """The decorated definition gains the keyword `backend`. Its tensors come first, and then its options."""

    def decorate(definition: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(definition)
        def choose(*arguments: Any, backend: str) -> Any:
            tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
            if backend != "reference" and _has_kernel(step.operator, tensors):
                return step.apply(definition, arguments[len(tensors) :], *tensors)
            _check_memory(tensors)
            return definition(*arguments)

        return choose

    return decorate


def _has_kernel(name: str, tensors: list[Tensor]) -> bool:
    return (
        obstacle(*tensors) is None
        and all(tensor.is_cpu and has_memory(tensor) for tensor in tensors)
        and devices.prepare(name, tuple(tensors), insist=False) is None
    )


def _check_memory(tensors: list[Tensor]) -> None:
    for tensor in tensors:
        check_memory(tensor=tensor)


class Step(torch.autograd.Function):
    operator: str

    @classmethod
    def forward(cls, ctx: Any, definition: Callable[..., Any], options: tuple[Any, ...], *tensors: Tensor) -> Any:
        ctx.definition, ctx.options = definition, options
        ctx.save_for_backward(*tensors)
        return OPERATORS[cls.operator](*tensors, *options)

    @classmethod
    def backward(cls, ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        gradients = cls.by_kernel(ctx, *saved, *upstream) or _by_definition(ctx, saved, upstream)
        return None, None, *gradients

    @classmethod
    def by_kernel(cls, ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...] | None:
        """None for second derivatives, batched gradients and the like."""
        name = f"{cls.operator}_backward"
        if is_dynamo_compiling() or is_grad_enabled() or not _has_kernel(name, list(tensors)):
            return None
        gradients = OPERATORS[name](*tensors, *ctx.options)
        return gradients if isinstance(gradients, tuple) else (gradients,)


@torch.compiler.disable
def _by_definition(ctx: Any, inputs: tuple[Tensor, ...], upstream: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    _check_memory([*inputs, *upstream])
    outputs, pull_back = torch.func.vjp(lambda *tensors: ctx.definition(*tensors, *ctx.options), *inputs)[:2]
    return pull_back(upstream if isinstance(outputs, tuple) else upstream[0])


class Mix(Step):
    operator = "mix"


class Sinkhorn(Step):
    operator = "sinkhorn"


class Write(Step):
    """The streams' gradient passes through, so they need not be kept."""

    operator = "write"

    @classmethod
    def forward(cls, ctx: Any, definition: Callable[..., Any], options: tuple[Any, ...], *tensors: Tensor) -> Any:
        written = super().forward(ctx, definition, options, *tensors)
        ctx.save_for_backward(*tensors[1:])
        return written

    @classmethod
    def backward(cls, ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = upstream + ctx.saved_tensors  # Any streams will do for the other two gradients.
        gradients = cls.by_kernel(ctx, *inputs) or _by_definition(ctx, inputs, upstream)[1:]
        return None, None, *upstream, *gradients


class Attend(Step):
    """Its input is an output too, so that the kernel adds the later sublayers' gradient as it writes its own."""

    operator = "attend"

    @classmethod
    def forward(cls, ctx: Any, definition: Callable[..., Any], options: tuple[Any, ...], *tensors: Tensor) -> Any:
        return super().forward(ctx, definition, options, *tensors), tensors[0], tensors[0][-1]

    @classmethod
    def by_kernel(cls, ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...] | None:
        gradients = super().by_kernel(ctx, *tensors[:-1])
        if gradients:
            gradients[0][-1] += tensors[-1]
        return gradients
