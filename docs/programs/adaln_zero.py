"""DiT's adaLN-Zero block (arXiv 2212.09748), which modulates each sublayer between `read` and `write`.

A condition, such as the noise level, shifts and scales each sublayer's input, and gates its output. The gate goes to
`write`, which applies it after the branch's norm. Inside the sublayer, `sandwich` would normalize it away.
"""

import functools

import torch
from torch import Tensor, nn

import blocks

DIM, DEPTH = 32, 3
PLAIN_NORM = functools.partial(blocks.LayerNorm, elementwise_affine=False)  # The condition brings the gain and bias.


class Block(nn.Module):
    def __init__(self, ordering: str, layer: int) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(DIM, 4, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))
        self.around_attention, self.around_mlp = (
            blocks.SublayerWrapper(DIM, ordering, PLAIN_NORM, layer=layer, depth=DEPTH, sublayer=k) for k in range(2)
        )
        self.around_attention.scale_init_(self.attention.in_proj_weight[2 * DIM :], self.attention.out_proj.weight)
        self.around_mlp.scale_init_(self.mlp[0].weight, self.mlp[2].weight)
        self.modulation = nn.Sequential(nn.SiLU(), nn.Linear(DIM, 6 * DIM))
        for parameter in self.modulation.parameters():
            nn.init.zeros_(parameter)  # So the block starts by adding nothing.

    def forward(self, state: Tensor, condition: Tensor) -> Tensor:
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = self.modulation(condition)[:, None].chunk(6, -1)

        tokens, kept = self.around_attention.read(state)
        tokens = tokens * (1 + scale) + shift
        state = self.around_attention.write(kept, self.attention(tokens, tokens, tokens)[0], gate=gate)

        tokens, kept = self.around_mlp.read(state)
        return self.around_mlp.write(kept, self.mlp(tokens * (1 + mlp_scale) + mlp_shift), gate=mlp_gate)


class DiT(nn.Module):
    def __init__(self, ordering: str) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(Block(ordering, layer) for layer in range(DEPTH))
        self.end = blocks.final_norm(DIM, ordering, PLAIN_NORM, depth=DEPTH)

    def forward(self, x: Tensor, condition: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, condition)
        return self.end(x)


torch.manual_seed(0)
x, condition = torch.randn(2, 16, DIM), torch.randn(2, DIM)
for ordering in "pre", "sandwich", "mhc":
    change = (DiT(ordering)(x, condition) - blocks.layer_norm(x, None, None)).abs().max().item()
    print(f"{ordering}: before training, the output is within {change:.0e} of the normalized input.")
