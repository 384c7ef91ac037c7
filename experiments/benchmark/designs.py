"""What each residual design costs: a training step's time over pre-LN's, and the memory that it keeps."""

import importlib.util
import math
from typing import Any

import torch
from torch import nn

from blocks import TransformerStack

from ..display import print_table, progress
from ..settings import Benchmark
from .model_costs import saved_bytes, training_step
from .peers import PEERS
from .processes import in_fresh_process
from .speed import verify
from .timing import median_seconds

# Sequences, and the tokens of each.
BATCHES = {"cpu": (16, 32), "cuda": (4, 1024)}
# (design, width, heads, blocks)
CELLS = [
    ("hc", 32, 2, 4),
    ("hc", 256, 4, 4),
    ("mhc", 32, 2, 4),
    ("mhc", 256, 4, 4),
    ("ihc", 32, 2, 4),
    ("ihc", 256, 4, 4),
    ("attnres", 32, 2, 12),
    ("attnres", 256, 4, 4),
    ("gated", 32, 2, 4),
    ("gated", 256, 4, 4),
]
GPU_CELLS = [(design, 1024, 16, 4) for design in ("hc", "mhc", "ihc", "attnres", "gated")]
ENTRANTS = ("ours", "tensor operations", "compiled", "transformers")


def run(grid: Benchmark, with_others: bool = True) -> list[dict[str, Any]]:
    """A row for each cell and entrant, `pre` among them. A CPU uses one core, as a run in a sweep does."""
    kind = torch.device(grid.device).type
    rows = in_fresh_process(_measure_all, grid, CELLS if kind == "cpu" else GPU_CELLS, with_others, threads=1)
    _print(rows, math.prod(BATCHES[kind]))
    return rows


def _measure_all(grid: Benchmark, cells: list[Any], with_others: bool) -> list[dict[str, Any]]:
    return [row for cell in progress("Designs", cells) for row in _measure(grid, with_others, *cell)]


def _measure(
    grid: Benchmark, with_others: bool, design: str, width: int, heads: int, depth: int
) -> list[dict[str, Any]]:
    device = torch.device(grid.device)
    x = torch.randn(*BATCHES[device.type], width, device=device, requires_grad=True)
    ours = TransformerStack(width, heads, depth, design, causal=True, device=device)
    for parameter in ours.parameters():  # As they start, the designs would pass the check with any wiring.
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.02)

    def like_ours(ordering: Any) -> TransformerStack:
        """PyTorch's norms are faster than our reference. Every peer declares its parameters in our order."""
        stack = TransformerStack(
            width, heads, depth, ordering, nn.LayerNorm, causal=True, backend="reference", device=device
        )
        for parameter, value in zip(stack.parameters(), ours.parameters(), strict=True):
            parameter.detach().copy_(value)
        return stack

    stacks = {"ours": ours, "tensor operations": like_ours(design)}
    if with_others and grid.compile:
        torch.compiler.reset()
        compiled: Any = like_ours(design)
        for block in compiled.blocks:  # One at a time, so that they share their code.
            block.compile(fullgraph=True)
        compiled.final_norm = torch.compile(compiled.final_norm, fullgraph=True)
        stacks["compiled"] = compiled
    if with_others and design in PEERS and importlib.util.find_spec("transformers"):
        stacks["transformers"] = like_ours(PEERS[design])
    for name, stack in stacks.items():
        verify(f"{design}, {name}", [stack(x)], [stacks["tensor operations"](x)])
    if not with_others:
        del stacks["tensor operations"]
    stacks["pre"] = TransformerStack(width, heads, depth, "pre", causal=True, device=device)

    kept = {name: saved_bytes(stack, x) for name, stack in stacks.items()}
    steps = {name: training_step(stack, x, optimize=True) for name, stack in stacks.items()}
    seconds = median_seconds(steps, 10 * grid.rounds, device, seconds_each=0.25 * grid.rounds)
    cell = {"design": design, "width": width, "blocks": depth}
    return [cell | {"entrant": name, "seconds": seconds[name], "kept_bytes": kept[name]} for name in stacks]


def _print(rows: list[dict[str, Any]], tokens: int) -> None:
    cells: dict[tuple[Any, ...], dict[str, Any]] = {}
    for row in rows:
        cells.setdefault((row["design"], row["width"], row["blocks"]), {})[row["entrant"]] = row
    shown = [name for name in ENTRANTS if any(row["entrant"] == name for row in rows)]
    for measure, title, unit, size in (
        ("seconds", "A training step's time", "ms", 1e-3),
        ("kept_bytes", "Memory kept for the backward pass", "MB", 1e6),
    ):
        table = []
        for cell, entrants in cells.items():
            pre = entrants["pre"][measure]
            ratios = [f"{entrants[name][measure] / pre:.2f}" if name in entrants else "" for name in shown]
            table.append([*map(str, cell), f"{pre / size:.1f}", *ratios])
        header = ["design", "width", "blocks", f"pre ({unit})", *shown]
        print_table(f"{title} over pre-LN's, for {tokens} float32 tokens", header, table)
