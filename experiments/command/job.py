"""`experiment=train`, and each job of a sweep: one run in its folder, done once however often it is asked for."""

import functools
import importlib
import multiprocessing
import os
import sys
import threading
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import pandas as pd
import torch
from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from hydra.utils import to_absolute_path

from ..data import repeats
from ..errors import Damaged, UserError
from ..report import cautions
from ..settings import TASK_MODULES, USER_GROUPS, Settings, TrainSettings
from ..store import files, names, ownership, runs
from ..training import hardware
from . import assembly, gpus, preflight, user_code
from .identity import identity
from .invocation import invocation

Choices = dict[str, str]
"""A job's overrides: each value as Hydra would read it, by key."""


@dataclass
class Job:
    settings: Settings
    identity: dict[str, Any]
    name: str
    folder: Path
    choices: Choices
    stage: runs.Stage = "test"

    @classmethod
    def of(cls, settings: Settings, folder: Path, choices: Choices) -> Self:
        known = identity(settings)
        return cls(settings, known, names.run_name(known), folder, choices)

    @property
    def training(self) -> TrainSettings:
        assert isinstance(self.settings, TrainSettings)
        return self.settings

    @functools.cached_property
    def values(self) -> dict[str, Any]:
        return names.flattened(self.identity)

    @functools.cached_property
    def tuning(self) -> str:
        return names.tuning_name(self.identity)


def perform(job: Job) -> None:
    """One job of a sweep, in the process that the launcher has given it."""
    if job.settings.task != "train":
        importlib.import_module(TASK_MODULES[job.settings.task], "blocks.experiments").run(job.settings, job.folder)
    else:
        _once(job, alone=False)


def run(settings: TrainSettings, folder: Path) -> None:
    preflight.check_options(settings, alone=True)
    invocation.out, job = settings.out, Job.of(settings, folder, {})
    if settings.trainer.threads:
        torch.set_num_threads(settings.trainer.threads)
    ownership.check_run_folder(folder, job.name, settings.model_dump(mode="json"))  # Before a lock is left there.
    if settings.trainer.devices == 1 or not hardware.rank(settings.trainer):
        _once(job, alone=True)
        _print_result(folder)
    elif not runs.finished_result(folder):  # A further rank of DDP trains, and leaves the folder to the first.
        _train(settings, folder, job.identity, alone=True)


def settle_in(settings: TrainSettings) -> int | None:
    """Prepares a sweep's worker, and returns the number of its GPU."""
    if multiprocessing.parent_process():
        _end_with_parent()
    torch.set_num_threads(settings.trainer.threads or 1)
    return (
        None
        if settings.trainer.accelerator == "cpu"
        else gpus.take(Path(to_absolute_path(HydraConfig.get().sweep.dir)))
    )


def _once(job: Job, alone: bool) -> None:
    config = job.settings.model_dump(mode="json")
    with FileLock(job.folder / ".lock"):  # Another command, or a worker that outlived one, may be on this run.
        ownership.check_run_folder(job.folder, job.name, config)
        try:
            is_done = (result := runs.read_result(job.folder)) and result.status != "failed"
        except Damaged as damage:
            is_done = False
            print(f"{damage}. Doing that run again.", file=sys.stderr)
        if not is_done:
            if alone:  # Before the folder is taken. In a sweep the refusal is the run's result.
                preflight.check_here(job.training)
            ownership.claim_run_folder(job.folder, job.name, config)
            _attempt(job, alone)


def _attempt(job: Job, alone: bool) -> None:
    settings, folder, known = job.training, job.folder, job.identity
    try:
        with user_code.exit_as_error():
            result, history = _train(settings, folder, known, alone)
        for name, rows in ("metrics.csv", history["metrics"]), ("diagnostics.csv", history["blocks"]):
            if rows:
                files.write_bytes(folder / name, files.as_csv(pd.DataFrame(rows, columns=runs.TABLES[name])))
    except BrokenPipeError:  # The progress bar's reader has gone, which is no fault of the run.
        raise
    except Exception as error:  # Recorded, so that one run cannot stop a sweep.
        if type(error).__module__.startswith("submitit"):  # Its time is up, and the same command resumes it.
            raise
        message = user_code.describe(error)
        result = {"status": "failed", "val_loss": None, "error": message, "traceback": traceback.format_exc()}
    hydra = HydraConfig.get()
    config_dirs = [source.path for source in hydra.runtime.config_sources if source.provider == "command-line"]
    result |= {
        **names.place_of(known),
        "stage": job.stage,
        "data_path": settings.data.path,
        "val_path": settings.data.val_path,
        "data_sha256": known["data"]["sha256"],
        "settings": known,
        "arguments": [f"--config-dir={path}" for path in config_dirs] + list(hydra.overrides.task),
    }
    files.write_result(folder, result)
    if not (alone or settings.trainer.keep_checkpoints or result["status"] == "failed"):
        (folder / "last.ckpt").unlink(missing_ok=True)


def _train(
    settings: TrainSettings, folder: Path, known: dict[str, Any], alone: bool
) -> tuple[dict[str, Any], dict[str, Any]]:
    gpu = None if alone else settle_in(settings)
    if not alone:
        preflight.check_here(settings, gpu or 0)

    # Lightning takes seconds to import, and a finished run needs none of it.
    from ..training.callbacks import Checkpoints, LoggedSettings, Progress
    from ..training.loop import fit, outcome

    learner, checkpoint = assembly.build_learner(settings), folder / "last.ckpt"
    corpus = learner.batches.corpus
    if (corpus.sha256, corpus.val_sha256) != (known["data"]["sha256"], known["data"].get("val_sha256")):
        raise UserError("the data changed as the run was starting.")
    for group in USER_GROUPS:
        if (choice := getattr(settings, group)) and user_code.fingerprint(choice) != known[group].get("code"):
            raise UserError(f"the code of {group}={choice.name} changed as the run was starting.")
    if checkpoint.exists():
        try:
            learner.restore(files.read_checkpoint(checkpoint))
        except Damaged as damage:
            print(f"{damage}. Starting that run again.", file=sys.stderr)
    kept = alone or settings.trainer.keep_checkpoints
    saving = Checkpoints(lambda: files.replacing(checkpoint), settings.trainer.checkpoint_seconds, at_end=kept)
    callbacks = [saving, LoggedSettings(names.flattened(known)), *([Progress()] if alone else [])]
    logger = assembly.build_logger(settings, folder)
    try:
        fit(learner, callbacks, gpu, logger)
    finally:
        if finish := getattr(getattr(logger, "experiment", None), "finish", None):
            finish()  # Or Weights & Biases would add this worker's next job to the same run.
    repeated = {"repeated_share": repeats.repeated_share(corpus)} if alone else {}
    return outcome(learner) | repeated, learner.history


def _print_result(folder: Path) -> None:
    result = runs.read_result(folder)
    assert result
    if result.status == "failed":
        raise UserError(f"the run failed with {result.error}\nIts traceback is in {folder / 'result.json'}")
    loss = "not finite" if result.val_loss is None else f"{result.val_loss:.4f}"
    print(f"{result.status}: validation loss {loss} (frequencies alone: {result.frequency_loss:.4f})")
    for caution in cautions.about_repeats(result.repeated_share or 0):
        print(f"Caution: {caution}")
    print(f"Results: {folder}")


@functools.cache
def _end_with_parent() -> None:
    """A joblib worker does not train on after the command is killed."""
    parent: Any = multiprocessing.parent_process()

    def watch() -> None:
        while os.getppid() == parent.pid:
            time.sleep(0.2)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
