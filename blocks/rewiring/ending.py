"""Bypasses a model's final norm, or puts a new one in its place. It may be a function, which has no hooks."""

from typing import Any

import torch
from torch import Tensor, nn

from ..calls import first_of, with_first
from ..private import is_in_subgraph, without_subclasses
from .disguise import Disguised, disguised, held, itself, replaced, replaced_in_output
from .hooks import OfBlock
from .norm_functions import Norm, called, matches
from .operations import MATRIX_PRODUCTS, RECORDS
from .plan import Origin
from .state import State, tokens_of


class NewEnd(OfBlock):
    """The hook on a final norm, or on the last block if only one call of it, the `function`, is meant.

    The new norm, if there is one, is the attribute `name` of `block`. That cannot be a block of the stack, since FSDP
    has sharded its weights again by then.
    """

    def __init__(self, holder: Any, name: str | None, function: Norm | None, origin: Origin | None) -> None:
        self.block, self.name, self.function, self.origin = holder, name, function, origin

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        if self.function is None:
            return (args[0] if self.name is None else getattr(module, self.name)(args[0])).to(output.dtype)
        if torch.compiler.is_dynamo_compiling() and is_in_subgraph():
            raise RuntimeError(
                "This model's final norm is a function or is shared, so compile no checkpoint around its last block."
            )
        return with_first(output, _last(first_of(output), self))

    def normalized(self, tokens: Tensor, dtype: torch.dtype) -> Tensor:
        return (tokens if self.name is None else getattr(self.block, self.name)(tokens)).to(dtype)


class HoldsANorm(nn.Module):
    """Mixed into the class of a final norm in which a new one lies."""

    def register_parameter(self, name: str, parameter: nn.Parameter | None) -> None:
        """`SequenceParallel` sets the new norm's parameters here, by their dotted names, and again in that norm."""
        if "." not in name:
            super().register_parameter(name, parameter)


class Last(Disguised):
    """The output of a stack's last block, on its way to the function that is the model's final norm.

    Training may take it another way than the example did, so it is followed through all that leaves it tokens.
    """

    end: NewEnd
    plain: Tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is Tensor.register_hook and args[0].plain.requires_grad:  # A change in place would drop a view's.
            return args[0].plain.register_hook(*args[1:], **kwargs)
        if function in RECORDS:
            with without_subclasses():
                return function(*replaced(args, Last, itself), **replaced(kwargs, Last, itself))
        used: list[tuple[NewEnd, int]] = []

        def plain(last: Last) -> Tensor:
            tokens = held(last)
            used.append((last.end, tokens.shape[-1]))
            return tokens

        args, kwargs = replaced(replaced((args, kwargs), Last, plain), State, tokens_of)
        (end, dim), norm = used[0], called(function, args, kwargs)
        if norm is not None and matches(end.function, norm):
            return end.normalized(args[0], args[0].dtype)
        result = function(*args, **kwargs)
        if function in MATRIX_PRODUCTS:
            return result
        return replaced(
            result, Tensor, lambda own: _last(own, end) if own.is_floating_point() and own.shape[-1:] == (dim,) else own
        )


def _last(tokens: Tensor, end: NewEnd) -> Last:
    last = disguised(tokens, Last)
    last.end, last.plain = end, tokens
    return last


def at_last(norm: nn.Module, args: Any, output: Tensor) -> Tensor | None:
    """The hook on a final norm that the model uses elsewhere too."""
    return args[0].end.normalized(held(args[0]), output.dtype) if isinstance(args[0], Last) else None


def return_plain(model: nn.Module, args: Any, output: Any) -> Any:
    """A hook that keeps a `Last` from leaving the model."""
    return replaced_in_output(output, Last, held)
