"""The operators in `torch.ops.addnorm`. They are private: they record no gradient, which `autograd.py` does.

`norm` returns the normalized `x + s`, and `add_norm` the sum as well. An absent tensor is None, which the dispatcher
carries as an undefined tensor, because PyTorch 2.10's C interface cannot free a `Tensor?`.
An operator that cannot serve a call declines: all its results are None.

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
DECLINING = (
    "CompositeExplicitAutograd",  # Every device, until it registers a kernel.
    "Tracer",  # torch.jit.trace
    "FuncTorchDynamicLayerFrontMode",  # torch.func
    "Batched",
    "NestedTensorCPU",
    "Negative",  # PyTorch would resolve a lazy negation without checking that its memory is there.
)
INPUTS = "Tensor x, Tensor s, Tensor weight, Tensor bias, float eps, bool center=True"


def _define(schema: str, fake: Callable[..., Any], declined: Any) -> Callable[..., Any]:
    name = library.define(schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    for key in DECLINING:
        library.impl(name, lambda *_: declined, key)
    torch.library.register_fake(f"addnorm::{name}", fake, lib=library)
    return getattr(torch.ops.addnorm, name).op  # The call itself, without a Python frame around it.


def _fake_norm(x: Tensor, s: Tensor | None, weight: Tensor | None, bias: Tensor | None, *options: Any) -> Tensor:
    check_tensors(x, s, weight, bias)
    return x.new_empty(x.shape)


def _fake_add_norm(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _fake_norm(*arguments), _fake_norm(*arguments)


def _fake_backward(
    z: Tensor,
    grad_y: Tensor,
    grad_sum: Tensor | None,
    weight: Tensor | None,
    eps: float,
    center: bool,
    wants_weight: bool,
    wants_bias: bool,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    check_tensors(z, grad_y, weight, None)
    dtype = torch.promote_types(z.dtype, torch.float32) if weight is None else weight.dtype
    grad_weight = z.new_empty(z.shape[-1], dtype=dtype) if wants_weight else None
    grad_bias = z.new_empty(z.shape[-1], dtype=dtype) if wants_bias else None
    return z.new_empty(z.shape), grad_weight, grad_bias


norm = _define(f"norm({INPUTS}) -> Tensor", _fake_norm, declined=None)
add_norm = _define(f"add_norm({INPUTS}) -> (Tensor y, Tensor z)", _fake_add_norm, declined=(None, None))
backward = _define(
    "backward(Tensor z, Tensor grad_y, Tensor grad_sum, Tensor weight, float eps, bool center, bool wants_weight,"
    " bool wants_bias) -> (Tensor grad_z, Tensor grad_weight, Tensor grad_bias)",
    _fake_backward,
    declined=(None, None, None),
)
