"""What the designs share. Streams are [..., n, dim]. Coefficients are float32 or wider, under autocast too."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ..checks import not_a_tensor
from ..design import Design, Site
from ..functional import rms_norm
from ..interop import spread_like
from ..kernels import steps
from ..kernels.step_operators import WRITE
from . import sums

for _name in "add_branch", "check_state", "project", "rms", "wide":
    torch.fx.wrap(_name)


class Streams(Design):
    """A design whose state starts as n copies of x."""

    def __init__(self, at: Site, count: int) -> None:
        super().__init__(at)
        self.count, self.eps, self.backend = count, at.eps, at.backend
        self.is_first, self.own_stream = at.index == 0, at.index % count
        self.carries = f"{count} streams"

    def extra_repr(self) -> str:
        return f"streams={self.count}"

    def streams_of(self, state: Tensor) -> Tensor:
        if self.is_first:
            return torch.stack([state] * self.count, -2)
        return check_state(state, -2, self.count)

    def write(self, kept: tuple[Tensor, ...], branch: Tensor) -> Tensor:
        streams, post = kept
        return add_branch(streams, post, branch.to(streams.dtype), backend=self.backend)

    def summary(self, state: Tensor) -> Tensor:
        return state.mean(-2)

    def each_stream(self, state: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.stack([function(stream) for stream in check_state(state, -2, self.count).unbind(-2)], -2)


@steps.fused(WRITE, steps.Write)
def add_branch(streams: Tensor, post: Tensor, branch: Tensor) -> Tensor:
    return sums.added(streams, post, branch)


def wide(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


def rms(x: Tensor, eps: float, backend: str) -> Tensor:
    return rms_norm(wide(x), None, eps, backend=backend)


def project(x: Tensor, weight: Tensor) -> Tensor:
    with steps.without_autocast(x.device.type):
        return F.linear(wide(x), wide(weight))


def check_state(state: Tensor, axis: int, count: int) -> Tensor:
    if not isinstance(state, Tensor):
        raise not_a_tensor("The state", state)
    if not torch.jit.is_tracing() and (state.dim() < 2 or state.shape[axis] != count):
        raise ValueError(
            f"Expected the previous wrapper's state, with {count} entries on axis {axis}, got {tuple(state.shape)}. "
            "Only layer=0, sublayer=0 takes the input. Do layer, depth, sublayer and sublayers count all wrappers?"
        )
    return state


@torch.no_grad()
def fill(parameter: Tensor, values: Tensor) -> None:
    """Sets a parameter, or this rank's shard of it."""
    parameter.copy_(spread_like(parameter, values.to(parameter.device)))
