"""Hyper-connections (arXiv 2409.19606). H is a token's n streams, and U_i = Norm(H_i).

[pre_i, mix_i.] = A_i + s_a tanh(U_i W_a)        post_i = B_i + s_b tanh(U_i w_b)
H'_j = sum_i mix_ij H_i + post_j F(Norm(sum_i pre_i H_i))
output = FinalNorm(sum_i H_i)

The paper also rescales the initial output projections by a factor that depends on n. We leave that out, so that one
seed gives every ordering the same sublayers. The final norm removes the larger scale of the streams' sum.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..design import Design, Site
from ..kernels import steps
from ..kernels.step_operators import HC_READ
from . import shared, sums

torch.fx.wrap("hyper_read")


@dataclass(frozen=True, kw_only=True)
class HyperConnections:
    """Options for hyper-connections, which carry several streams and learn how to mix them (arXiv 2409.19606).

    Pass an instance as `ordering=`. The name `"hc"` stands for the defaults. Between wrappers, the state has the
    shape `[..., streams, dim]`.

    Args:
        streams: The number of vectors that are carried for each token.

    Examples:
        >>> design = blocks.HyperConnections(streams=2)
        >>> wrapper = blocks.SublayerWrapper(64, design, layer=0, depth=6, sublayer=0)
        >>> wrapper(torch.randn(5, 10, 64), nn.Linear(64, 64)).shape
        torch.Size([5, 10, 2, 64])
    """

    streams: int = 4

    def __post_init__(self) -> None:
        check_count("streams", self.streams)

    def __call__(self, at: Site) -> Design:
        return HyperStep(at, self.streams)


def coefficients(streams: Tensor, z: Tensor, bias: Tensor, scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """pre, post and mix. z holds each [U_i W_a, U_i w_b]."""
    n = streams.shape[-2]
    dynamic, static = z.tanh().unflatten(-1, (n, n + 2)), bias.view(n, n + 2)
    pre_and_mix = static[:, :-1] + scale[0] * dynamic[..., :-1]
    return pre_and_mix[..., 0], static[:, -1] + scale[1] * dynamic[..., -1], pre_and_mix[..., 1:]


@steps.fused(HC_READ, steps.Read)
def hyper_read(streams: Tensor, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    pre, post, mix = coefficients(streams, *inputs)
    return *sums.read_and_mix(streams, pre, mix), post


class HyperStep(shared.Streams):
    """The rows of `weight` are W_a's columns and then w_b. `bias` is each [A_i, B_i], flat to escape weight decay."""

    def __init__(self, at: Site, n: int) -> None:
        super().__init__(at, n)
        self.norm = at.norm()
        self.weight = at.parameter(n + 2, at.dim)
        self.bias = at.parameter(n * (n + 2))
        self.scale = at.parameter(2)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.scale, 0.01)
        identity = torch.eye(self.count, device="cpu")
        pre, post = identity[:, [self.own_stream]], identity.new_ones(self.count, 1)
        shared.fill(self.bias, torch.cat([pre, identity, post], -1).flatten())

    def inputs(self, state: Tensor) -> tuple[Tensor, ...]:
        streams = self.streams_of(state)
        z = shared.project(self.norm(_as_wide_as(self.weight, streams)), self.weight).flatten(-2)
        return streams, z, shared.wide(self.bias), shared.wide(self.scale)

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        x, mixed, post = hyper_read(*self.inputs(state), backend=self.backend)
        return x, (mixed, post)

    def mix(self, state: Tensor) -> Tensor:
        return coefficients(*self.inputs(state))[2]

    def end(self, at: Site) -> nn.Module:
        return SumOfStreams(self.count)


@torch.fx.wrap
def _as_wide_as(weight: Tensor, streams: Tensor) -> Tensor:
    """This design may be float32 in a half-precision model, and not every norm takes a narrower input."""
    return streams.to(weight.dtype) if weight.itemsize > streams.itemsize else streams


class SumOfStreams(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    @property
    def initial_scale(self) -> float:
        """Its output over pre-LN's stream, at the start. A rewired model divides by this."""
        return self.count

    def forward(self, state: Tensor) -> Tensor:
        return shared.check_state(state, -2, self.count).sum(-2).to(state.dtype)
