"""The embedding shortcut: before each sublayer, the stream x becomes a * x + b * x0, where x0 is the stack's input."""

import torch
from torch import Tensor, nn

import blocks


class Shortcut(blocks.Design):
    carries = "the stream and the input"

    def __init__(self, at: blocks.Site, start: float = 0.1) -> None:
        super().__init__(at)
        self.is_first, self.start = at.index == 0, start
        self.a, self.b = at.parameter(1), at.parameter(1)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.ones_(self.a)
        nn.init.constant_(self.b, self.start)

    def read(self, state: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        x, x0 = (state, state) if self.is_first else state.unbind(-2)
        x = self.a * x + self.b * x0
        return x, (x, x0)

    def write(self, kept: tuple[Tensor, Tensor], branch: Tensor) -> Tensor:
        x, x0 = kept
        return torch.stack([x + branch, x0], -2)

    def summary(self, state: Tensor) -> Tensor:
        return state[..., 0, :]

    def end(self, at: blocks.Site) -> nn.Module:
        return KeepStream()


class KeepStream(nn.Module):
    def forward(self, state: Tensor) -> Tensor:
        return state[..., 0, :]
