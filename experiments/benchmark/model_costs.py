"""What our norms change in a whole model: its step time and the memory it keeps."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from blocks import TransformerBlock, TransformerStack

from ..settings import Benchmark
from .speed import verify
from .timing import median_seconds

# (batch, tokens, width, heads): the lab's two widths, and BERT's.
SIZES = [(16, 32, 32, 2), (16, 32, 64, 4), (2, 128, 768, 12)]
GPU_SIZES = [(16, 32, 64, 4), (8, 1024, 1024, 16)]
DEPTH = 4


def measure_models(grid: Benchmark, sizes: list[tuple[int, int, int, int]]) -> list[dict[str, Any]]:
    """Rows of a `measure`, a `model`, and the value with `ours` and with `pytorch` norms."""
    device, rows = torch.device(grid.device), []
    norms: dict[str, dict[str, Any]] = {
        "ours": {"backend": "auto" if device.type == "cpu" else "fused"},
        "pytorch": {"norm": nn.LayerNorm},
    }
    for batch, tokens, width, heads in sizes:
        x = torch.randn(batch, tokens, width, device=device, requires_grad=True)
        size = f"{batch * tokens} x {width}"

        def build(kind: Any, options: dict[str, Any], width: int = width, heads: int = heads, **more: Any) -> nn.Module:
            torch.manual_seed(0)
            return kind(width, heads, device=device, **options, **more)

        kept = {name: saved_bytes(build(TransformerBlock, options), x) / 1e6 for name, options in norms.items()}
        rows.append({"measure": "kept for backward (MB)", "model": f"post block, {size}", **kept})

        for ordering in "post", "pre":
            stacks = {name: build(TransformerStack, own, depth=DEPTH, ordering=ordering) for name, own in norms.items()}
            model, times = f"{DEPTH} {ordering} blocks, {size}", _step_milliseconds(stacks, x, grid, optimize=True)
            rows.append({"measure": "training step (ms)", "model": model, **times})
            stacks["ours"] = build(
                TransformerStack, norms["ours"], depth=DEPTH, ordering=ordering, memory_efficient=True
            )
            kept = {name: saved_bytes(stack, x) / 1e6 for name, stack in stacks.items()}
            rows.append({"measure": "kept with memory_efficient (MB)", "model": model, **kept})

        for ordering in ("post", "pre") if grid.compiled_block else ():
            torch.compiler.reset()
            entrants = norms | {"ours": {"backend": "auto"}}
            blocks: dict[str, Any] = {
                name: torch.compile(build(TransformerBlock, options, ordering=ordering), fullgraph=True, dynamic=False)
                for name, options in entrants.items()
            }
            times = _step_milliseconds(blocks, x, grid, optimize=False)
            rows.append({"measure": "compiled forward+backward (ms)", "model": f"{ordering} block, {size}", **times})
    return rows


def saved_bytes(model: nn.Module, x: Tensor) -> int:
    """The memory that a forward pass keeps for the backward pass, parameters aside."""
    parameters, storages = {parameter.data_ptr() for parameter in model.parameters()}, {}

    @torch.compiler.disable
    def note(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model(x)
    return sum(storage.nbytes() for address, storage in storages.items() if address not in parameters)


def training_step(model: nn.Module, x: Tensor, optimize: bool) -> Callable[[], object]:
    upstream, optimizer = torch.randn_like(x), torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        model(x).backward(upstream)
        if optimize:
            optimizer.step()

    return step


def _step_milliseconds(models: dict[str, nn.Module], x: Tensor, grid: Benchmark, optimize: bool) -> dict[str, float]:
    verify("A model with our norms", [models["ours"](x)], [models["pytorch"](x)])
    calls = {name: training_step(model, x, optimize) for name, model in models.items()}
    # The differences are a few percent, so this takes more samples than a cell of the grid does.
    times = median_seconds(calls, 30 * grid.rounds, x.device, seconds_each=0.4 * grid.rounds)
    return {name: 1000 * seconds for name, seconds in times.items()}
