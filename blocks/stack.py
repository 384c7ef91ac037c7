"""A stack of any sublayers, under any ordering."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .calls import Call, Sum
from .design import NormLike, OrderingLike, Site
from .initialising import Initialising, claim
from .interop import check_not_cast
from .layout import End, lay_out, wrap_block
from .orderings import is_a_list
from .residual import SublayerWrapper
from .scaling import ScaledWeights, row_factors, scale_once

NO_FIRST_STEP = (
    "Under a design, the stack's first block turns the tokens into a state, so it must run once, and first. "
    "Keep that block in its place, or build a stack of the depth that you need."
)


class Residuals(Initialising):
    """The wrappers of one block, each as `<name>_residual`, and the gates that they share.

    A parallel block has only its first wrapper, around the sum of the sublayers.
    """

    def __init__(self, names: Iterable[str], wrappers: list[SublayerWrapper]) -> None:
        super().__init__()
        self.names = tuple(names)
        self._share_gates(wrappers)
        for place, name in enumerate(self.names):
            setattr(self, f"{name}_residual", wrappers[place] if place < len(wrappers) else None)
        claim([self])

    def _share_gates(self, wrappers: list[SublayerWrapper]) -> None:
        """Sublayers that ask for the same starting value share one gate. The block holds it, so that it has one key."""
        self.gate: nn.Parameter | None = None
        alike: dict[float, dict[str, SublayerWrapper]] = {}
        for name, wrapper in zip(self.names, wrappers, strict=False):
            if wrapper.ordering.gate is not None:
                alike.setdefault(float(wrapper.ordering.gate), {})[name] = wrapper
        groups = [group for group in alike.values() if len(group) > 1 or len(wrappers) == 1]
        self.gate_names: dict[str, str] = {}
        for number, group in enumerate(groups, 1):
            gate_name = "gate" if number == 1 else f"gate_{number}"
            setattr(self, gate_name, next(iter(group.values())).gate)
            for name, wrapper in group.items():
                wrapper.gate, self.gate_names[name] = None, gate_name

    def reset_parameters(self) -> None:
        for name in self.names:
            gate, start = self.gate_of(name), self.wrapper_of(name).ordering.gate
            if isinstance(gate, Tensor) and start is not None:
                nn.init.constant_(gate, start)

    def wrapper_of(self, name: str) -> Any:
        own = getattr(self, f"{name}_residual")
        return getattr(self, f"{self.names[0]}_residual") if own is None else own

    def gate_of(self, name: str) -> Any:
        """The gate to pass to that sublayer's wrapper."""
        return getattr(self, self.gate_names[name]) if name in self.gate_names else None


class Block(Residuals):
    """Named sublayers, each inside its wrapper. It maps a state to the next.

    `keywords` are the names that `forward` accepts. They are those of the whole stack, so that every block can be
    called alike.
    """

    def __init__(
        self, sublayers: Mapping[str, nn.Module], wrappers: list[SublayerWrapper], keywords: Collection[str] = ()
    ) -> None:
        super().__init__(sublayers, wrappers)
        self.keywords = tuple(keywords)
        for name, sublayer in sublayers.items():
            if hasattr(self, name) or name in ("self", "x"):
                raise ValueError(f"A sublayer cannot be called {name!r}, because its block uses that name.")
            self.add_module(name, sublayer)

    def _parts(self) -> list[nn.Module]:
        return [self]  # The sublayers are the user's, and each wrapper sees to itself.

    def forward(self, x: Tensor, **arguments: Mapping[str, Any]) -> Tensor:
        """Each keyword names a sublayer, and holds a dict of keyword arguments for it."""
        for name, own in arguments.items():
            if name not in self.keywords:
                raise TypeError(f"No sublayer is called {name!r}. The names are {', '.join(self.keywords)}.")
            if not isinstance(own, Mapping):
                raise TypeError(f"{name}= takes a dict of that sublayer's keyword arguments, got {type(own).__name__}.")
        return self._run(x, [Call(getattr(self, name), **arguments.get(name, {})) for name in self.names])

    def _run(self, state: Tensor, calls: list[Call]) -> Tensor:
        is_parallel = getattr(self, f"{self.names[-1]}_residual") is None
        steps = [Sum(calls)] if is_parallel else calls
        for name, step in zip(self.names, steps, strict=False):
            state = getattr(self, f"{name}_residual")(state, step, gate=self.gate_of(name))
        return state


