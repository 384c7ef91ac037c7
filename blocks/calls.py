"""Calls a sublayer, and finds the branch among its results.

What depends on the type of a value is marked with `torch.fx.wrap`, so that `symbolic_trace` records it as one call.
"""

import copy
import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .checks import DTYPES, check_tensors, not_a_tensor


class Call:
    """A sublayer with its further arguments, as a function of the tokens. It returns only the branch."""

    def __init__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        self.module, self.args, self.kwargs = module, args, kwargs

    def __call__(self, tokens: Tensor) -> Tensor:
        return first_of(self.module(tokens, *self.args, **self.kwargs))


class Sum:
    """The sublayers of a parallel block, as one function of the tokens."""

    def __init__(self, calls: list[Call]) -> None:
        self.calls = calls

    def __call__(self, tokens: Tensor) -> Tensor:
        total = checked_branch(self.calls[0](tokens), tokens)
        for call in self.calls[1:]:
            total = total + checked_branch(call(tokens), tokens)
        return total


def given(module: nn.Module, **arguments: Any) -> dict[str, Any]:
    """The arguments that are in use. A module that a user has put in the place of ours need not know the others."""
    if any(isinstance(value, Proxy) for value in arguments.values()):  # A tracer cannot tell yet which will be.
        known = inspect.signature(module.forward).parameters
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in known.values()):
            for name in [name for name in arguments if name not in known]:
                check_unused(arguments.pop(name), name, type(module).__name__)
    return {name: value for name, value in arguments.items() if value is not None}


@torch.fx.wrap
def check_unused(value: Any, name: str, kind: str) -> None:
    if value is not None:
        raise TypeError(f"{kind}.forward() has no argument {name!r}, so leave it out.")


@contextmanager
def quietly(model: nn.Module) -> Iterator[None]:
    """Without gradients or dropout, and leaving every module's mode as it was."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad():
            yield
    finally:
        for module in training:
            module.training = True


def modules_of(sublayer: Any) -> list[nn.Module]:
    """The modules that a sublayer shows. A plain function shows none."""
    if isinstance(sublayer, Sum):
        return [call.module for call in sublayer.calls]
    module = sublayer.module if isinstance(sublayer, Call) else sublayer
    return [module] if isinstance(module, nn.Module) else []


def result_of(sublayer: Any, tokens: Tensor, may_be_precomputed: bool) -> Any:
    """Call the sublayer on the tokens, or return it if it is an output that has been computed already."""
    if callable(sublayer) and not isinstance(sublayer, Proxy):  # A tracer follows this call into the sublayer.
        return sublayer(tokens)
    return call_or_output(sublayer, tokens, may_be_precomputed)


@torch.fx.wrap
def call_or_output(sublayer: Any, tokens: Tensor, may_be_precomputed: bool) -> Any:
    if callable(sublayer):
        return sublayer(tokens)
    if not may_be_precomputed:
        raise ValueError(
            "This ordering normalizes, scales or mixes the sublayer's input, so it cannot use a precomputed output. "
            "Pass the sublayer itself: wrapper(x, sublayer)."
        )
    return sublayer


@torch.fx.wrap
def first_of(result: Any) -> Any:
    """The first item of a tuple, list or dict. Anything else is returned as it is."""
    if isinstance(result, Tensor):
        return result
    if isinstance(result, Mapping):
        result = list(result.values())
    return result[0] if isinstance(result, (tuple, list)) and result else result


@torch.fx.wrap
def with_first(result: Any, item: Any, place: int = 0) -> Any:
    """A container of the same type as `result`, with `item` in the place of its first item, or of a later one."""
    if isinstance(result, Tensor):
        return item
    if isinstance(result, tuple):
        return _tuple_like(result, [*result[:place], item, *result[place + 1 :]])
    changed = copy.copy(result)
    changed[list(result)[place] if isinstance(result, Mapping) else place] = item
    return changed


def _tuple_like(original: Any, items: list[Any]) -> Any:
    kind = type(original)
    if hasattr(kind, "_make"):  # A named tuple.
        return kind._make(items)
    if kind is tuple or hasattr(kind, "n_fields"):  # `torch.return_types` have fields, and are written in C.
        return kind(items)
    changed = tuple.__new__(kind, items)  # Its own constructor could take any arguments.
    getattr(changed, "__dict__", {}).update(getattr(original, "__dict__", {}))
    return changed


@torch.fx.wrap
def checked_branch(branch: Any, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The branch in that dtype. It must have the shape of x, or adding the two would broadcast."""
    if not isinstance(branch, Tensor):
        raise not_a_tensor("The sublayer's output", branch)
    if dtype is not None:
        branch = branch.to(dtype)
    if torch.jit.is_tracing() or branch.is_nested:
        return branch
    alike = isinstance(x, Tensor) and (branch.shape, branch.dtype, branch.device) == (x.shape, x.dtype, x.device)
    if not (alike and x.dtype in DTYPES):
        check_tensors(x, branch, None, None)  # It allows some mixes of dtypes, and words the error.
    return branch
