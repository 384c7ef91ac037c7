"""Carries a design's state from block to block, while the model's own code and hooks see one vector for each token.

In eager mode the tensor really holds the state, so that checkpointing and FSDP follow its gradient. Only what moves or
records a tensor acts on the state, and every other operation gets the design's `summary`. A compiler has to be told a
tensor's true sizes, so there the tensor holds the summary, and the state is an attribute.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...design import Design
from ...kernels.private import is_in_subgraph, without_subclasses
from .disguise import IN_PLACE, Disguised, disguised, held, replaced

_MOVES = "to type_as float half bfloat16 double cpu cuda contiguous clone detach requires_grad_"
_PROPERTIES = "requires_grad grad grad_fn is_leaf _version dtype device is_cuda is_cpu is_meta is_nested"
MOVES = {getattr(Tensor, name) for name in _MOVES.split()}
RECORDS = {getattr(Tensor, name).__get__ for name in _PROPERTIES.split()} | {
    *(getattr(Tensor, name).__set__ for name in ("requires_grad", "grad")),
    *(Tensor.retain_grad, Tensor.register_hook, Tensor.is_floating_point, torch.is_floating_point),
    *(torch.autograd.backward, torch.autograd.grad),
}
GET_DATA, SET_DATA = (getattr(Tensor.data, name) for name in ("__get__", "__set__"))
CHANGED = "Under a design, a block's output cannot be changed in place before the next block."


class State(Disguised):
    design: Design
    parts: tuple[Tensor, Tensor] | None
    """The state and its summary, if the tensor holds only the summary."""
    was_passed_on: bool
    shown: tuple[Tensor, int]
    """Once the summary has been used in eager mode, that tensor and its version then."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args and isinstance(args[0], State) else None
        if first is not None and _was_changed(first):  # From then on it is just those tokens.
            return function(*replaced(args, State, tokens_of), **replaced(kwargs, State, tokens_of))
        if first is not None and function in MOVES and first.parts is not None:
            return _beside(function(state_of(first), *args[1:], **kwargs), first.design)
        # An autograd function that returns its input does this.
        is_passed_on = function is Tensor.view_as and args[1] is first
        if first is not None and (function in MOVES or is_passed_on):
            with without_subclasses():
                moved = function(_itself(first), *args[1:], **kwargs)
            return first if moved is first else _marked(moved, first.design, first.parts, is_passed_on)
        if function is Tensor.register_hook and first is not None and first.parts is not None:
            return first.parts[0].register_hook(*args[1:], **kwargs)
        if function in RECORDS:
            with without_subclasses():
                return function(*replaced(args, State, _itself), **replaced(kwargs, State, _itself))
        if function == SET_DATA or (first is not None and function in IN_PLACE and torch.compiler.is_compiling()):
            raise RuntimeError(CHANGED)
        if function == GET_DATA:  # A change through `.data` would leave no trace.
            function = Tensor.detach
        return function(*replaced(args, State, tokens_of), **replaced(kwargs, State, tokens_of))


def carrying(state: Tensor, design: Design) -> Tensor:
    if not torch.compiler.is_compiling():
        return _marked(state, design, None)
    return state if is_in_subgraph() else _beside(state, design)  # Only plain tensors leave a compiled checkpoint.


def _beside(state: Tensor, design: Design) -> State:
    tokens = design.summary(state)
    return _marked(tokens, design, (state, tokens))


def _marked(tensor: Tensor, design: Design, parts: Any, was_passed_on: bool = False) -> State:
    carried = disguised(tensor, State)
    carried.design, carried.parts, carried.was_passed_on = design, parts, was_passed_on
    return carried


def state_of(carried: State) -> Tensor:
    if _was_changed(carried):
        raise RuntimeError(CHANGED)
    if carried.parts is None:
        return held(carried)
    if carried.was_passed_on:  # Adding nothing gives it a gradient, on which FSDP waits to free a compiled block.
        return carried.parts[0] + held(carried)[..., :0].sum()
    if carried.requires_grad and not carried.parts[0].requires_grad:
        raise RuntimeError(
            "Under a design, a compiled block cannot run in a reentrant checkpoint. Pass use_reentrant=False."
        )
    return carried.parts[0]


def tokens_of(carried: State) -> Tensor:
    if torch.compiler.is_compiling():
        return carried.design.summary(held(carried)) if carried.parts is None else carried.parts[1]
    if "shown" not in vars(carried):
        with torch.inference_mode(False):  # So the tensor counts its changes, and has a gradient for any later use.
            tokens = (carried.design.summary(held(carried)) if carried.parts is None else carried.parts[1]).clone()
        carried.shown = tokens, tokens._version
    return carried.shown[0]


def _was_changed(carried: State) -> bool:
    shown = None if torch.compiler.is_compiling() else vars(carried).get("shown")
    return shown is not None and shown[0]._version != shown[1]


def _itself(carried: State) -> Tensor:
    return carried if carried.stands_in_for is None else carried.stands_in_for


def return_tokens(model: nn.Module, args: Any, output: Any) -> Any:
    """A hook that makes plain tensors of the hidden states that a model has collected."""
    if isinstance(output, Mapping) and type(output) is not dict:  # As transformers returns them.
        for key, value in list(output.items()):
            if isinstance(value, (State, tuple, list)):
                output[key] = replaced(value, State, tokens_of)  # type: ignore[index]
    return replaced(output, State, tokens_of)
