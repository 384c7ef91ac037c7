"""How long a new process waits for the CPU kernels, beside the time that it takes to import PyTorch."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ..display import print_table
from ..settings import Benchmark

PROCESSES = 3
STAGES = ["import torch", "first training step of a norm", "then of an mhc stack"]
PROGRAM = """
from time import process_time as now
start = now()
import torch
imported = now()
import blocks
blocks.PostNormResidual(64, backend="fused")(*torch.ones(2, 8, 64)).sum().backward()
stepped = now()
blocks.TransformerStack(32, 2, 2, "mhc")(torch.ones(2, 8, 32)).sum().backward()
print([imported - start, stepped - imported, now() - stepped])
"""


def run(grid: Benchmark) -> list[dict[str, Any]]:
    if grid.device != "cpu":
        return []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _seconds(folder, "filled")  # Also stores the bytecode, without which importing takes twice as long.
        runs = {
            "empty": [_seconds(folder, f"empty{process}") for process in range(PROCESSES)],
            "filled": [_seconds(folder, "filled") for _ in range(PROCESSES)],
        }
    rows: list[dict[str, Any]] = []
    for cache, times in runs.items():
        for place, stage in enumerate(STAGES):
            seconds = statistics.median(own[place] for own in times)
            over_import = statistics.median(own[place] / own[0] for own in times)
            rows.append({"cache": cache, "stage": stage, "seconds": seconds, "over_import": over_import})
    table = [[row["cache"], row["stage"], f"{row['seconds']:.2f}", f"{row['over_import']:.2f}"] for row in rows]
    title = f"CPU time in a new process, as the median of {PROCESSES}"
    print_table(title, ["kernel cache", "", "seconds", "over import torch"], table)
    return rows


def _seconds(folder: Path, cache: str) -> list[float]:
    """The CPU time of each stage, with Numba's cache in that subfolder."""
    settings = {"NUMBA_CACHE_DIR": str(folder / cache), "PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment = os.environ | settings | {"PYTHONDONTWRITEBYTECODE": ""}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"The first call could not be timed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])
