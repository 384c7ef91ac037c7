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
    """A position, and what a design needs to be built there. `norm()` builds a new norm of width `dim`."""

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
        """A new parameter in the model's dtype and on its device, for `reset_parameters` to fill."""
        return nn.Parameter(torch.empty(shape, device=self.device, dtype=self.dtype))

    @property
    def index(self) -> int:
        """The step's place in the whole stack, from 0."""
        return self._steps_before(self.layer) + (self.sublayer if self.sublayers > 1 else 0)

    @property
    def steps(self) -> int:
        """The number of steps in the whole stack."""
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
    """One sublayer's residual step, built from a `Site`. The wrapper computes

        x, kept = read(state)
        state = write(kept, norm_branch(F(norm_in(x))))

    with the norms and scales that `terms` names. The first wrapper's state is the input. A state is one tensor with
    its features last: reentrant checkpointing would not look into a container, and a compiler would count its items.
    """

    terms = Ordering(norm_in=True, final_norm=True)
    carries: str | None = None
    """Names the state, such as "4 streams". A stack refuses to mix steps that name different ones."""

    def __init__(self, at: Site) -> None:
        super().__init__()

    def read(self, state: Tensor) -> tuple[Tensor, Any]:
        """The sublayer's tokens, and whatever `write` needs."""
        return state, state

    def write(self, kept: Any, branch: Tensor) -> Tensor:
        """The next state."""
        return kept + branch

    def end(self, at: Site) -> nn.Module:
        """A new module that turns the last state into tokens, ahead of the final norm."""
        return nn.Identity()

    def summary(self, state: Tensor) -> Tensor:
        """One vector for each token, for diagnostics. It may use no parameters, which could be sharded by then."""
        return state


OrderingLike = str | Ordering | Callable[[Site], Ordering | Design]
