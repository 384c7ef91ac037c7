"""A decoder on `blocks.Stack`, with attention and a cache of your own. One argument chooses its ordering."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

import blocks

DIM, HEADS, DEPTH = 32, 4, 4


class Cache:
    """Each attention's keys and values so far. FSDP would pass the sublayers a copy of a plain dict."""

    def __init__(self) -> None:
        self.entries: dict[nn.Module, tuple[Tensor, Tensor]] = {}


class WindowedAttention(nn.Module):
    """Each token sees itself and the three before it."""

    def __init__(self) -> None:
        super().__init__()
        self.query, self.key, self.value, self.output = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))

    def forward(self, x: Tensor, cache: Cache | None = None) -> Tensor:
        query, key, value = (
            linear(x).unflatten(-1, (HEADS, -1)).transpose(1, 2) for linear in (self.query, self.key, self.value)
        )
        if cache is not None:
            if self in cache.entries:
                earlier_key, earlier_value = cache.entries[self]
                key, value = torch.cat([earlier_key, key], 2), torch.cat([earlier_value, value], 2)
            cache.entries[self] = key, value
        places = torch.arange(key.shape[2])
        distance = places[-x.shape[1] :, None] - places
        mixed = F.scaled_dot_product_attention(query, key, value, (distance >= 0) & (distance < 4))
        return self.output(mixed.transpose(1, 2).flatten(2))


def decoder(ordering: str) -> blocks.Stack:
    def mlp() -> nn.Module:
        return nn.Sequential(nn.Linear(DIM, 4 * DIM), nn.GELU(), nn.Linear(4 * DIM, DIM))

    layers = [dict(attention=WindowedAttention(), mlp=mlp()) for _ in range(DEPTH)]
    scaled_weights = {"attention": ["value.weight", "output.weight"], "mlp": ["*.weight"]}  # Only deepnorm uses these.
    return blocks.Stack(DIM, layers, ordering, norm="rms", scaled_weights=scaled_weights)


torch.manual_seed(0)
x, differences = torch.randn(2, 10, DIM), {}
for ordering in "pre", "deepnorm", "mhc", "attnres":
    stack, cache = decoder(ordering), Cache()
    decoded = torch.cat([stack(token, attention=dict(cache=cache)) for token in x.split(1, dim=1)], dim=1)
    differences[ordering] = (decoded - stack(x)).abs().max().item()
    print(f"{ordering}: token by token, the output is within {differences[ordering]:.0e} of the whole pass.")
