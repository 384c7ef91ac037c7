"""The encoder-decoder of 2017 (arXiv 1706.03762) learns to reverse digits, and then decodes from its cache."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import blocks

PAD, START, LENGTH, DIM, STEPS = 10, 11, 6, 32, 400


class Translator(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(START + 1, DIM), nn.Linear(DIM, START + 1)
        self.encoder = blocks.TransformerStack(DIM, heads=4, depth=1, ordering="post")
        self.decoder = blocks.TransformerStack(
            DIM, heads=4, depth=2, ordering="post", causal=True, cross_attention=True
        )
        angles = torch.outer(torch.arange(LENGTH), 10000 ** -torch.linspace(0, 1, DIM // 2))
        self.positions = nn.Buffer(2 * torch.cat([angles.sin(), angles.cos()], -1))

    def embed(self, ids: Tensor, start: int = 0) -> Tensor:
        return self.embedding(ids) + self.positions[start : start + ids.shape[1]]

    def encode(self, source: Tensor) -> dict[str, Tensor]:
        padding = source == PAD
        return {"memory": self.encoder(self.embed(source), padding), "memory_padding_mask": padding}

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        earlier = F.pad(target[:, :-1], (1, 0), value=START)
        return self.head(self.decoder(self.embed(earlier), **self.encode(source)))

    @torch.no_grad()
    def translate(self, source: Tensor) -> Tensor:
        encoded, cache = self.encode(source), self.decoder.new_cache()
        ids = [torch.full((len(source), 1), START)]
        for place in range(LENGTH):
            newest = self.decoder(self.embed(ids[-1], place), cache=cache, **encoded)
            ids.append(self.head(newest).argmax(-1))
        return torch.cat(ids[1:], 1)


def examples(count: int) -> tuple[Tensor, Tensor]:
    """Three to six digits with padding before them, and the same row reversed."""
    source = torch.randint(10, (count, LENGTH))
    source[torch.arange(LENGTH) < torch.randint(4, (count, 1))] = PAD
    return source, source.flip(1)


torch.manual_seed(0)
model = Translator()
optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=STEPS)  # Post-LN needs its warm-up.
for _ in range(STEPS):
    source, target = examples(32)
    optimizer.zero_grad()
    F.cross_entropy(model(source, target).mT, target).backward()
    optimizer.step()
    schedule.step()

source, target = examples(200)
share_right = (model.translate(source) == target).all(1).float().mean().item()
print(f"{share_right:.0%} of 200 new sequences are reversed without a mistake.")
