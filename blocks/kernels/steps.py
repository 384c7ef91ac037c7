"""Puts a CPU kernel in the place of a step's tensor operations, which stay its definition and its fallback.

A step keeps only its inputs for the backward pass, and measures them again there.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_dynamo_compiling
from torch.nn import functional as F

from ..checks import check_memory, has_memory
from ..private import direct_apply
from . import devices
from .reference_only import why_reference_only
from .step_operators import Operator, Step

Tensors = tuple[Tensor, ...]
_ready: set[tuple[Operator, torch.dtype]] = set()


class Call(NamedTuple):
    step: Step
    definition: Callable[..., Any]
    options: tuple[Any, ...]


def fused(
    step: Step, node: Any, tensors: int | None = None, suits: Callable[..., bool] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a step's definition, which gains the keyword `backend`.

    Args:
        node: The step's autograd function.
        tensors: How many tensors the definition takes before its options, if not as many as the operator.
        suits: Says whether the node can serve those tensors, if it cannot serve all.
    """
    count, record = tensors or len(step.forward.inputs), direct_apply(node)

    def decorate(definition: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(definition)
        def choose(*arguments: Any, backend: str) -> Any:
            inputs = arguments[:count]
            if backend != "reference" and _has_kernel(step.forward, inputs, suits):
                return record(Call(step, definition, arguments[count:]), *inputs)
            _check_memory(inputs)
            return definition(*arguments)

        return choose

    return decorate


def _has_kernel(operator: Operator, tensors: Tensors, suits: Callable[..., bool] | None = None) -> bool:
    if why_reference_only(*tensors) or not all([tensor.is_cpu for tensor in tensors]):
        return False
    if suits is not None and not suits(*tensors):
        return False
    dtype = tensors[0].dtype
    if (operator, dtype) in _ready:
        return True
    if not dtype.is_floating_point or devices.prepare(operator.name, tensors) is not None:
        return False
    _ready.add((operator, dtype))
    return True


def without_autocast(device: str) -> AbstractContextManager[Any]:
    is_enabled = device != "meta" and torch.is_autocast_enabled(device)
    return torch.autocast(device, enabled=False) if is_enabled else nullcontext()


def rounds_products(device: torch.device) -> bool:
    """Whether the user lets PyTorch multiply float32 matrices in TF32 or bfloat16."""
    library: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    return library.matmul.fp32_precision in ("tf32", "bf16")


def _check_memory(tensors: Tensors) -> None:
    for tensor in tensors:
        check_memory(tensor=tensor)


def has_backward_kernel(step: Step, tensors: Tensors) -> bool:
    """False for second derivatives, batched gradients and the like."""
    if is_dynamo_compiling() or is_grad_enabled():
        return False
    return _has_kernel(step.backward, tensors) and all(map(has_memory, tensors))


def _by_kernel(ctx: Any, tensors: Tensors) -> Any:
    """The inputs' gradients, or None if the kernel cannot give them."""
    step, _, options = ctx.call
    return step.backward.call(tensors, options) if has_backward_kernel(step, tensors) else None


def by_definition(ctx: Any, inputs: Tensors, upstream: Tensors) -> tuple[Tensor | None, ...]:
    _, definition, options = ctx.call
    return gradients_of(lambda *tensors: definition(*tensors, *options), inputs, upstream)


def gradients_of(function: Callable[..., Any], inputs: Tensors, upstream: Tensors) -> tuple[Tensor | None, ...]:
    """The gradients of those inputs that need one. `torch.func.vjp` would refuse to run under saved-tensor hooks."""
    _check_memory(inputs + upstream)
    create_graph = is_grad_enabled()
    with torch.enable_grad():
        inputs = tuple(tensor.view_as(tensor) for tensor in inputs)  # One input may have been computed from another.
        outputs = function(*inputs)
    pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), upstream, strict=True)
    outputs, upstream = zip(*((output, grad) for output, grad in pairs if output.requires_grad), strict=True)
    wanted = [tensor for tensor in inputs if tensor.requires_grad]
    found = iter(torch.autograd.grad(outputs, wanted, upstream, create_graph=create_graph, materialize_grads=True))
    return tuple(next(found) if tensor.requires_grad else None for tensor in inputs)


