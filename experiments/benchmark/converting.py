"""What two pretrained networks of transformers gain from `blocks.convert`."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

import blocks

from ..display import print_table, progress
from ..errors import require_transformers
from ..settings import Benchmark
from .model_costs import saved_bytes
from .timing import median_seconds

VISION = "facebook/dinov2-small"
CELLS = [(name, dtype) for name in ("HuggingFaceTB/SmolLM2-135M-Instruct", VISION) for dtype in ("float32", "bfloat16")]
TEXT = "Each token is normalized on its own, after the sublayer's output has been added to it. " * 10


def run(grid: Benchmark) -> dict[str, Any]:
    require_transformers("this table")
    rows = [_measure(grid, name, dtype) for name, dtype in progress("Models", CELLS)]
    units = {"forward": 1e-3, "with_backward": 1e-3, "kept_bytes": 1e6}
    table = []
    for row in rows:
        pairs = [", ".join(f"{value / unit:.0f}" for value in row[key].values()) for key, unit in units.items()]
        table.append([row["model"], row["dtype"], *pairs, f"{row['difference']:.0e}"])
    header = ["model", "dtype", "forward (ms)", "with backward (ms)", "activations kept (MB)", "difference"]
    print_table("Before and after converting, for 128 tokens or one image", header, table)
    return {"models": rows}


def load(name: str, dtype: torch.dtype = torch.float32) -> tuple[nn.Module, nn.Module, Tensor]:
    """A pretrained model, a converted copy, and an input for both."""
    import transformers

    model = transformers.AutoModel.from_pretrained(name, dtype=dtype).eval()
    if name == VISION:
        tokens = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0)).to(dtype)
    else:
        tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids[:, :128]
    return model, blocks.convert(copy.deepcopy(model)), tokens


def output_and_gradients(model: nn.Module, tokens: Tensor) -> tuple[Tensor, Any]:
    y = model(tokens).last_hidden_state
    upstream = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return y, torch.autograd.grad(y, list(model.parameters()), upstream, allow_unused=True)


def differences(before: nn.Module, after: nn.Module, tokens: Tensor) -> tuple[float, float]:
    """The largest difference in the output, and in any parameter's gradient, over the largest value."""
    (y, gradients), (new_y, new_gradients) = (output_and_gradients(model, tokens) for model in (before, after))
    pairs = [(old, new) for old, new in zip(gradients, new_gradients, strict=True) if old is not None]
    gradient = max((old - new).abs().max() for old, new in pairs) / max(old.abs().max() for old, _ in pairs)
    return ((y - new_y).abs().max() / y.abs().max()).item(), gradient.item()


@torch.no_grad()
def _output(model: nn.Module, tokens: Tensor) -> Any:
    return model(tokens)


def _measure(grid: Benchmark, name: str, dtype: str) -> dict[str, Any]:
    device = torch.device(grid.device)
    before, after, tokens = load(name, getattr(torch, dtype))
    models, tokens = {"before": before.to(device), "after": after.to(device)}, tokens.to(device)
    row: dict[str, Any] = {"model": name, "dtype": dtype, "difference": differences(before, after, tokens)[0]}
    row["kept_bytes"] = {key: saved_bytes(model, tokens) for key, model in models.items()}
    for measure, step in ("forward", _output), ("with_backward", output_and_gradients):
        calls: Any = {key: functools.partial(step, model, tokens) for key, model in models.items()}
        row[measure] = median_seconds(calls, 3 * grid.rounds, device, seconds_each=grid.rounds)
    return row
