"""Runs a block's own forward pass under another ordering.

The block gets a `Stream` that holds what the wrapper has read. When the block adds a branch to it, the wrapper writes
that branch and reads for the next step. Hooks make the block's own calls of its norms stand aside, because the wrapper
calls those where the ordering puts them. What belongs to a call travels with its stream, so threads share nothing.
"""

import copy
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ...calls import first_of, with_first
from ...residual import SublayerWrapper
from ...stack import Residuals
from .plan import Step
from .stream import Stream, stream_at, without_streams

OTHER_PATH = (
    "The rewired block {name} took another path than on the example: {what}. "
    "A block must take the same path in every call, and in training as in eval mode."
)


class Rewiring(Residuals):
    """The wrappers of one block, as `step0_residual` and so on. That of a stack's last block holds the `end` too."""

    def __init__(self, name: str, steps: tuple[Step, ...], wrappers: list[SublayerWrapper]) -> None:
        super().__init__([f"step{number}" for number in range(len(steps))], wrappers)
        self.name, self.steps = name, steps
        self.end: nn.Module | None = None

    @property
    def last_wrapper(self) -> SublayerWrapper:
        return self.wrapper_of(self.names[-1])

    def _owned(self) -> Iterable[nn.Module]:
        return self.modules()

    def forward(self, state: Tensor, run_block: Callable[[Tensor], Any]) -> Any:
        result = run_block(Reading(self, 0, state).stream())
        last = first_of(result)
        if not (isinstance(last, Stream) and isinstance(last.place, Written)):
            raise RuntimeError(OTHER_PATH.format(name=self.name, what="it did not return the sum of all its steps"))
        state = last.place.state
        return with_first(without_streams(result), state if self.end is None else self.end(state))


class Reading:
    """The place of the stream while the sublayers of one step read it."""

    def __init__(self, rewiring: Rewiring, number: int, state: Tensor) -> None:
        self.rewiring, self.number, self.step = rewiring, number, rewiring.steps[number]
        self.wrapper = rewiring.wrapper_of(rewiring.names[number])
        tokens, self.kept = self.wrapper.read(state)
        has_several = tokens.dim() > self.kept.x.dim()  # From a `Borrowed` with a norm for each parallel branch.
        self.tokens = list(tokens.unbind()) if has_several else [tokens] * max(len(self.step.norms_in), 1)
        self.branches: list[Tensor] = []
        self.was_added_to = False

    def stream(self, like: Tensor | None = None) -> Stream:
        return stream_at(self, self.tokens[0] if like is None else _shaped(self.tokens[0], like))

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        if self.was_added_to:  # One of the two sums was not meant as a step, and the first has been written already.
            raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what="it made two sums of one stream"))
        self.was_added_to = True
        if self.step.norm_branch is not None:
            if not hasattr(branch, "before_its_norm"):
                raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what="it changed a normalized branch"))
            branch = branch.before_its_norm
        branch = without_streams(branch)
        if branch.shape != stream.plain.shape:
            branch = branch.expand_as(stream.plain)
        branches = [*self.branches, _shaped(branch, self.kept.x)]
        if len(branches) < self.step.additions:
            waiting = copy.copy(self)
            waiting.branches, waiting.was_added_to = branches, False
            return stream_at(waiting, stream.plain)
        gate = self.rewiring.gate_of(self.rewiring.names[self.number])
        state = self.wrapper.write(self.kept, sum(branches[1:], branches[0]), gate=gate)
        if self.number + 1 == len(self.rewiring.steps):
            holds_tokens = self.wrapper.design is None
            values = _shaped(state, stream.plain) if holds_tokens else stream.plain
            return stream_at(Written(self.rewiring.name, state, holds_tokens), values)
        return Reading(self.rewiring, self.number + 1, state).stream(like=stream.plain)

    def carry(self, plain: Tensor) -> Tensor:
        return stream_at(self, plain)

    def note(self, reads_values: bool) -> None:
        if reads_values and self.step.norms_in:
            raise RuntimeError(OTHER_PATH.format(name=self.rewiring.name, what="it read its stream without the norm"))


