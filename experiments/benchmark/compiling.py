"""Our norm under `torch.compile`, beside PyTorch's own norm under it."""

import functools
import itertools
import statistics
from collections.abc import Callable
from typing import Any

import torch

from ..display import print_table
from ..settings import Benchmark
from .processes import in_fresh_process
from .speed import OURS, PYTORCH, random_arguments, verify, with_backward
from .timing import median_seconds

LARGE = [(2048, 128), (512, 768), (4096, 200), (4096, 768)]
SMALL = (512, 32)  # Too small for the kernel, and not part of the mean.
DIRECTIONS = ["forward", "forward+backward"]


def run(grid: Benchmark) -> list[dict[str, Any]]:
    if not grid.compile:
        print("The norm under torch.compile is left out.")
        return []
    rows = in_fresh_process(_measure_all, grid, [SMALL, *LARGE])
    table = []
    for operation, direction, backend in itertools.product(grid.operations, DIRECTIONS, ("auto", "reference")):
        own = [row for row in rows if (row["operation"], row["direction"]) == (operation, direction)]
        small, *large = [row[backend] / row["pytorch"] for row in own]
        table.append([operation, direction, backend, *(f"{r:.2f}" for r in (statistics.mean(large), *large, small))])
    shapes = [f"{tokens} x {width}" for tokens, width in (*LARGE, SMALL)]
    title = f"Our time over PyTorch's, both compiled, in float32. The mean leaves out {shapes[-1]}"
    print_table(title, ["", "", "backend", "mean", *shapes], table)
    return rows


def _measure_all(grid: Benchmark, shapes: list[tuple[int, int]]) -> list[dict[str, Any]]:
    return [_measure(grid, *cell) for cell in itertools.product(grid.operations, DIRECTIONS, shapes)]


def _measure(grid: Benchmark, operation: str, direction: str, shape: tuple[int, int]) -> dict[str, Any]:
    """The seconds that a call takes with each of our back ends, and with PyTorch's norm."""
    device, backward = torch.device(grid.device), direction != "forward"
    arguments = random_arguments(operation, shape, torch.float32, device, backward)
    upstream = torch.randn(shape, device=device)
    wide = [tensor.detach().double().requires_grad_() for tensor in arguments]
    expected = with_backward(PYTORCH[operation], wide, upstream.double())

    torch.compiler.reset()  # Or later cells would pass its limit on recompiling.
    calls: dict[str, Callable[[], Any]] = {}
    for name in "auto", "reference", "pytorch":
        norm = PYTORCH[operation] if name == "pytorch" else functools.partial(OURS[operation], backend=name)
        compiled = torch.compile(_with_code_of_its_own(norm), dynamic=False, fullgraph=True)
        if backward:
            calls[name] = functools.partial(with_backward, compiled, arguments, upstream)
        else:
            calls[name] = functools.partial(compiled, *arguments)
        verify(f"Compiled {name} {operation} at {shape}", calls[name]() if backward else [calls[name]()], expected)
    cell = {"operation": operation, "direction": direction, "tokens": shape[0], "width": shape[1]}
    return cell | median_seconds(calls, 2 * grid.rounds, device)


def _with_code_of_its_own(norm: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps its graphs with a function's code, so entrants that shared it would check each other's guards."""

    def call(*arguments: Any) -> Any:
        return norm(*arguments)

    call.__code__ = call.__code__.replace()
    return call
