"""The class of a rewired block, and the hooks that let its wrappers call its norms where the ordering puts them."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ...calls import first_of, with_first
from ...private import hooks_after, hooks_before, modules_in
from . import weights
from .norm_functions import Norm, looked_up, one_token_like
from .places import OTHER_PATH, Reading
from .running import Rewiring
from .state import State, carrying
from .stream import Stream


class Rewired(nn.Module):
    """Mixed into a block's class. Hooks would not do, because transformers checkpoints `forward` inside them."""

    rewiring: Rewiring
    input_name: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward
        hook_branches(self)
        for name in self.rewiring.norms_on_the_stream:
            _get_past_other_hooks(self.get_submodule(name))
        if args:
            return self.rewiring(args[0], lambda stream: forward(stream, *args[1:], **kwargs))
        return self.rewiring(kwargs[self.input_name], lambda stream: forward(**kwargs | {self.input_name: stream}))

    @property
    def _gradient_checkpointing_func(self) -> Callable[..., Any]:
        """transformers' checkpoint gets a plain state, since offloading it to the CPU would copy only a summary."""
        if (checkpoint := vars(self).get("_gradient_checkpointing_func")) is None:
            raise AttributeError("_gradient_checkpointing_func")

        def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if not (args and isinstance(args[0], State)):
                return checkpoint(forward, *args, **kwargs)
            maker, state = args[0].maker, self.rewiring.state_from(args[0])
            if self.rewiring.continues_a_state is False:
                return checkpoint(forward, state, *args[1:], **kwargs)
            return checkpoint(lambda x, *rest: forward(carrying(x, maker), *rest), state, *args[1:], **kwargs)

        return run

    @_gradient_checkpointing_func.setter
    def _gradient_checkpointing_func(self, checkpoint: Callable[..., Any]) -> None:
        vars(self)["_gradient_checkpointing_func"] = checkpoint

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *others: Any) -> None:
        from ...legacy.rewired import before_loading

        before_loading(self, state, prefix, knows_its_modules="version" in metadata)
        weights.unlock(self, state, prefix)
        if not isinstance(self.rewiring, Rewiring):  # PEFT stands around it, and loads with strict=False.
            weights.check_wiring(
                self.rewiring, state.pop(f"{prefix}rewiring.{weights.KEY}", None), others[-1], others[-1]
            )
        super()._load_from_state_dict(state, prefix, metadata, *others)


class RewiredSequential(Rewired):
    """An `nn.Sequential` would call `rewiring` as one of its modules."""

    def __iter__(self) -> Iterator[Any]:
        return (module for name, module in modules_in(self).items() if name != "rewiring")

    def __len__(self) -> int:
        return len(modules_in(self)) - 1


class OfBlock:
    """Something inside a block that refers to that block."""

    block: Any

    def __deepcopy__(self, copies: dict[int, Any]) -> Self:
        """A copy of less than the whole block, as PEFT makes, goes on referring to the same block."""
        twin = copy.copy(self)
        for name, value in vars(self).items():
            vars(twin)[name] = copies.get(id(value), value) if name == "block" else copy.deepcopy(value, copies)
        return twin


class Borrowed(OfBlock, nn.Module):
    """A wrapper's norm that is really one of the block's own, and so keeps its key.

    It is looked up at each call, since other tools may replace it. Several are all applied, and their results stacked.
    """

    was_on_a_branch = True

    def __init__(self, block: nn.Module, names: tuple[Norm, ...], was_on_a_branch: bool) -> None:
        super().__init__()
        self.names, self.was_on_a_branch = names, was_on_a_branch
        vars(self)["block"] = block  # Not a submodule, because this module lies inside it.

    def forward(self, x: Tensor) -> Tensor:
        if self.was_on_a_branch:
            x = x.view_as(x)
            x.is_from_a_wrapper = True  # type: ignore[attr-defined]
        results = [looked_up(self.block, name)(x) for name in self.names]
        return results[0] if len(results) == 1 else torch.stack(results)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.names))


