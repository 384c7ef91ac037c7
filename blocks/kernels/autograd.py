"""Connects the two passes to autograd, on every device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..checks import check_memory, check_tensors, has_memory
from . import devices, operators, portable
from .obstacles import PLAIN, obstacle
from .private import call_backward_directly, is_intercepted


class AddNorm(torch.autograd.Function):
    """Records results that are already computed, and saves only the sum.

    The sum is an output, so that second derivatives flow through it to x and s.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, computed: Any
    ) -> tuple[Tensor, Tensor | None]:
        y, z, eps, center, backend = computed
        ctx.options = eps, center, backend
        ctx.save_for_backward(x if z is None else z, weight)
        ctx.set_materialize_grads(False)
        return y, z

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_sum: Tensor | None) -> tuple[Tensor | None, ...]:
        if is_dynamo_compiling():  # A compiled function has called `backward()`.
            return torch.compiler.disable(AddNorm.backward)(ctx, grad_y, grad_sum)
        wants_x, wants_s, wants_weight, wants_bias, _ = ctx.needs_input_grad
        if grad_y is None:
            return grad_sum if wants_x else None, grad_sum if wants_s else None, None, None, None
        (z, weight), (eps, center, backend) = ctx.saved_tensors, ctx.options
        arguments = z, grad_y, grad_sum, weight, eps, center, wants_weight, wants_bias
        grad_z = None
        if (  # As in the forward pass, the CPU operator is simply tried.
            not (is_grad_enabled() or is_intercepted())
            and "backward" in operators.registered_on_cpu
            and type(z) is type(grad_y) is Tensor
            and type(grad_sum) in PLAIN
            and type(weight) in PLAIN
            and z.is_cpu
        ):
            grad_z, grad_weight, grad_bias = operators.backward(*arguments)
        if grad_z is None:
            grad_z, grad_weight, grad_bias = _choose(backend, *arguments)
        return grad_z if wants_x else None, grad_z if wants_s else None, grad_weight, grad_bias, None


# `Function.apply` spends microseconds preparing for torch.func, which has been ruled out.
record: Callable[..., Any] = super(torch.autograd.Function, AddNorm).apply
call_backward_directly(AddNorm)


def _choose(backend: str, z: Tensor, grad_y: Tensor, grad_sum: Tensor | None, weight: Any, *options: Any) -> Any:
    check_tensors(z, grad_y, weight, None)  # Hooks, `.data =` and offloading can change what was saved.
    check_tensors(z, grad_sum, None, None)
    check_memory(x=z, gradient=grad_y, sum_gradient=grad_sum, weight=weight)
    in_memory = has_memory(grad_y) and (grad_sum is None or has_memory(grad_sum))
    if is_grad_enabled() or obstacle(z, grad_y, grad_sum, weight) or grad_y.dtype != z.dtype or not in_memory:
        return portable.backward(z, grad_y, grad_sum, weight, *options)
    return devices.run("backward", backend, z, grad_y, grad_sum, weight, *options)
