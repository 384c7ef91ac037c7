"""Runs our modules on one rank's tokens, with parameters that are DTensors.

A step works on each token alone, so it computes on plain tensors, and keeps its kernels. Only the gradients of its
parameters are sums over the ranks, which `Partial` tells PyTorch.
"""

import math
from typing import Any

from torch import Tensor, distributed, nn
from torch.compiler import is_compiling
from torch.distributed.tensor import DeviceMesh, DTensor, Partial, Replicate, Shard, distribute_tensor

from .design import Design, has_a_state
from .interop import local_part
from .layout import ENDS_A_STACK, End
from .orderings import PLACES
from .parameters import residual_parameters
from .private import hooks_after, hooks_before, parameters_in, with_mapped_parameters
from .residual import SublayerWrapper
from .rewiring.disguise import replaced
from .rewiring.hooks import AtBranch, Borrowed, Rewired, StandsAside
from .rewiring.stream import Stream
from .stack import Stack
from .subclasses import change_class, subclass

Layout = tuple[int | None, int | None]
"""A DTensor's split axis, and the length of that if the ranks do not divide it. Numbers can leave a compiled graph."""


class Split:
    """How the stream lies on a mesh. Each tensor may be a DTensor, or this rank's part of one."""

    def __init__(self, mesh: DeviceMesh, stream: Any) -> None:
        if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
            raise ValueError(f'mesh must be a DeviceMesh of one dimension, such as mesh["tp"], got {mesh!r}.')
        if not (isinstance(stream, Replicate) or (isinstance(stream, Shard) and stream.dim >= 0)):
            raise ValueError(f"stream must be Replicate(), or a Shard of the tokens such as Shard(1), got {stream!r}.")
        self.mesh, self.placement, self.axis = mesh, stream, stream.dim if isinstance(stream, Shard) else None
        self.is_first = mesh.get_local_rank() == 0

    def parameter(self, tensor: Any) -> Any:
        """As a plain tensor, for use with this rank's tokens."""
        if not isinstance(tensor, DTensor):
            return tensor
        is_shared = self.axis is not None and tensor.placements[0].is_replicate()
        return tensor.to_local(grad_placements=[Partial()] if is_shared else None)

    def factor(self, tensor: Any, branch: Tensor) -> Any:
        """A gate or mask, as the kind of tensor that the branch is."""
        if not isinstance(branch, DTensor):
            return self.parameter(tensor)
        is_plain = isinstance(tensor, Tensor) and not isinstance(tensor, DTensor)
        return DTensor.from_local(tensor, self.mesh, [Replicate()]) if is_plain else tensor

    def agreed(self, mask: Tensor) -> Tensor:
        """The first rank's, since the ranks may have different seeds."""
        return DTensor.from_local(mask * self.is_first, self.mesh, [Partial()]).full_tensor()

    def arranged(self, tokens: Any) -> Any:
        """A DTensor may still await a sum, as the output of a `RowwiseParallel` does."""
        is_other = isinstance(tokens, DTensor) and tokens.placements != (self.placement,)
        return tokens.redistribute(placements=[self.placement]) if is_other else tokens

    def as_dtensor(self, tokens: Tensor) -> Tensor:
        return tokens if isinstance(tokens, DTensor) else self.joined(tokens, (self.axis, None))

    def parted(self, tensor: Tensor) -> tuple[Tensor, Layout | None]:
        """This rank's part of tokens or of a state, and their layout if they are a DTensor."""
        if not isinstance(tensor, DTensor):
            return _arrived(tensor), None
        spread: Any = tensor if self.axis is not None and tensor.placements[0].is_shard() else self.arranged(tensor)
        axis = None if self.axis is None else spread.placements[0].dim
        is_even = axis is None or spread.shape[axis] % self.mesh.size() == 0
        return _arrived(spread.to_local()), (axis, None if is_even else spread.shape[axis])

    def joined(self, local: Tensor, layout: Layout | None) -> Tensor:
        if layout is None:
            return local
        axis, length = layout
        if axis is None or length is None:
            return DTensor.from_local(local, self.mesh, [Replicate() if axis is None else Shard(axis)])
        shape: Any = (*local.shape[:axis], length, *local.shape[axis + 1 :])
        stride = tuple(math.prod(shape[own + 1 :]) for own in range(len(shape)))
        return DTensor.from_local(local.contiguous(), self.mesh, [Shard(axis)], shape=shape, stride=stride)

    def like(self, result: Tensor, layout: Layout | None, shift: int = 0) -> Tensor:
        """Tokens that were computed from a tensor of this layout, or a state with `shift` axes ahead of theirs."""
        axis = None if self.axis is None else self.axis + shift
        return result if layout is None else self.joined(result, (axis, layout[1]))

    def like_the_input(self, norm: nn.Module, args: Any, result: Tensor) -> Tensor:
        """The hook on a norm that a wrapper borrows. The model's plan chose its result's kind for another place."""
        return self.like(local_part(self.arranged(result)), self.parted(args[0])[1])


def _arrived(local: Any) -> Tensor:
    """The result of a collective has a class of its own, which no kernel takes. Its `wait` would lose the gradient."""
    return local.clone() if not is_compiling() and hasattr(local, "wait") else local


