"""Connects every device's kernels to autograd."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..checks import check_tensors
from .eligibility import is_usual_call, kernels_for, obstacle

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def normalize(
    x: Tensor,
    s: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    keep_sum: bool,
    kernels: Any,
) -> tuple[Tensor, Tensor | None]:
    """The normalized tokens, and `x + s` at least where `keep_sum` asks for it. The tensors are as `arrange` gives."""
    if torch.is_grad_enabled() and (
        x.requires_grad
        or (s is not None and s.requires_grad)
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    ):
        return _apply(x, s, weight, bias, (eps, center, kernels))
    return kernels.forward(x, s, weight, bias, eps, center, keep_sum)


def arrange(x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> list[Any]:
    """Checked tensors as kernels take them: contiguous, x in the result's dtype, the parameters in that or float32."""
    if s is not None and s.dtype != x.dtype and s.dtype == torch.float32:
        x, s = s, x
    if any(tensor is not None and tensor.dtype == torch.float32 for tensor in (x, weight, bias)):
        weight, bias = None if weight is None else weight.float(), None if bias is None else bias.float()
    return _contiguous(x, s, weight, bias)


class _AddNorm(torch.autograd.Function):
    """Saves only the sum. It is an output, so that second derivatives flow through it to x and s."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, options: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor | None]:
        eps, center, kernels = ctx.options = options
        y, z = kernels.forward(x, s, weight, bias, eps, center, s is not None)
        ctx.save_for_backward(x if z is None else z, weight)
        ctx.set_materialize_grads(False)
        return y, z

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_sum: Tensor | None) -> tuple[Tensor | None, ...]:
        wants_x, wants_s, wants_weight, wants_bias, _ = ctx.needs_input_grad
        grad_z, grad_weight, grad_bias = grad_sum, None, None
        if grad_y is not None:
            (z, weight), (eps, center, kernels) = ctx.saved_tensors, ctx.options
            backward: Callable[..., Gradients]
            if torch.is_grad_enabled():
                backward = _reference_backward
            elif grad_sum is None and is_usual_call(z, grad_y, weight, None):
                backward = kernels.backward
            else:
                backward = _checked_backward
            gradients = backward(z, grad_y, grad_sum, weight, eps, center, wants_weight, wants_bias)
            grad_z, grad_weight, grad_bias = gradients
        return grad_z if wants_x else None, grad_z if wants_s else None, grad_weight, grad_bias, None


# `Function.apply` spends microseconds preparing for torch.func, which `obstacle` has ruled out.
_apply = super(torch.autograd.Function, _AddNorm).apply


def _checked_backward(z: Tensor, grad_y: Tensor, grad_sum: Tensor | None, weight: Any, *options: Any) -> Gradients:
    check_tensors(z, grad_y, weight, None)  # Hooks and `.data =` can change what the forward pass saved.
    if grad_y.dtype != z.dtype or obstacle((z, grad_y, grad_sum, weight)):
        return _reference_backward(z, grad_y, grad_sum, weight, *options)
    return kernels_for(z.device).backward(*_contiguous(z, grad_y, grad_sum, weight), *options)


def _reference_backward(
    z: Tensor, grad_y: Tensor, grad_sum: Tensor | None, weight: Tensor | None, eps: float, center: bool, *wants: bool
) -> Gradients:
    """The same gradients in tensor operations, which can be batched and differentiated again."""
    create_graph = torch.is_grad_enabled()
    formula = reference.layer_norm if center else reference.rms_norm
    wide = torch.promote_types(z.dtype, torch.float32)
    grad_y, grad_z = grad_y.to(wide), None
    with torch.enable_grad():
        tokens = z.to(wide).view_as(z)  # Never z itself, whose hooks would run twice.
        unit = formula(tokens, None, None, eps)
    if z.requires_grad:
        grad_unit = grad_y if weight is None else grad_y * weight
        (grad_z,) = torch.autograd.grad(unit, tokens, grad_unit, create_graph=create_graph)
        grad_z = grad_z if grad_sum is None else grad_z + grad_sum
    grad_weight = (grad_y * unit).sum_to_size(z.shape[-1]) if wants[0] else None
    return grad_z, grad_weight, grad_y.sum_to_size(z.shape[-1]) if wants[1] else None


def _contiguous(*tensors: Tensor | None) -> list[Any]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]
