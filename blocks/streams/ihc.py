"""Identity hyper-connections: `mhc` with the identity in the place of its mix. H is a token's n streams.

[z_pre, z_post] = s * (W rms(flatten(H))) + b, with one s for each part
pre = sigmoid(z_pre) + e        post = 2 sigmoid(z_post)
H'_j = H_j + post_j F(Norm(sum_i pre_i H_i))
output = FinalNorm(sum_i pre_i H_i), with one more such `pre`
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..checks import check_count
from ..design import Design, Site
from ..kernels import steps
from ..kernels.step_operators import IHC_READ
from . import mhc, shared

torch.fx.wrap("identity_read")


@dataclass(frozen=True, kw_only=True)
class IdentityHyperConnections:
    """Options for hyper-connections that read and write as `"mhc"` does, but never mix their streams.

    Pass an instance as `ordering=`. The name `"ihc"` stands for the defaults. Between wrappers, the state has the
    shape `[..., streams, dim]`.

    Args:
        streams: The number of vectors that are carried for each token.

    Examples:
        >>> design = blocks.IdentityHyperConnections(streams=2)
        >>> wrapper = blocks.SublayerWrapper(64, design, layer=0, depth=6, sublayer=0)
        >>> wrapper(torch.randn(5, 10, 64), nn.Linear(64, 64)).shape
        torch.Size([5, 10, 2, 64])
    """

    streams: int = 4

    def __post_init__(self) -> None:
        check_count("streams", self.streams)

    def __call__(self, at: Site) -> Design:
        return IdentityStep(at, self.streams)


@steps.fused(IHC_READ, steps.ProjectAndRead)
def identity_read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, eps: float, e: float
) -> tuple[Tensor, Tensor, Tensor]:
    pre, post, _ = mhc.weights(streams, shared.project(streams.flatten(-2), weight), bias, scale, eps, e)
    return (pre[..., None] * streams).sum(-2).to(streams.dtype), streams, post


class IdentityStep(mhc.SigmoidStep):
    def __init__(self, at: Site, n: int) -> None:
        super().__init__(at, n, mixes=False)

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        parameters = map(shared.wide, (self.weight, self.bias, self.scale))
        x, streams, post = identity_read(self.streams_of(state), *parameters, self.eps, mhc.E, backend=self.backend)
        return x, (streams, post)
