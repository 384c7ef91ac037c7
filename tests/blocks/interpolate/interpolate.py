"""x + a * (Norm(F(Norm(x))) - x), with a learned vector a."""

from torch import Tensor, nn

import blocks


class Interpolate(blocks.Design):
    terms = blocks.Ordering(norm_in=True, norm_branch=True, final_norm=True)

    def __init__(self, at: blocks.Site, start: float = 0.1) -> None:
        super().__init__(at)
        self.start = start
        self.a = at.parameter(at.dim)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.a, self.start)

    def write(self, x: Tensor, branch: Tensor) -> Tensor:
        return x + self.a * (branch - x)
