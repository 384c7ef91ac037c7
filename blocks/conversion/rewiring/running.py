"""Runs a block's own forward pass under another ordering.

The block gets a `Stream` that holds what the wrapper has read. When the block adds a branch to it, the wrapper writes
that branch and reads for the next step. The hooks in `hooks.py` make the block's own calls of its norms stand aside.
What belongs to a call travels with its stream, so threads share nothing.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from ...calls import first_of, with_first
from ...design import Design
from ...kernels.private import is_in_autograd_function, is_in_subgraph
from ...residual import SublayerWrapper
from ...stack import Residuals
from ...streams import WITH_BACKEND
from . import weights
from .plan import Origin, Step
from .state import State, carrying, state_of
from .stream import Stream, stream_at, without_streams

OTHER_PATH = (
    "The rewired block {name} took another path than on the example: {what}. "
    "A block must take the same path in every call, and in training as in eval mode."
)


class Rewiring(Residuals):
    """The wrappers of one block, as `step0_residual` and so on. That of a stack's last block holds the `end` too."""

    origin: Origin
    layer: int
    steps: tuple[Step, ...]
    name: str
    format: int
    continues_a_state: bool | None
    """None in an old pickle that cannot tell."""

    def __init__(self, wrappers: list[SublayerWrapper]) -> None:
        super().__init__([f"step{number}" for number in range(len(wrappers))], wrappers)
        self.end: nn.Module | None = None
        self.end_scale = 1.0
        self.wiring = nn.Buffer(torch.zeros(weights.SIZE, dtype=torch.uint8))

    @property
    def wrappers(self) -> list[SublayerWrapper]:
        return [self.wrapper_of(name) for name in self.names]

    @property
    def last_wrapper(self) -> SublayerWrapper:
        return self.wrapper_of(self.names[-1])

    @property
    def norms_on_the_stream(self) -> list[str]:
        return [name for step in self.steps for name in (*step.norms_in, step.norm_out) if name is not None]

    def forward(self, given: Tensor, run_block: Callable[[Tensor], Any]) -> Any:
        result = run_block(Reading(self, 0, self._state_from(given)).stream())
        last = first_of(result)
        if not (isinstance(last, Stream) and isinstance(last.place, Written)):
            raise RuntimeError(OTHER_PATH.format(name=self.name, what="it did not return the sum of all its steps"))
        state = last.place.state if self.end is None else self.end(last.place.state)
        return with_first(without_streams(result), state if self.end_scale == 1 else state * self.end_scale)

    def _state_from(self, given: Tensor) -> Tensor:
        if isinstance(given, State):
            if self.continues_a_state is False:
                raise RuntimeError(f"{self.name} was the first block of its design, but another block ran before it.")
            return state_of(given)
        if self.continues_a_state and not torch.compiler.is_dynamo_compiling():  # See `carrying`.
            raise RuntimeError(
                f"Under a design, {self.name} needs the output of the block before it, unchanged. "
                "The model has changed that output, or has skipped the stack's first block."
            )
        return given

    def _owned(self) -> Iterable[nn.Module]:
        return self.modules()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Our designs stay float32 in a half-precision model, where a small update would not move a bias of 3."""
        designs = [module for module in self.modules() if isinstance(module, WITH_BACKEND)]
        wide = {own for design in designs for parameter in design.parameters() for own in (parameter, parameter.grad)}

        def keeping_wide(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if tensor in wide and result.itemsize < 4:
                return (result if tensor.is_meta else tensor).to(result.device, torch.float32)
            return result

        return super()._apply(keeping_wide, recurse)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + weights.KEY] = weights.wiring_of(self).to(self.wiring.device)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, strict: bool, *reports: Any) -> None:
        weights.check_wiring(self, state.get(prefix + weights.KEY), *reports[1:])
        state[prefix + weights.KEY] = weights.wiring_of(self)
        super()._load_from_state_dict(state, prefix, metadata, strict, *reports)


class Reading:
    """The place of the stream while the sublayers of one step read it."""

    def __init__(self, rewiring: Rewiring, number: int, state: Tensor) -> None:
        self.rewiring, self.number, self.step, self.state = rewiring, number, rewiring.steps[number], state
        self.wrapper = rewiring.wrapper_of(rewiring.names[number])
        tokens, self.kept = self.wrapper.read(state)
        has_several = tokens.dim() > self.kept.x.dim()  # From a `Borrowed` with a norm for each parallel branch.
        self.tokens = list(tokens.unbind()) if has_several else [tokens] * max(len(self.step.norms_in), 1)
        self.branches: list[Tensor] = []
        self.was_added_to, self.was_cast, self.has_gradients = False, False, torch.is_grad_enabled()

    def stream(self, like: Tensor | None = None) -> Stream:
        """It has the state's dtype, as the block expects. Its values matter only where no norm stands in between."""
        values = self.kept.x if self.step.norms_in else self.tokens[0].to(self.kept.x.dtype)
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
            return Written(self.rewiring.name, state, self.wrapper.design).stream(like=stream.plain)
        return Reading(self.rewiring, self.number + 1, state).stream(like=stream.plain)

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
                f"{self.rewiring.name} clamps its stream between two parallel branches, which are one step."
            )
        return Reading(self.rewiring, self.number, clamp(self.state)).stream(like=stream.plain)

    def values(self, stream: Stream) -> Tensor:
        is_first = self.state.dim() == self.kept.x.dim()
        return shaped(self.state if is_first else self.wrapper.design.summary(self.state), stream.plain)

    def note(self, reads_values: bool, in_place: bool = False) -> None:
        if in_place or (reads_values and self.step.norms_in):
            what = "it changed its stream in place" if in_place else "it read its stream without the norm"
            raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what=what))


class Written:
    """The place of the stream after a block's last step. It cannot hold a design's state."""

    def __init__(self, name: str, state: Tensor, design: Design | None) -> None:
        self.name, self.state, self.design = name, state, design

    def stream(self, like: Tensor) -> Stream:
        return stream_at(self, shaped(self.state, like) if self.design is None else like.to(self.state.dtype))

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        raise RuntimeError(OTHER_PATH.format(name=self.name, what="it added more branches"))

    def carry(self, plain: Tensor) -> Tensor:
        state = shaped(plain, self.state) if self.design is None else self.state.to(plain.device, plain.dtype)
        return stream_at(Written(self.name, state, self.design), plain)

    def clamp(self, stream: Stream, clamp: Callable[[Tensor], Tensor]) -> Tensor:
        return Written(self.name, clamp(self.state), self.design).stream(like=stream.plain)

    def values(self, stream: Stream) -> Tensor:
        return stream.plain if self.design is None else shaped(self.design.summary(self.state), stream.plain)

    def note(self, reads_values: bool, in_place: bool = False) -> None:
        if (reads_values or in_place) and self.design is not None:
            raise RuntimeError(
                f"Under a design, the last sum inside {self.name} has no values. Use the block's result."
            )


def shaped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape == like.shape else tensor.reshape(like.shape)


def input_name(block: nn.Module) -> str:
    return next(iter(inspect.signature(block.forward).parameters), "")


def mark_state(block: Any, args: Any, result: Any) -> Any:
    """The hook on a block that returns a state. It runs outside the checkpoint that transformers makes."""
    if torch.compiler.is_dynamo_compiling() and is_in_subgraph() and getattr(block.rewiring.origin, "is_read", False):
        raise RuntimeError("This model reads the outputs of its blocks, so do not compile a checkpoint around them.")
    return with_first(result, carrying(first_of(result), block.rewiring.last_wrapper.design))
