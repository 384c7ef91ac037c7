"""When a call must stay in standard operations that autograd, tracers and transforms can follow."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import has_torch_function_unary

from .private import is_in_forward_mode, is_in_transform

PLAIN = frozenset({Tensor, nn.Parameter, type(None)})
TRACED = "operations are being traced or exported"


def obstacle(first: Any, second: Any, third: Any, fourth: Any) -> str | None:
    """Why no operator of ours may serve these tensors now, or None. A dispatch mode that only watches is no reason."""
    if is_dynamo_compiling():  # The compiler fuses the reference with its neighbours, which beats calling the kernel.
        return "the model is being compiled"
    if is_in_transform():
        return "a torch.func transform is active"
    if is_in_forward_mode():
        return "forward-mode differentiation is active"
    if torch.jit.is_tracing() or (has_torch_function_unary(first) and _is_making_a_graph()):
        return TRACED
    if type(first) in PLAIN and type(second) in PLAIN and type(third) in PLAIN and type(fourth) in PLAIN:
        return None
    return "a tensor is of a subclass"


def _is_making_a_graph() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # Slow to import, and only needed under a mode.

    return get_proxy_mode() is not None
