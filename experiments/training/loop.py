"""Runs a `Learner` under Lightning's Trainer, from its last checkpoint, and judges the outcome."""

import logging
import time
import warnings
from pathlib import Path
from typing import Any

import lightning as L
import torch
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ..command.settings import TrainSettings
from ..store.files import replacing
from .learner import Learner


class Checkpoints(L.Callback):
    """Saves by the clock, so a short run never writes one."""

    def __init__(self, path: Path, seconds: float, at_end: bool) -> None:
        self.path, self.seconds, self.at_end, self.saved_at = path, seconds, at_end, time.monotonic()

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: Any, batch_idx: int) -> None:
        if batch_idx and trainer.strategy.broadcast(time.monotonic() - self.saved_at >= self.seconds):
            self._save(trainer)

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if self.at_end:
            self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        if trainer.is_global_zero:
            with replacing(self.path) as partial:
                trainer.save_checkpoint(partial, weights_only=False)
        else:
            trainer.save_checkpoint(self.path, weights_only=False)  # Every rank takes part, and only the first writes.
        self.saved_at = time.monotonic()


def fit(settings: TrainSettings, checkpoint: Path | None = None, alone: bool = False) -> Learner:
    """A run that is `alone`, not one of many, shows a progress bar and keeps its last checkpoint."""
    saved = torch.load(checkpoint, "cpu", weights_only=True) if checkpoint and checkpoint.exists() else None
    learner, options = Learner(settings, saved), settings.trainer
    if not learner.text.steps:
        return learner
    callbacks: list[L.Callback] = [TQDMProgressBar(refresh_rate=10)] if alone else []
    if checkpoint:
        callbacks.append(Checkpoints(checkpoint, options.checkpoint_seconds, at_end=alone))
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Advice on loader workers and idle devices.
        trainer = L.Trainer(
            accelerator=options.accelerator,
            devices=options.devices,
            strategy="ddp" if options.devices > 1 else "auto",
            precision=options.precision,
            max_epochs=1,
            callbacks=callbacks,
            plugins=None if alone else LightningEnvironment(),  # On Slurm, submitit alone requeues a sweep's jobs.
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=alone,
            use_distributed_sampler=False,
        )
        try:
            trainer.fit(learner, datamodule=learner.text)
        except SIGTERMException:  # Lightning would exit with status 0.
            raise SystemExit(143) from None
        except SystemExit:  # What Lightning makes of Ctrl-C.
            raise KeyboardInterrupt from None
    return learner


def outcome(learner: Learner) -> dict[str, Any]:
    history, frequency_loss = learner.history, learner.text.frequency_loss()
    val_loss = None if history["diverged"] else history["metrics"][-1]["val_loss"]
    return {
        "status": "diverged" if val_loss is None else "learned" if val_loss <= 0.95 * frequency_loss else "collapsed",
        "val_loss": val_loss,
        "initial_loss": history["metrics"][0]["val_loss"],
        "frequency_loss": frequency_loss,
        "steps": history["step"],
    }
