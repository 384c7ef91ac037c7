"""Carries a design's state from block to block, while the model's own code and hooks see one vector for each token.

In eager mode the tensor really holds the state, so that checkpointing and FSDP follow its gradient. Only what moves or
records a tensor acts on the state, and every other operation gets the design's `summary`. A compiler has to be told a
tensor's true sizes, so there the tensor holds the summary, and the state is an attribute.

Arithmetic, such as `a * x + b * x0`, is done on each stream. Its result holds the summary too, since the model may only
be reading it.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ..design import has_streams
from ..private import is_asked_by_compiler, is_in_subgraph, version_of, without_subclasses
from ..streams import Streams
from .disguise import Disguised, disguised, held, itself, replaced, replaced_in_output
from .operations import IN_PLACE, RECORDS, SUMS, affine_operands, as_function_of

_MOVES = "to type_as float half bfloat16 double cpu cuda contiguous clone detach requires_grad_"
MOVES = {getattr(Tensor, name) for name in _MOVES.split()}
GET_DATA, SET_DATA = (getattr(Tensor.data, name) for name in ("__get__", "__set__"))
CHANGED = "Under a design, a block's output cannot be changed in place before the next block. Write x = x + y instead."


class State(Disguised):
    maker: Any
    """The `Rewiring` of the block that returned it."""
    is_derived: bool
    """Whether the model has done arithmetic on it since."""
    parts: tuple[Tensor, Tensor] | None
    """The state and its summary, if the tensor holds only the summary."""
    layouts: tuple[Any, Any]
    """Where those are DTensors, it holds their local parts. A compiled graph demands the gradient of any DTensor."""
    was_passed_on: bool
    memory: Tensor
    """What it holds, as a plain tensor without a history."""
    shown: tuple[Tensor, int]
    """Once the summary has been used in eager mode, that tensor and its version then."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_asked_by_compiler():  # It has to be told the tensor's true sizes.
            with without_subclasses():
                return function(*args, **kwargs)
        first = args[0] if args and isinstance(args[0], State) else None
        if first is not None and _was_changed(first):  # From then on it is just those tokens.
            return function(*replaced(args, State, tokens_of), **replaced(kwargs, State, tokens_of))
        if first is not None and function in MOVES and first.parts is not None:
            state = function(state_of(first), *args[1:], **kwargs)
            return _beside(state, first.maker.design.summary(state), first.maker, first.is_derived)
        # An autograd function that returns its input does this.
        is_passed_on = function is Tensor.view_as and args[1] is first
        if first is not None and (function in MOVES or is_passed_on):
            with without_subclasses():
                moved = function(itself(first), *args[1:], **kwargs)
            marks = first.maker, first.parts, first.layouts, first.is_derived, is_passed_on
            return first if moved is first else _marked(moved, *marks)
        if function is Tensor.register_hook and first is not None and first.parts is not None:
            return first.parts[0].register_hook(*args[1:], **kwargs)
        if function in RECORDS:
            with without_subclasses():
                return function(*replaced(args, State, itself), **replaced(kwargs, State, itself))
        if function == SET_DATA or (first is not None and function in IN_PLACE and torch.compiler.is_compiling()):
            raise RuntimeError(CHANGED)
        if function == GET_DATA:  # A change through `.data` would leave no trace.
            function = Tensor.detach
        place = _place_of_the_stream(function, args, kwargs)
        tokens, options = replaced(args, State, tokens_of), replaced(kwargs, State, tokens_of)
        result = function(*tokens, **options)
        if place is None or isinstance(result, Disguised) or result.shape != tokens[place].shape:
            return result
        if function in SUMS and _are_alike(*args):  # Neither is a skip, so each stream is added to its like.
            state = function(*map(state_of, args), **kwargs)
        else:
            change = as_function_of(place, function, tokens, options)
            state = args[place].maker.design.each_stream(state_of(args[place]), change)
        return _beside(state, result, args[place].maker, is_derived=True)


def _place_of_the_stream(function: Any, args: Any, kwargs: Any) -> int | None:
    """Which operand of arithmetic keeps its streams. That is the latest state, so a skip adds only its summary."""
    found, latest = None, (-1, -1)
    for place in affine_operands(function, args, kwargs):
        own = args[place]
        if (
            isinstance(own, State)
            and has_streams(own.maker.design)
            and not _was_changed(own)
            and own.maker.turn > latest
        ):
            found, latest = place, own.maker.turn
    return found


