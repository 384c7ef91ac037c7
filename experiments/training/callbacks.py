"""What happens around a run's steps: its checkpoints, its progress bar, and the settings that its logger gets."""

import inspect
import signal
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from os import devnull
from pathlib import Path
from typing import Any

import lightning as L

from ..display import progress
from ..errors import Terminated


class Checkpoints(L.Callback):
    """Saves by the clock, so a short run never writes one, and on SIGTERM. `destination()` lends the file to write to.

    After SIGTERM the process ends, unless it had a handler of its own. submitit's lets the job run on to be requeued.
    """

    def __init__(self, destination: Callable[[], AbstractContextManager[Path]], seconds: float, at_end: bool) -> None:
        self.destination, self.seconds, self.at_end = destination, seconds, at_end
        self.saved_at, self.is_terminated = time.monotonic(), False
        self.earlier_handler = signal.getsignal(signal.SIGTERM)

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():  # Lightning puts the earlier handler back.
            signal.signal(signal.SIGTERM, self._note_the_signal)

    def _note_the_signal(self, *_: Any) -> None:
        self.is_terminated = True

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: Any, batch_idx: int) -> None:
        is_due = time.monotonic() - self.saved_at >= self.seconds
        if batch_idx and _on_any_rank(trainer, is_due or self.is_terminated):
            self._save(trainer)

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if _on_any_rank(trainer, self.at_end or self.is_terminated):
            self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        if trainer.is_global_zero:
            with self.destination() as path:
                trainer.save_checkpoint(path, weights_only=False)
        else:
            trainer.save_checkpoint(devnull, weights_only=False)  # Every rank takes part, and only the first writes.
        self.saved_at = time.monotonic()
        if _on_any_rank(trainer, self.is_terminated):
            self.is_terminated = False
            if callable(self.earlier_handler):
                self.earlier_handler(signal.SIGTERM, None)
            elif self.earlier_handler != signal.SIG_IGN:
                raise Terminated


def _on_any_rank(trainer: L.Trainer, condition: bool) -> bool:
    return trainer.strategy.reduce_boolean_decision(condition, all=False)


class Progress(L.Callback):
    """Lightning's own bar would write every tick into a redirected stdout."""

    def on_train_start(self, trainer: L.Trainer, module: Any) -> None:
        steps, is_silent = module.remaining_steps(), not trainer.is_global_zero
        self.bar = progress("Training", initial=steps.start, total=steps.stop, disable=is_silent)

    def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self.bar.set_description_str(f"Training, loss {float(outputs['loss']):.3f}", refresh=False)
        self.bar.update()

    def on_train_end(self, trainer: L.Trainer, module: Any) -> None:
        self.bar.close()

    def on_exception(self, trainer: L.Trainer, module: Any, exception: BaseException) -> None:
        if hasattr(self, "bar"):
            self.bar.close()


class LoggedSettings(L.Callback):
    """TensorBoard lists a run's settings only beside a metric, so they wait for the first validation loss."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings

    def on_train_batch_start(self, trainer: L.Trainer, module: Any, batch: Any, batch_idx: int) -> None:
        for logger in trainer.loggers if batch_idx == 0 else []:
            if "metrics" in inspect.signature(logger.log_hyperparams).parameters:
                logger.log_hyperparams(self.settings, metrics={"val_loss": module.history["metrics"][0]["val_loss"]})
            else:
                logger.log_hyperparams(self.settings)
