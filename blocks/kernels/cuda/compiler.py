"""Compiles a Triton kernel once for its dtypes, so that every later launch runs the code that was checked.

Triton would otherwise choose a compiled kernel from each call's arguments. That takes longer than a small launch, and
on ROCm it picks another kernel for a storage of over 2 GB.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Launch = Callable[..., None]
"""Takes the number of programs, and then the kernel's arguments up to its constants."""


class Pointer:
    """Stands for any aligned tensor of a dtype. Triton can assume nothing about its size."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return 0


class Tiling(NamedTuple):
    block: int
    """How many numbers a program holds at once."""
    threads: int


def warp_size(device: torch.device) -> int:
    """32 threads on NVIDIA's GPUs, and 64 on AMD Instinct."""
    return torch.cuda.get_device_properties(device).warp_size if device.type == "cuda" else 32


def compiled(kernel: Any, device: torch.device, tiling: Tiling, *arguments: Any, **constants: Any) -> Launch:
    """In `arguments`, a dtype stands for a tensor. The constants must follow them in the kernel's signature."""
    constants["BLOCK"] = tiling.block
    values = [constants[name] for name in kernel.arg_names[len(arguments) :]]
    examples = [Pointer(argument) if isinstance(argument, torch.dtype) else argument for argument in arguments]
    warps = max(tiling.threads // warp_size(device), 1)
    # Threads branch on their sums, so all must round them alike: the compiler may fuse no multiplication on its own.
    ready = kernel.warmup(*examples, *values, grid=(1,), num_warps=warps, enable_fp_fusion=False)
    runnable = kernel if ready is None else ready  # Triton's interpreter compiles nothing.

    def launch(programs: int, *given: Any) -> None:
        runnable[programs, 1, 1](*given, *values)

    return launch
