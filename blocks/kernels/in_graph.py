"""The CPU kernel inside a graph of `torch.compile`.

Dynamo records the one operator `differentiable`. Tracing its gradient leaves `graph_forward` and `graph_backward` in
its place. Unlike the operators that they call, those two always give results, laid out as their fakes announce. A graph
cannot take another path, and may be loaded from a cache by a process that has no kernel yet.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import reference
from ..checks import check_memory
from . import devices, operators
from .autograd import IN_GRAPH, record
from .operators import GRADIENTS, fake_backward, fake_norm, library, registered_on_cpu
from .private import is_in_forward_mode, is_in_transform
from .reference_only import PLAIN, TRACED, why_reference_only

INPUTS = "Tensor x, Tensor? s, Tensor? weight, Tensor? bias, float eps, bool center, bool keep_sum"
FEWEST_NUMBERS = 1 << 15  # For fewer, the call costs more than the kernel saves.


def suits(x: Tensor, *others: Tensor | None) -> bool:
    """Whether the graph that Dynamo is tracing should call the kernel. A size that may vary counts as large."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # Slow to import, until Dynamo has.

    if is_in_transform() or is_in_forward_mode() or not all(type(tensor) in PLAIN for tensor in (x, *others)):
        return False
    return x.device.type == "cpu" and not statically_known_true(x.numel() < FEWEST_NUMBERS)


def _differentiable(x: Tensor, s: Any, weight: Any, bias: Any, eps: float, center: bool, keep_sum: bool) -> Any:
    tensors = x, s, weight, bias
    if why_reference_only(*tensors) == TRACED and not torch.compiler.is_compiling():  # `make_fx` of a `torch.cond`.
        z = x if s is None else x + s
        return (reference.layer_norm if center else reference.rms_norm)(z, weight, bias, eps), z if keep_sum else None
    needs_gradient = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    keep_sum = s is not None and (keep_sum or needs_gradient)
    with torch.no_grad():
        y, z = torch.ops.addnorm.graph_forward(*tensors, eps, center, keep_sum)
    return record(*tensors, (y, z, eps, center, IN_GRAPH)) if needs_gradient else (y, z)


def _forward(x: Tensor, s: Any, weight: Any, bias: Any, eps: float, center: bool, keep_sum: bool) -> Any:
    arguments = x, s, weight, bias, eps, center
    if "norm" in registered_on_cpu:
        y, z = operators.add_norm(*arguments) if keep_sum else (operators.norm(*arguments), None)
        if y is not None:
            return y, z
    check_memory(x=x, sublayer_output=s, weight=weight, bias=bias)
    if keep_sum:
        return tuple(result.contiguous() for result in devices.run("add_norm", "auto", *arguments))
    return devices.run("norm", "auto", *arguments), None


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    keep_sum = arguments[-1]
    return fake_norm(*arguments), fake_norm(*arguments) if keep_sum else None


def _backward(*arguments: Any) -> Any:
    if "backward" in registered_on_cpu and (gradients := operators.backward(*arguments))[0] is not None:
        return gradients
    check_memory(x=arguments[0], gradient=arguments[1], sum_gradient=arguments[2], weight=arguments[3])
    pairs = zip(fake_backward(*arguments), devices.run("backward", "auto", *arguments), strict=True)
    return tuple(None if announced is None else announced.copy_(gradient) for announced, gradient in pairs)


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = library.define(schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"addnorm::{name}", fake, lib=library)


_define(f"graph_forward({INPUTS}) -> (Tensor y, Tensor z)", _forward, _fake_forward)
_define(
    f"graph_backward(Tensor z, Tensor grad_y, Tensor? grad_sum, Tensor? weight, float eps, {GRADIENTS}",
    _backward,
    fake_backward,
)
library.define(f"differentiable({INPUTS}) -> (Tensor y, Tensor z)")
library.impl("differentiable", _differentiable, "CompositeImplicitAutograd")
