"""What stands in for an operator where no kernel runs: the definition, and its derivative.

The derivative can be batched and differentiated again, so for those it also follows a kernel's forward pass.
"""

from typing import Any

from torch import Tensor

from .. import reference
from .operators import RSTD_FACTOR


def norm(x: Tensor, s: Tensor | None, *others: Any) -> tuple[Tensor, None]:
    return reference.normalize(x if s is None else x + s, *others), None


def add_norm(x: Tensor, s: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    z = x + s
    return reference.normalize(z, *others), z


def backward(z: Tensor, grad_y: Tensor, grad_sum: Any, weight: Any, eps: float, center: bool, *wants: bool) -> Any:
    """The gradients of the normalized input `z` and, if wanted, of the weight and the bias."""
    return _gradients(*reference.standardize(z, eps, center), grad_y, grad_sum, weight, center, *wants)


def backward_from_output(y: Tensor, grad_y: Tensor, grad_sum: Any, weight: Any, bias: Any, *others: Any) -> Any:
    """The same gradients, from the output `y` and the rstd that the forward pass has kept."""
    unit, (rstd, *flags) = unit_from_output(y, weight, bias), others
    return _gradients(unit, 1 / RSTD_FACTOR, rstd.view(*y.shape[:-1], 1), grad_y, grad_sum, weight, *flags)


def unit_from_output(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled_unit = y if bias is None else y - bias
    return scaled_unit if weight is None else scaled_unit / weight


def _gradients(unit: Tensor, rstd: Any, scale: Any, grad_y: Tensor, grad_sum: Any, weight: Any, *flags: bool) -> Any:
    """With g = weight * grad_y, that of z is (g - mean(g) - unit * mean(g * unit)) * rstd * scale."""
    (center, wants_weight, wants_bias), width = flags, unit.shape[-1]
    grad_y = grad_y.to(unit.dtype).contiguous()
    grad_weight = (grad_y * unit).reshape(-1, width).sum(0) if wants_weight else None
    grad_bias = grad_y.reshape(-1, width).sum(0) if wants_bias else None
    g = grad_y if weight is None else grad_y * weight
    along_unit = (g * unit).mean(-1, keepdim=True)
    g = g - g.mean(-1, keepdim=True) if center else g
    g = g - unit * along_unit
    g = g * rstd * scale  # The product of these two alone could underflow.
    return g if grad_sum is None else g + grad_sum, grad_weight, grad_bias
