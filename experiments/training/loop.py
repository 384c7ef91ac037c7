"""Runs a `Learner` under Lightning's Trainer, and judges the outcome."""

import logging
import os
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import lightning as L
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from . import hardware
from .learner import Learner
from .options import Trainer


class Checkpoints(L.Callback):
    """Saves by the clock, so a short run never writes one. `destination()` lends the file to write to."""

    def __init__(self, destination: Callable[[], AbstractContextManager[Path]], seconds: float, at_end: bool) -> None:
        self.destination, self.seconds, self.at_end = destination, seconds, at_end
        self.saved_at = time.monotonic()

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx and trainer.strategy.broadcast(time.monotonic() - self.saved_at >= self.seconds):
            self._save(trainer)

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if self.at_end:
            self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        if trainer.is_global_zero:
            with self.destination() as path:
                trainer.save_checkpoint(path, weights_only=False)
        else:
            trainer.save_checkpoint(os.devnull, weights_only=False)  # Every rank takes part, and only the first writes.
        self.saved_at = time.monotonic()


def fit(
    learner: Learner,
    checkpoints: Checkpoints | None = None,
    alone: bool = False,
    card: int | None = None,
    logger: Logger | None = None,
) -> None:
    """Takes the learner's remaining steps. A run that is `alone`, not one of many, shows a progress bar.

    `card` says which GPU a run on one device takes.
    """
    if not learner.remaining_steps():
        return
    options = learner.options
    callbacks: list[L.Callback] = [TQDMProgressBar(refresh_rate=10)] if alone else []
    if checkpoints:
        callbacks.append(checkpoints)
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Advice on loader workers and idle devices.
        trainer = L.Trainer(
            accelerator=options.accelerator,
            devices=options.devices if card is None else [card],
            strategy="ddp" if options.devices > 1 else "auto",
            precision=options.precision,
            max_epochs=1,
            callbacks=callbacks,
            plugins=_cluster(options),
            logger=logger or False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=alone,
            use_distributed_sampler=False,
        )
        try:
            trainer.fit(learner)
        except SIGTERMException:  # Lightning would exit with status 0.
            raise SystemExit(143) from None
        except SystemExit:  # What Lightning makes of Ctrl-C.
            raise KeyboardInterrupt from None


def _cluster(options: Trainer) -> ClusterEnvironment:
    """Lightning would take any Slurm allocation for a promise that srun has started one process for each task."""
    if options.devices > 1 and hardware.started_by_srun() == options.devices:
        os.environ.setdefault("SLURM_NTASKS_PER_NODE", str(options.devices))  # Lightning refuses a plain --ntasks.
        return SLURMEnvironment(auto_requeue=False)  # It would resume from checkpoints of its own.
    if options.devices > 1 and TorchElasticEnvironment.detect():
        return TorchElasticEnvironment()
    return LightningEnvironment()


def outcome(learner: Learner) -> dict[str, Any]:
    history, frequency_loss = learner.history, learner.batches.frequency_loss()
    val_loss = None if history["diverged"] else history["metrics"][-1]["val_loss"]
    status = "diverged"
    if val_loss is not None:
        status = "learned" if val_loss <= 0.95 * frequency_loss else "collapsed"
    return {
        "status": status,
        "val_loss": val_loss,
        "initial_loss": history["metrics"][0]["val_loss"],
        "frequency_loss": frequency_loss,
        "steps": history["step"],
        "parameters": sum(parameter.numel() for parameter in learner.parameters()),
    }
