"""Follows each tensor of a traced call back to the module that made it, through dropout, scales and reshapes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .plan import DROPS, SCALES
from .stream import ADDITIONS, CASTS, RESHAPES, without_streams

KEEPING = CASTS | RESHAPES | {Tensor.__getitem__}
REARRANGING = ADDITIONS | KEEPING | {Tensor.permute, Tensor.transpose, torch.permute, torch.transpose, torch.roll}
PRODUCTS = {torch.mul, Tensor.mul, Tensor.mul_, Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__}
QUOTIENTS = {torch.div, Tensor.div, Tensor.div_, Tensor.__truediv__, Tensor.__itruediv__}


class Source(NamedTuple):
    module: str | None = None
    tail: str = ""
    """As in `Step`."""

    def then(self, tail: str) -> "Source":
        return Source(self.module, SCALES if SCALES in (self.tail, tail) else self.tail or tail)


class Sources(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._known = WeakIdKeyDictionary()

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
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and args:
            self.set(result, self._source(function, without_streams(args), kwargs, without_streams(result)))
        return result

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
        if function in REARRANGING and any(self.of(tensor).tail == DROPS for tensor in tensors):
            return Source(None, DROPS)
        return Source()


def _is_shared_by_tokens(factor: Any) -> bool:
    """A factor for each token, such as a router's weight, belongs to the sublayer."""
    return not isinstance(factor, Tensor) or factor.dim() < 2 or factor.shape[-2] == 1
