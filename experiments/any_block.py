"""Finds the stream that goes into and comes out of anybody's block, and passes it around the block."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from blocks import Stack, SublayerWrapper
from blocks.calls import with_first
from blocks.rewiring.state import State, state_of

Blocks = Stack | Iterable[nn.Module]
StreamNames = Mapping[str, int]
"""For each argument that carries the stream, its place among the block's results."""
HOW_TO_NAME = (
    "Name the stream by its arguments and their places among the results. That is stream={'x': 0, 'residual': 1} for a "
    "block whose stream is the sum of two, and stream={'hidden_states': 1} for one that returns it second."
)


def listed(blocks: Blocks) -> list[nn.Module]:
    blocks = blocks.blocks if isinstance(blocks, Stack) else blocks
    found = list(blocks) if isinstance(blocks, Iterable) else []
    if not found or not all(isinstance(block, nn.Module) for block in found):
        raise TypeError(
            "Expected a Stack, a TransformerStack or a sequence of blocks, such as model.transformer.h, "
            f"got {type(blocks).__name__}."
        )
    return found


def checked_names(stream: Any) -> StreamNames | None:
    is_a_map = isinstance(stream, Mapping) and stream and all(isinstance(place, int) for place in stream.values())
    if stream is not None and not is_a_map:
        raise TypeError(f"stream must be a dict, got {stream!r}. {HOW_TO_NAME}")
    return stream


def first_stack(model: nn.Module) -> list[nn.Module]:
    """The blocks of the model's first `Stack`, or else those that `rewire` has changed."""
    for module in model.modules():
        if isinstance(module, Stack):
            return listed(module)
    return [module for module in model.modules() if "rewiring" in dict(module.named_children())]


def wrappers_with_designs(block: nn.Module) -> list[Any]:
    if any(isinstance(module, Stack) for module in block.modules()):  # It keeps its state to itself.
        return []
    return [module for module in block.modules() if isinstance(module, SublayerWrapper) and module.design is not None]


def end_of_design(block: Any) -> nn.Module | None:
    """The last block of a rewired stack returns tokens, which this module makes from the state."""
    return block.rewiring.end if hasattr(block, "rewiring") and wrappers_with_designs(block) else None


def bare(stream: Tensor) -> Tensor:
    """A rewired model passes a design's state around as if it were tokens."""
    return state_of(stream) if isinstance(stream, State) else stream


class Passage:
    """One call of a block. It copies the parts of the stream as they go in, since the block may work in place."""

    def __init__(self, block: nn.Module, args: Any, kwargs: Any, names: StreamNames | None) -> None:
        self.names, self.kind = names, type(block).__name__
        self.parameters = inspect.signature(block.forward).parameters
        self.arguments = dict(zip(self.parameters, args, strict=False)) | kwargs
        if names is None:
            first = args or kwargs.get(next(iter(self.parameters), None), kwargs)
            self.parts = {0: first_tensor(first).detach().clone()}
            return
        if unknown := [name for name in names if name not in self.parameters and name not in kwargs]:
            raise ValueError(f"stream names {unknown[0]!r}, but {self.kind} takes {', '.join(self.parameters)}.")
        given = {place: self.arguments.get(name) for name, place in names.items()}
        self.parts = {place: part.detach().clone() for place, part in given.items() if part is not None}
        if not self.parts:
            raise ValueError(f"{self.kind} was called without {' or '.join(names)}, which stream names.")

    def stream_in(self) -> Tensor:
        return _total(list(self.parts.values()))

    def outputs(self, result: Any) -> dict[int, Tensor]:
        """The parts of the stream as they come out, by their places among the results."""
        items = _items(result)
        if self.names is None:
            self._refuse_two_streams(items)
            return {0: first_tensor(result)}
        for place in self.names.values():
            if not (0 <= place < len(items) and isinstance(items[place], Tensor)):
                raise ValueError(f"stream names result {place} of {self.kind}, but it returns no tensor there.")
        return {place: items[place] for place in self.names.values()}

    def stream_out(self, result: Any) -> Tensor:
        return _total(list(self.outputs(result).values()))

    def passed_on(self, result: Any) -> Any:
        """The result with the stream as it went in, or None if the block changes its shape."""
        outputs = self.outputs(result)
        if not all(part.is_nested or part.shape == outputs[place].shape for place, part in self.parts.items()):
            return None
        for place, output in outputs.items():
            part = self.parts[place] if place in self.parts else torch.zeros_like(output)
            result = with_first(result, part, place)
        return result

    def _refuse_two_streams(self, items: list[Any]) -> None:
        """A later result that looks like the input may be the stream, or half of it."""
        x = self.parts[0]
        if x.is_nested or not any(isinstance(item, Tensor) and item.shape == x.shape for item in items[1:]):
            return
        tokens = [own for own in self.arguments.values() if isinstance(own, Tensor) and own.shape[-1:] == x.shape[-1:]]
        takes_two = sum(own.dim() == x.dim() for own in tokens) > 1 or "residual" in self.parameters
        if takes_two or first_tensor(items).shape != x.shape:
            raise ValueError(f"{self.kind} returns several tensors that could be the stream. {HOW_TO_NAME}")


def _total(parts: list[Tensor]) -> Tensor:
    if any(part.shape != parts[0].shape for part in parts[1:]):
        shapes = " and ".join(str(tuple(part.shape)) for part in parts)
        raise ValueError(f"The parts that stream names are added, so they need one shape, got {shapes}.")
    return sum(parts[1:], parts[0])


def _items(result: Any) -> list[Any]:
    if isinstance(result, Mapping):
        return list(result.values())
    return list(result) if isinstance(result, (tuple, list)) else [result]


def first_tensor(value: Any) -> Tensor:
    if isinstance(value, (Mapping, tuple, list)) and value:
        return first_tensor(_items(value)[0])
    if not isinstance(value, Tensor):
        raise TypeError(f"A block must take and return its tokens first, as a tensor, got {type(value).__name__}.")
    return value


def skip(block: nn.Module, turns: Iterator[bool], names: StreamNames | None, hooks: ExitStack) -> list[bool]:
    """Skips the block in the calls for which `turns` says so. It still runs, for the rest of its results.

    The list will say for each such call whether that was possible.
    """
    passages: list[Passage] = []
    skips, wrappers = [], wrappers_with_designs(block)

    def before(_: nn.Module, args: Any, kwargs: Any) -> None:
        if next(turns):
            passages.append(Passage(block, args, kwargs, names))

    def after(_: nn.Module, args: Any, result: Any) -> Any:
        if not passages:
            return None
        passed_on = passages.pop().passed_on(result)
        skips.append(passed_on is not None or bool(wrappers))
        return None if wrappers and hasattr(block, "rewiring") else passed_on

    def silenced(write: Any) -> Any:
        """Where a design's state has to change its shape, the sublayers add nothing to it instead."""
        return lambda kept, branch, gate=None: write(kept, branch, gate=torch.zeros(()) if passages else gate)

    hooks.enter_context(block.register_forward_pre_hook(before, with_kwargs=True))
    hooks.enter_context(block.register_forward_hook(after, prepend=True))  # Ahead of any hook that records the result.
    for wrapper in wrappers:
        hooks.enter_context(patch.object(wrapper, "write", silenced(wrapper.write)))
    return skips
