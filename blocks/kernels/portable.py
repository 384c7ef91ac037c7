"""The operators' work in tensor operations, for where no kernel runs. They work in place, to save memory.

The backward pass can be batched and differentiated again, so it also follows a kernel's forward pass for those.
"""

from typing import Any

import torch
from torch import Tensor

from ..reference import shrinking_power_of_two, widen

RSTD_FACTOR = 4.0  # A kept rstd is multiplied by this, or that of the largest tokens would be subnormal.


def norm(x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool) -> Tensor:
    z = x if s is None else x + s
    y, _, root = _measure(z, eps, center)
    y /= root
    if weight is not None:
        y *= weight
    if bias is not None:
        y += bias
    return y.to(z.dtype)


def add_norm(
    x: Tensor, s: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
) -> tuple[Tensor, Tensor]:
    z = x + s
    return norm(z, None, weight, bias, eps, center), z


def backward(
    z: Tensor,
    grad_y: Tensor,
    grad_sum: Tensor | None,
    weight: Tensor | None,
    eps: float,
    center: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of the normalized input `z` and, if wanted, of the weight and the bias.

    With g = weight * grad_y, the first is (g - mean(g) - unit * mean(g * unit)) / root.
    """
    unit, scale, root = _measure(z, eps, center)
    unit = unit / root
    wide: dict[str, Any] = {"dtype": unit.dtype, "memory_format": torch.contiguous_format, "copy": True}
    product = grad_y.to(**wide)
    grad_bias = _over_tokens(product) if wants_bias else None
    product *= unit
    grad_weight = _over_tokens(product) if wants_weight else None
    if weight is not None:
        product *= weight
    along_unit = product.mean(-1, keepdim=True)
    del product  # At most two tensors of the input's size are alive at once.
    projection = unit * along_unit
    del unit

    grad_z = grad_y.to(**wide)
    if weight is not None:
        grad_z *= weight
    if center:
        grad_z -= grad_z.mean(-1, keepdim=True)
    grad_z -= projection
    del projection
    grad_z /= root
    grad_z *= scale
    return grad_z if grad_sum is None else grad_z + grad_sum, grad_weight, grad_bias


def backward_from_output(
    y: Tensor,
    grad_y: Tensor,
    grad_sum: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    rstd: Tensor,
    center: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The same gradients, from the output `y` and the `rstd` that the forward pass has kept."""
    unit = unit_from_output(y, weight, bias)
    grad_unit = grad_y if weight is None else grad_y * weight
    grad_z = grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)
    if center:
        grad_z = grad_z - grad_unit.mean(-1, keepdim=True)
    grad_z = grad_z / RSTD_FACTOR * rstd.view(*y.shape[:-1], 1)
    grad_weight = _over_tokens(grad_y * unit) if wants_weight else None
    return grad_z if grad_sum is None else grad_z + grad_sum, grad_weight, _over_tokens(grad_y) if wants_bias else None


def unit_from_output(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled_unit = y if bias is None else y - bias
    return scaled_unit if weight is None else scaled_unit / weight


def _measure(z: Tensor, eps: float, center: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A new tensor of scaled deviations, their scale, and the root that normalizes them."""
    z = widen(z)
    low, high = z.detach().amin(-1, keepdim=True), z.detach().amax(-1, keepdim=True)
    scale = shrinking_power_of_two(high / 2 - low / 2 if center else torch.maximum(high, -low))
    deviations = z * scale
    if center:  # In the reference's two steps.
        deviations -= deviations.detach().mean(-1, keepdim=True).clamp(low * scale, high * scale)
        deviations -= deviations.mean(-1, keepdim=True)
    first, *rest = ((half * half).sum(-1, keepdim=True) for half in deviations.chunk(2, -1))
    return deviations, scale, (sum(rest, first) / z.shape[-1] + eps * scale * scale).sqrt()


def _over_tokens(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).sum(0)
