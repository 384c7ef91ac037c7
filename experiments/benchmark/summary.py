"""`experiment=benchmark`: speed, accuracy and memory beside PyTorch's."""

import os
import platform
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from matplotlib.figure import Figure
from scipy.stats import gmean
from torch import Tensor

from ..command.identity import claim
from ..display import png, print_table
from ..errors import UserError
from ..settings import Benchmark, BenchmarkSettings
from ..store import files, ownership
from . import compiling, converting, designs, first_call, model_costs, rewiring, rivals
from .accuracy import Norm, hard_tokens, parameter_errors, token_errors
from .processes import HAS_GLIBC, in_fresh_process
from .speed import EFFICIENT, EPS, OURS, PYTORCH, measure_grid

CELL = ["allocator", "operation", "direction", "dtype", "tokens", "width"]
OTHER_TABLES: dict[str, Callable[[Benchmark], Any]] = {
    "compiling": compiling.run,
    "first_call": first_call.run,
    "designs": designs.run,
    "converting": converting.run,
    "rewiring": rewiring.run,
}


def run(settings: BenchmarkSettings, folder: Path) -> None:
    grid = settings.benchmark
    hardware = _describe(torch.device(grid.device))
    claim(folder, settings)
    print(hardware)
    if grid.compile and not any(map(shutil.which, [os.environ.get("CXX", "g++"), "clang++", "cl"])):
        print("torch.compile is left out: it needs a C++ compiler.")
        grid = grid.model_copy(update={"compile": False, "compiled_block": False})
    result: dict[str, Any] = {"hardware": hardware}
    if "norms" in grid.tables:
        result |= _norms(grid, hardware, folder)
    result |= {name: measure(grid) for name, measure in OTHER_TABLES.items() if name in grid.tables}
    if left_out := [f"benchmark={name}" for name in OTHER_TABLES if name not in grid.tables]:
        print(f"Further tables: {', '.join(left_out)}.")
    files.write_result(folder, result)
    print(f"Results: {folder} ({'benchmark.csv, benchmark.png, ' if 'norms' in grid.tables else ''}result.json)")


def _norms(grid: Benchmark, hardware: str, folder: Path) -> dict[str, Any]:
    measured = []
    for allocator in grid.allocators if HAS_GLIBC else ["default"]:
        for process in range(grid.processes):
            own = in_fresh_process(measure_grid, grid, allocator, allocator=allocator)
            measured += [row | {"process": process} for row in own]
    timings = pd.DataFrame(measured)
    ratios = _ratios(timings)
    ownership.write_listed(
        folder, {"benchmark.csv": files.as_csv(timings), "benchmark.png": png(_plot(ratios, hardware))}
    )
    means = _print_speed(timings, ratios)

    accuracy = _accuracy(grid.device)
    rows = [[row["case"], f"{row['ours']:.3g}", f"{row['pytorch']:.3g}"] for row in accuracy]
    print_table("LayerNorm's error against exact arithmetic, in machine epsilons", ["", "ours", "PyTorch"], rows)

    sizes = model_costs.SIZES if grid.device == "cpu" else model_costs.GPU_SIZES
    models = in_fresh_process(model_costs.measure_models, grid, sizes)
    rows = [
        [r["measure"], r["model"], f"{r['ours']:.2f}", f"{r['pytorch']:.2f}", f"{r['ours'] / r['pytorch'] - 1:+.1%}"]
        for r in models
    ]
    print_table("In a float32 model", ["", "", "ours", "PyTorch", "change"], rows)
    changes = [r["ours"] / r["pytorch"] - 1 for r in models if r["measure"].startswith("training step")]
    print(
        f"Norms are a small part of a model: ours change a step's time by {min(changes):+.1%} to {max(changes):+.1%}."
    )
    result = {"means": means, "accuracy": accuracy, "models": models}
    if grid.device == "cpu":  # These stacks are too small to keep a GPU busy.
        result["rivals"] = rivals.run(grid)
        if "designs" not in grid.tables:
            result["designs"] = designs.run(grid, with_others=False)
    return result


def _describe(device: torch.device) -> str:
    import numba

    if device.type == "cuda":
        if (device.index or 0) >= torch.cuda.device_count():
            raise UserError(f"benchmark.device={device} is not available to this build of PyTorch.")
        return f"{torch.cuda.get_device_name(device)}; torch {torch.__version__}"
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    processor = f"{names[0] if names else platform.machine()} ({torch.backends.cpu.get_cpu_capability()})"
    return f"{processor}, {torch.get_num_threads()} threads; torch {torch.__version__}, numba {numba.__version__}"


