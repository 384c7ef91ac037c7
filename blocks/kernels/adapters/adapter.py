"""The interface of an adapter, and the autograd node that runs one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...checks import has_memory
from ..reference_only import why_reference_only
from ..steps import Tensors, gradients_of, without_autocast


class Adapter(ABC):
    """Computes a definition, for one choice of its options, with another library's kernels."""

    token_axes: tuple[slice | None, ...]
    """For each input, the axes that count its tokens, or None if it is a parameter."""
    is_deterministic = False
    uses_tf32 = False

    def __init__(self, definition: Callable[..., Any], options: dict[str, Any]) -> None:
        self.definition, self.options = functools.partial(definition, **options), options

    def is_allowed(self) -> bool:
        return self.is_deterministic or not torch.are_deterministic_algorithms_enabled()

    def suits(self, *inputs: Tensor) -> bool:
        return True

    @abstractmethod
    def forward(self, *inputs: Tensor) -> tuple[Any, Tensors]:
        """What the definition returns, and what `backward` needs beside the inputs."""

    @abstractmethod
    def backward(self, inputs: Tensors, kept: Tensors, *upstream: Tensor) -> Tensors:
        """A gradient for each input."""

    def shapes(self, inputs: Tensors, tokens: int) -> list[tuple[int, ...]]:
        """The inputs' shapes for that many tokens, on one axis."""
        return [
            tuple(own.shape) if axes is None else (*own.shape[: axes.start], tokens, *own.shape[axes.stop :])
            for own, axes in zip(inputs, self.token_axes, strict=False)
        ]


class Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, adapter: Adapter, *inputs: Tensor) -> Any:
        with torch.cuda.device_of(inputs[0]), without_autocast(inputs[0].device.type):
            outputs, kept = adapter.forward(*inputs)
        ctx.adapter, ctx.inputs = adapter, len(inputs)
        ctx.save_for_backward(*inputs, *kept)
        return outputs

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        adapter, saved = ctx.adapter, ctx.saved_tensors
        inputs, kept = saved[: ctx.inputs], saved[ctx.inputs :]
        is_plain = not (torch.is_grad_enabled() or why_reference_only(*upstream))
        if not (is_plain and adapter.is_allowed() and all(map(has_memory, saved + upstream))):
            return None, *gradients_of(adapter.definition, inputs, upstream)
        with torch.cuda.device_of(inputs[0]), without_autocast(inputs[0].device.type):
            return None, *adapter.backward(inputs, kept, *upstream)
