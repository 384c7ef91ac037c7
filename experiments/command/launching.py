"""Hands jobs to Hydra's launcher, and shows their progress."""

import copy
import multiprocessing.resource_tracker
import os
import pickle
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import DictConfig, open_dict

from ..display import progress
from ..settings import TrainSettings
from ..training import hardware
from . import user_code
from .invocation import invocation
from .job import Job, perform

PACKED = "hydra.addnorm_job="
"""A launcher takes each job as a list of overrides. The last of ours holds the checked job itself."""
MOST_REQUEUES = 100
"""After Slurm's time limit. Hydra's own default is 0, although our runs resume."""


class Unpacking:
    """Stands for Hydra's loader in the launcher, which would compose each job again."""

    def load_sweep_config(self, sweep: DictConfig, overrides: list[str]) -> DictConfig:
        config, job = copy.deepcopy(sweep), _unpacked(overrides)
        with open_dict(config):  # For Hydra's own settings and callbacks, which may refer to the job's.
            for name, section in job.settings.model_dump(mode="json", exclude={"out"}).items():
                config[name] = section
        config.hydra.sweep.subdir = os.path.relpath(job.folder, config.hydra.sweep.dir)
        config.hydra.overrides.task = overrides[:-1]
        config.hydra.overrides.hydra.append(overrides[-1])
        return config


def _packed(job: Job) -> list[str]:
    return [*(f"{key}={value}" for key, value in job.choices.items()), PACKED + pickle.dumps(job).hex()]


def _unpacked(overrides: Any) -> Job:
    return pickle.loads(bytes.fromhex(overrides[-1].removeprefix(PACKED)))


def _task(call: Callable[[Job], Any], _: DictConfig) -> Any:
    hydra = HydraConfig.get()
    with user_code.exit_as_error():  # Hydra's folder holds under hydra.job.chdir too.
        return call(replace(_unpacked(hydra.overrides.hydra), folder=Path(hydra.runtime.output_dir)))


class Launching:
    def __init__(self, context: HydraContext, config: DictConfig, at_most: int | None) -> None:
        """`at_most` jobs go to the launcher at a time."""
        loader: Any = Unpacking()
        self.context, self.config, self.at_most = HydraContext(loader, context.callbacks), config, at_most
        self.uses_joblib = config.hydra.launcher._target_.endswith("JoblibLauncher")
        self.out, self.launched = Path(config.hydra.sweep.dir), 0

    def launch(self, jobs: list[Job], title: str = "", call: Callable[[Job], Any] = perform) -> list[Any]:
        """Returns what `call` gives for each job. With a title, a bar counts the runs that have ended."""
        if not jobs:
            return []
        trainers = [job.settings.trainer for job in jobs if isinstance(job.settings, TrainSettings)]
        on_gpus = any(map(hardware.on_cuda, trainers))
        if on_gpus and self.uses_joblib and self.config.hydra.launcher.n_jobs == -1:
            self.config.hydra.launcher.n_jobs = hardware.gpu_count()
        if self.config.hydra.launcher.get("max_num_timeout") == 0 and "max_num_timeout" not in str(
            invocation.arguments
        ):
            self.config.hydra.launcher.max_num_timeout = MOST_REQUEUES
        launcher = Plugins.instance().instantiate_launcher(self.context, partial(_task, call), self.config)
        size, results = self.at_most if self.at_most and self.at_most > 0 else len(jobs), []
        with (
            _progress_bar(title, [job.folder for job in jobs]) if title else nullcontext(),
            _workers_ignore_interrupts() if title and self.uses_joblib else nullcontext(),
        ):
            for first in range(0, len(jobs), size):
                outcomes = launcher.launch(
                    list(map(_packed, jobs[first : first + size])), initial_job_idx=self.launched
                )
                results += [outcome.return_value for outcome in outcomes]  # Raises what the job raised.
                self.launched += len(outcomes)
        return results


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
