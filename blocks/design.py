"""The interface of a residual design: an ordering that keeps its own state, or learns how to add to it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from .checks import check_count
from .norms import NormLike, norm_builder
from .orderings import Ordering, Position

Sublayers = int | Sequence[int]
"""The number of sublayers in every block, or a list with the number for each."""


def is_a_list(value: Any) -> TypeGuard[Sequence[Any]]:
    """Whether an option has one value for each block. A tensor or an array serves as well."""
    return getattr(value, "ndim", 0) > 0 or (isinstance(value, Sequence) and not isinstance(value, str))


class Site(Position):
    """A `Position`, together with all that a `Design` needs to build itself there. Wrappers make it for you.

    `dim`, `eps`, `backend`, `device` and `dtype` are attributes, beside those of a `Position`. `site.norm()` builds a
    new norm of the chosen kind, for tokens of shape `[..., dim]`.

    Args:
        dim: The number of features of a token.
        norm: The kind of norm, as for `SublayerWrapper`.
        eps: The small number that the norms add to the variance.
        bias: Whether the norms have a learned shift.
        backend: `"auto"`, `"fused"` or `"reference"`.
        device: The device of new parameters.
        dtype: The dtype of new parameters.
        layer: The number of the block, from 0.
        depth: The number of blocks.
        sublayer: The place in the block, from 0.
        sublayers: The number of sublayers in a block, or a list with the number for each block.
        memory_efficient: Passed on to the norms.

    Examples:
        >>> site = blocks.Site(64, "rms", layer=1, depth=6, sublayer=0)
        >>> site.index, site.steps, site.parameter(site.dim).shape
        (2, 12, torch.Size([64]))
    """

    def __init__(
        self,
        dim: int,
        norm: NormLike,
        eps: float = 1e-5,
        bias: bool = True,
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        layer: int | None = None,
        depth: int | None = None,
        sublayer: int | None = None,
        sublayers: Any = 2,
        memory_efficient: bool = False,
    ) -> None:
        self._counts: tuple[int, ...] | None = None
        if is_a_list(sublayers):
            self._counts = _checked_counts(sublayers, depth)
            depth = len(sublayers)
            sublayers = sublayers[Position(layer, depth).layer]
        super().__init__(layer, depth, sublayer, sublayers)
        self.norm = norm_builder(dim, norm, eps, bias, backend, device, dtype, memory_efficient)
        self.dim, self.eps, self.backend, self.device, self.dtype = dim, float(eps), backend, device, dtype

    def parameter(self, *shape: int) -> nn.Parameter:
        """Return an empty parameter of that shape, in the model's dtype and on its device. You fill it."""
        return nn.Parameter(torch.empty(shape, device=self.device, dtype=self.dtype))

    @property
    def index(self) -> int:
        """The number of this residual step in the whole stack, from 0."""
        return self._steps_before(self.layer) + (self.sublayer if self.sublayers > 1 else 0)

    @property
    def steps(self) -> int:
        """The number of residual steps in the whole stack."""
        return self._steps_before(self.depth)

    def _steps_before(self, layer: int) -> int:
        return layer * self.sublayers if self._counts is None else int(sum(self._counts[:layer]))


def _checked_counts(counts: Sequence[int], depth: int | None) -> tuple[int, ...]:
    for count in set(counts):
        check_count("Each number in sublayers", count)
    if depth is not None and depth != len(counts):
        raise ValueError(f"sublayers must have one number for each of depth={depth} blocks, got {len(counts)}.")
    return tuple(counts)


class Design(nn.Module):
    """The base class for a residual step that has parameters or a state of its own. Pass your subclass as `ordering=`.

    Each wrapper builds one instance, and computes the following with the norms and scales that `terms` names:

        x, kept = read(state)
        state = write(kept, norm_branch(F(norm_in(x))))

    The first wrapper's state is the stack's input, of shape `[..., dim]`. A state must be one tensor with its features
    last, because reentrant checkpointing does not look into containers, and a compiler would count their items.

    Args:
        at: The `Site` at which the design is built.

    Examples:
        >>> class Average(blocks.Design):
        ...     def write(self, kept, branch):
        ...         return (kept + branch) / 2
        >>> blocks.TransformerStack(64, heads=4, depth=2, ordering=Average)(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    terms = Ordering(norm_in=True, final_norm=True)
    """The norms and scales around the sublayer. It may not have `norm_out`, `residual_scale` or `parallel`."""
    carries: str | None = None
    """A name for the state, such as "4 streams". A stack refuses to mix steps whose states have different names."""

    def __init__(self, at: Site) -> None:
        super().__init__()

    def read(self, state: Tensor) -> tuple[Tensor, Any]:
        """Return the sublayer's input `[..., dim]`, and whatever `write` needs. By default both are the state."""
        return state, state

    def write(self, kept: Any, branch: Tensor) -> Tensor:
        """Return the next state, given the sublayer's output `branch`. By default that is `kept + branch`."""
        return kept + branch

    def end(self, at: Site) -> nn.Module:
        """Build the module that turns the last state into tokens, before the final norm. The default is an identity."""
        return nn.Identity()

    def summary(self, state: Tensor) -> Tensor:
        """Return one vector for each token, `[..., dim]`, for the diagnostics to measure. By default that is the state.

        It may use no parameters, because they could be sharded by the time it is called.
        """
        return state


OrderingLike = str | Ordering | Callable[[Site], Ordering | Design]
