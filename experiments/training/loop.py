"""Runs a `Learner` under Lightning's Trainer, and judges the outcome."""

import logging
import os
import warnings
from collections.abc import Sequence
from typing import Any

import lightning as L
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from ..errors import Terminated
from . import hardware
from .learner import Learner
from .options import Trainer


def fit(
    learner: Learner, callbacks: Sequence[L.Callback] = (), gpu: int | None = None, logger: Logger | None = None
) -> None:
    """Takes the learner's remaining steps. `gpu` says which GPU a run on one device takes."""
    if not learner.remaining_steps():
        return
    options = learner.options
    for name in "lightning.pytorch", "lightning.fabric":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")  # Advice on loader workers and idle devices.
        trainer = L.Trainer(
            accelerator=options.accelerator,
            devices=options.devices if gpu is None else [gpu],
            strategy="ddp" if options.devices > 1 else "auto",
            precision=options.precision,
            max_epochs=1,
            callbacks=list(callbacks),
            plugins=_cluster(options),
            logger=logger or False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
            use_distributed_sampler=False,
        )
        try:
            trainer.fit(learner)
        except SIGTERMException:  # Lightning would exit with status 0.
            raise Terminated from None
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # What Lightning makes of Ctrl-C.
                raise KeyboardInterrupt from None
            raise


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
        "seconds": (seconds := learner.step_seconds()) and seconds * history["step"],
        "parameters": sum(parameter.numel() for parameter in learner.parameters()),
        "muon_share": history.get("muon_share"),
    }