def _are_alike(*operands: Any) -> bool:
    """Whether they are all states that come from one block, and hold nothing but streams."""
    if not all(isinstance(own, State) and not _was_changed(own) for own in operands):
        return False
    return all(own.maker is operands[0].maker for own in operands) and isinstance(operands[0].maker.design, Streams)


def carrying(state: Tensor, maker: Any) -> Tensor:
    if not torch.compiler.is_compiling():
        local, layout = _parted(state, maker)
        return _marked(local, maker, None, (layout, None))
    if is_in_subgraph():  # Only plain tensors leave a compiled checkpoint.
        return state
    return _beside(state, maker.design.summary(state), maker)


def _beside(state: Tensor, tokens: Tensor, maker: Any, is_derived: bool = False) -> State:
    (state, state_layout), (tokens, layout) = _parted(state, maker), _parted(tokens, maker)
    return _marked(tokens, maker, (state, tokens), (state_layout, layout), is_derived)


def _marked(
    tensor: Tensor, maker: Any, parts: Any, layouts: Any, is_derived: bool = False, was_passed_on: bool = False
) -> State:
    carried = disguised(tensor, State)
    carried.maker, carried.parts, carried.layouts = maker, parts, layouts
    carried.is_derived, carried.was_passed_on = is_derived, was_passed_on
    if parts is None:
        carried.memory = tensor.detach()
    return carried


def _parted(tensor: Tensor, maker: Any) -> tuple[Tensor, Any]:
    return (tensor, None) if maker.split is None else maker.split.parted(tensor)


def _joined(local: Tensor, layout: Any, maker: Any) -> Tensor:
    return local if layout is None else maker.split.joined(local, layout)


def state_of(carried: State) -> Tensor:
    if _was_changed(carried):
        raise RuntimeError(CHANGED)
    if carried.parts is None:
        state = _Linked.apply(carried.memory, carried, None) if torch.compiler.is_dynamo_compiling() else held(carried)
    elif carried.was_passed_on:  # FSDP waits for the backward pass to reach it, and then frees the block.
        state = _Linked.apply(carried.parts[0], carried, carried.parts[1])
    elif carried.requires_grad and not carried.parts[0].requires_grad:
        raise RuntimeError(
            "Under a design, a block cannot run in a reentrant checkpoint if it is compiled, or follows arithmetic on "
            "the stream. Pass use_reentrant=False."
        )
    else:
        state = carried.parts[0]
    return _joined(state, carried.layouts[0], carried.maker)


class _Linked(torch.autograd.Function):
    """A plain state that depends on a `State` without an operation on it, which a compiled graph could not run."""

    @staticmethod
    def forward(ctx: Any, state: Tensor, carried: State, summary: Tensor | None) -> Tensor:
        """`summary` is what `carried` holds, if that is not the state."""
        ctx.summary = None if summary is None else (summary.shape, summary.dtype)
        return state.view_as(state)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.summary is None:
            return None, gradient, None
        shape, dtype = ctx.summary  # Zeros, because a compiled graph would detach an input that gets no gradient.
        return gradient, gradient.new_zeros(shape, dtype=dtype), None


def tokens_of(carried: State) -> Tensor:
    if torch.compiler.is_compiling():
        return _summary(carried)
    if "shown" not in vars(carried):
        with torch.inference_mode(False):  # So the tensor counts its changes, and has a gradient for any later use.
            tokens = _summary(carried).clone()
        carried.shown = tokens, version_of(tokens)
    return carried.shown[0]


def _summary(carried: State) -> Tensor:
    if carried.parts is None:
        return carried.maker.design.summary(state_of(carried))
    return _joined(carried.parts[1], carried.layouts[1], carried.maker)


def _was_changed(carried: State) -> bool:
    shown = None if torch.compiler.is_compiling() else vars(carried).get("shown")
    return shown is not None and version_of(shown[0]) != shown[1]


def return_tokens(model: nn.Module, args: Any, output: Any) -> Any:
    """A hook that makes plain tensors of the hidden states that a model has collected."""
    return replaced_in_output(output, State, tokens_of)
