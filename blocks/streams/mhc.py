"""Manifold-constrained hyper-connections (arXiv 2512.24880), as in DeepSeek V4. H is a token's n streams.

[z_pre, z_post, z_mix] = s * (W rms(flatten(H))) + b, with one s for each part
pre = sigmoid(z_pre) + e        post = 2 sigmoid(z_post)        mix = sinkhorn(z_mix)
H'_j = sum_i mix_ij H_i + post_j F(Norm(sum_i pre_i H_i))
output = FinalNorm(sum_i pre_i H_i), with one more such `pre`
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..checks import check_count
from ..design import Design, Site
from ..kernels import steps
from ..kernels.step_operators import MHC_READ
from ..materializing import Materializing
from . import shared

E, ROUNDS = 1e-6, 20
torch.fx.wrap("manifold_read")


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


def sinkhorn(logits: Tensor, e: float, rounds: int) -> Tensor:
    """A positive matrix whose columns sum to 1, and whose rows nearly do."""
    mix = logits.softmax(-1) + e
    mix = mix / (mix.sum(-2, keepdim=True) + e)
    for _ in range(rounds - 1):
        mix = mix / (mix.sum(-1, keepdim=True) + e)
        mix = mix / (mix.sum(-2, keepdim=True) + e)
    return mix


def weights(
    streams: Tensor, z: Tensor, bias: Tensor, scale: Tensor, eps: float, e: float
) -> tuple[Tensor, Tensor, Tensor]:
    """pre, post and the mix's logits, of which `ihc` has none. z is W flatten(H), which is divided by the rms here."""
    n = streams.shape[-2]
    z, sizes = z * shared.inverse_rms(streams.flatten(-2), eps)[..., None], [n, n, z.shape[-1] - 2 * n]
    (z_pre, z_post, z_mix), (b_pre, b_post, b_mix) = z.split(sizes, -1), bias.split(sizes)
    pre = (scale[0] * z_pre + b_pre).sigmoid() + e
    post = 2 * (scale[1] * z_post + b_post).sigmoid()
    return pre, post, scale[-1] * z_mix + b_mix


def coefficients(
    streams: Tensor, z: Tensor, bias: Tensor, scale: Tensor, eps: float, e: float, rounds: int
) -> tuple[Tensor, Tensor, Tensor]:
    """pre, post and mix."""
    pre, post, logits = weights(streams, z, bias, scale, eps, e)
    return pre, post, sinkhorn(logits.unflatten(-1, (streams.shape[-2], -1)), e, rounds)


@steps.fused(MHC_READ, steps.Read)
def manifold_read(streams: Tensor, *inputs: Any) -> tuple[Tensor, Tensor, Tensor]:
    return shared.read_and_mix(streams, *coefficients(streams, *inputs))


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
        diagonal = 6 * torch.eye(self.count, device="cpu") - 3  # With equal biases the streams would never separate.
        bias = torch.cat([diagonal[self.own_stream], diagonal.new_zeros(self.count), diagonal.flatten()])
        shared.fill(self.bias, bias[: len(self.bias)])

    def end(self, at: Site) -> nn.Module:
        return ManifoldHead(at, self.count)


class ManifoldStep(SigmoidStep):
    def __init__(self, at: Site, n: int) -> None:
        super().__init__(at, n, mixes=True)

    def inputs(self, state: Tensor) -> tuple[Any, ...]:
        streams = self.streams_of(state)
        z = shared.project(streams.flatten(-2), self.weight)
        return streams, z, shared.wide(self.bias), shared.wide(self.scale), self.eps, E

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        x, mixed, post = manifold_read(*self.inputs(state), ROUNDS, backend=self.backend)
        return x, (mixed, post)

    def mix(self, state: Tensor) -> Tensor:
        inputs: Any = (*self.inputs(state), ROUNDS)
        return coefficients(*inputs)[2]


class ManifoldHead(Materializing):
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
        z = shared.project(shared.rms(streams.flatten(-2), self.eps, self.backend), self.weight)
        pre = torch.addcmul(self.bias, self.scale, z).sigmoid() + E
        return (pre[..., None] * streams).sum(-2).to(streams.dtype)
