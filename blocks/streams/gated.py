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
from ..kernels import gating, steps
from ..kernels.step_operators import GATE
from ..orderings import Ordering
from . import shared

torch.fx.wrap("gated_read")


@dataclass(frozen=True, kw_only=True)
class GatedStreams:
    """Options for Qwen4's Gated Residual, which reads several streams through a gate for each feature.

    Pass an instance as `ordering=`. The name `"gated"` stands for the defaults. Between wrappers, the state has the
    shape `[..., streams, dim]`. The design has its own RMSNorm, and ignores `norm=`.

    Args:
        streams: The number of vectors that are carried for each token.
        rank: The inner width of the two matrices that compute the gates. The default is `dim // 8`.

    Examples:
        >>> design = blocks.GatedStreams(streams=2, rank=4)
        >>> wrapper = blocks.SublayerWrapper(64, design, layer=0, depth=6, sublayer=0)
        >>> wrapper(torch.randn(5, 10, 64), nn.Linear(64, 64)).shape
        torch.Size([5, 10, 2, 64])
    """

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


@steps.fused(GATE, gating.Gate, tensors=4, suits=gating.suits)
def gated_read(
    streams: Tensor, gain: Tensor, down: Tensor, up: Tensor, eps: float, norm_backend: str, injects: bool
) -> steps.Tensors:
    """The sublayer's input. If it `injects`, also the streams and their `post`, and `down` ends with W_inject."""
    n, rank = streams.shape[-2], up.shape[1]
    units = shared.rms(streams, eps, norm_backend).flatten(-2)
    units = (units * (1 + gain.to(units.dtype))).to(gain.dtype)
    gates = F.linear(F.silu(F.linear(units, down[:rank]) / n), up).sigmoid()
    read = _no_wider_than(streams, (gates * units).unflatten(-1, (n, -1)).sum(-2) / n)
    if not injects:
        return (read,)
    return read, streams, 2 * (shared.project(units, down[rank:]) / n).sigmoid()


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
        # A generator of our own leaves the global one as it is, so one seed gives every ordering the same sublayers.
        generator = torch.Generator().set_state(torch.get_rng_state())
        generator.manual_seed(int(torch.randint(2**31, (), generator=generator, device="cpu")) + self.index)
        for matrix in self.down, self.up, self.inject:
            if matrix is not None and not matrix.is_meta:
                shared.fill(matrix, 0.02 * torch.randn(matrix.shape, generator=generator, device="cpu"))

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        results = self._read(self.streams_of(state), torch.cat([self.down, self.inject]))
        return results[0], (results[1], results[2])

    def _read(self, streams: Tensor, down: Tensor) -> steps.Tensors:
        options = self.eps, self.backend, self.inject is not None
        return gated_read(streams, self.gain, down, self.up, *options, backend=self.backend)

    def end(self, at: Site) -> nn.Module:
        return GatedHead(at, self.count, len(self.down), at.index + 1, injects=False)


class GatedHead(GatedStep):
    def forward(self, state: Tensor) -> Tensor:
        return self._read(shared.check_state(state, -2, self.count), self.down)[0]


@torch.fx.wrap
def _no_wider_than(streams: Tensor, mean: Tensor) -> Tensor:
    """In a half model the tokens stay half, even if this design's parameters are float32."""
    return mean.to(streams.dtype) if mean.itemsize > streams.itemsize else mean
