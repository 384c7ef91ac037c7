import torch
from torch import nn

import blocks


class Blend(blocks.Design):
    """x + a * (F(Norm(x)) - x), with a learned vector a."""

    def __init__(self, at, start):
        super().__init__(at)
        self.a = nn.Parameter(torch.full([at.dim], start))

    def write(self, x, branch):
        return x + self.a * (branch - x)


class Derf(nn.Module):
    """A learned error function in the place of a norm."""

    def __init__(self, dim, eps):
        super().__init__()
        self.alpha, self.weight = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.ones(dim))

    def forward(self, x):
        return self.weight * torch.erf(self.alpha * x)