def _ratios(timings: pd.DataFrame) -> pd.DataFrame:
    """Each entrant's time over ours, so above 1 means that ours is faster. `best` is the faster PyTorch.

    Ratios are taken within a process, and then their median over the processes.
    """
    seconds = timings.pivot_table(index=[*CELL, "process"], columns="entrant", values="seconds", sort=False)
    seconds["best"] = seconds.filter(["eager", "compiled"]).min(axis=1)
    ratios = seconds.drop(columns="ours").div(seconds.ours, axis=0)
    return ratios.groupby(CELL, sort=False).median()


def _print_speed(timings: pd.DataFrame, ratios: pd.DataFrame) -> list[dict[str, Any]]:
    ours = timings[timings.entrant == "ours"].groupby(CELL)[["seconds", "bytes_per_second"]].median()
    others = [name for name in ratios if name != "best"]
    for (allocator, operation), cells in ratios.groupby(CELL[:2], sort=False):
        rows = []
        for key, row in cells.iterrows():
            own = f"{ours.seconds[key] * 1e6:.1f}", f"{ours.bytes_per_second[key] / 1e9:.1f}"
            shown = ["" if pd.isna(row[name]) else f"{row[name]:.2f}" for name in others]
            rows.append([*key[2:4], f"{key[4]} x {key[5]}", *own, *shown])
        title = f"{operation}, {allocator} allocator: our time and rate, then each entrant's time over ours"
        print_table(title, ["", "", "shape", "µs", "GB/s", *others], sorted(rows, key=lambda row: row[0]))
    if EFFICIENT in ratios:  # It gets rows of its own, in which the other times are over its time.
        efficient = ratios.div(ratios[EFFICIENT], axis=0).dropna(subset="eager")
        ratios = pd.concat([ratios, efficient.rename(lambda name: f"{name}, {EFFICIENT}", level="direction")])
    many = ratios[ratios.index.get_level_values("tokens") > 1].groupby(CELL[:3], sort=False)
    means = many.agg(over_eager=("eager", gmean), over_best=("best", gmean), worst_cell=("best", "min")).reset_index()
    rows = [[*row[:3], *(f"{value:.2f}" for value in row[3:])] for row in means.to_numpy()]
    header = [*CELL[:3], "over eager", "over the faster PyTorch", "worst cell"]
    print_table("Our speed-up: geometric means over the shapes of many tokens", header, rows)
    return means.to_dict("records")


def _accuracy(device: str) -> list[dict[str, Any]]:
    def ours(*tensors: Tensor) -> Tensor:
        return OURS["layer_norm"](*(tensor.to(device) for tensor in tensors), backend="fused").cpu()

    def pytorch(*tensors: Tensor) -> Tensor:
        return PYTORCH["layer_norm"](*(tensor.to(device) for tensor in tensors)).cpu()

    def errors(norm: Norm) -> dict[str, float]:
        found = {}
        for name, token in hard_tokens().items():
            weight, bias, upstream = torch.randn(3, len(token), generator=torch.Generator().manual_seed(1))
            pair = token_errors(norm, token, weight, bias, upstream, EPS)
            found[f"{name}: output"], found[f"{name}: input gradient"] = pair
        for dtype in "float32", "bfloat16":
            both = parameter_errors(norm, getattr(torch, dtype))
            found[f"262,144 {dtype} tokens: weight gradient"], found[f"262,144 {dtype} tokens: bias gradient"] = both
        return found

    theirs = errors(pytorch)
    return [{"case": case, "ours": error, "pytorch": theirs[case]} for case, error in errors(ours).items()]


def _plot(ratios: pd.DataFrame, hardware: str) -> Figure:
    table = ratios.best.reset_index().assign(shape=lambda t: t.tokens.astype(str) + " x " + t.width.astype(str))
    operations = table.operation.nunique()
    figure = Figure((10, 1.2 + 2.3 * operations), layout="constrained")
    figure.suptitle(f"Speed-up over the faster of eager and compiled PyTorch\n{hardware}", fontsize="medium")
    panels = figure.subplots(operations, 2, squeeze=False, sharex=True, sharey="row").flat
    for panel, (key, cells) in zip(panels, table.groupby(["operation", "direction"], sort=False), strict=True):
        bars = cells.pivot_table(index="shape", columns=["dtype", "allocator"], values="best", sort=False)
        bars.plot.bar(ax=panel, legend=False, rot=30, xlabel="tokens x width", title=", ".join(key), width=0.8)
        panel.axhline(1, color="black", linewidth=0.8)
    labels = [f"{dtype}, {allocator} allocator" for dtype, allocator in bars.columns]
    figure.legend(panel.containers, labels, loc="outside lower center", ncols=4, frameon=False)
    return figure
