"""Lets a converted norm return the dtype that its class would, and allow the same changes in place.

We call these two properties a class's *habits*. Pickled models store them under that name.
"""

import torch
from torch import Tensor

from ..checks import not_a_tensor
from ..kernels.choice import normalize
from ..norms import flattened, one_plus, unflattened

Habits = dict[tuple[torch.dtype, torch.dtype | None, torch.dtype | None], tuple[torch.dtype, bool]]
"""Maps the dtypes of the input, the weight and a GPU's autocast to the dtype that the class returns, and to whether
it saves its input for the backward pass. Without an entry, it returns the input's dtype and saves the input."""


# Pickled FX graphs call it by this name, with the arguments in this order.
def imitate(
    habits: Habits,
    shape: tuple[int, ...] | None,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    center: bool,
    backend: str,
    plus_one: bool = False,
) -> Tensor:
    """Normalize with our kernel, and return the dtype that the converted class would have returned.

    `plus_one` makes the gain 1 + weight.
    """
    x, dtype = _prepare_input(habits, x, weight)
    if plus_one and weight is not None:
        weight = one_plus(weight)
    if (weight is not None and weight.dtype != x.dtype) or (bias is not None and bias.dtype != x.dtype):
        wide = torch.promote_types(x.dtype, torch.float32)
        weight, bias = None if weight is None else weight.to(wide), None if bias is None else bias.to(wide)
    if shape is not None:
        x, weight, bias = flattened(shape, x, weight, bias)
    y = normalize(x, None, weight, bias, eps, center, backend, keep_sum=False, memory_efficient=False)[0]
    y = y if shape is None else unflattened(shape, y)
    return y if y.dtype == dtype else y.to(dtype)


def _prepare_input(habits: Habits, x: Tensor, weight: Tensor | None) -> tuple[Tensor, torch.dtype]:
    """Return the input to give our norm, and the dtype that the converted class would have returned."""
    if not isinstance(x, Tensor):
        raise not_a_tensor("x", x)
    dtype = x.dtype
    case = dtype, None if weight is None else weight.dtype, None if x.is_cpu else _autocast_dtype(x)
    result, original_saves_input = habits.get(case, (dtype, True))
    if result != dtype and (wider := torch.promote_types(dtype, result)) != dtype:
        return x.to(wider), result
    if torch.is_grad_enabled():
        # We save x for the backward pass. If the original class did not, the model may change x in place.
        if x.requires_grad:
            needs_copy = not original_saves_input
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