class Stack(nn.Module):
    """A stack of your own sublayers, each inside a `SublayerWrapper`. It maps `[..., dim]` to the same shape.

    Its attributes are `blocks` and `final_norm`. A block holds the sublayer that you call `mlp` as `block.mlp`, and the
    wrapper around it as `block.mlp_residual`. The keywords from `dropout` on are those of `SublayerWrapper`.
    `drop_path` also takes a list with one rate for each block. With `stream_dtype`, the result has the input's dtype.

    Args:
        dim: The number of features of a token.
        layers: For each block, a dict of its sublayers by name, in the order in which they run. Blocks may differ.
            A sublayer takes the tokens first, and returns its output alone or first in a tuple, list or dict.
        ordering: A name such as `"post"`, `"pre"` or `"mhc"`, or anything else that `SublayerWrapper` takes.
        norm: A name such as `"layer"` or `"rms"`, or anything else that `SublayerWrapper` takes.
        scaled_weights: The weights that `deepnorm` makes smaller, in place. For each sublayer's name, list the names of
            its value, output or feed-forward weights. A name may hold `*`, or be paired with a slice of rows.

    Examples:
        >>> layers = [dict(mix=nn.Bilinear(8, 3, 8), mlp=nn.Linear(8, 8)) for _ in range(2)]
        >>> stack = blocks.Stack(8, layers, ordering="mhc")
        >>> stack(torch.randn(5, 8), mix=dict(input2=torch.randn(5, 3))).shape
        torch.Size([5, 8])
    """

    restores_dtype = False

    def __init__(
        self,
        dim: int,
        layers: Iterable[Mapping[str, nn.Module]],
        ordering: OrderingLike = "post",
        norm: NormLike = "layer",
        *,
        scaled_weights: ScaledWeights | None = None,
        dropout: float = 0.0,
        drop_path: float | Sequence[float] = 0.0,
        residual_scale: float | None = None,
        init_scale: float | None = None,
        stream_dtype: torch.dtype | None = None,
        eps: float = 1e-5,
        bias: bool = True,
        backend: str = "auto",
        memory_efficient: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        listed = _checked_layers(layers)
        place: dict[str, Any] = {"layer": 0, "sublayers": [len(sublayers) for sublayers in listed]}
        first = Site(dim, norm, eps, bias, backend, device, dtype, memory_efficient=memory_efficient, **place)
        keywords = dict.fromkeys(name for sublayers in listed for name in sublayers)

        def build_block(at: Site, **options: Any) -> Block:
            options |= {"dropout": dropout, "residual_scale": residual_scale, "init_scale": init_scale}
            return Block(listed[at.layer], wrap_block(at, **options), keywords)

        self._build(first, ordering, build_block, drop_path, stream_dtype)
        self.scaled_weights = {} if scaled_weights is None else scaled_weights
        self.scale_init_()

    def _build(
        self, first: Site, ordering: Any, block: Callable[..., Block], drop_path: Any, stream_dtype: Any
    ) -> None:
        rates = list(drop_path) if is_a_list(drop_path) else [drop_path] * first.depth
        if len(rates) != first.depth:
            raise ValueError(
                f"drop_path takes one rate, or one for each of the {first.depth} blocks, got {len(rates)}."
            )
        options = {"ordering": ordering, "stream_dtype": stream_dtype}
        blocks, end = lay_out(first, ordering, lambda at: block(at, drop_path=rates[at.layer], **options))
        self.blocks, self.final_norm, self.restores_dtype = nn.ModuleList(blocks), end, stream_dtype is not None

    def forward(self, x: Tensor, **arguments: Any) -> Tensor:
        """Run every block and the final norm.

        Args:
            x: The tokens, of shape `[..., dim]`.
            **arguments: For a sublayer's name, a dict of keyword arguments that every sublayer of that name gets.
        """
        state = self._start(x)
        for block in self.blocks:
            state = block(state, **arguments)
        return self._end(state, x)

    def _start(self, x: Tensor) -> Tensor:
        """The blocks may have been removed, reordered or sharded since the stack was built."""
        if self.restores_dtype:
            check_not_cast(self.blocks)
        first = next((module for module in self.blocks.modules() if isinstance(module, SublayerWrapper)), None)
        if first is not None and not getattr(first.design, "is_first", True):
            raise ValueError(NO_FIRST_STEP)
        return x

    def _end(self, state: Tensor, x: Tensor) -> Tensor:
        y = self.final_norm(state)
        if isinstance(self.final_norm, End):
            y = _shaped_like(y, x)
        return y.to(x.dtype) if self.restores_dtype else y

    def scale_init_(self) -> None:
        """Multiply the `scaled_weights` by the ordering's `init_scale`, in place.

        Building the stack does this. Call it again after you have drawn the weights, as on leaving the meta device.
        A weight that has not changed since is not scaled twice.
        """
        sublayers, wrappers = [], []
        for block in map(_innermost, self.blocks):
            for name in block.names:
                wrappers.append(_innermost(block.wrapper_of(name)))
                sublayers.append((name, getattr(block, name), wrappers[-1].ordering.init_scale))
        factors = row_factors(sublayers, self.scaled_weights)
        for weight, own in factors.items():
            scale_once(weight, own)
        awaits_scaling = any(weight.is_meta for weight in factors)
        for wrapper in wrappers:
            wrapper.awaits_scaling = awaits_scaling and wrapper.ordering.init_scale != 1


@torch.fx.wrap
def _shaped_like(y: Tensor, x: Tensor) -> Tensor:
    """A step that starts a state adds an axis, and the end removes one. So this shows a start too few or too many."""
    if y.dim() != x.dim():
        raise ValueError(NO_FIRST_STEP)
    return y


def _innermost(outer: nn.Module) -> Any:
    """The block or wrapper itself, if checkpointing or a compiler has put a module around it."""
    return next(module for module in outer.modules() if isinstance(module, (Block, SublayerWrapper)))


def _checked_layers(layers: Any) -> list[Any]:
    example = "such as [dict(attention=..., mlp=...), ...]"
    if isinstance(layers, (Mapping, nn.ModuleDict)) or not isinstance(layers, Iterable):
        raise TypeError(f"layers must be a list with a dict for each block, {example}, got {type(layers).__name__}.")
    listed = list(layers)
    if not listed:
        raise ValueError(f"layers must hold at least one block, {example}.")
    for layer, sublayers in enumerate(listed):
        if not isinstance(sublayers, (Mapping, nn.ModuleDict)):
            raise TypeError(f"layers[{layer}] must be a dict of sublayers, {example}, got {type(sublayers).__name__}.")
        if not sublayers:
            raise ValueError(f"layers[{layer}] must hold at least one sublayer.")
        for name, sublayer in sublayers.items():
            if not isinstance(name, str) or not name.isidentifier():
                raise ValueError(f"A sublayer's name is used as a keyword, so it must be an identifier, got {name!r}.")
            if not isinstance(sublayer, nn.Module):
                raise TypeError(f"layers[{layer}][{name!r}] must be a torch.nn.Module, got {type(sublayer).__name__}.")
    return listed
