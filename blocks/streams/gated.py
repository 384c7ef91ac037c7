"""The Gated Residual of Qwen4. H is a token's n streams. They are never mixed, and there is no other norm.

U_i = (1 + w_i) * rms(H_i)        G = sigmoid(W_up silu(W_down flatten(U) / n)), through a low rank
H'_i = H_i + 2 sigmoid(W_inject flatten(U) / n)_i F(mean_i G_i * U_i)
output = one more such mean
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..checks import check_count
from ..design import Design, Site
from ..orderings import Ordering
from . import shared


@dataclass(frozen=True, kw_only=True)
class GatedStreams:
    """The choice `ordering="gated"`, with its number of streams and the rank of its gates. The default is dim / 8."""

    streams: int = 4
    rank: int | None = None

    def __post_init__(self) -> None:
        check_count("streams", self.streams)
        if self.rank is not None:
            check_count("rank", self.rank)

    def __call__(self, at: Site) -> Design:
        return GatedStep(at, self.streams, self.rank or rank_for(at.dim), at.index)


def rank_for(dim: int) -> int:
    return max(dim // 8, 1)


class GatedStep(shared.Streams):
    terms = Ordering()

    def __init__(self, at: Site, n: int, rank: int, index: int, injects: bool = True) -> None:
        super().__init__(at, n)
        self.index = index
        self.gain = at.parameter(n * at.dim)
        self.down = at.parameter(rank, n * at.dim)
        self.up = at.parameter(n * at.dim, rank)
        self.inject: Any = at.parameter(n, n * at.dim) if injects else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.gain)
        # Drawn aside from the global generator, so that one seed gives every ordering the same sublayers.
        aside = torch.Generator().set_state(torch.get_rng_state())
        aside.manual_seed(int(torch.randint(2**31, (), generator=aside, device="cpu")) + self.index)
        for matrix in self.down, self.up, self.inject:
            if matrix is not None and not matrix.is_meta:
                shared.fill(matrix, 0.02 * torch.randn(matrix.shape, generator=aside, device="cpu"))

    def gated_mean(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """The sublayer's input, and flatten(U)."""
        units = shared.rms(streams, self.eps, self.backend).flatten(-2)
        units = (units * (1 + self.gain.to(units.dtype))).to(self.gain.dtype)
        gates = F.linear(F.silu(F.linear(units, self.down) / self.count), self.up).sigmoid()
        mean = (gates * units).unflatten(-1, (self.count, -1)).sum(-2) / self.count
        return _no_wider_than(streams, mean), units

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        streams = self.streams_of(state)
        x, units = self.gated_mean(streams)
        return x, (streams, 2 * (shared.project(units, self.inject) / self.count).sigmoid())

    def end(self, at: Site) -> nn.Module:
        return GatedHead(at, self.count, len(self.down), at.index + 1, injects=False)


class GatedHead(GatedStep):
    def forward(self, state: Tensor) -> Tensor:
        return self.gated_mean(shared.check_state(state, -2, self.count))[0]


@torch.fx.wrap
def _no_wider_than(streams: Tensor, mean: Tensor) -> Tensor:
    """In a half model the tokens stay half, even if this design's parameters are float32."""
    return mean.to(streams.dtype) if mean.itemsize > streams.itemsize else mean
