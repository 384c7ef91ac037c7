"""Our stack beside the ones that a user would pick instead: `nn.TransformerEncoder` and transformers' Llama."""

import importlib.util
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from blocks import TransformerStack

from ..display import print_table
from ..settings import Benchmark
from .model_costs import DEPTH, saved_bytes, training_step
from .processes import in_fresh_process
from .speed import EPS, verify
from .timing import median_seconds

BATCH, TOKENS = 16, 32
SIZES = [(32, 2), (256, 4)]  # (width, heads)


class Encoder(nn.Module):
    """A causal pre-LN `nn.TransformerEncoder`, which computes what our stack does by default."""

    title = "nn.TransformerEncoder"
    our_options: ClassVar[dict[str, Any]] = {}

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.model = nn.TransformerEncoder(layer, DEPTH, nn.LayerNorm(width), enable_nested_tensor=False)
        self.mask = nn.Buffer(nn.Transformer.generate_square_subsequent_mask(TOKENS))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, self.mask, is_causal=True)

    def in_our_order(self) -> list[Tensor]:
        layers: Any = self.model.layers
        end: Any = self.model.norm
        parts = [part for own in layers for part in (own.norm1, own.norm2, own.self_attn, own.linear1, own.linear2)]
        return [parameter for part in (*parts, end) for parameter in part.parameters()]


class Llama(nn.Module):
    """transformers' `LlamaModel` without its embedding."""

    title = "transformers' Llama"
    our_options: ClassVar = {"norm": "rms", "activation": "swiglu", "bias": False, "positions": "rotary"}

    def __init__(self, width: int, heads: int) -> None:
        from transformers import LlamaConfig, LlamaModel

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_attention_heads": heads}
        self.model = LlamaModel(LlamaConfig(**sizes, num_hidden_layers=DEPTH, vocab_size=8, rms_norm_eps=EPS))
        self.model.embed_tokens = None

    def forward(self, x: Tensor) -> Tensor:
        return self.model(inputs_embeds=x, use_cache=False).last_hidden_state

    def in_our_order(self) -> list[Tensor]:
        weights = []
        for layer in self.model.layers:
            attention, mlp = layer.self_attn, layer.mlp
            weights += [layer.input_layernorm.weight, layer.post_attention_layernorm.weight]
            weights += [torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])]
            weights += [attention.o_proj.weight, torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])]
            weights += [mlp.down_proj.weight]
        return [*weights, self.model.norm.weight]


def run(grid: Benchmark) -> list[dict[str, Any]]:
    rows = in_fresh_process(_measure_all, grid, SIZES, threads=1)
    table = []
    for row in rows:
        ratios = [row["ours"][measure] / row["theirs"][measure] for measure in ("seconds", "kept_bytes")]
        table.append([row["rival"], str(row["width"]), f"{1000 * row['theirs']['seconds']:.1f}"])
        table[-1] += [f"{ratio:.2f}" for ratio in ratios]
    title = f"Our stack over another with the same weights: {DEPTH} blocks, {BATCH * TOKENS} float32 tokens, one core"
    print_table(title, ["", "width", "its step (ms)", "time of a step", "memory kept"], table)
    if not any(row["rival"] == Llama.title for row in rows):
        print("Llama is left out: it needs transformers.")
    return rows


def _measure_all(grid: Benchmark, sizes: list[tuple[int, int]]) -> list[dict[str, Any]]:
    rivals = [Encoder, Llama] if importlib.util.find_spec("transformers") else [Encoder]
    return [_measure(grid, rival, width, heads) for rival in rivals for width, heads in sizes]


def _measure(grid: Benchmark, rival: Any, width: int, heads: int) -> dict[str, Any]:
    device = torch.device(grid.device)
    x = torch.randn(BATCH, TOKENS, width, device=device, requires_grad=True)
    theirs = rival(width, heads).to(device)
    ours = TransformerStack(width, heads, DEPTH, "pre", causal=True, device=device, **rival.our_options)
    for parameter, value in zip(ours.parameters(), theirs.in_our_order(), strict=True):
        parameter.detach().copy_(value)
    verify(f"Our stack with the weights of {rival.title}", [ours(x)], [theirs(x)])
    stacks = {"ours": ours, "theirs": theirs}
    steps = {name: training_step(stack, x, optimize=True) for name, stack in stacks.items()}
    seconds = median_seconds(steps, 10 * grid.rounds, device, seconds_each=0.3 * grid.rounds)
    costs = {name: {"seconds": seconds[name], "kept_bytes": saved_bytes(stack, x)} for name, stack in stacks.items()}
    return {"rival": rival.title, "width": width, **costs}
