"""The tensor that a block is given in the place of its residual stream. It reports what the block does with it.

Only operations on this tensor are intercepted. Their results are plain tensors, so a sublayer runs at its usual speed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .disguise import Disguised, disguised, replaced
from .norm_functions import Norm, called
from .operations import ADDITIONS, CASTS, CLAMPS, IN_PLACE, OVERFLOW_TESTS, RESHAPES, affine_operands, as_function_of
from .state import State, tokens_of


class Place:
    """Where in a block's forward pass a stream is. Tracing and running each have their classes."""

    def add(self, stream: "Stream", branch: Tensor) -> Tensor:
        """The result of `stream + branch`."""
        raise NotImplementedError

    def takes_arithmetic(self) -> bool:
        """Whether the block may be changing its input here, as by `a * x + b * x0`, ahead of its first step."""
        return False

    def change(self, stream: "Stream", function: Callable[[Tensor], Tensor], is_addition: bool) -> Tensor:
        """The result of such arithmetic."""
        raise NotImplementedError

    def normalize(self, stream: "Stream", norm: Norm, weight: Tensor | None = None) -> Tensor | None:
        """The result of the block's call of a norm with that weight, or None if that is no norm of this place."""
        return None

    def carry(self, plain: Tensor) -> Tensor:
        """The result of a cast or a reshape, whose values are `plain`."""
        raise NotImplementedError

    def clamp(self, stream: "Stream", clamp: Callable[[Tensor], Tensor]) -> Tensor:
        """The result of `clamp(stream)`."""
        raise NotImplementedError

    def values(self, stream: "Stream") -> Tensor:
        """What a test for overflow looks at."""
        return stream.plain

    def note(self, reads_values: bool, in_place: bool = False) -> None:
        """Called for every other use, such as a matrix product or a look at the shape."""
        raise NotImplementedError


class Stream(Disguised):
    """It holds the values of `plain`, so code that does not go through `__torch_function__` still reads those."""

    plain: Tensor
    place: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in ADDITIONS and isinstance(kwargs.get("alpha"), (int, float)) and kwargs == {"alpha": 1}:
            kwargs = {}
        operation = Tensor.add if function in ADDITIONS and function in IN_PLACE else function
        for place in affine_operands(operation, args, kwargs):
            if isinstance(args[place], Stream) and args[place].place.takes_arithmetic():
                return _changed(place, operation, args, kwargs)
        if function in ADDITIONS and len(args) == 2 and not kwargs:
            stream, branch = args if isinstance(args[0], Stream) else reversed(args)
            if isinstance(branch, Tensor) and _broadcasts(without_streams(branch).shape, stream.plain.shape):
                return stream.place.add(stream, tokens_of(branch) if isinstance(branch, State) else branch)
        first = args[0] if args and isinstance(args[0], Stream) else None
        norm = called(function, args, kwargs)
        if first is not None and norm and (normalized := first.place.normalize(first, norm)) is not None:
            return normalized
        if first is not None and function in OVERFLOW_TESTS:
            return function(first.place.values(first))
        if first is not None and function in CLAMPS and all(map(_is_one_number, (*args[1:], *kwargs.values()))):
            return first.place.clamp(first, lambda values: function(values, *args[1:], **kwargs))

        used: list[Stream] = []
        result = function(*without_streams(args, used), **without_streams(kwargs, used))
        if first is not None and _is_still_the_stream(function, first.plain, result):
            return first.place.carry(result)
        if not isinstance(result, (torch.dtype, torch.device)):
            reads_values = isinstance(result[0] if isinstance(result, (tuple, list)) and result else result, Tensor)
            for stream in used:
                stream.place.note(reads_values, in_place=stream is first and function in IN_PLACE)
        return result


def _changed(place: int, function: Any, args: Any, kwargs: Any) -> Tensor:
    stream = args[place]
    used: list[Stream] = []
    others = without_streams(([*args[:place], None, *args[place + 1 :]], kwargs), used)
    for other in used:
        other.place.note(reads_values=True)
    change = as_function_of(place, function, *replaced(others, State, tokens_of))
    return stream.place.change(stream, change, is_addition=function in ADDITIONS and not kwargs)


def stream_at(place: Place, plain: Tensor) -> Stream:
    stream = disguised(plain, Stream)
    stream.plain, stream.place = plain, place
    return stream


def without_streams(value: Any, found: list[Stream] | None = None) -> Any:
    """The value with each stream in it replaced by its plain tensor. The streams are added to `found`."""

    def plain(stream: Stream) -> Tensor:
        if found is not None:
            found.append(stream)
        return stream.plain

    return replaced(value, Stream, plain)


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    """Were only equal shapes to count, a batch of one could make an addition of what was none on the example."""
    if shape == to:
        return True
    return 0 < len(shape) <= len(to) and all(
        size in (1, full) for size, full in zip(shape[::-1], to[::-1], strict=False)
    )


def _is_one_number(bound: Any) -> bool:
    return not isinstance(bound, Tensor) or bound.dim() == 0


def _is_still_the_stream(function: Any, before: Tensor, after: Any) -> bool:
    if function in CASTS or function in RESHAPES:
        return after.is_floating_point() and after.dim() > 0 and after.shape[-1] == before.shape[-1]
    return False
