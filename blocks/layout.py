"""Lays out a stack: a wrapper for each residual step, and the module that ends it."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from .design import Design, OrderingLike, Site, Sublayers, is_a_list
from .norms import NormLike
from .orderings import Ordering, deepnorm_for
from .residual import SublayerWrapper, resolve

BuildBlock = Callable[[int, list[SublayerWrapper]], nn.Module]
"""Builds a block from its number and its wrappers."""
WRAPPER_OPTIONS = inspect.signature(SublayerWrapper).parameters.keys() - {"layer", "depth", "sublayer", "sublayers"}


def lay_out(
    dim: int,
    sublayers: Sequence[int],
    ordering: OrderingLike,
    norm: NormLike,
    build_block: BuildBlock,
    *,
    drop_path: Any = 0.0,
    **options: Any,
) -> tuple[nn.ModuleList, nn.Module]:
    """Build a stack's blocks and its end, from the number of sublayers in each block. `options` go to the wrappers.

    Each block is built before the next one's wrappers, because seeded weights depend on that order.
    """
    if unknown := sorted(options.keys() - WRAPPER_OPTIONS):
        raise TypeError(f"A stack has no option {unknown[0]!r}.")
    depth, steps = len(sublayers), list(sublayers)
    rates = list(drop_path) if is_a_list(drop_path) else [drop_path] * depth
    if len(rates) != depth:
        raise ValueError(f"drop_path takes one rate, or one for each of the {depth} blocks, got {len(rates)}.")
    blocks = nn.ModuleList()
    designs: dict[tuple[int, int], Design | None] = {}
    for layer, rate in enumerate(rates):
        wrappers = wrap_block(dim, ordering, norm, layer=layer, depth=depth, sublayers=steps, drop_path=rate, **options)
        steps[layer] = len(wrappers)  # A parallel block is one step.
        designs |= {(layer, sublayer): wrapper.design for sublayer, wrapper in enumerate(wrappers)}
        blocks.append(build_block(layer, wrappers))
    _check_one_state(designs)
    steps[-1] = sublayers[-1]  # The ordering of the last sublayer decides the end, in a parallel block too.
    return blocks, final_norm(dim, ordering, norm, depth=depth, sublayers=steps, **norm_options(options))


def wrap_block(
    dim: int,
    ordering: OrderingLike,
    norm: NormLike,
    *,
    layer: int | None,
    depth: int | None,
    sublayers: Sublayers,
    **options: Any,
) -> list[SublayerWrapper]:
    """The wrappers of one block: one for each sublayer, or one for them all if the ordering is parallel."""
    place: dict[str, Any] = {"layer": layer, "depth": depth, "sublayers": sublayers}
    at = Site(dim, norm, sublayer=0, **place, **norm_options(options))
    if isinstance(ordering, str) and ordering == "deepnorm":  # A wrapper alone assumes two sublayers to a block.
        ordering = deepnorm_for(at.steps)
    first = resolve(ordering, at)
    if isinstance(first, Ordering) and first.parallel:
        return [SublayerWrapper(dim, first, norm, sublayers=1, **options)]
    return [
        SublayerWrapper(dim, ordering if sublayer else first, norm, sublayer=sublayer, **place, **options)
        for sublayer in range(at.sublayers)
    ]


def final_norm(
    dim: int,
    ordering: OrderingLike = "post",
    norm: NormLike = "layer",
    *,
    eps: float = 1e-5,
    depth: int | None = None,
    sublayers: Sublayers = 2,
    bias: bool = True,
    backend: str = "auto",
    memory_efficient: bool = False,
    device: Any = None,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """Build the module that ends a stack of wrappers. It maps the last state to tokens of shape `[..., dim]`.

    The module is a norm if the ordering ends with one, as `pre` does, and otherwise an identity. Under a design it
    first merges the streams. Give each argument the value that you gave the wrappers.

    Args:
        dim: The number of features of a token.
        ordering: The wrappers' ordering.
        norm: The wrappers' kind of norm.
        eps: The small number that the norm adds to the variance.
        depth: The number of blocks. A design needs it, and other orderings assume one block without it.
        sublayers: The number of sublayers in a block, or a list with the number for each block.
        bias: Whether the norm has a learned shift.
        backend: `"auto"`, `"fused"` or `"reference"`.
        memory_efficient: Passed on to the norm. See `LayerNorm`.
        device: The device of the parameters.
        dtype: The dtype of the parameters.

    Examples:
        >>> blocks.final_norm(64, "post")
        Identity()
        >>> type(blocks.final_norm(64, "pre", "rms")).__name__
        'RMSNorm'
    """
    if is_a_list(sublayers):
        depth = len(sublayers) if depth is None else depth
    blocks = 1 if depth is None else depth

    def site(layer: int, sublayer: int) -> Site:
        place: dict[str, Any] = {"layer": layer, "depth": blocks, "sublayer": sublayer, "sublayers": sublayers}
        return Site(dim, norm, eps, bias, backend, device, dtype, memory_efficient=memory_efficient, **place)

    at = site(blocks - 1, site(blocks - 1, 0).sublayers - 1)
    step = resolve(ordering, at)
    if isinstance(step, Ordering):
        return at.norm() if step.final_norm else nn.Identity()
    if depth is None:
        raise ValueError("final_norm must know where a design's stack ends. Pass depth=, the number of blocks.")
    if step.carries is not None:  # In a user's own loop, nothing else sees both ends of the stack.
        with torch.random.fork_rng(devices=[]):
            _check_one_state({(0, 0): resolve(ordering, site(0, 0)), (at.layer, at.sublayer): step})
    end = step.end(at).to(device=device, dtype=dtype)
    return nn.Sequential(OrderedDict(design=end, norm=at.norm() if step.terms.final_norm else nn.Identity()))


def norm_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a wrapper's options that its norms take."""
    names = "eps", "bias", "backend", "memory_efficient", "device", "dtype"
    return {name: options[name] for name in names if name in options}


def _check_one_state(steps: dict[tuple[int, int], Any]) -> None:
    """A shape cannot tell four tokens from four streams, so steps with different states must not meet."""
    places: dict[str, tuple[int, int]] = {}
    for place, step in steps.items():
        has_own_state = isinstance(step, Design) and type(step).read is not Design.read
        carries = step.carries if has_own_state else "plain tokens"
        if carries is not None:
            places.setdefault(carries, place)
    if len(places) > 1:
        found = [f"sublayer {sublayer} of block {layer} carries {kind}" for kind, (layer, sublayer) in places.items()]
        raise ValueError(
            f"Every step of a stack must carry the same kind of state, but {found[0]} and {found[1]}. "
            "Build one stack for each kind, and call them in turn."
        )
