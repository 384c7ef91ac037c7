"""The benchmark's grid: each entrant on each operation, verified and then timed."""

import functools
import importlib.util
import itertools
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor
from torch.nn import functional as F

import blocks

from ..errors import UserError
from ..settings import Benchmark
from .timing import median_seconds

Entrant = Callable[..., Tensor]
EPS = 1e-5
EFFICIENT = "memory_efficient"
# Each takes x, then the sublayer's output, weight and bias where it has them.
OURS: dict[str, Entrant] = {
    "post_norm_residual": blocks.post_norm_residual,
    "layer_norm": blocks.layer_norm,
    "add_rms_norm": lambda x, s, w, **options: blocks.add_norm(x, s, w, center=False, **options)[0],
    "rms_norm": lambda x, w, **options: blocks.rms_norm(x, w, EPS, **options),
}
PYTORCH: dict[str, Entrant] = {
    "post_norm_residual": lambda x, s, w, b: F.layer_norm(x + s, w.shape, w, b, EPS),
    "layer_norm": lambda x, w, b: F.layer_norm(x, w.shape, w, b, EPS),
    "add_rms_norm": lambda x, s, w: F.rms_norm(x + s, w.shape, w, EPS),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w, EPS),
}
ARGUMENTS = {"post_norm_residual": "xswb", "layer_norm": "xwb", "add_rms_norm": "xsw", "rms_norm": "xw"}


def measure_grid(grid: Benchmark, allocator: str) -> list[dict[str, Any]]:
    """One row for each operation, dtype, shape, direction and entrant."""
    cells = list(itertools.product(grid.operations, grid.dtypes, grid.shapes, (False, True)))
    # No refresh thread: it would take turns with the calls being timed.
    cells_shown = track(cells, f"Timing, {allocator} allocator", auto_refresh=False, console=Console(stderr=True))
    return [row | {"allocator": allocator} for cell in cells_shown for row in _measure_cell(grid, *cell)]


def _measure_cell(grid: Benchmark, operation: str, dtype: str, shape: tuple[int, int], backward: bool) -> list[Any]:
    device = torch.device(grid.device)
    arguments = random_arguments(operation, shape, getattr(torch, dtype), device, backward)
    x, upstream = arguments[0].detach(), torch.randn_like(arguments[0])
    s = arguments[1].detach() if "s" in ARGUMENTS[operation] else torch.randn_like(x)

    entrants = _entrants(operation, device, grid.compile)
    if backward and device.type == "cpu":  # The gains are near 1, so the output gives the input back.
        entrants[EFFICIENT] = functools.partial(OURS[operation], memory_efficient=True)
    wide = [tensor.detach().double().requires_grad_() for tensor in arguments]
    expected = with_backward(PYTORCH[operation], wide, upstream.double())
    calls: dict[str, Callable[[], Any]] = {}
    for name, entrant in entrants.items():
        if backward:
            calls[name] = functools.partial(with_backward, entrant, arguments, upstream)
        else:
            calls[name] = functools.partial(entrant, *arguments)
        found = calls[name]() if backward else [calls[name]()]
        # PyTorch's parameter gradients are far off in half types, which is no reason not to time it.
        is_ours = name in ("ours", EFFICIENT, "reference")
        verify(f"{name} {operation} at {shape}", found if is_ours else found[:2], expected)
    del wide, expected, found
    calls["x + s"] = functools.partial(torch.add, x, s)
    if device.type == "cuda":
        calls["copy"] = x.clone

    # The least traffic there can be: read the inputs and write y, then read the sum and a gradient and write one.
    passes = 3 if "s" in ARGUMENTS[operation] else 2
    if backward:
        passes += 3
    moved = {name: passes for name in calls} | {"x + s": 3, "copy": 2}
    cell = {"operation": operation, "dtype": dtype, "tokens": shape[0], "width": shape[1]}
    cell["direction"] = "forward+backward" if backward else "forward"
    return [
        cell | {"entrant": name, "seconds": seconds, "bytes_per_second": moved[name] * x.nbytes / seconds}
        for name, seconds in median_seconds(calls, grid.rounds, device).items()
    ]


def random_arguments(
    operation: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, backward: bool
) -> list[Tensor]:
    draw = functools.partial(torch.randn, dtype=dtype, device=device)
    tensors = {"x": draw(shape), "s": draw(shape), "w": 1 + 0.1 * draw(shape[1]), "b": 0.1 * draw(shape[1])}
    return [tensors[name].requires_grad_(backward) for name in ARGUMENTS[operation]]


def with_backward(entrant: Entrant, arguments: list[Tensor], upstream: Tensor) -> tuple[Tensor, ...]:
    y = entrant(*arguments)
    return y, *torch.autograd.grad(y, arguments, upstream)


def verify(name: str, found: Any, expected: Any) -> None:
    for value, truth in zip(found, expected, strict=False):
        tolerance = (1e-3 if value.dtype.itemsize > 2 else 0.05) * max(truth.abs().max().item(), 1)
        if not (error := (value - truth).abs().max().item()) <= tolerance:
            raise UserError(f"{name} is off by {error:.3g}, so nothing was timed.")


def _entrants(operation: str, device: torch.device, compile: bool) -> dict[str, Entrant]:
    ours = OURS[operation]
    entrants: dict[str, Entrant] = {
        "ours": ours if device.type == "cpu" else functools.partial(ours, backend="fused"),
        "reference": functools.partial(ours, backend="reference"),
        "eager": PYTORCH[operation],
    }
    if compile:
        torch.compiler.reset()  # Or later cells would pass its limit on recompiling, and run eagerly.
        entrants["compiled"] = torch.compile(PYTORCH[operation], dynamic=False, fullgraph=True)
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_add_rms_norm, liger_layer_norm, liger_rms_norm

        liger: dict[str, Entrant] = {
            "post_norm_residual": lambda x, s, w, b: liger_layer_norm(x + s, w, b, EPS),
            "layer_norm": lambda x, w, b: liger_layer_norm(x, w, b, EPS),
            "add_rms_norm": lambda x, s, w: liger_fused_add_rms_norm(x, s, w, EPS, in_place=False)[0],
            "rms_norm": lambda x, w: liger_rms_norm(x, w, EPS, in_place=False),
        }
        entrants["liger"] = liger[operation]
    return entrants
