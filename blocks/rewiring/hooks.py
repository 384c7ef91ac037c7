"""The classes of a rewired block and of its norms, which let its wrappers call those where the ordering puts them."""

import copy
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..calls import first_of, with_first
from ..interop import check_parallelized, is_distributed
from ..private import hooks_after, hooks_before, is_in_subgraph, is_replica, modules_in, set_hooks_after, weights_of
from ..subclasses import subclass
from .norm_functions import Norm, looked_up
from .places import OTHER_PATH
from .running import Rewiring
from .state import State, carrying, state_of
from .stream import Stream


class Rewired(nn.Module):
    """Mixed into a block's class. Hooks would not do, because transformers checkpoints `forward` inside them."""

    rewiring: Rewiring
    input_name: str

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = super().forward
        if is_replica(self):
            refer_to_replicas(self)
        take_branches(self)
        if is_dynamo_compiling() and is_in_subgraph() and not getattr(self, "gradient_checkpointing", False):
            self.rewiring.check_unread()
        given = args[0] if args else kwargs[self.input_name]
        if is_distributed() and self.rewiring.split is None:
            # Without gradients, only a plan that splits the stream matters, and such a plan covers the norms.
            norms = (own for own in self.modules() if isinstance(own, StandsAside))
            check_parallelized(given, self.children() if torch.is_grad_enabled() else norms)
        if args:
            return self.rewiring(given, lambda stream: forward(stream, *args[1:], **kwargs))
        return self.rewiring(given, lambda stream: forward(**kwargs | {self.input_name: stream}))

    @property
    def _gradient_checkpointing_func(self) -> Callable[..., Any]:
        """transformers' checkpoint sees plain states, since offloading it to the CPU would copy only a summary."""
        if (checkpoint := vars(self).get("_gradient_checkpointing_func")) is None:
            raise AttributeError("_gradient_checkpointing_func")

        def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            maker = None
            if args and isinstance(args[0], State):
                maker = None if self.rewiring.continues_a_state is False else args[0].maker
                args = self.rewiring.state_from(args[0]), *args[1:]
            return self.rewiring.marked(checkpoint(partial(_on_plain_states, forward, maker), *args, **kwargs))

        return run

    @_gradient_checkpointing_func.setter
    def _gradient_checkpointing_func(self, checkpoint: Callable[..., Any]) -> None:
        vars(self)["_gradient_checkpointing_func"] = checkpoint

    def _load_from_state_dict(self, state: Any, prefix: str, *others: Any) -> None:
        from ..legacy.rewired import before_loading

        before_loading(self, state, prefix, missing=others[2], errors=others[4])
        super()._load_from_state_dict(state, prefix, *others)

    def __setstate__(self, state: dict[str, Any]) -> None:
        from ..legacy.rewired import upgrade_block

        super().__setstate__(state)
        upgrade_block(self)


def _on_plain_states(forward: Callable[..., Any], maker: Rewiring | None, *args: Any, **kwargs: Any) -> Any:
    result = forward(*args, **kwargs) if maker is None else forward(carrying(args[0], maker), *args[1:], **kwargs)
    return with_first(result, state_of(state)) if isinstance(state := first_of(result), State) else result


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


def refer_to_replicas(replica: nn.Module) -> None:
    """`nn.DataParallel` makes a shallow copy of each module, so what lies inside still refers to the originals."""
    replicas = {id(hooks_before(own)): own for own in replica.modules()}  # Each shares that dict with its original.

    def repointed(value: Any) -> Any:
        if isinstance(value, OfBlock):
            value = copy.copy(value)
            value.block = replicas.get(id(hooks_before(value.block)), value.block)
        return value

    for module in replicas.values():
        set_hooks_after(module, {key: repointed(hook) for key, hook in hooks_after(module).items()})
        if isinstance(module, Borrowed):
            vars(module)["block"] = replicas.get(id(hooks_before(module.block)), module.block)
        elif isinstance(module, StandsAside):
            module._at_branch = repointed(module._at_branch)


