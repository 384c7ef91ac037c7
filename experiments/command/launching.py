"""Hands jobs to Hydra's launcher, and shows their progress."""

import multiprocessing.resource_tracker
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from hydra.core.plugins import Plugins
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig

from ..display import progress
from ..settings import TrainSettings
from ..training import hardware
from .grid import Job
from .invocation import invocation

MOST_REQUEUES = 100
"""After Slurm's time limit. Hydra's own default is 0, although our runs resume."""


class Launching:
    def __init__(self, context: HydraContext, task: TaskFunction, config: DictConfig, at_most: int | None) -> None:
        """`at_most` jobs go to the launcher at a time."""
        self.context, self.task, self.config, self.at_most = context, task, config, at_most
        self.uses_joblib = config.hydra.launcher._target_.endswith("JoblibLauncher")
        self.launched = 0

    def launch(self, jobs: list[Job], title: str) -> None:
        if not jobs:
            return
        trainers = [job.settings.trainer for job in jobs if isinstance(job.settings, TrainSettings)]
        on_gpus = any(map(hardware.on_cuda, trainers))
        if on_gpus and self.uses_joblib and self.config.hydra.launcher.n_jobs == -1:
            self.config.hydra.launcher.n_jobs = hardware.gpu_count()
        if self.config.hydra.launcher.get("max_num_timeout") == 0 and "max_num_timeout" not in str(
            invocation.arguments
        ):
            self.config.hydra.launcher.max_num_timeout = MOST_REQUEUES
        launcher = Plugins.instance().instantiate_launcher(self.context, self.task, self.config)
        size = self.at_most if self.at_most and self.at_most > 0 else len(jobs)
        with (
            _progress_bar(title, [job.folder for job in jobs]) if trainers else nullcontext(),
            _workers_ignore_interrupts() if trainers and self.uses_joblib else nullcontext(),
        ):
            for first in range(0, len(jobs), size):
                batch = [job.overrides for job in jobs[first : first + size]]
                for outcome in launcher.launch(batch, initial_job_idx=self.launched):
                    _ = outcome.return_value  # Raises what the job raised.
                self.launched += len(batch)


@contextmanager
def _workers_ignore_interrupts() -> Iterator[None]:
    """Workers inherit this thread's signal mask, so they are deaf from their first instruction.

    The command still hears Ctrl-C, through the progress bar's thread, and ends them.
    """
    if os.name != "posix":
        yield
        return
    multiprocessing.resource_tracker.ensure_running()  # Starting it later would clear the mask.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


@contextmanager
def _progress_bar(title: str, folders: list[Path]) -> Iterator[None]:
    """Jobs run in other processes or on other machines, so the bar watches their result files."""

    def written(folder: Path) -> int:
        return (folder / "result.json").stat().st_mtime_ns if (folder / "result.json").exists() else 0

    before, stopped = {folder: written(folder) for folder in folders}, threading.Event()
    with progress(title, total=len(folders)) as bar:

        def update() -> None:
            bar.update(sum(written(folder) != then for folder, then in before.items()) - bar.n)

        def watch() -> None:
            while not stopped.wait(1):
                with suppress(OSError):  # A closed pipe is the main thread's to meet.
                    update()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            stopped.set()
            watcher.join()
            update()
