"""The operators in `torch.ops.addnorm`. They are private: they record no gradient, which `autograd.py` does.

`norm` returns the normalized `x + s`, and `add_norm` the sum as well. `norm_and_rstd` also returns what
`backward_from_output` needs, if the output gives the input back. An absent tensor is None, which the dispatcher
carries as an undefined tensor, because PyTorch 2.10's C interface cannot free a `Tensor?`.
An operator that cannot serve a call returns None for each of its results.

The dispatcher finds the device's kernel, fills in lazy zeros, and shows each call to modes and to the profiler.
"""

import ctypes
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checks import check_tensors

library = torch.library.Library("addnorm", "DEF")
# PyTorch would remove the operators as Python starts to exit, while exit handlers and destructors may yet call them.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
for _reference in weakref.getweakrefs(library):
    if isinstance(_reference.__callback__, weakref.finalize):
        _reference.__callback__.detach()
# Until then no thread may try an operator, because registering a kernel is not atomic.
registered_on_cpu: set[str] = set()
registered_on_cuda: set[str] = set()
UNSUPPORTED_KEYS = (
    "CompositeExplicitAutograd",  # Every device, until it registers a kernel.
    "Tracer",  # torch.jit.trace
    "FuncTorchDynamicLayerFrontMode",  # torch.func
    "Batched",
    "NestedTensorCPU",
    "Negative",  # PyTorch would resolve a lazy negation without checking that its memory is there.
)
INPUTS = "Tensor x, Tensor s, Tensor weight, Tensor bias, float eps, bool center"
GRADIENTS = "bool center, bool wants_weight, bool wants_bias) -> (Tensor grad_z, Tensor grad_weight, Tensor grad_bias)"


def _define(schema: str, fake: Callable[..., Any], no_result: Any) -> Callable[..., Any]:
    name = library.define(schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    for key in UNSUPPORTED_KEYS:
        library.impl(name, lambda *_: no_result, key)
    torch.library.register_fake(f"addnorm::{name}", fake, lib=library)
    return getattr(torch.ops.addnorm, name).op  # The call itself, without a Python frame around it.


def fake_norm(x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
    check_tensors(x, s, weight, bias)
    return x.new_empty(x.shape)


def _fake_add_norm(*arguments: Any) -> tuple[Tensor, Tensor]:
    return fake_norm(*arguments), fake_norm(*arguments)


def _fake_norm_and_rstd(x: Tensor, *others: Any) -> tuple[Tensor, Tensor | None, Tensor]:
    y, keep_sum = fake_norm(x, *others), others[-1]
    return y, x.new_empty(x.shape) if keep_sum else None, x.new_empty(x.numel() // x.shape[-1])


def fake_backward(
    z: Tensor, grad_y: Tensor, grad_sum: Tensor | None, weight: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    wants_weight, wants_bias = others[-2:]
    check_tensors(z, grad_y, weight, None)
    dtype = torch.promote_types(z.dtype, torch.float32) if weight is None else weight.dtype
    grad_weight = z.new_empty(z.shape[-1], dtype=dtype) if wants_weight else None
    grad_bias = z.new_empty(z.shape[-1], dtype=dtype) if wants_bias else None
    return z.new_empty(z.shape), grad_weight, grad_bias


norm = _define(f"norm({INPUTS}=True) -> Tensor", fake_norm, no_result=None)
add_norm = _define(f"add_norm({INPUTS}=True) -> (Tensor y, Tensor z)", _fake_add_norm, no_result=(None, None))
norm_and_rstd = _define(
    f"norm_and_rstd({INPUTS}, bool keep_sum) -> (Tensor y, Tensor z, Tensor rstd)",
    _fake_norm_and_rstd,
    no_result=(None, None, None),
)
backward = _define(
    f"backward(Tensor z, Tensor grad_y, Tensor grad_sum, Tensor weight, float eps, {GRADIENTS}",
    fake_backward,
    no_result=(None, None, None),
)
backward_from_output = _define(
    "backward_from_output(Tensor y, Tensor grad_y, Tensor grad_sum, Tensor weight, Tensor bias, Tensor rstd, "
    + GRADIENTS,
    fake_backward,
    no_result=(None, None, None),
)
