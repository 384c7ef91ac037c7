"""Connects the two passes to autograd, on every device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling

from ..checks import check_memory, check_tensors, has_memory
from ..private import direct_apply, has_saved_tensor_hooks, is_intercepted, version_of
from . import devices, fallback
from .operators import RSTD_FACTOR, registered_on_cpu
from .reference_only import PLAIN, why_reference_only

IN_GRAPH = "in graph"
"""Stands for the back end in a call that `in_graph.py` has recorded."""


def run_and_record(run: Callable[..., Any], x: Tensor, s: Any, weight: Any, bias: Any, options: Any) -> Any:
    """The results of `choice.normalize` for its `options`, or None if `run` gives none."""
    eps, center, backend, keep_sum, memory_efficient = options
    arguments = x, s, weight, bias, eps, center
    needs_gradient = is_grad_enabled() and (
        x.requires_grad
        or (weight is not None and weight.requires_grad)
        or (s is not None and s.requires_grad)
        or (bias is not None and bias.requires_grad)
    )
    if memory_efficient and needs_gradient and x.is_cpu:
        if run is devices.run:
            devices.prepare("norm_and_rstd", arguments)
        elif "norm_and_rstd" not in registered_on_cpu:
            return None
        if results := devices.attempt("norm_and_rstd", backend, (*arguments, keep_sum and s is not None)):
            # The backward pass undoes these values, and autograd misses a change by `.data` or a fused optimizer.
            copies = [None if parameter is None else parameter.clone() for parameter in (weight, bias)]
            return _record_output(x, s, *copies, (*results, center, backend))[:2]
    results = run("add_norm" if s is not None and (keep_sum or needs_gradient) else "norm", backend, arguments)
    if results and needs_gradient:
        return _record(x.contiguous() if s is None else x, s, weight, bias, (results, eps, center, backend))
    return results


class AddNorm(torch.autograd.Function):
    """Records results that are already computed, and saves only the sum.

    The sum is an output, so that second derivatives flow through it to x and s.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, computed: Any
    ) -> tuple[Tensor, Tensor | None]:
        (y, z), eps, center, backend = computed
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
            factor = grad_rstd * rstd * rstd / (-RSTD_FACTOR * y.shape[-1])
            through_rstd = factor.view(*y.shape[:-1], 1) * fallback.unit_from_output(y, weight, bias)
            grad_sum = through_rstd if grad_sum is None else grad_sum + through_rstd
        grad_z, grad_weight, grad_bias = grad_sum, None, None
        if grad_y is not None:
            arguments = y, grad_y, grad_sum, weight, bias, rstd, center, wants_weight, wants_bias
            grad_z, grad_weight, grad_bias = _gradients("backward_from_output", backend, arguments, bias, rstd)
        return grad_z if wants_x else None, grad_z if wants_s else None, grad_weight, grad_bias, None


_record, _record_output = direct_apply(AddNorm), direct_apply(AddNormFromOutput)


def _gradients(name: str, backend: str, arguments: Any, bias: Tensor | None = None, rstd: Tensor | None = None) -> Any:
    """Run the operator of that name. As in the forward pass, checks follow only if it returns None."""
    kept, grad_y, grad_sum, weight = arguments[:4]
    is_plain = type(kept) is type(grad_y) is Tensor and {type(grad_sum), type(weight), type(bias), type(rstd)} <= PLAIN
    may_try = is_plain and not (is_grad_enabled() or is_intercepted())
    if may_try and (gradients := devices.attempt(name, backend, arguments)):
        return gradients
    if backend == IN_GRAPH and type(kept) is not Tensor and not is_grad_enabled():  # The compiler is tracing.
        return torch.ops.addnorm.graph_backward(*arguments)
    check_tensors(kept, grad_y, weight, bias)  # Hooks, `.data =` and offloading can change what was saved.
    check_tensors(kept, grad_sum, None, None)
    check_memory(x=kept, gradient=grad_y, sum_gradient=grad_sum, weight=weight, bias=bias, rstd=rstd)
    in_memory = has_memory(grad_y) and (grad_sum is None or has_memory(grad_sum))
    needs_tensor_operations = is_grad_enabled() or why_reference_only(kept, grad_y, grad_sum, weight, bias, rstd)
    if needs_tensor_operations or grad_y.dtype != kept.dtype or not in_memory:
        return getattr(fallback, name)(*arguments)
    return devices.run(name, backend, arguments)
