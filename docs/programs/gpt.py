"""The model and the data of the training scripts. Nothing here knows of addnorm."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

WORDS, CONTEXT, DIM, HEADS, DEPTH = 16, 12, 64, 2, 3


def norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:])


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        self.up, self.down = nn.Linear(DIM, 4 * DIM, bias=False), nn.Linear(4 * DIM, DIM, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(norm(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(self.up(norm(x)).relu().square())


class GPT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, DIM), nn.Embedding(CONTEXT, DIM)
        self.layers, self.head = nn.ModuleList(Block() for _ in range(DEPTH)), nn.Linear(DIM, WORDS, bias=False)
        self.init_weights()

    def init_weights(self) -> None:
        for name, module in self.named_modules():
            if isinstance(module, (nn.Linear, nn.Embedding)):
                nn.init.normal_(module.weight, std=0 if name.endswith(("out", "down")) else 0.1)

    def forward(self, ids: Tensor) -> Tensor:
        x = x0 = norm(self.words(ids) + self.places.weight[: ids.shape[1]])
        for layer in self.layers:
            x = layer(x + 0.1 * x0)
        return self.head(norm(x))


def batch() -> tuple[Tensor, Tensor]:
    """Each sequence counts upwards from a random start."""
    ids = (torch.randint(WORDS, (8, 1)) + torch.arange(CONTEXT + 1)) % WORDS
    return ids[:, :-1], ids[:, 1:]


def train(model: nn.Module, optimizers: list[torch.optim.Optimizer], steps: int = 30) -> float:
    for _ in range(steps):
        ids, targets = batch()
        loss = F.cross_entropy(model(ids).flatten(0, 1), targets.flatten())
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return loss.item()
