"""The residual step around a sublayer, and the norm that ends a stack of them."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from .checks import DTYPES, check_choice, check_tensors, not_a_tensor
from .design import Design, OrderingLike, Site
from .norms import NormLike, PostNormResidual, PostRMSResidual, ZeroCenteredNorm
from .orderings import ORDERINGS, Ordering
from .streams import DESIGNS

NAMED = ORDERINGS | DESIGNS


def resolve(ordering: OrderingLike, at: Site) -> Ordering | Design:
    """The terms, or the new design, that a name or a user's own object stands for at this place."""
    if isinstance(ordering, nn.Module):
        raise TypeError(
            f"ordering must build a new design for each place, got an instance of {type(ordering).__name__}."
        )
    if any(ordering is type(design) for design in DESIGNS.values()):
        raise TypeError(
            "ordering takes an instance of these options, such as HyperConnections() or GatedStreams(streams=2)."
        )
    if isinstance(ordering, str):
        check_choice("ordering", ordering, NAMED)
        ordering = NAMED[ordering]
    step = ordering(at) if callable(ordering) else ordering
    if not isinstance(step, (Ordering, Design)):
        raise TypeError(
            f"ordering must be a name, an Ordering, or a function that returns one or a Design, got {step!r}."
        )
    return step


class SublayerWrapper(nn.Module):
    """A residual connection and its norms around any sublayer F, for tokens [..., dim].

        branch = drop_path(dropout(norm_branch(F(input_scale * norm_in(x)))))
        y = norm_out(residual_scale * x + branch_scale * gate * layer_scale * branch)

    `ordering` says which terms exist: a name, an `Ordering`, or a function from `Position` to one.
    It may also build a `Design`, which then reads x from a state and writes the branch back to it.
    `norm` is a name, a `DyT`, or a callable that builds a module from `(dim, eps=eps)`.
    `layer` (from 0) and `depth` count blocks, and `sublayer` and `sublayers` the steps in one.
    `residual_scale` and `init_scale` replace the ordering's own. `drop_path` drops a whole sample's branch.
    With `stream_dtype`, x and y have that dtype, and F's input has the dtype of the wrapper's parameters.
    """

    def __init__(
        self,
        dim: int,
        ordering: OrderingLike = "post",
        norm: NormLike = "layer",
        *,
        eps: float = 1e-5,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        layer: int | None = None,
        depth: int | None = None,
        sublayer: int | None = None,
        sublayers: int = 2,
        residual_scale: float | None = None,
        init_scale: float | None = None,
        bias: bool = True,
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
        stream_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        given = {"residual_scale": residual_scale, "init_scale": init_scale}
        scales: dict[str, Any] = {name: scale for name, scale in given.items() if scale is not None}
        place = {"layer": layer, "depth": depth, "sublayer": sublayer, "sublayers": sublayers}
        at = Site(dim, norm, eps, bias, backend, device, dtype, **place)
        step = resolve(ordering, at)
        self.design = step.to(device=device, dtype=dtype) if isinstance(step, Design) else None
        self.ordering = terms = replace(step.terms if isinstance(step, Design) else step, **scales)
        if self.design is not None and (terms.norm_out or terms.parallel or terms.residual_scale != 1):
            raise ValueError("A design writes to its own state, so it takes no residual_scale, norm_out or parallel.")
        if terms.parallel and sublayers != 1:
            raise ValueError(
                "A parallel block is one residual step. Wrap the sum of its sublayers once, and pass sublayers=1."
            )
        if not 0 <= drop_path <= 1:
            raise ValueError(f"drop_path must be a probability, got {drop_path!r}.")
        if stream_dtype is not None and stream_dtype not in DTYPES:
            raise TypeError(f"stream_dtype must be a floating-point dtype such as torch.float32, got {stream_dtype!r}.")
        self.dim, self.stream_dtype = dim, stream_dtype
        self.norm_in = at.norm() if terms.norm_in else None
        self.norm_branch = at.norm() if terms.norm_branch else None
        self.norm_out = at.norm(adds=True) if terms.norm_out else None
        self.dropout = nn.Dropout(dropout) if dropout else None
        self.drop_path = nn.Dropout(drop_path) if drop_path else None
        self.gate = None if terms.gate is None else nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.layer_scale = None
        if terms.layer_scale is not None:
            self.layer_scale = nn.Parameter(torch.empty(dim, device=device, dtype=dtype))
        self.reset_parameters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # For pickles from before these existed.
        for name in "design", "dim", "drop_path", "layer_scale", "stream_dtype":
            if not hasattr(self, name):
                setattr(self, name, None)

    def reset_parameters(self) -> None:
        for parameter, start in (self.gate, self.ordering.gate), (self.layer_scale, self.ordering.layer_scale):
            if parameter is not None and start is not None:
                nn.init.constant_(parameter, start)

    @torch.no_grad()
    def scale_init_(self, *weights: Tensor) -> None:
        """Apply the ordering's initialisation rule, once, to a sublayer's value, output or feed-forward weights."""
        for weight in weights:
            weight.mul_(self.ordering.init_scale)

    def forward(self, x: Tensor, sublayer: Tensor | Callable[..., Any], *, gate: Tensor | None = None) -> Any:
        """`sublayer` is a callable of one tensor, or its precomputed output. `gate` replaces the wrapper's own.

        If the callable returns a tuple, the residual applies to its first item and the rest pass through.
        """
        terms, design, norm_in, norm_out = self.ordering, self.design, self.norm_in, self.norm_out
        x = x if self.stream_dtype is None else x.to(self.stream_dtype)
        if design is not None:
            x, kept = design.read(_checked_state(x, self.dim))
        inner = x
        if callable(sublayer):
            inner = x if norm_in is None else norm_in(x)
            inner = inner if terms.input_scale == 1 else inner * terms.input_scale
            inner = inner if self.stream_dtype is None else _in_dtype_of(next(self.parameters(), gate), inner)
        if callable(sublayer) and not isinstance(sublayer, Proxy):
            result = sublayer(inner)
        else:
            result = _result_of(
                sublayer, inner, input_is_x=design is None and norm_in is None and terms.input_scale == 1
            )
        fuses = isinstance(norm_out, (PostNormResidual, PostRMSResidual, ZeroCenteredNorm))
        branch = _branch_of(result, x, check_shape=not fuses)
        branch = self._weighted(branch, x, gate)
        if terms.residual_scale != 1:
            x = terms.residual_scale * x
        if design is not None:
            y = design.write(kept, branch)
        elif norm_out is None:
            y = x + branch
        elif fuses:
            y = norm_out(x, branch)
        else:
            y = norm_out(x + branch)
        return _in_place_of_branch(result, y)

    def _weighted(self, branch: Tensor, x: Tensor, gate: Tensor | None) -> Tensor:
        """What the sublayer's output adds to the stream."""
        if self.stream_dtype is not None:
            branch = branch.to(self.stream_dtype)
        if self.norm_branch is not None:
            branch = self.norm_branch(branch)
        if self.dropout is not None:
            branch = self.dropout(branch)
        if self.drop_path is not None:
            branch = branch * self.drop_path(_one_for_each_sample(branch))
        if self.layer_scale is not None:  # Under autocast, the branch's own dtype could lose a small product.
            branch = self.layer_scale.to(x.dtype) * branch
        if self.ordering.branch_scale != 1:
            branch = self.ordering.branch_scale * branch
        return _gated(branch, gate, self.gate)


# These depend on what a value turns out to be, so `symbolic_trace` records them as calls.
@torch.fx.wrap
def _result_of(sublayer: Any, inner: Tensor, input_is_x: bool) -> Any:
    if callable(sublayer):
        return sublayer(inner)
    if not input_is_x:
        raise ValueError(
            "This ordering normalizes, scales or mixes the sublayer's input, so it cannot use a precomputed output. "
            "Pass the sublayer itself: wrapper(x, sublayer)."
        )
    return sublayer


@torch.fx.wrap
def _checked_state(state: Tensor, dim: int) -> Tensor:
    if not isinstance(state, Tensor):
        raise TypeError(f"A design's input and state must be one torch.Tensor, got {type(state).__name__}.")
    if not torch.jit.is_tracing() and state.shape[-1:] != (dim,):
        raise ValueError(f"A design's input and state must be [..., {dim}], got {tuple(state.shape)}.")
    return state


@torch.fx.wrap
def _branch_of(result: Any, x: Tensor, check_shape: bool) -> Tensor:
    branch = result[0] if isinstance(result, tuple) else result
    if not isinstance(branch, Tensor):
        raise not_a_tensor("The sublayer's output", branch)
    if check_shape and not (torch.jit.is_tracing() or branch.is_nested):  # `x + branch` would broadcast.
        check_tensors(x, branch, None, None)
    return branch


@torch.fx.wrap
def _in_dtype_of(parameter: Tensor | None, inner: Tensor) -> Tensor:
    return inner if parameter is None else inner.to(parameter.dtype)


@torch.fx.wrap
def _one_for_each_sample(branch: Tensor) -> Tensor:
    samples = branch.size(0) if branch.dim() > 1 else 1
    return torch.ones(samples, *[1] * (branch.dim() - 1), dtype=branch.dtype, device=branch.device)


@torch.fx.wrap
def _gated(branch: Tensor, given: Tensor | None, own: Tensor | None) -> Tensor:
    gate = own if given is None else given
    return branch if gate is None else gate.to(branch.dtype) * branch


@torch.fx.wrap
def _in_place_of_branch(result: Any, y: Tensor) -> Any:
    return (y, *result[1:]) if isinstance(result, tuple) else y


def final_norm(
    dim: int,
    ordering: OrderingLike = "post",
    norm: NormLike = "layer",
    *,
    eps: float = 1e-5,
    depth: int | None = None,
    sublayers: int = 2,
    bias: bool = True,
    backend: str = "auto",
    device: Any = None,
    dtype: torch.dtype | None = None,
) -> nn.Module:
    """The module that ends a stack: a norm or an identity, after a design's own `end`. The last sublayer decides.

    Without `depth`, an `Ordering` is that of a single block, and a design raises.
    """
    blocks = 1 if depth is None else depth
    last = {"layer": blocks - 1, "depth": blocks, "sublayer": sublayers - 1, "sublayers": sublayers}
    at = Site(dim, norm, eps, bias, backend, device, dtype, **last)
    step = resolve(ordering, at)
    if isinstance(step, Ordering):
        return at.norm() if step.final_norm else nn.Identity()
    if depth is None:
        raise ValueError("final_norm must know where a design's stack ends. Pass depth=, the number of blocks.")
    end = step.end(at).to(device=device, dtype=dtype)
    return nn.Sequential(OrderedDict(design=end, norm=at.norm() if step.terms.final_norm else nn.Identity()))
