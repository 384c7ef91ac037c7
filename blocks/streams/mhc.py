"""Manifold-constrained hyper-connections (arXiv 2512.24880), as in DeepSeek V4. H is a token's n streams.

[z_pre, z_post, z_mix] = s * (W rms(flatten(H))) + b, with one s for each part
pre = sigmoid(z_pre) + e        post = 2 sigmoid(z_post)        mix = sinkhorn(z_mix)
H'_j = sum_i mix_ij H_i + post_j F(Norm(sum_i pre_i H_i))
output = FinalNorm(sum_i pre_i H_i), with one more such `pre`
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..design import Design, Site
from ..kernels import steps
from ..kernels.step_operators import IHC_READ, MHC_READ
from . import shared, sums
from .sinkhorn import sinkhorn

E, ROUNDS = 1e-6, 20
START = 3
"""The first bias of a step's own stream, and minus that of the others. With equal ones they would never separate."""
for _name in "mixed_read", "unmixed_read":
    torch.fx.wrap(_name)


@dataclass(frozen=True, kw_only=True)
class ManifoldHyperConnections:
    """Options for hyper-connections whose mixing matrix has rows and columns that sum to 1 (arXiv 2512.24880).

    Pass an instance as `ordering=`. The name `"mhc"` stands for the defaults. Between wrappers, the state has the
    shape `[..., streams, dim]`.

    Args:
        streams: The number of vectors that are carried for each token.

    Examples:
        >>> design = blocks.ManifoldHyperConnections(streams=2)
        >>> wrapper = blocks.SublayerWrapper(64, design, layer=0, depth=6, sublayer=0)
        >>> wrapper(torch.randn(5, 10, 64), nn.Linear(64, 64)).shape
        torch.Size([5, 10, 2, 64])
    """

    streams: int = 4

    def __post_init__(self) -> None:
        check_count("streams", self.streams)

    def __call__(self, at: Site) -> Design:
        return ManifoldStep(at, self.streams)


def projection(streams: Tensor, weight: Tensor, *, eps: float) -> Tensor:
    """W rms(flatten(H)). Dividing after the product needs no normalized copy of the streams."""
    flat = streams.flatten(-2)
    return shared.project(flat, weight) * sums.inverse_rms(flat, eps)


def weights(z: Tensor, bias: Tensor, scale: Tensor, n: int, e: float) -> tuple[Tensor, ...]:
    """pre and post, and then the mix's logits if z has any."""
    sizes = [n, n, n * n][: scale.shape[0]]
    scales = torch.cat([own.expand(size) for own, size in zip(scale.unbind(), sizes, strict=True)])
    z_pre, z_post, *z_mix = (scales * z + bias).split(sizes, -1)
    return z_pre.sigmoid() + e, 2 * z_post.sigmoid(), *z_mix


def coefficients(z: Tensor, bias: Tensor, scale: Tensor, *, n: int, e: float, rounds: int) -> tuple[Tensor, ...]:
    """pre, post and mix."""
    pre, post, logits = weights(z, bias, scale, n, e)
    return pre, post, sinkhorn(logits.unflatten(-1, (n, n)), e, rounds)


@steps.fused(MHC_READ, steps.ProjectAndRead)
def mixed_read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float, e: float, rounds: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The sublayer's input, the mixed streams, and post, which waits for the branch."""
    wide = shared.wide(streams)  # One copy of half streams serves both products.
    pre, post, mix = coefficients(projection(wide, weight, eps=eps), bias, scale, n=wide.shape[-2], e=e, rounds=rounds)
    read, mixed = sums.read_and_mix(wide, pre, mix)
    return read.to(streams.dtype), mixed.to(streams.dtype), post


@steps.fused(IHC_READ, steps.ProjectAndRead)
def unmixed_read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float, e: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The same with the identity for a mix."""
    pre, post = weights(projection(streams, weight, eps=eps), bias, scale, streams.shape[-2], e)
    return sums.weighted_sum(streams, pre), streams, post


class SigmoidStep(shared.Streams):
    """The parameters, start and head of `mhc`. Without those of the mix, they are `ihc`'s."""

    def __init__(self, at: Site, n: int, mixes: bool) -> None:
        super().__init__(at, n)
        rows = n * (n + 2) if mixes else 2 * n
        self.weight = at.parameter(rows, n * at.dim)
        self.bias = at.parameter(rows)
        self.scale = at.parameter(3 if mixes else 2)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.scale, 0.01)
        diagonal = START * (2 * torch.eye(self.count, device="cpu") - 1)
        bias = torch.cat([diagonal[self.own_stream], diagonal.new_zeros(self.count), diagonal.flatten()])
        shared.fill(self.bias, bias[: len(self.bias)])

    @property
    def initial_scale(self) -> float:
        """What it reads over pre-LN's stream, at the start. A rewired model without a norm there divides by this."""
        own = 1 / (1 + math.exp(-START))
        return own + (self.count - 1) * (1 - own) + self.count * E

    def wide_parameters(self) -> tuple[Tensor, Tensor, Tensor]:
        return shared.wide(self.weight), shared.wide(self.bias), shared.wide(self.scale)

    def end(self, at: Site) -> nn.Module:
        return ManifoldHead(at, self.count)


class ManifoldStep(SigmoidStep):
    def __init__(self, at: Site, n: int) -> None:
        super().__init__(at, n, mixes=True)

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        inputs = self.streams_of(state), *self.wide_parameters()
        x, mixed, post = mixed_read(*inputs, self.eps, E, ROUNDS, backend=self.backend)
        return x, (mixed, post)

    def mix(self, state: Tensor) -> Tensor:
        weight, bias, scale = self.wide_parameters()
        z = projection(self.streams_of(state), weight, eps=self.eps)
        return coefficients(z, bias, scale, n=self.count, e=E, rounds=ROUNDS)[2]


class ManifoldHead(nn.Module):
    def __init__(self, at: Site, n: int) -> None:
        super().__init__()
        self.count, self.eps, self.backend = n, at.eps, at.backend
        self.weight = at.parameter(n, n * at.dim)
        self.bias = at.parameter(n)
        self.scale = at.parameter(1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)
        nn.init.constant_(self.scale, 0.01)

    @property
    def initial_scale(self) -> float:
        """Its output over pre-LN's stream, at the start. A rewired model divides by this."""
        return self.count * (0.5 + E)

    def forward(self, state: Tensor) -> Tensor:
        streams = shared.check_state(state, -2, self.count)
        # The head is a read without a post. Its own parameters fill that place, and their result is dropped.
        twice = [shared.wide(torch.cat([own, own])) for own in (self.weight, self.bias, self.scale)]
        return unmixed_read(streams, *twice, self.eps, E, backend=self.backend)[0]
