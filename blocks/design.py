"""The interface of a residual design: an ordering that keeps its own state, or learns how to add to it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .norms import NormLike, norm_builder
from .orderings import Ordering, Position


class Site(Position):
    """A position, and what a design needs to be built there. `norm()` builds a new norm of width `dim`."""

    def __init__(
        self,
        dim: int,
        norm: NormLike,
        eps: float,
        bias: bool,
        backend: str,
        device: Any,
        dtype: torch.dtype | None,
        **position: Any,
    ) -> None:
        super().__init__(**position)
        self.norm = norm_builder(dim, norm, eps, bias, backend, device, dtype)
        self.dim, self.eps, self.backend, self.device, self.dtype = dim, float(eps), backend, device, dtype

    def parameter(self, *shape: int) -> nn.Parameter:
        """A new parameter in the model's dtype and on its device, for `reset_parameters` to fill."""
        return nn.Parameter(torch.empty(shape, device=self.device, dtype=self.dtype))

    @property
    def index(self) -> int:
        """The sublayer's place in the whole stack, from 0."""
        return self.layer * self.sublayers + (self.sublayer if self.sublayers > 1 else 0)


class Design(nn.Module):
    """One sublayer's residual step, built from a `Site`. The wrapper computes

        x, kept = read(state)
        state = write(kept, norm_branch(F(norm_in(x))))

    with the norms and scales that `terms` names. The first wrapper's state is the input. A state is one tensor with
    its features last: reentrant checkpointing would not look into a container, and a compiler would count its items.
    """

    terms = Ordering(norm_in=True, final_norm=True)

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
