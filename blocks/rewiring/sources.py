"""Follows each tensor of a traced call back to the module that made it, through dropout, scales and reshapes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .norm_functions import BY_HAND, UNNAMED, Norm, called
from .operations import ADDITIONS, CASTS, KEEPING, MATRIX_PRODUCTS, PRODUCTS, QUOTIENTS, SUMS
from .plan import DROPS, SCALES
from .stream import Stream, without_streams

REARRANGING = ADDITIONS | KEEPING | {Tensor.permute, Tensor.transpose, torch.permute, torch.transpose, torch.roll}


class Source(NamedTuple):
    module: Norm | None = None
    tail: str = ""
    """As in `Step`."""

    def then(self, tail: str) -> "Source":
        return Source(self.module, SCALES if SCALES in (self.tail, tail) else self.tail or tail)


class Sources(TorchFunctionMode):
    """`run_norm` is given each call of a norm function, with its input and a function that computes it.

    `is_by_hand` is given the root of a tensor that plain arithmetic normalizes, and says whether that counts.
    """

    def __init__(self, model: nn.Module, run_norm: Callable[..., Tensor], is_by_hand: Callable[[Any], bool]) -> None:
        super().__init__()
        self._known, self._run_norm, self._is_by_hand = WeakIdKeyDictionary(), run_norm, is_by_hand
        self._roots = WeakIdKeyDictionary()
        """For a tensor that comes from just one other, with no matrix in between, that tensor or its place."""
        self._names = WeakIdKeyDictionary(
            {own: name for name, own in (*model.named_parameters(), *model.named_buffers())}
        )
        self.last_block: str | None = None
        """The block that has just returned, until a module with a matrix runs."""

    def of(self, tensor: Tensor) -> Source:
        return self._known.get(without_streams(tensor), Source())

    def set(self, tensor: Tensor, source: Source) -> None:
        self._known[without_streams(tensor)] = source

    def note_output(self, name: str, module: nn.Module, given: Any, output: Tensor) -> None:
        """The outermost module that returns a tensor counts as its source, unless a tail has begun inside."""
        source = self.of(output)
        if output is not given and not source.tail:
            self.set(output, Source(name))
        elif output is given and not isinstance(module, (nn.Identity, nn.Dropout)) and not any(module.children()):
            self.set(output, source.then(DROPS))  # Like DropPath, it may act only in training.

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (norm := called(function, args, kwargs, lambda weight: self._names.get(weight, UNNAMED))) is not None:
            return self._run_norm(norm, args[0], lambda x: function(x, *args[1:], **kwargs))
        result = function(*args, **kwargs)
        if function in CASTS and args[0] in self._names:
            self._names[result] = self._names[args[0]]
        if isinstance(result, Tensor) and args:
            self.set(result, self._source(function, without_streams(args), kwargs, without_streams(result)))
            self._follow_root(function, args, result)
        return result

    def _follow_root(self, function: Any, args: Any, result: Tensor) -> None:
        """A norm that is written by hand multiplies or divides each token by a number that comes from that token."""
        tensors = [own for own in args if isinstance(own, Tensor)]
        tensors = [own for own in tensors if without_streams(own).dim() > (own in self._names)]  # No constant or gain.
        roots = [own.place if isinstance(own, Stream) else self._roots.get(own, own) for own in tensors]
        if function in MATRIX_PRODUCTS or len(set(map(id, roots))) != 1 or any(result is own for own in roots):
            return
        self._roots[result] = roots[0]
        has_a_factor = sorted(without_streams(own).shape[-1] == 1 for own in tensors) == [False, True]
        normalizes = function is F.normalize or (has_a_factor and function in PRODUCTS | QUOTIENTS)
        if normalizes and self._is_by_hand(roots[0]):
            self.set(result, Source(BY_HAND))

    def _source(self, function: Any, args: Any, kwargs: Any, result: Tensor) -> Source:
        tensors = [argument for argument in args if isinstance(argument, Tensor)]
        if function is F.dropout:
            return self.of(args[0]).then(DROPS if kwargs.get("p", args[1] if len(args) > 1 else 0.5) else "")
        if function in KEEPING and result.shape[-1:] == args[0].shape[-1:]:
            return self.of(args[0])
        if len(args) == 2 and (function in PRODUCTS or function in QUOTIENTS):
            for tensor, factor in [args, args[::-1]][: 2 if function in PRODUCTS else 1]:
                if isinstance(tensor, Tensor) and tensor.shape == result.shape and _is_shared_by_tokens(factor):
                    return self.of(tensor).then(SCALES if isinstance(factor, Tensor) or factor != 1 else "")
        if function in SUMS and self.last_block and any(self.of(own).module == self.last_block for own in tensors):
            return Source(self.last_block)  # As when a middle block's output is subtracted.
        if function in REARRANGING and any(self.of(tensor).tail == DROPS for tensor in tensors):
            return Source(None, DROPS)
        return Source()


def _is_shared_by_tokens(factor: Any) -> bool:
    """A factor for each token, such as a router's weight, belongs to the sublayer."""
    return not isinstance(factor, Tensor) or factor.dim() < 2 or factor.shape[-2] == 1
