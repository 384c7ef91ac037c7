"""What a norm class does besides its formula: the dtype that it returns, and whether it keeps its input."""

import torch
from torch import Tensor

from .checks import not_a_tensor

Habits = dict[tuple[torch.dtype, torch.dtype | None, torch.dtype | None], tuple[torch.dtype, bool]]
"""From the dtypes of the input, the weight and a GPU's autocast, to the result's dtype and whether the backward pass
needs the input itself. A missing entry means the input's dtype, and yes."""


def follow(habits: Habits, x: Tensor, weight: Tensor | None) -> tuple[Tensor, torch.dtype]:
    """The input for our norm, and the dtype that the class would return."""
    if not isinstance(x, Tensor):
        raise not_a_tensor("x", x)
    dtype = x.dtype
    case = dtype, None if weight is None else weight.dtype, None if x.is_cpu else _autocast_dtype(x)
    result, keeps_input = habits.get(case, (dtype, True))
    if result != dtype and (wider := torch.promote_types(dtype, result)) != dtype:
        return x.to(wider), result
    if torch.is_grad_enabled():
        # The model may go on to change its input in place. Autograd then keeps the copy instead, not as well.
        if x.requires_grad:
            needs_copy = not keeps_input
        else:
            needs_copy = weight is not None and weight.requires_grad
        if needs_copy and x.is_contiguous():  # Any other is copied anyway.
            return x.clone(), result
    return x, result


def _autocast_dtype(x: Tensor) -> torch.dtype | None:
    device = x.device.type
    if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None
