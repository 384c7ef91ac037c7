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
from .mhc import E, SigmoidStep, unmixed_read

torch.fx.wrap("unmixed_read")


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


class IdentityStep(SigmoidStep):
    def __init__(self, at: Site, n: int) -> None:
        super().__init__(at, n, mixes=False)

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        inputs = self.streams_of(state), *self.wide_parameters()
        x, streams, post = unmixed_read(*inputs, self.eps, E, backend=self.backend)
        return x, (streams, post)