class Written:
    """The place of the stream after a block's last step. It cannot hold a design's state."""

    def __init__(self, name: str, state: Tensor, holds_tokens: bool) -> None:
        self.name, self.state, self.holds_tokens = name, state, holds_tokens

    def add(self, stream: Stream, branch: Tensor) -> Tensor:
        raise RuntimeError(OTHER_PATH.format(name=self.name, what="it added more branches"))

    def carry(self, plain: Tensor) -> Tensor:
        return stream_at(self, plain)

    def note(self, reads_values: bool) -> None:
        if reads_values and not self.holds_tokens:
            raise RuntimeError(
                f"Under a design, the last sum inside {self.name} has no values. Use the block's result."
            )


def _shaped(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape == like.shape else tensor.reshape(like.shape)


class Borrowed(nn.Module):
    """A wrapper's norm that is really one of the block's own, and so keeps its key.

    It is looked up at each call, since other tools may replace it. Several are all applied, and their results stacked.
    """

    block: nn.Module

    def __init__(self, block: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.names = names
        vars(self)["block"] = block  # Not a submodule, because this module lies inside it.

    def forward(self, x: Tensor) -> Tensor:
        results = [self.block.get_submodule(name)(x) for name in self.names]
        return results[0] if len(results) == 1 else torch.stack(results)

    def extra_repr(self) -> str:
        return ", ".join(self.names)

    def __deepcopy__(self, copies: dict[int, Any]) -> "Borrowed":
        """A copy of less than the whole block, as PEFT makes, goes on borrowing from the same block."""
        return Borrowed(copies.get(id(self.block), self.block), self.names)


class Rewired(nn.Module):
    """Mixed into a block's class. Hooks would not do, because transformers checkpoints `forward` inside them."""

    rewiring: Rewiring
    input_name: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward
        if args:
            return self.rewiring(args[0], lambda stream: forward(stream, *args[1:], **kwargs))
        return self.rewiring(kwargs[self.input_name], lambda stream: forward(**kwargs | {self.input_name: stream}))


def input_name(block: nn.Module) -> str:
    return next(iter(inspect.signature(block.forward).parameters), "")


# The hooks on the model's own norms. A hook cannot skip a call, so the first makes it a call on one token of zeros.
def stand_aside(norm: nn.Module, args: Any) -> Any:
    if not (args and isinstance(args[0], Stream)):  # The wrapper is calling.
        return None
    plain = args[0].plain
    token: Any = plain.new_zeros([1] * (plain.dim() - 1) + [plain.shape[-1]])
    token.stands_for = args[0]
    return (token, *args[1:])


def give_tokens(name: str, norm: nn.Module, args: Any, output: Tensor) -> Tensor | None:
    """For a norm ahead of a sublayer."""
    if (stream := getattr(args[0], "stands_for", None)) is None:
        return None
    place = stream.place
    if not isinstance(place, Reading) or name not in place.step.norms_in:
        raise RuntimeError(OTHER_PATH.format(name=f"that holds {name}", what="it called that norm in another step"))
    return _shaped(place.tokens[place.step.norms_in.index(name)], stream.plain).to(output.dtype)


def give_stream(norm: nn.Module, args: Any, output: Tensor) -> Tensor | None:
    """For a norm after an addition."""
    return getattr(args[0], "stands_for", None)


def keep_input(norm: nn.Module, args: Any, output: Any) -> None:
    """For a norm on a branch. The addition then takes the branch as it was before."""
    output.before_its_norm = args[0]


def give_input(norm: nn.Module, args: Any, output: Tensor) -> Tensor:
    """For a final norm that the ordering has no place for."""
    return args[0].to(output.dtype)


# The hooks under a design. A state can be told from tokens only by this mark, since its shape could be that of tokens.
def mark_state(block: Any, args: Any, result: Any) -> None:
    first_of(result).state_of = block.rewiring.last_wrapper.design


def refuse_a_state(norm: nn.Module, args: Any) -> None:
    """For the final norm."""
    if hasattr(args[0], "state_of"):
        raise RuntimeError("The last block, which ends the design, did not run. Remove blocks before you rewire.")
