"""A small Llama (arXiv 2302.13971): rotary attention and SwiGLU, no biases, and its norms wherever the sweep says."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import blocks


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int, context: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.output = (nn.Linear(dim, dim, bias=False) for _ in range(4))
        half = dim // heads // 2
        self.angles = nn.Buffer(torch.outer(torch.arange(context), 10000 ** (-torch.arange(half) / half)))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            linear(x).unflatten(-1, (self.heads, -1)).transpose(1, 2) for linear in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(self.rotate(query), self.rotate(key), value, is_causal=True)
        return self.output(mixed.transpose(1, 2).flatten(2))

    def rotate(self, x: Tensor) -> Tensor:
        angles = self.angles[: x.shape[-2]]
        cos, sin, (first, second) = angles.cos(), angles.sin(), x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class FeedForward(nn.Module):
    def __init__(self, dim: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(dim, 8 * dim // 3, bias=False) for _ in range(2))
        self.down = nn.Linear(8 * dim // 3, dim, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, context: int, **placement: Any) -> None:
        super().__init__()
        self.attention, self.feed_forward = Attention(dim, heads, context), FeedForward(dim)
        self.around_attention = blocks.SublayerWrapper(dim, sublayer=0, bias=False, **placement)
        self.around_feed_forward = blocks.SublayerWrapper(dim, sublayer=1, bias=False, **placement)
        self.around_attention.scale_init_(self.attention.value.weight, self.attention.output.weight)
        self.around_feed_forward.scale_init_(*self.feed_forward.parameters())

    def forward(self, x: Tensor) -> Tensor:
        return self.around_feed_forward(self.around_attention(x, self.attention), self.feed_forward)


def build(vocabulary_size: int, context: int, dim: int, depth: int, ordering: Any, norm: Any, heads: int) -> nn.Module:
    return nn.Sequential(
        nn.Embedding(vocabulary_size, dim),
        *(Block(dim, heads, context, ordering=ordering, norm=norm, layer=layer, depth=depth) for layer in range(depth)),
        blocks.final_norm(dim, ordering, norm, depth=depth, bias=False),
        nn.Linear(dim, vocabulary_size, bias=False),
    )
