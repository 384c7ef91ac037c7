"""`experiment=train`, and each job of a sweep: one run in its folder, done once however often it is asked for."""

import functools
import multiprocessing
import os
import signal
import threading
import time
import traceback
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from filelock import FileLock
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from ..errors import UserError
from ..store import files
from . import assembly
from .identity import identity, run_id
from .invocation import invocation
from .settings import TrainSettings

METRICS = ["step", "train_loss", "val_loss", "lr", "output_change"]


def run(settings: TrainSettings, folder: Path) -> None:
    alone, name = HydraConfig.get().mode != RunMode.MULTIRUN, run_id(settings)
    check_devices(settings, alone)
    if threads := settings.trainer.threads or (None if alone else 1):
        torch.set_num_threads(threads)
    if alone:
        invocation.out = settings.out
    elif multiprocessing.parent_process():
        _end_with_parent()
    files.check_owner(folder, name)
    rank = int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or os.environ.get("SLURM_PROCID") or 0)
    if rank and settings.trainer.devices > 1:
        if not _finished(folder):  # A further rank of DDP trains, and leaves the folder to the first.
            _train(settings, folder, alone, identity(settings)["data"]["sha256"])
        return

    with FileLock(folder / ".lock"):  # Another command, or a worker that outlived one, may be on this run.
        files.check_owner(folder, name)
        result = _finished(folder) or _attempt(settings, folder, name, alone)
        if not alone and result["status"] != "failed":
            (folder / "last.ckpt").unlink(missing_ok=True)
    if alone and result["status"] == "failed":
        raise UserError(f"the run failed with {result['error']}\nIts traceback is in {folder / 'result.json'}")
    if alone:
        loss = "not finite" if result["val_loss"] is None else f"{result['val_loss']:.4f}"
        print(
            f"{result['status']}: validation loss {loss} (character frequencies alone: {result['frequency_loss']:.4f})"
        )
        print(f"Results: {folder}")


def check_devices(settings: TrainSettings, alone: bool) -> None:
    trainer = settings.trainer
    if trainer.devices > 1 and not alone:
        raise UserError(f"a sweep takes one device a job, got trainer.devices={trainer.devices}. Train that run alone.")
    if settings.data.batch_size % trainer.devices:
        raise UserError(f"trainer.devices={trainer.devices} must divide data.batch_size={settings.data.batch_size}.")


def _finished(folder: Path) -> dict[str, Any] | None:
    result = files.read_json(folder / "result.json")
    return result if result and result["status"] != "failed" else None


def _attempt(settings: TrainSettings, folder: Path, name: str, alone: bool) -> dict[str, Any]:
    for leftover in folder.glob(".*.partial"):
        leftover.unlink()
    files.claim(folder, name, settings)
    started, known = time.monotonic(), identity(settings)
    try:
        result, history = _train(settings, folder, alone, known["data"]["sha256"])
        files.write_csv(folder / "metrics.csv", pd.DataFrame(history["metrics"], columns=METRICS))
        if history["blocks"]:
            files.write_csv(folder / "diagnostics.csv", pd.DataFrame(history["blocks"]))
    except Exception as error:  # Recorded, so that one run cannot stop a sweep.
        message = f"{type(error).__name__}: {error}"
        result = {"status": "failed", "val_loss": None, "error": message, "traceback": traceback.format_exc()}
    hydra = HydraConfig.get()
    config_dirs = [s.path for s in hydra.runtime.config_sources if s.provider == "command-line"]
    result |= {
        "seconds": time.monotonic() - started,
        "data_path": settings.data.path,
        "data_sha256": known["data"]["sha256"],
        "settings": known,
        "arguments": [f"--config-dir={path}" for path in config_dirs] + list(hydra.overrides.task),
    }
    files.write_result(folder, result)
    return result


def _train(settings: TrainSettings, folder: Path, alone: bool, sha256: str) -> tuple[dict[str, Any], dict[str, Any]]:
    from ..training.loop import (
        Checkpoints,
        fit,
        outcome,
    )  # Lightning takes seconds, and a finished run needs none of it.

    learner, checkpoint = assembly.build_learner(settings), folder / "last.ckpt"
    if learner.batches.corpus.sha256 != sha256:
        raise UserError(f"{settings.data.path} changed as the run was starting.")
    if checkpoint.exists():
        learner.restore(torch.load(checkpoint, "cpu", weights_only=True))
    saving = Checkpoints(lambda: files.replacing(checkpoint), settings.trainer.checkpoint_seconds, at_end=alone)
    fit(learner, saving, alone)
    return outcome(learner), learner.history


@functools.cache
def _end_with_parent() -> None:
    """A joblib worker leaves Ctrl-C to the command, and does not train on after the command is killed."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent: Any = multiprocessing.parent_process()

    def watch() -> None:
        while os.getppid() == parent.pid:
            time.sleep(0.2)
        os._exit(1)

    if os.name == "posix":
        threading.Thread(target=watch, daemon=True).start()
