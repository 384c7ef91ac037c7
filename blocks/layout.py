"""Lays out a stack: a wrapper for each residual connection, and the module that ends it."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .design import Design, NormLike, OrderingLike, Site, has_a_state
from .initialising import Initialising, claim, is_on_meta
from .orderings import ORDERINGS, Ordering, UnknownPlace, is_a_list
from .residual import SublayerWrapper, name_of, resolve
from .subclasses import change_class, subclass

ENDS_A_STACK = "_ends_a_stack"


class End(Initialising, nn.Sequential):
    """A design's last read of its state, and then the final norm."""


def as_an_end(norm: nn.Module) -> nn.Module:
    """Marks a final norm as ours, for `residual_parameters` and for leaving the meta device."""
    vars(norm)[ENDS_A_STACK] = True
    if is_on_meta(norm) and not isinstance(norm, Initialising):  # No module of ours lies around it.
        original: Any = type(norm)
        change_class(norm, subclass(original, Initialising))
    return norm


def lay_out(first: Site, ordering: OrderingLike, build_block: Callable[[Site], Any]) -> tuple[list[Any], nn.Module]:
    """Build a stack's blocks, one after another, and its end. `first` is the site of the first block."""
    counts = [first.moved_to(layer=layer).sublayers for layer in range(first.depth)]
    blocks, steps = [], list(counts)
    designs: dict[tuple[int, int], Design | None] = {}
    for layer in range(first.depth):
        blocks.append(block := build_block(first.moved_to(layer=layer, sublayers=steps)))
        wrappers = dict.fromkeys(map(block.wrapper_of, block.names))
        steps[layer] = len(wrappers)  # A parallel block is one step.
        designs |= {(layer, sublayer): wrapper.design for sublayer, wrapper in enumerate(wrappers)}
    _check_one_state(designs)
    steps[-1] = counts[-1]  # The ordering of the last sublayer decides the end, in a parallel block too.
    return blocks, _end(first.moved_to(layer=first.depth - 1, sublayers=steps), ordering)


def wrap_block(at: Site, ordering: OrderingLike, **options: Any) -> list[SublayerWrapper]:
    """The wrappers of the block at this site: one for each sublayer, or one for them all if it is parallel."""
    first = resolve(ordering, at.moved_to(sublayer=0))
    if isinstance(first, Ordering) and first.parallel:
        at = at.moved_to(sublayer=0, sublayers=1)
    wrappers = []
    for sublayer in range(at.sublayers):
        wrapper = SublayerWrapper(at.moved_to(sublayer=sublayer), ordering if sublayer else first, **options)
        wrapper.ordering_name, wrapper.awaits_scaling = name_of(ordering), False  # Its stack or block scales.
        wrappers.append(wrapper)
    return wrappers


def final_norm(
    dim: int,
    ordering: OrderingLike = "post",
    norm: NormLike = "layer",
    *,
    depth: int | None = None,
    sublayers: Any = 2,
    eps: float = 1e-5,
    bias: bool = True,
    backend: str = "auto",
    memory_efficient: bool = False,
    device: Any = None,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Build the module that ends a stack of wrappers. It maps the last state to tokens of shape `[..., dim]`.

    The module is a norm if the ordering ends with one, as `pre` does, and otherwise an identity. Under a design it
    first merges the streams. Give each argument the value that you gave the wrappers. The keywords from `sublayers` on
    are those of `Site`.

    Args:
        dim: The number of features of a token.
        ordering: The wrappers' ordering.
        norm: The wrappers' kind of norm.
        depth: The number of blocks. A design needs it, and so does a function of yours that reads its place.

    Examples:
        >>> blocks.final_norm(64, "post")
        Identity()
        >>> type(blocks.final_norm(64, "pre", "rms")).__name__
        'RMSNorm'
    """
    if depth is None and is_a_list(sublayers):
        depth = len(sublayers)
    if depth is None and isinstance(ordering, str) and ordering in ORDERINGS:  # These end alike at any depth.
        depth = 1
    place: dict[str, Any] = {"layer": None if depth is None else 0, "depth": depth, "sublayers": sublayers}
    at = Site(dim, norm, eps, bias, backend, device, dtype, memory_efficient=memory_efficient, **place)
    try:
        return _end(at if depth is None else at.moved_to(layer=depth - 1), ordering)
    except UnknownPlace:
        raise ValueError("This ordering must know where its stack ends. Pass depth=, the number of blocks.") from None


def _end(last_block: Site, ordering: OrderingLike) -> nn.Module:
    at = last_block.moved_to(sublayer=last_block.sublayers - 1)
    step = resolve(ordering, at)
    if isinstance(step, Ordering):
        return as_an_end(at.norm()) if step.final_norm else nn.Identity()
    place = at.layer, at.sublayer
    if step.carries is not None:  # In a user's own loop, nothing else sees both ends of the stack.
        with torch.random.fork_rng(devices=[]):
            first = resolve(ordering, at.moved_to(layer=0, sublayer=0))
        _check_one_state({(0, 0): first, place: step})
    end = End(OrderedDict(design=at.adopt(step.end(at)), norm=at.norm() if step.terms.final_norm else nn.Identity()))
    claim([end])
    return end


def _check_one_state(steps: dict[tuple[int, int], Any]) -> None:
    """A shape cannot tell four tokens from four streams, so steps with different states must not meet."""
    places: dict[str, tuple[int, int]] = {}
    for place, step in steps.items():
        carries = step.carries if has_a_state(step) else "plain tokens"
        if carries is not None:
            places.setdefault(carries, place)
    if len(places) > 1:
        found = [f"sublayer {sublayer} of block {layer} carries {kind}" for kind, (layer, sublayer) in places.items()]
        raise ValueError(
            f"Every wrapper of a stack must carry the same kind of state, but {found[0]} and {found[1]}. "
            "Build one stack for each kind, and call them in turn."
        )
