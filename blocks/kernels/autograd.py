"""Connects the two passes to autograd, on every device."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..checks import check_memory, check_tensors, has_memory
from . import devices, operators, portable
from .operators import registered_on_cpu, registered_on_cuda
from .private import direct_apply, has_saved_tensor_hooks, is_intercepted, version_of
from .reference_only import PLAIN, why_reference_only

IN_GRAPH = "in graph"
"""Stands for the back end in a call that `in_graph.py` has recorded."""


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
        grad_z, grad_weight, grad_bias = _gradients("backward", backend, arguments)
        return grad_z if wants_x else None, grad_z if wants_s else None, grad_weight, grad_bias, None


class AddNormFromOutput(torch.autograd.Function):
    """Records results that are already computed, and saves the output and one number for each token.

    Those numbers are an output too, so that second derivatives flow through them.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, computed: Any
    ) -> tuple[Tensor, Tensor | None, Tensor]:
        y, z, rstd, center, backend = computed
        ctx.options = center, backend
        ctx.save_for_backward(y, weight, bias, rstd)
        ctx.witness = None
        if has_saved_tensor_hooks():  # Autograd then misses a change in place. This notices, and holds no memory.
            ctx.witness, ctx.version = y.detach(), version_of(y)
            ctx.witness.data = y.new_empty(0)
        ctx.set_materialize_grads(False)
        return y, z, rstd

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_sum: Tensor | None, grad_rstd: Tensor | None) -> Any:
        if is_dynamo_compiling():
            return torch.compiler.disable(AddNormFromOutput.backward)(ctx, grad_y, grad_sum, grad_rstd)
        wants_x, wants_s, wants_weight, wants_bias, _ = ctx.needs_input_grad
        (y, weight, bias, rstd), (center, backend) = ctx.saved_tensors, ctx.options
        if ctx.witness is not None and version_of(ctx.witness) != ctx.version:
            raise RuntimeError("The output of a norm with memory_efficient has been modified by an inplace operation.")
        if grad_rstd is not None:  # d rstd / dz = -rstd^2 * unit / width
            factor = grad_rstd * rstd * rstd / (-portable.RSTD_FACTOR * y.shape[-1])
            through_rstd = factor.view(*y.shape[:-1], 1) * portable.unit_from_output(y, weight, bias)
            grad_sum = through_rstd if grad_sum is None else grad_sum + through_rstd
        grad_z, grad_weight, grad_bias = grad_sum, None, None
        if grad_y is not None:
            arguments = y, grad_y, grad_sum, weight, bias, rstd, center, wants_weight, wants_bias
            grad_z, grad_weight, grad_bias = _gradients("backward_from_output", backend, arguments, bias, rstd)
        return grad_z if wants_x else None, grad_z if wants_s else None, grad_weight, grad_bias, None


record, record_output = direct_apply(AddNorm), direct_apply(AddNormFromOutput)


def _gradients(name: str, backend: str, arguments: Any, bias: Tensor | None = None, rstd: Tensor | None = None) -> Any:
    """Run the operator of that name. As in the forward pass, checks follow only if it returns None."""
    kept, grad_y, grad_sum, weight = arguments[:4]
    if (
        not (is_grad_enabled() or is_intercepted())
        and type(kept) is type(grad_y) is Tensor
        and type(grad_sum) in PLAIN
        and type(weight) in PLAIN
        and type(bias) in PLAIN
        and type(rstd) in PLAIN
        and name in (registered_on_cpu if kept.is_cpu else registered_on_cuda if kept.is_cuda else ())
    ):
        gradients = getattr(operators, name)(*arguments)
        if gradients[0] is not None:
            return gradients
    if backend == IN_GRAPH and type(kept) is not Tensor and not is_grad_enabled():  # The compiler is tracing.
        return torch.ops.addnorm.graph_backward(*arguments)
    check_tensors(kept, grad_y, weight, bias)  # Hooks, `.data =` and offloading can change what was saved.
    check_tensors(kept, grad_sum, None, None)
    check_memory(x=kept, gradient=grad_y, sum_gradient=grad_sum, weight=weight, bias=bias, rstd=rstd)
    in_memory = has_memory(grad_y) and (grad_sum is None or has_memory(grad_sum))
    needs_tensor_operations = is_grad_enabled() or why_reference_only(kept, grad_y, grad_sum, weight, bias, rstd)
    if needs_tensor_operations or grad_y.dtype != kept.dtype or not in_memory:
        return getattr(portable, name)(*arguments)
    return devices.run(name, backend, *arguments)