class AtBranch(OfBlock):
    """The hook that applies a wrapper's `norm_branch` ahead of the model's own dropout and scales."""

    def __init__(self, block: nn.Module, number: int) -> None:
        self.block, self.number = block, number

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        name, norm = _branch_of(self.block, self.number)
        if name is None or self.block.get_submodule(name) is not module:  # As when a LoRA layer stands around it.
            return None
        if self.block.rewiring.steps[self.number].norm_branch is None:
            return with_first(output, norm(first_of(output)))
        if hasattr(args[0], "is_from_a_wrapper"):
            return None
        return args[0] if norm is None else norm(args[0])


def _branch_of(block: Any, number: int) -> tuple[str | None, Any]:
    """The module whose output needs `AtBranch`, if any does, and the norm that the branch should get."""
    rewiring = block.rewiring
    step, norm = rewiring.steps[number], rewiring.wrapper_of(rewiring.names[number]).norm_branch
    if step.norm_branch is None:
        return None if norm is None else step.source, norm
    return None if isinstance(norm, Borrowed) and norm.names == (step.norm_branch,) else step.norm_branch, norm


def hook_branches(block: Any) -> list[Any]:
    """Hook the modules that lack it, and return the handles. Other tools may replace a module at any time."""
    handles = []
    for number in range(len(block.rewiring.steps)):
        if (name := _branch_of(block, number)[0]) is not None:
            module = block.get_submodule(name)
            if not any(isinstance(hook, AtBranch) and hook.block is block for hook in hooks_after(module).values()):
                handles.append(module.register_forward_hook(AtBranch(block, number), prepend=True))
    return handles


# The hooks on the model's own norms. A hook cannot skip a call, so the first makes it a call on one token of zeros.
def stand_aside(norm: nn.Module, args: Any) -> Any:
    if not (args and isinstance(args[0], Stream)):  # The wrapper is calling.
        return None
    token: Any = one_token_like(args[0].plain)
    token.stands_for = args[0]
    return (token, *args[1:])


def give_tokens(name: str, norm: nn.Module, args: Any, output: Tensor) -> Tensor | None:
    """For a norm ahead of a sublayer."""
    if (stream := getattr(args[0], "stands_for", None)) is None:
        return None
    place = stream.place
    if not isinstance(place, Reading) or name not in place.step.norms_in:
        raise RuntimeError(OTHER_PATH.format(name=f"that holds {name}", what="it called that norm in another step"))
    return place.normalized(place.step.norms_in.index(name), stream, output.dtype)


def give_stream(norm: nn.Module, args: Any, output: Tensor) -> Tensor | None:
    """For a norm after an addition."""
    return getattr(args[0], "stands_for", None)


def _get_past_other_hooks(norm: Any) -> None:
    """A hook that someone adds later must change the wrapper's call of the norm, and not the block's as well."""
    after, before = hooks_after(norm), hooks_before(norm)
    if len(after) > 1:
        ours = [key for key, hook in after.items() if getattr(hook, "func", hook) in (give_tokens, give_stream)]
        for key in ours if ours != list(after)[-len(ours) :] else ():
            after.move_to_end(key)
    for key, hook in list(before.items())[1:]:
        if hook is not stand_aside and getattr(hook, "func", None) is not _keeping_the_stream:
            before[key] = partial(_keeping_the_stream, hook)


def _keeping_the_stream(hook: Callable[..., Any], norm: nn.Module, args: Any, *kwargs: Any) -> Any:
    result = hook(norm, args, *kwargs)
    if result is not None and args and hasattr(args[0], "stands_for"):
        first_of(result[0] if kwargs else result).stands_for = args[0].stands_for
    return result


def give_input(norm: nn.Module, args: Any, output: Tensor) -> Tensor:
    """For a final norm that the ordering has no place for."""
    return args[0].to(output.dtype)


def check_end(path: str, first_block: str, owner: nn.Module, args: Any) -> None:
    """For the module that runs a stack whose last block holds an end. `path` leads from there to the blocks."""
    rewirings: list[Any] = [getattr(block, "rewiring", None) for block in owner.get_submodule(path).children()]
    rewirings = [own for own in rewirings if own is not None and own.origin.first_block == first_block]
    ends = [own.end is not None or own.ends_the_stack for own in rewirings]
    if ends and ends != [False] * (len(ends) - 1) + [True]:
        raise RuntimeError(
            f"The last block of the stack from {first_block} holds the end of its ordering, so it must stay the last. "
            "Remove blocks before you rewire, or remove others."
        )
