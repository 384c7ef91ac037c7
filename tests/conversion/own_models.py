"""Models as users write them, for `rewire`."""

import torch
from torch import nn
from torch.nn import functional as F

DIM = 16


class LayerNorm(nn.Module):
    """With the names that some textbooks use."""

    def __init__(self):
        super().__init__()
        self.scale, self.shift = nn.Parameter(torch.ones(DIM)), nn.Parameter(torch.zeros(DIM))

    def forward(self, x):
        return F.layer_norm(x, (DIM,), self.scale, self.shift)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.c_attn, self.c_proj, self.dropout = nn.Linear(DIM, 3 * DIM), nn.Linear(DIM, DIM), nn.Dropout(0.2)

    def forward(self, x):
        batch, tokens, _ = x.size()
        q, k, v = (part.view(batch, tokens, 2, -1).transpose(1, 2) for part in self.c_attn(x).split(DIM, dim=2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.dropout(self.c_proj(mixed.transpose(1, 2).reshape(batch, tokens, DIM)))


def pre(block, x):
    x = x + block.attn(block.ln_1(x))
    return x + block.mlp(block.ln_2(x))


class Block(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.ln_1, self.attn, self.ln_2 = wiring, LayerNorm(), Attention(), LayerNorm()
        self.mlp = nn.Sequential(nn.Linear(DIM, 2 * DIM), nn.GELU(), nn.Linear(2 * DIM, DIM))

    def forward(self, x):
        return self.wiring(self, x)


class GPT(nn.Module):
    """Laid out as nanoGPT is. `wiring` is the forward pass of its blocks, and `between` runs after each."""

    def __init__(self, wiring=pre, between=None, depth=4):
        super().__init__()
        blocks = nn.ModuleList(Block(wiring) for _ in range(depth))
        self.transformer = nn.ModuleDict(dict(wte=nn.Embedding(20, DIM), h=blocks, ln_f=LayerNorm()))
        self.lm_head, self.between = nn.Linear(DIM, 20), between
        for parameter in self.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.1)
        self.eval()

    def forward(self, ids):
        x = self.transformer.wte(ids)
        for block in self.transformer.h:
            x = block(x) if self.between is None else self.between(block(x))
        return self.lm_head(self.transformer.ln_f(x))
