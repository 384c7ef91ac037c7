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

RSTD_FACTOR = 4.0  # A kept rstd is multiplied by this, or that of the largest tokens would be subnormal.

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
UPSTREAM = "Tensor grad_y, Tensor grad_sum, Tensor weight"
GRADIENTS = "bool center, bool wants_weight, bool wants_bias) -> (Tensor grad_z, Tensor grad_weight, Tensor grad_bias)"


def _define(schema: str, no_result: Any) -> Callable[..., Any]:
    name = library.define(schema)
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    for key in UNSUPPORTED_KEYS:
        library.impl(name, lambda *_: no_result, key)
    return getattr(torch.ops.addnorm, name).op  # The call itself, without a Python frame around it.


norm = _define(f"norm({INPUTS}) -> Tensor", None)
add_norm = _define(f"add_norm({INPUTS}) -> (Tensor y, Tensor z)", (None, None))
norm_and_rstd = _define(f"norm_and_rstd({INPUTS}, bool keep_sum) -> (Tensor y, Tensor z, Tensor rstd)", (None,) * 3)
backward = _define(f"backward(Tensor z, {UPSTREAM}, float eps, {GRADIENTS}", (None,) * 3)
backward_from_output = _define(
    f"backward_from_output(Tensor y, {UPSTREAM}, Tensor bias, Tensor rstd, {GRADIENTS}", (None,) * 3
)
