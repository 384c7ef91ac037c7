"""Hyper-connections (arXiv 2409.19606). H is a token's n streams, and U_i = Norm(H_i).

[pre_i, mix_i.] = A_i + s_a tanh(U_i W_a)        post_i = B_i + s_b tanh(U_i w_b)
H'_j = sum_i mix_ij H_i + post_j F(Norm(sum_i pre_i H_i))
output = FinalNorm(sum_i H_i)
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..design import Design, Site
from . import shared


@dataclass(frozen=True, kw_only=True)
class HyperConnections:
    """The choice `ordering="hc"`, with its number of streams."""

    streams: int = 4

    def __post_init__(self) -> None:
        check_count("streams", self.streams)

    def __call__(self, at: Site) -> Design:
        return HyperStep(at, self.streams)


class HyperStep(shared.Streams):
    """The rows of `weight` are W_a's columns and then w_b. `bias` holds each [A_i, B_i], flat to escape weight decay."""

    def __init__(self, at: Site, n: int) -> None:
        super().__init__(at, n)
        self.norm = at.norm()
        self.weight = nn.Parameter(torch.empty(n + 2, at.dim))
        self.bias = nn.Parameter(torch.empty(n * (n + 2)))
        self.scale = nn.Parameter(torch.empty(2))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.scale, 0.01)
        identity = torch.eye(self.count)
        pre, post = identity[:, [self.own_stream]], torch.ones(self.count, 1)
        shared.fill(self.bias, torch.cat([pre, identity, post], -1).flatten())

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        n, streams = self.count, self.streams_of(state)
        dynamic = shared.project(self.norm(streams), self.weight).tanh()
        scale_a, scale_b = self.scale.split(1)
        scale = torch.cat([scale_a.expand(n + 1), scale_b])
        pre, mix, post = torch.addcmul(self.bias.view(n, n + 2), scale, dynamic).split([1, n, 1], -1)
        x, mixed = shared.mix(streams, pre.squeeze(-1), mix, backend=self.backend)
        return x, (mixed, post.squeeze(-1))

    def end(self, at: Site) -> nn.Module:
        return SumOfStreams(self.count)


class SumOfStreams(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, state: Tensor) -> Tensor:
        return shared.check_state(state, -2, self.count).sum(-2).to(state.dtype)
