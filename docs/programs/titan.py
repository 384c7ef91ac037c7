"""The model and the plan of sharded_training.py, in the style of torchtitan. Nothing here knows of addnorm."""

from typing import Any

from gpt import WORDS
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, PrepareModuleInput, RowwiseParallel, SequenceParallel
from torch.nn import functional as F

DIM, HEAD_DIM, DEPTH = 32, 8, 4


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (own(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for own in (self.wq, self.wk, self.wv))
        return self.wo(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.w1, self.w3 = nn.Linear(DIM, 2 * DIM, bias=False), nn.Linear(DIM, 2 * DIM, bias=False)
        self.w2 = nn.Linear(2 * DIM, DIM, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.attention = nn.RMSNorm(DIM, 1e-5), Attention()
        self.ffn_norm, self.feed_forward = nn.RMSNorm(DIM, 1e-5), FeedForward()

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.ffn_norm(x))


class Llama(nn.Module):
    def __init__(self, block: type[Block] = Block, depth: int = DEPTH) -> None:
        super().__init__()
        self.words, self.layers = nn.Embedding(WORDS, DIM), nn.ModuleList(block() for _ in range(depth))
        self.norm, self.head = nn.RMSNorm(DIM, 1e-5), nn.Linear(DIM, WORDS, bias=False)

    def init_weights(self) -> None:
        for module in self.modules():
            if isinstance(module, (nn.Embedding, nn.Linear, nn.RMSNorm)):
                module.reset_parameters()

    def forward(self, ids: Tensor) -> Tensor:
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


def plan(use_local_output: bool = False) -> dict[str, Any]:
    """Sequence parallelism: each rank holds some of the stream's tokens, and some of each sublayer's features."""
    scatter: dict[str, Any] = {"output_layouts": Shard(1), "use_local_output": use_local_output}
    gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
    return {
        "words": RowwiseParallel(input_layouts=Replicate(), **scatter),
        "layers.*.*_norm": SequenceParallel(),
        "layers.*.attention": gather,
        "layers.*.feed_forward": gather,
        "layers.*.attention.w[qkv]": ColwiseParallel(),
        "layers.*.feed_forward.w[13]": ColwiseParallel(),
        "layers.*.attention.wo": RowwiseParallel(**scatter),
        "layers.*.feed_forward.w2": RowwiseParallel(**scatter),
        "norm": SequenceParallel(),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
