"""The tensor that a block is given in the place of its residual stream. It reports what the block does with it.

Only operations on this tensor are intercepted. Their results are plain tensors, so a sublayer runs at its usual speed.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

ADDITIONS = {torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__radd__, Tensor.__iadd__}
# These leave the tokens and their order as they are, so their result is still the stream.
CASTS = {Tensor.to, Tensor.type_as, Tensor.float, Tensor.half, Tensor.bfloat16, Tensor.contiguous, Tensor.clone}
RESHAPES = {Tensor.view, Tensor.view_as, Tensor.reshape, Tensor.reshape_as, torch.reshape, Tensor.flatten}
# T5 and BART guard a float16 stream against overflow with these.
CLAMPS = {torch.clamp, Tensor.clamp}
OVERFLOW_TESTS = {torch.isinf, torch.isnan, torch.isfinite, Tensor.isinf, Tensor.isnan, Tensor.isfinite}


class Place(Protocol):
    """Where in a block's forward pass a stream is. Tracing and running have one class each."""

    def add(self, stream: "Stream", branch: Tensor) -> Tensor:
        """The result of `stream + branch`."""

    def carry(self, plain: Tensor) -> Tensor:
        """The result of a cast or a reshape, whose values are `plain`."""

    def note(self, reads_values: bool) -> None:
        """Called for every other use, such as a matrix product or a look at the shape."""


class Stream(Tensor):
    """It holds the values of `plain`, so code that does not go through `__torch_function__` still reads those."""

    plain: Tensor
    place: Any

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in ADDITIONS and len(args) == 2 and not kwargs:
            stream, branch = args if isinstance(args[0], Stream) else reversed(args)
            if isinstance(branch, Tensor) and _broadcasts(without_streams(branch).shape, stream.plain.shape):
                return stream.place.add(stream, branch)

        used: list[Stream] = []
        result = function(*without_streams(args, used), **without_streams(kwargs, used))
        if args and isinstance(args[0], Stream) and _is_still_the_stream(function, args[0].plain, result):
            return args[0].place.carry(result)
        first = result[0] if isinstance(result, (tuple, list)) and result else result
        for stream in used:
            if not isinstance(result, (torch.dtype, torch.device)):
                stream.place.note(reads_values=isinstance(first, Tensor) and function not in OVERFLOW_TESTS)
        return result


def stream_at(place: Place, plain: Tensor) -> Stream:
    stream = plain.as_subclass(Stream)
    stream.plain, stream.place = plain, place
    return stream


def without_streams(value: Any, found: list[Stream] | None = None) -> Any:
    """The value with each stream in it replaced by its plain tensor. The streams are added to `found`."""
    if isinstance(value, Stream):
        if found is not None:
            found.append(value)
        return value.plain
    if type(value) in (tuple, list):
        return type(value)([without_streams(item, found) for item in value])
    if type(value) is dict:
        return {key: without_streams(item, found) for key, item in value.items()}
    return value


def _broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    """Were only equal shapes to count, a batch of one could make an addition of what was none on the example."""
    if shape == to:
        return True
    return 0 < len(shape) <= len(to) and all(
        size in (1, full) for size, full in zip(shape[::-1], to[::-1], strict=False)
    )


def _is_still_the_stream(function: Any, before: Tensor, after: Any) -> bool:
    if function in CASTS or function in RESHAPES:
        return after.is_floating_point() and after.dim() > 0 and after.shape[-1] == before.shape[-1]
    return function in CLAMPS and before.dtype == torch.float16