class OnShards(nn.Module):
    """Mixed into the class of a norm."""

    split: Split
    _made_from: Any

    def forward(self, *tensors: Any) -> Any:
        parts = [self.split.parted(self.split.arranged(own)) for own in tensors]
        return self.split.like(self._twin().forward(*(local for local, _ in parts)), parts[0][1])

    def reset_parameters(self) -> None:
        """The ranks may have different seeds."""
        getattr(super(), "reset_parameters", lambda: None)()
        for parameter in self.parameters():
            if not parameter.is_meta:
                distributed.broadcast(local_part(parameter.detach()), group=self.split.mesh.get_group(), group_src=0)

    def _twin(self) -> Any:
        """Made in each call, since FSDP gathers the parameters for it, and other threads may be using this module."""
        return with_mapped_parameters(self, self._made_from[0], self.split.parameter)


class EndOnShards(OnShards):
    """Mixed into the class of the module that turns a design's last state into tokens."""

    def forward(self, state: Tensor) -> Any:
        local, layout = self.split.parted(state)
        return self.split.like(self._twin().forward(local), layout)


class DesignOnShards(OnShards):
    """Mixed into the class of a design."""

    def forward(self: Any, tensor: Tensor, *kept: Any) -> Any:
        is_a_state = len(kept) == 0 and has_a_state(self) and not getattr(self, "is_first", False)
        local, layout = self.split.parted(tensor if is_a_state else self.split.arranged(tensor))
        if len(kept) == 0:
            x, for_write = self._twin().read(local)
            return self.split.like(x, layout), for_write
        state = self._twin().write(kept[0], local)
        shift = state.dim() - local.dim() if self.adds_axes_in_front else 0
        if layout is not None and state.shape[shift : shift + local.dim() - 1] != local.shape[:-1]:
            raise ValueError(
                f"For tokens of {tuple(local.shape)}, {type(self).__name__} has a state of {tuple(state.shape)}. "
                "Its own axes must follow those of the tokens, or precede them if you set adds_axes_in_front."
            )
        return self.split.like(state, layout, shift)


def put_on_mesh(model: nn.Module, split: Split) -> None:
    units = {unit: mixin for module in model.modules() for unit, mixin in _units_in(module) if unit is not None}
    for unit, mixin in units.items():
        if "forward" in vars(unit) or (mixin is DesignOnShards and type(unit).forward is not Design.forward):
            raise ValueError(f"blocks.parallelize cannot take a {type(unit).__name__} that has another forward.")
    _replicate(model, split.mesh)
    for unit, mixin in units.items():
        if isinstance(unit, Borrowed):
            continue
        unit.split = split
        change_class(unit, subclass(type(unit), mixin))  # type: ignore[arg-type]
    for module in list(model.modules()):
        if isinstance(module, SublayerWrapper):
            module.split = split
        if isinstance(module, Rewired):
            _follow_plan(module, split)


def _units_in(module: nn.Module) -> list[tuple[Any, type]]:
    if isinstance(module, SublayerWrapper):
        return [(module.design, DesignOnShards), *((getattr(module, place), OnShards) for place in PLACES)]
    if isinstance(module, End):
        return [(module.design, EndOnShards), (getattr(module, "norm", None), OnShards)]
    if isinstance(module, Stack) and not isinstance(module.final_norm, End):
        return [(module.final_norm, OnShards)]
    return [(module, OnShards)] if ENDS_A_STACK in vars(module) else []


def _replicate(model: nn.Module, mesh: DeviceMesh) -> None:
    copies = {
        own: nn.Parameter(distribute_tensor(own.detach(), mesh, [Replicate()]), own.requires_grad)
        for _, own in residual_parameters(model)
        if not isinstance(own, DTensor)
    }
    for parameters in map(parameters_in, model.modules()):
        parameters.update({name: copies[own] for name, own in parameters.items() if own in copies})


def _follow_plan(block: Rewired, split: Split) -> None:
    """The plan has put hooks on the block's modules, which change the kind and the layout of their tensors."""
    for step, wrapper in zip(block.rewiring.steps, block.rewiring.wrappers, strict=True):
        for place in PLACES:
            if isinstance(norm := getattr(wrapper, place), Borrowed) and not (place == "norm_in" and step.norms_in):
                norm.register_forward_hook(split.like_the_input)
    is_read_directly = not all(step.norms_in for step in block.rewiring.steps)
    for module in list(block.modules())[1:]:
        for key in [key for key, hook in hooks_after(module).items() if isinstance(hook, AtBranch)]:
            hooks_after(module).move_to_end(key)  # Until the plan's hook has run, the branch may be a partial sum.
        if is_read_directly and hooks_before(module) and not isinstance(module, StandsAside):
            module.register_forward_pre_hook(_hand_over, prepend=True, with_kwargs=True)


def _hand_over(module: nn.Module, args: Any, kwargs: Any) -> Any:
    """Where the model calls no norm, a sublayer is given the stream itself, which a plan's hook could not take."""
    return replaced((args, kwargs), Stream, lambda stream: stream if stream.place.step.norms_in else stream.plain)
