"""The places that the stream passes in a rewired block, and what each operation on it means there.

When the block adds a branch to its stream, the wrapper writes that branch and reads for the next step. What belongs to
a call travels with its stream, so threads share nothing.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ..interop import is_dtensor
from ..private import is_in_autograd_function
from .norm_functions import Norm, matches
from .stream import Place, Stream, stream_at, without_streams

OTHER_PATH = (
    "The rewired block {name} took another path than on the example: {what}. "
    "A block must take the same path in every call, and in training as in eval mode."
)


def entering(rewiring: Any, state: Tensor, arithmetic: int) -> Stream:
    """The stream of a block that will do so many operations of arithmetic ahead of its first step."""
    if arithmetic == 0:
        return Reading(rewiring, 0, state).stream()
    tokens = rewiring.design.summary(state) if rewiring.continues_a_state else state
    return stream_at(Entering(rewiring, state, arithmetic), tokens)


class Entering(Place):
    """The place of the stream while the block scales its input and adds to it."""

    def __init__(self, rewiring: Any, state: Tensor, arithmetic: int) -> None:
        self.rewiring, self.state, self.arithmetic = rewiring, state, arithmetic

    def takes_arithmetic(self) -> bool:
        return True

    def change(self, stream: Stream, function: Callable[[Tensor], Tensor], is_addition: bool) -> Tensor:
        design, has_a_state = self.rewiring.design, self.rewiring.continues_a_state
        state = design.each_stream(self.state, function) if has_a_state else function(self.state)
        return entering(self.rewiring, state, self.arithmetic - 1)

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what="it added a branch too early"))

    def carry(self, plain: Tensor) -> Tensor:
        return stream_at(Entering(self.rewiring, self.state.to(plain.device, plain.dtype), self.arithmetic), plain)

    def clamp(self, stream: Stream, clamp: Callable[[Tensor], Tensor]) -> Tensor:
        return entering(self.rewiring, clamp(self.state), self.arithmetic)

    def note(self, reads_values: bool, in_place: bool = False) -> None:
        if reads_values or in_place:
            raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what="it did less arithmetic on its input"))


class Reading(Place):
    """The place of the stream while the sublayers of one step read it."""

    def __init__(self, rewiring: Any, number: int, state: Tensor) -> None:
        self.rewiring, self.number, self.step, self.state = rewiring, number, rewiring.steps[number], state
        self.wrapper = rewiring.wrapper_of(rewiring.names[number])
        self.kept = self.wrapper._keep(state)
        self.branches: list[Tensor] = []
        self.was_added_to, self.was_cast, self.has_gradients = False, False, torch.is_grad_enabled()

    def stream(self, like: Tensor | None = None) -> Stream:
        """It has the state's dtype, as the block expects. If the block calls no norm on it, ours is applied now."""
        values = self.kept.x if self.step.norms_in else self._read(self.kept.x, 0).to(self.kept.x.dtype)
        return stream_at(self, values if like is None else shaped(values, like))

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        self.check_gradients()
        # One of two sums was not meant as a step, unless checkpointing is repeating the first.
        if self.was_added_to and not ModuleTracker().is_bw:
            raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what="it made two sums of one stream"))
        self.was_added_to, branch = True, without_streams(branch)
        if branch.shape != stream.plain.shape:
            branch = branch.expand_as(stream.plain)
        branches = [*self.branches, shaped(branch, self.kept.x)]
        if len(branches) < self.step.additions:
            waiting = copy.copy(self)
            waiting.branches, waiting.was_added_to = branches, False
            return stream_at(waiting, stream.plain)
        state = self._written(sum(branches[1:], branches[0]))
        if self.number + 1 == len(self.rewiring.steps):
            return Written(self.rewiring, state).stream(like=stream.plain)
        return Reading(self.rewiring, self.number + 1, state).stream(like=stream.plain)

    def normalize(self, stream: Stream, norm: Norm, weight: Tensor | None = None) -> Tensor | None:
        for number, own in enumerate(self.step.norms_in):
            if matches(own, norm):
                self.check_gradients()
                tokens = self._read(stream.plain, number)
                if hasattr(self.wrapper.norm_in, "names"):  # It is the block's own, so the dtype is as it was.
                    return tokens
                if self.wrapper.split is not None and is_dtensor(weight):  # The plan expects one of that norm.
                    tokens = self.wrapper.split.as_dtensor(tokens)
                # A wide stream in a narrow model is narrowed by the norm, as in T5.
                is_narrower = weight is not None and weight.itemsize < stream.plain.itemsize
                return tokens.to(weight.dtype if weight is not None and is_narrower else stream.plain.dtype)
        return stream if self.number > 0 and matches(self.rewiring.steps[self.number - 1].norm_out, norm) else None

    def _read(self, x: Tensor, number: int) -> Tensor:
        """The input of the sublayer whose norm has this place in `norms_in`."""
        if (norm := self.wrapper.norm_in) is not None:
            x = norm(x, number) if number and hasattr(norm, "names") else norm(x)
        return x if (scale := self.wrapper.ordering.input_scale) == 1 else x * scale

    def _written(self, branch: Tensor) -> Tensor:
        kept, dtype = self.kept, torch.promote_types(self.state.dtype, branch.dtype)
        if self.was_cast or (dtype != self.state.dtype and self.wrapper.design is not None):  # As `+` would widen it.
            kept = self.wrapper._keep(self.state.to(dtype))
        if self.wrapper.norm_branch is not None and (self.step.norm_branch or self.step.source):
            kept = kept._replace(is_branch_normalized=True)
        return self.wrapper.write(kept, branch, gate=self.rewiring.gate_of(self.rewiring.names[self.number]))

    def check_gradients(self) -> None:
        if self.has_gradients and not torch.compiler.is_compiling() and is_in_autograd_function():
            raise RuntimeError(
                f"{self.rewiring.name} uses its stream inside a reentrant checkpoint, which would cut off the "
                "gradients of a rewired block. Pass use_reentrant=False, or checkpoint the whole block from outside."
            )

    def carry(self, plain: Tensor) -> Tensor:
        place = self
        if (plain.dtype, plain.device) != (self.state.dtype, self.state.device):
            place = copy.copy(self)
            place.state, place.was_cast = self.state.to(plain.device, plain.dtype), True
        return stream_at(place, plain)

    def clamp(self, stream: Stream, clamp: Callable[[Tensor], Tensor]) -> Tensor:
        if self.branches:
            raise RuntimeError(
                f"{self.rewiring.name} clamps its stream between two parallel branches, which share one sum."
            )
        return Reading(self.rewiring, self.number, clamp(self.state)).stream(like=stream.plain)

    def values(self, stream: Stream) -> Tensor:
        is_first = self.state.dim() == self.kept.x.dim()
        return shaped(self.state if is_first else self.wrapper.design.summary(self.state), stream.plain)

    def note(self, reads_values: bool, in_place: bool = False) -> None:
        if in_place or (reads_values and self.step.norms_in):
            what = "it changed its stream in place" if in_place else "it read its stream without the norm"
            raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what=what))


