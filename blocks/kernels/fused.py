"""Connects every device's kernels to autograd and to torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..checks import check_tensors
from .eligibility import kernels_for, obstacle

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def normalize(
    x: Tensor,
    s: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    center: bool,
    keep_sum: bool,
    compiling: bool,
    contiguous_on: torch.device | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The normalized tokens, and `x + s` at least where `keep_sum` asks for it.

    `contiguous_on` names the tensors' device when they are known to be contiguous, which saves asking them.
    """
    differentiated = torch.is_grad_enabled() and (
        x.requires_grad
        or (s is not None and s.requires_grad)
        or (weight is not None and weight.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    if compiling:
        y, *sums = _forward_operator(x, s, weight, bias, eps, center, s is not None and (keep_sum or differentiated))
        return y, sums[0] if sums else None
    if differentiated:
        return _apply(x, s, weight, bias, eps, center)
    if contiguous_on is not None:
        return kernels_for(contiguous_on).forward(x, s, weight, bias, eps, center, keep_sum)
    return _forward(x, s, weight, bias, eps, center, keep_sum)


def align_dtypes(
    x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """Arrange mixed precision as kernels take it: x has the result's dtype, and the parameters that or float32."""
    if s is not None and s.dtype == torch.float32:
        x, s = s, x
    if any(tensor is not None and tensor.dtype == torch.float32 for tensor in (x, weight, bias)):
        weight, bias = None if weight is None else weight.float(), None if bias is None else bias.float()
    return x, s, weight, bias


def _forward(
    x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool, keep_sum: bool
) -> tuple[Tensor, Tensor | None]:
    return kernels_for(x.device).forward(
        x.contiguous(),
        s if s is None else s.contiguous(),
        weight if weight is None else weight.contiguous(),
        bias if bias is None else bias.contiguous(),
        eps,
        center,
        keep_sum,
    )


def _backward(z: Tensor, grad_y: Tensor, grad_sum: Tensor | None, weight: Tensor | None, *options: Any) -> Gradients:
    check_tensors(z, grad_y, weight, None)  # Hooks and `.data =` can change what the forward pass saved.
    if grad_y.dtype != z.dtype:
        raise TypeError(f"The norm's saved input must stay {grad_y.dtype} until the backward pass, got {z.dtype}.")
    return kernels_for(z.device).backward(
        z.contiguous(),
        grad_y.contiguous(),
        grad_sum if grad_sum is None else grad_sum.contiguous(),
        weight if weight is None else weight.contiguous(),
        *options,
    )


def _reference_backward(
    z: Tensor, grad_y: Tensor, grad_sum: Tensor | None, weight: Tensor | None, eps: float, center: bool, *wants: bool
) -> Gradients:
    """The same gradients in tensor operations, which can be batched and differentiated again."""
    create_graph = torch.is_grad_enabled()
    formula = reference.layer_norm if center else reference.rms_norm
    wide = torch.promote_types(z.dtype, torch.float32)
    grad_z = grad_weight = grad_bias = None
    with torch.enable_grad():
        tokens = z.to(wide)
        unit, grad_y = formula(tokens, None, None, eps), grad_y.to(wide)
    if z.requires_grad:
        grad_unit = grad_y if weight is None else grad_y * weight
        (grad_z,) = torch.autograd.grad(unit, tokens, grad_unit, create_graph=create_graph)
        grad_z = grad_z if grad_sum is None else grad_z + grad_sum
    if wants[0]:
        grad_weight = (grad_y * unit).sum_to_size(z.shape[-1])
    if wants[1]:
        grad_bias = grad_y.sum_to_size(z.shape[-1])
    return grad_z, grad_weight, grad_bias


def _remember(ctx: Any, z: Tensor, weight: Tensor | None, eps: float, center: bool) -> None:
    ctx.save_for_backward(z, weight)
    ctx.set_materialize_grads(False)
    ctx.formula = eps, center


def _input_gradients(
    ctx: Any, grad_y: Tensor | None, grad_sum: Tensor | None, operator: Callable[..., Gradients] | None = None
) -> tuple[Tensor | None, ...]:
    wants_x, wants_s, wants_weight, wants_bias = ctx.needs_input_grad[:4]
    grad_z, grad_weight, grad_bias = grad_sum, None, None
    if grad_y is not None:
        z, weight = ctx.saved_tensors
        tensors = z, grad_y, grad_sum, weight
        needs_reference = torch.is_grad_enabled() or (operator is None and obstacle(tensors, False))
        backward = _reference_backward if needs_reference else operator or _backward
        grad_z, grad_weight, grad_bias = backward(*tensors, *ctx.formula, wants_weight, wants_bias)
    return grad_z if wants_x else None, grad_z if wants_s else None, grad_weight, grad_bias, None, None


class _AddNorm(torch.autograd.Function):
    """Saves only the sum. It is an output, so that second derivatives flow through it to x and s."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool
    ) -> tuple[Tensor, Tensor | None]:
        y, z = _forward(x, s, weight, bias, eps, center, s is not None)
        _remember(ctx, x if z is None else z, weight, eps, center)
        return y, z

    backward = staticmethod(_input_gradients)  # type: ignore[assignment]


# `Function.apply` spends microseconds preparing for torch.func, which `obstacle` has ruled out.
_apply = super(torch.autograd.Function, _AddNorm).apply  # type: ignore[misc]


@torch.library.custom_op("addnorm::forward", mutates_args=())
def _forward_operator(
    x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, eps: float, center: bool, keep_sum: bool
) -> list[Tensor]:
    if check_tensors(x, s, weight, bias):
        x, s, weight, bias = align_dtypes(x, s, weight, bias)
    return [tensor for tensor in _forward(x, s, weight, bias, eps, center, keep_sum) if tensor is not None]


@torch.library.custom_op("addnorm::backward", mutates_args=())
def _backward_operator(
    z: Tensor,
    grad_y: Tensor,
    grad_sum: Tensor | None,
    weight: Tensor | None,
    eps: float,
    center: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> list[Tensor]:
    check_tensors(z, grad_sum, None, None)
    grad_sum = None if grad_sum is None else grad_sum.to(z.dtype)
    gradients = _backward(z, grad_y, grad_sum, weight, eps, center, wants_weight, wants_bias)
    return [tensor for tensor in gradients if tensor is not None]


@_forward_operator.register_fake
def _(x: Tensor, s: Any, weight: Any, bias: Any, eps: float, center: bool, keep_sum: bool) -> list[Tensor]:
    return [x.new_empty(x.shape) for _ in range(1 + keep_sum)]


@_backward_operator.register_fake
def _(z: Tensor, grad_y: Any, grad_sum: Any, weight: Any, eps: float, center: bool, *wants: bool) -> list[Tensor]:
    dtype = torch.promote_types(z.dtype, torch.float32) if weight is None else weight.dtype
    return [z.new_empty(z.shape), *(z.new_empty(z.shape[-1], dtype=dtype) for wanted in wants if wanted)]


def _call_backward_operator(*arguments: Any) -> Gradients:
    grad_z, *rest = _backward_operator(*arguments)
    wants_weight, wants_bias = arguments[-2:]
    return grad_z, rest[0] if wants_weight else None, rest[-1] if wants_bias else None


def _set_up_operator(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    x, s, weight, _, eps, center, _ = inputs
    _remember(ctx, x if s is None else output[1], weight, eps, center)


def _operator_gradients(ctx: Any, grads: list[Tensor]) -> tuple[Tensor | None, ...]:
    return *_input_gradients(ctx, grads[0], grads[1] if len(grads) > 1 else None, _call_backward_operator), None


_forward_operator.register_autograd(_operator_gradients, setup_context=_set_up_operator)