def _any_input(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Stands for an input that was not kept, because no gradient depends on it."""
    return torch.zeros(shape, dtype=dtype, device="cpu", requires_grad=True)


def _run(ctx: Any, call: Call, tensors: Tensors, kept: Tensors) -> Any:
    step, _, options = ctx.call = call
    ctx.save_for_backward(*kept)
    return step.forward.call(tensors, options)


class Read(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: Tensor) -> Tensors:
        return _run(ctx, call, tensors, kept=tensors)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = _by_kernel(ctx, inputs + upstream)
        if gradients is None:
            return None, *by_definition(ctx, inputs, upstream)
        return (None, *gradients) if len(inputs) > 1 else (None, gradients)


class ProjectAndRead(torch.autograd.Function):
    """The read of `mhc` and `ihc` with its projection, so that the streams' gradients are summed in one tensor."""

    @staticmethod
    def forward(ctx: Any, call: Call, streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor) -> Tensors:
        with without_autocast("cpu"):
            z = F.linear(streams.contiguous().flatten(-2).to(weight.dtype), weight.contiguous())
        results = _run(ctx, call, (streams, z, bias, scale), kept=(streams, weight, bias, scale, z))
        return results if call.step.forward.mixes else (results[0], streams, results[1])

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        streams, weight, bias, scale, z = saved = ctx.saved_tensors
        gradients = _by_kernel(ctx, (streams, z, bias, scale, *upstream)) if has_memory(weight) else None
        if gradients is None:
            return None, *by_definition(ctx, saved[:4], upstream)
        grad_streams, grad_z, grad_bias, grad_scale = gradients
        grad_z, flat = grad_z.view(-1, len(weight)), (-1, weight.shape[1])
        with without_autocast("cpu"):
            grad_weight = grad_z.T @ streams.contiguous().view(flat).to(weight.dtype)
            grad_flat = grad_streams.view(flat).to(weight.dtype).addmm_(grad_z, weight.contiguous())
        return None, grad_flat.view_as(streams), grad_weight, grad_bias, grad_scale


class Write(torch.autograd.Function):
    """The streams' gradient passes through, so they need not be kept."""

    @staticmethod
    def forward(ctx: Any, call: Call, streams: Tensor, post: Tensor, branch: Tensor) -> Tensor:
        return _run(ctx, call, (streams, post, branch), kept=(post, branch))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept = ctx.saved_tensors
        gradients = _by_kernel(ctx, (grad, *kept))
        if gradients is None:
            gradients = by_definition(ctx, (_any_input(grad.shape, grad.dtype), *kept), (grad,))[1:]
        return None, grad, *gradients


class Attend(torch.autograd.Function):
    """The rows are an output too, so that the kernel adds the later sublayers' gradient as it writes its own."""

    @staticmethod
    def forward(ctx: Any, call: Call, rows: Tensor, query: Tensor) -> Tensors:
        read, (group, _) = _run(ctx, call, (rows, query), kept=(rows, query)), call.options
        return (read, rows, rows[-1]) if group > 1 else (read, rows)

    @staticmethod
    def backward(ctx: Any, grad_read: Tensor, carried: Tensor, *grad_last: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors
        gradients = _by_kernel(ctx, (*inputs, grad_read, carried)) if all(map(has_memory, grad_last)) else None
        if gradients is None:
            return None, *by_definition(ctx, inputs, (grad_read, carried, *grad_last))
        if grad_last:
            gradients[0][-1].add_(*grad_last)
        return None, *gradients


class Linear(torch.autograd.Function):
    """A step that is linear in its one input, so nothing need be kept."""

    @staticmethod
    def forward(ctx: Any, call: Call, tensor: Tensor) -> Tensors:
        ctx.shape = tensor.shape
        return _run(ctx, call, (tensor,), kept=())

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, Tensor]:
        gradient = _by_kernel(ctx, upstream)
        if gradient is None:
            (gradient,) = by_definition(ctx, (_any_input(ctx.shape, upstream[0].dtype),), upstream)
        return None, gradient
