"""When a call must stay in standard operations that autograd, tracers and transforms can follow."""

import sys

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from ..private import is_faking, is_in_forward_mode, is_in_transform, is_intercepted

PLAIN = frozenset({Tensor, nn.Parameter, type(None)})
TRACED = "operations are being traced or exported"


def why_reference_only(x: Tensor, *others: Tensor | None) -> str | None:
    """Why no operator of ours may serve these tensors now, or None. A dispatch mode that only watches is no reason."""
    if is_dynamo_compiling():  # Only `in_graph.py` has operators that a compiled graph can hold.
        return "the model is being compiled"
    if is_in_transform():
        return "a torch.func transform is active"
    if is_in_forward_mode():
        return "forward-mode differentiation is active"
    is_watched = is_intercepted() or has_torch_function_unary(x)  # This is far quicker to ask than which mode it is.
    if torch.jit.is_tracing() or (is_watched and _is_making_a_graph()):
        return TRACED
    if not PLAIN.issuperset(map(type, (x, *others))) or (is_watched and is_faking()):
        return "a tensor is fake or of a subclass"
    if not x.is_cpu and x.device.type in ("xla", "lazy"):
        return "the device compiles its own graphs"
    return None


def _is_making_a_graph() -> bool:
    tracer = sys.modules.get("torch.fx.experimental.proxy_tensor")  # Slow to import, and idle until someone has.
    return tracer is not None and tracer.get_proxy_mode() is not None
