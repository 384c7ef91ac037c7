"""The kinds of tensor operations that the stream is followed through."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..private import VERSION


def _named(names: str) -> set[Any]:
    """Each of these as a function, a method and an operator, where PyTorch has that."""
    spellings = [(torch, "{}"), (Tensor, "{}"), (Tensor, "__{}__"), (Tensor, "__r{}__")]
    found = {getattr(owner, form.format(name), None) for name in names.split() for owner, form in spellings}
    return {function for function in found if callable(function)}


def _in_place(names: str) -> set[Any]:
    return {getattr(Tensor, form.format(name), None) for name in names.split() for form in ("{}_", "__i{}__")} - {None}


_METHODS = [name[:-1] for name in dir(Tensor) if name[-1] == "_" and name[0] != "_" and name != "requires_grad_"]
IN_PLACE = _in_place(" ".join([*_METHODS, "truediv", "mod"])) | {Tensor.__setitem__}
ADDITIONS = _named("add") | _in_place("add")
SUMS = ADDITIONS | _named("sub subtract rsub") | _in_place("sub subtract")
PRODUCTS = _named("mul multiply") | _in_place("mul multiply")
QUOTIENTS = (_named("div divide true_divide truediv") | _in_place("div truediv")) - {Tensor.__rdiv__}
ARITHMETIC = SUMS | PRODUCTS | QUOTIENTS | _named("neg lerp addcmul")
MATRIX_PRODUCTS = _named("matmul mm bmm addmm einsum") | {F.linear}
# These leave the tokens and their order as they are, so their result is still the stream.
CASTS = {Tensor.to, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.contiguous, Tensor.clone}
RESHAPES = {Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, torch.reshape, Tensor.flatten}
KEEPING = CASTS | RESHAPES | {Tensor.__getitem__}
# T5 and BART guard a float16 stream against overflow with these.
CLAMPS = _named("clamp clip")
OVERFLOW_TESTS = _named("isinf isnan isfinite")
# These are about the tensor itself and its gradient, and not about its values.
_PROPERTIES = f"requires_grad grad grad_fn is_leaf {VERSION} dtype device is_cuda is_cpu is_meta is_nested"
RECORDS = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()} | {
    *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
    *(Tensor.retain_grad, Tensor.register_hook, Tensor.is_floating_point, torch.is_floating_point),
    *(torch.autograd.backward, torch.autograd.grad),
}


def affine_operands(function: Any, args: Any, kwargs: Any) -> Iterable[int]:
    """The places of the arguments that this call only scales or adds to."""
    if function not in ARITHMETIC or function in IN_PLACE or "out" in kwargs or kwargs.get("rounding_mode"):
        return ()
    return range(1 if function in QUOTIENTS else len(args))


def as_function_of(place: int, function: Any, args: Any, kwargs: Any) -> Callable[[Tensor], Tensor]:
    return lambda tokens: function(*args[:place], tokens, *args[place + 1 :], **kwargs)
