"""A value residual (arXiv 2410.17897): each later attention mixes its values with those of the first block."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import blocks


class Block(nn.Module):
    def __init__(self, dim: int, heads: int, mixes: bool, **placement: Any) -> None:
        super().__init__()
        self.heads, self.share = heads, nn.Parameter(torch.full((1,), 0.5)) if mixes else None
        self.qkv, self.output = nn.Linear(dim, 3 * dim, bias=False), nn.Linear(dim, dim, bias=False)
        self.mlp = nn.Sequential(nn.Linear(dim, 2 * dim, bias=False), nn.ReLU(), nn.Linear(2 * dim, dim, bias=False))
        self.around_attention = blocks.SublayerWrapper(dim, sublayer=0, **placement)
        self.around_mlp = blocks.SublayerWrapper(dim, sublayer=1, **placement)
        self.around_attention.scale_init_(self.qkv.weight[2 * dim :], self.output.weight)
        self.around_mlp.scale_init_(*self.mlp.parameters())

    def forward(self, state: Tensor, first_values: Tensor | None) -> tuple[Tensor, Tensor]:
        x, kept = self.around_attention.read(state)
        queries, keys, values = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = values if self.share is None else values + self.share * (first_values - values)
        attended = F.scaled_dot_product_attention(queries, keys, mixed, is_causal=True)
        state = self.around_attention.write(kept, self.output(attended.transpose(1, 2).flatten(2)))
        return self.around_mlp(state, self.mlp), values if first_values is None else first_values


class Model(nn.Module):
    def __init__(
        self, vocabulary_size: int, context: int, dim: int, depth: int, heads: int, residual: bool, **wiring: Any
    ) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(vocabulary_size, dim), nn.Embedding(context, dim)
        self.blocks = nn.ModuleList(
            Block(dim, heads, residual and layer > 0, layer=layer, depth=depth, **wiring) for layer in range(depth)
        )
        self.norm, self.head = blocks.final_norm(dim, depth=depth, **wiring), nn.Linear(dim, vocabulary_size)

    def forward(self, ids: Tensor) -> Tensor:
        state, first_values = self.words(ids) + self.places.weight[: ids.shape[1]], None
        for block in self.blocks:
            state, first_values = block(state, first_values)
        return self.head(self.norm(state))
