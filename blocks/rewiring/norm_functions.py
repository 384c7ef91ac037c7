"""A norm that a model calls as a function, such as `F.rms_norm(x, shape)`, and what it shares with a norm module."""

from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

KINDS = {F.rms_norm: "rms", torch.rms_norm: "rms", F.layer_norm: "layer", torch.layer_norm: "layer"}
DEFAULTS: dict[str, dict[str, Any]] = {
    "rms": {"normalized_shape": None, "weight": None, "eps": None},
    "layer": {"normalized_shape": None, "weight": None, "bias": None, "eps": 1e-5},
}
UNNAMED = "?"
"""Stands for a weight that the model computes."""


class NormFunction(NamedTuple):
    """The weights are given by their names."""

    kind: str
    eps: float | None
    weight: str | None
    bias: str | None

    def __str__(self) -> str:
        return "a norm that is written by hand" if self.kind == BY_HAND.kind else f"F.{self.kind}_norm"

    @property
    def names(self) -> list[str]:
        return [name for name in (self.weight, self.bias) if name is not None]

    def renamed(self, rename: Callable[[str], str]) -> "NormFunction":
        return NormFunction(self.kind, self.eps, self.weight and rename(self.weight), self.bias and rename(self.bias))

    def as_module(self, dim: int, **options: Any) -> nn.Module:
        """A new norm with the same formula."""
        if self.kind == "rms":
            return nn.RMSNorm(dim, self.eps, bool(self.names), **options)
        return nn.LayerNorm(dim, self.eps or 0, bool(self.names), self.bias is not None, **options)


Norm = str | NormFunction
"""A module's name, or a function."""
BY_HAND = NormFunction("hand", None, UNNAMED, None)
"""Stands for plain arithmetic that normalizes each token. We can see that, but cannot move it."""


def _unnamed(weight: Tensor) -> str:
    return UNNAMED


def called(function: Any, args: Any, kwargs: Any, name_of: Callable[[Tensor], str] = _unnamed) -> NormFunction | None:
    """The norm that this call computes, or None if it is no norm of each token."""
    if function not in KINDS or not args:
        return None
    defaults = DEFAULTS[KINDS[function]]
    given = defaults | dict(zip(defaults, args[1:], strict=False)) | kwargs
    if not isinstance(given["normalized_shape"], int) and len(given["normalized_shape"]) != 1:
        return None
    weight, bias = (None if given.get(key) is None else name_of(given[key]) for key in ("weight", "bias"))
    return NormFunction(KINDS[function], given["eps"], weight, bias)


def matches(norm: Norm | None, call: Norm) -> bool:
    """A running model may cast its weights, so they are not compared."""
    if not (isinstance(norm, NormFunction) and isinstance(call, NormFunction)):
        return isinstance(norm, str) and isinstance(call, str) and norm == call
    return (norm.kind, norm.eps, len(norm.names)) == (call.kind, call.eps, len(call.names))


def renamed(norm: Norm, rename: Callable[[str], str]) -> Norm:
    return rename(norm) if isinstance(norm, str) else norm.renamed(rename)


def norm_from_json(stored: Any) -> Any:
    return NormFunction(*stored) if isinstance(stored, (list, tuple)) else stored


def looked_up(owner: nn.Module, norm: Norm) -> Callable[[Tensor], Tensor]:
    return owner.get_submodule(norm) if isinstance(norm, str) else partial(_apply, owner, norm)


def parameter_names(owner: nn.Module, norm: Norm) -> list[str]:
    if isinstance(norm, str):
        return [name for name, _ in owner.get_submodule(norm).named_parameters(norm)]
    return [name for name, _ in owner.named_parameters(remove_duplicate=False) if name in norm.names]


def _apply(owner: nn.Module, norm: NormFunction, x: Tensor) -> Tensor:
    weight, bias = (None if name is None else attrgetter(name)(owner) for name in (norm.weight, norm.bias))
    dtype = x.dtype if weight is None else torch.promote_types(x.dtype, weight.dtype)
    weight, bias = (None if own is None else own.to(dtype) for own in (weight, bias))
    if norm.kind == "rms":
        return F.rms_norm(x.to(dtype), x.shape[-1:], weight, norm.eps).to(x.dtype)
    return F.layer_norm(x.to(dtype), x.shape[-1:], weight, bias, norm.eps or 0).to(x.dtype)
