"""Spreads a sweep's jobs over a machine's GPUs."""

import functools
import itertools
import platform
from pathlib import Path

from filelock import FileLock, Timeout

from ..training import hardware


def take(out: Path) -> int:
    """Return the number of this process's GPU. Jobs end in any order, so a job's number would not tell a free one."""
    gpus = hardware.gpu_count()
    return _place(out)[0] % gpus if gpus > 1 else 0


@functools.cache  # The cache keeps the lock, and so the place, until the process ends.
def _place(out: Path) -> tuple[int, FileLock]:
    for place in itertools.count():
        lock = FileLock(out / ".cards" / f"{platform.node()}.{place}")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        break
    return place, lock