class Written(Place):
    """The place of the stream after a block's last step. It cannot hold a design's state."""

    def __init__(self, rewiring: Any, state: Tensor) -> None:
        self.rewiring, self.state, self.design = rewiring, state, rewiring.design

    def normalize(self, stream: Stream, norm: Norm, weight: Tensor | None = None) -> Tensor | None:
        return stream if matches(self.rewiring.steps[-1].norm_out, norm) else None

    def stream(self, like: Tensor) -> Stream:
        return stream_at(self, shaped(self.state, like) if self.design is None else like.to(self.state.dtype))

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what="it added more branches"))

    def carry(self, plain: Tensor) -> Tensor:
        state = shaped(plain, self.state) if self.design is None else self.state.to(plain.device, plain.dtype)
        return stream_at(Written(self.rewiring, state), plain)

    def clamp(self, stream: Stream, clamp: Callable[[Tensor], Tensor]) -> Tensor:
        return Written(self.rewiring, clamp(self.state)).stream(like=stream.plain)

    def values(self, stream: Stream) -> Tensor:
        return stream.plain if self.design is None else shaped(self.design.summary(self.state), stream.plain)

    def note(self, reads_values: bool, in_place: bool = False) -> None:
        if (reads_values or in_place) and self.design is not None:
            raise RuntimeError(
                f"Under a design, the last sum inside {self.rewiring.name} has no values. Use the block's result."
            )


def shaped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape == like.shape else tensor.reshape(like.shape)