class Borrowed(OfBlock, nn.Module):
    """A wrapper's norm that is really one of the block's own, and so keeps its key.

    It is looked up at each call, since other tools may replace it. A parallel block has one for each branch.
    """

    was_on_a_branch = True

    def __init__(self, block: nn.Module, names: tuple[Norm, ...], was_on_a_branch: bool) -> None:
        super().__init__()
        self.names, self.was_on_a_branch = names, was_on_a_branch
        vars(self)["block"] = block  # Not a submodule, because this module lies inside it.

    def forward(self, x: Tensor, number: int = 0) -> Tensor:
        if self.was_on_a_branch:
            x = x.view_as(x)
            x.is_from_a_wrapper = True  # type: ignore[attr-defined]
        return looked_up(self.block, self.names[number])(x)

    def extra_repr(self) -> str:
        return ", ".join(map(str, self.names))


class AtBranch(OfBlock):
    """Applies a wrapper's `norm_branch` ahead of the model's own dropout and scales."""

    def __init__(self, block: nn.Module, number: int) -> None:
        self.block, self.number = block, number

    def __call__(self, module: nn.Module, args: Any, output: Any) -> Any:
        """As the hook on the module whose output is the branch, unless a LoRA layer or the like stands around that."""
        if self.block.get_submodule(self.block.rewiring.steps[self.number].source) is not module:
            return None
        return with_first(output, self.normalized(first_of(output)))

    def normalized(self, branch: Tensor) -> Tensor:
        norm = self.block.rewiring.wrappers[self.number].norm_branch
        return branch if norm is None else norm(branch)


class StandsAside(nn.Module):
    """Mixed into the class of a block's own norms. Only a wrapper's call reaches such a norm and its hooks."""

    _name_in_block: str
    _at_branch: AtBranch | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if args and isinstance(stream := args[0], Stream):
            name = self._name_in_block
            if (tokens := stream.place.normalize(stream, name, next(iter(weights_of(self)), None))) is None:
                what = "it called that norm for another sublayer"
                raise RuntimeError(OTHER_PATH.format(name=f"that holds {name}", what=what))
            return tokens
        if args and self._at_branch is not None and not hasattr(args[0], "is_from_a_wrapper"):
            return self._at_branch.normalized(args[0])
        return super().__call__(*args, **kwargs)


def set_aside(block: nn.Module, name: Norm | None, undo: ExitStack | None, at_branch: AtBranch | None = None) -> None:
    if isinstance(name, str) and not isinstance(norm := block.get_submodule(name), StandsAside):
        added = {"_name_in_block": name, "_at_branch": at_branch}
        if undo is not None:
            undo.callback(setattr, norm, "__class__", type(norm))
            for key in added:
                undo.callback(delattr, norm, key)
        vars(norm).update(added)
        original: Any = type(norm)
        norm.__class__ = subclass(original, StandsAside)


def take_branches(block: Any, undo: ExitStack | None = None) -> None:
    """Take over the modules at the ends of the branches. Other tools may replace such a module at any time."""
    for number, (step, wrapper) in enumerate(zip(block.rewiring.steps, block.rewiring.wrappers, strict=True)):
        if isinstance(step.norm_branch, str) and not isinstance(block.get_submodule(step.norm_branch), StandsAside):
            set_aside(block, step.norm_branch, undo, AtBranch(block, number))
        elif step.source is not None and wrapper.norm_branch is not None:
            module = block.get_submodule(step.source)
            if not any(isinstance(hook, AtBranch) and hook.block is block for hook in hooks_after(module).values()):
                handle = module.register_forward_hook(AtBranch(block, number), prepend=True)
                if undo is not None:
                    undo.enter_context(handle)


def check_end(path: str, first_block: str, owner: nn.Module, args: Any) -> None:
    """For the module that runs a stack whose last block holds an end. `path` leads from there to the blocks."""
    if is_replica(owner):
        refer_to_replicas(owner)
    rewirings: list[Any] = [getattr(block, "rewiring", None) for block in owner.get_submodule(path).children()]
    rewirings = [own for own in rewirings if own is not None and own.origin.first_block == first_block]
    ends = [own.end is not None or own.ends_the_stack for own in rewirings]
    if ends and ends != [False] * (len(ends) - 1) + [True]:
        raise RuntimeError(
            f"The last block of the stack from {first_block} holds the end of its ordering, so it must stay the last. "
            "Remove blocks before you rewire, or remove others."
        )
