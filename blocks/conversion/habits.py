"""Asks a converted norm's own class which dtype it returns, and whether it keeps its input for the backward pass.

We call these two answers its *habit*. A model may rely on both, as `h += f(norm(h))` does on the second.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from ..kernels.reference_only import why_reference_only
from ..private import unwatched, with_parameters

Habit = tuple[torch.dtype, bool]


def habit_of(norm: Any, forward: Callable[..., Tensor], x: Any, weight: Tensor | None, formula: Any) -> Habit:
    """`forward` is the class's own, and is called on one token of zeros. The formula holds its earlier answers."""
    if type(x) is Tensor and not is_dynamo_compiling():
        autocast = _autocast_on("cpu" if x.is_cpu else x.device.type)
        case = x.dtype, None if weight is None else weight.dtype, autocast
        if (known := formula.habits.get(case)) is not None:
            return known
        if not why_reference_only(x):
            return formula.habits.setdefault(case, _ask(norm, forward, x, formula.one_token))
    like = x.values() if isinstance(x, Tensor) and x.is_nested else x
    # A graph has to hold the question itself. It computes with the definition, which never keeps its input.
    return forward(norm, like.new_zeros(formula.one_token)).dtype, True


def _autocast_on(device: str) -> tuple[str, torch.dtype] | None:
    is_enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return (device, torch.get_autocast_dtype(device)) if is_enabled else None


def _ask(norm: Any, forward: Callable[..., Tensor], x: Tensor, shape: tuple[int, ...]) -> Habit:
    """The call has zeros for parameters too, and is hidden, so that a model's first call is like all its others."""

    def zeros(shape: Any, dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=x.device, requires_grad=True)

    saved: list[Tensor] = []
    noting = torch.autograd.graph.saved_tensors_hooks(saved.append, lambda nothing: nothing)
    with unwatched(), torch.inference_mode(False), torch.enable_grad(), noting, suppress(RuntimeError):
        token = zeros(shape, x.dtype)
        twin = with_parameters(norm, {name: zeros(own.shape, own.dtype) for name, own in norm.named_parameters()})
        return forward(twin, token).dtype, any(own.untyped_storage() is token.untyped_storage() for own in saved)
    return x.dtype, True  # The class refuses this mix of dtypes, so our own rule holds.
