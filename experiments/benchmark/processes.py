"""Runs a measurement in a process of its own, because glibc reads its allocator's settings only at the start."""

import multiprocessing
import os
import platform
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar
from unittest.mock import patch

import torch

# With glibc's defaults a large freed tensor goes back to the system, and the next one pays page faults.
KEEP_FREED_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}
HAS_GLIBC = platform.libc_ver()[0] == "glibc"
Result = TypeVar("Result")


def in_fresh_process(
    measure: Callable[..., Result], *arguments: Any, allocator: str = "kept", threads: int | None = None
) -> Result:
    """`allocator` is "default", or "kept" to keep freed memory. `threads` limits PyTorch to that many."""
    environment = {name: value for name, value in os.environ.items() if name not in KEEP_FREED_MEMORY}
    with (
        patch.dict(os.environ, environment | (KEEP_FREED_MEMORY if allocator == "kept" else {}), clear=True),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        if threads is not None:
            pool.submit(torch.set_num_threads, threads).result()
        return pool.submit(measure, *arguments).result()
