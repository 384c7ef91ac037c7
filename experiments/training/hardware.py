"""What this machine offers a run: its GPUs, its memory, and the processes that Slurm started."""

import os
from pathlib import Path

import psutil
import torch

from ..errors import UserError
from .options import Trainer

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def gpu_count() -> int:
    return torch.cuda.device_count()


def on_cuda(options: Trainer) -> bool:
    return options.accelerator != "cpu" and gpu_count() > 0


def check_accelerator(options: Trainer) -> None:
    apples = options.accelerator == "gpu" and torch.backends.mps.is_available()
    if options.accelerator != "cpu" and not apples and options.devices > gpu_count():
        raise UserError(
            f"trainer.accelerator={options.accelerator} with trainer.devices={options.devices}, "
            f"but PyTorch sees {gpu_count()} CUDA devices here."
        )


def memory_bytes(options: Trainer, gpu: int) -> int:
    """All that one process of the run could get, whatever is in use just now."""
    if on_cuda(options):
        return torch.cuda.get_device_properties(gpu).total_memory
    return min([psutil.virtual_memory().total, *_cgroup_limits()]) // options.devices


def _cgroup_limits() -> list[int]:
    """Containers and Slurm limit memory this way, on the process's own group or one above it."""
    limits = []
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []:
        own = Path(line.split(":", 2)[2].lstrip("/"))
        for group in own, *own.parents:
            for file in CGROUPS / group / "memory.max", CGROUPS / "memory" / group / "memory.limit_in_bytes":
                if os.access(file, os.R_OK) and (limit := file.read_text().strip()).isdigit():
                    limits.append(int(limit))
    return limits


def started_by_srun() -> int:
    """How many copies of this command srun started. SLURM_NTASKS is only how many the allocation allows."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def check_slurm(options: Trainer) -> None:
    tasks = started_by_srun()
    if 1 not in (tasks, options.devices) and tasks != options.devices:
        raise UserError(f"srun started {tasks} tasks for trainer.devices={options.devices}. Start as many, or one.")


def rank(options: Trainer) -> int:
    """This process's place among those of a run on several devices."""
    if started_by_srun() == options.devices:
        return int(os.environ.get("SLURM_PROCID", 0))
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)
