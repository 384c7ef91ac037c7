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
from ..private import is_in_forward_mode, is_in_transform
from . import devices
from .autograd import IN_GRAPH, run_and_record
from .operators import GRADIENTS, library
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
    if why_reference_only(x, s, weight, bias) == TRACED and not torch.compiler.is_compiling():  # `make_fx` of a `cond`.
        z = x if s is None else x + s
        return reference.normalize(z, weight, bias, eps, center), z if keep_sum else None
    return run_and_record(_run_in_graph, x, s, weight, bias, (eps, center, IN_GRAPH, keep_sum, False))


@torch.no_grad()
def _run_in_graph(name: str, backend: str, arguments: tuple[Any, ...]) -> Any:
    return torch.ops.addnorm.graph_forward(*arguments, name == "add_norm")


def _forward(*arguments: Any) -> Any:
    name = "add_norm" if arguments[-1] else "norm"
    return devices.attempt(name, "auto", arguments[:-1]) or _filled(_fake_forward(*arguments), name, arguments[:-1])


def _backward(*arguments: Any) -> Any:
    return devices.attempt("backward", "auto", arguments) or _filled(_fake_backward(*arguments), "backward", arguments)


def _filled(announced: tuple[Any, ...], name: str, arguments: tuple[Any, ...]) -> Any:
    for tensor in arguments[:4]:
        check_memory(tensor=tensor)
    pairs = zip(announced, devices.run(name, "auto", arguments), strict=True)
    return tuple(None if empty is None else empty.copy_(result) for empty, result in pairs)


def _fake_forward(x: Tensor, *others: Any) -> tuple[Tensor, Tensor | None]:
    keep_sum = others[-1]
    return x.new_empty(x.shape), x.new_empty(x.shape) if keep_sum else None


def _fake_backward(
    z: Tensor, grad_y: Tensor, grad_sum: Any, weight: Any, eps: float, center: bool, *wants: bool
) -> Any:
    dtype = torch.promote_types(z.dtype, torch.float32) if weight is None else weight.dtype
    return z.new_empty(z.shape), *(z.new_empty(z.shape[-1], dtype=dtype) if wanted else None for wanted in wants)


def _define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    name = library.define(schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    library.impl(name, kernel, "CPU")
    torch.library.register_fake(f"addnorm::{name}", fake, lib=library)


_define(f"graph_forward({INPUTS}) -> (Tensor y, Tensor z)", _forward, _fake_forward)
_define(
    f"graph_backward(Tensor z, Tensor grad_y, Tensor? grad_sum, Tensor? weight, float eps, {GRADIENTS}",
    _backward,
    _fake_backward,
)
library.define(f"differentiable({INPUTS}) -> (Tensor y, Tensor z)")
library.impl("differentiable", _differentiable, "CompositeImplicitAutograd")
