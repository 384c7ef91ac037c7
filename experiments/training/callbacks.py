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

SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR2") if hasattr(signal, name)]
"""The second is how submitit announces Slurm's time limit, or a preemption."""


class Checkpoints(L.Callback):
    """Saves by the clock, so a short run never writes one, and on a signal. `destination()` lends the file to write to.

    After a signal the process ends, unless it had a handler of its own, which then runs. submitit's requeues the job.
    """

    def __init__(self, destination: Callable[[], AbstractContextManager[Path]], seconds: float, at_end: bool) -> None:
        self.destination, self.seconds, self.at_end = destination, seconds, at_end
        self.saved_at = time.monotonic()
        self.received: list[int] = []
        self.earlier_handlers = {number: signal.getsignal(number) for number in SIGNALS}

    def on_train_start(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if threading.current_thread() is threading.main_thread():  # Lightning puts the earlier handlers back.
            for number in SIGNALS:
                signal.signal(number, lambda number, _: self.received.append(number))

    def on_train_batch_start(self, trainer: L.Trainer, module: L.LightningModule, batch: Any, batch_idx: int) -> None:
        is_due = time.monotonic() - self.saved_at >= self.seconds
        if batch_idx and _on_any_rank(trainer, is_due or bool(self.received)):
            self._save(trainer)

    def on_train_end(self, trainer: L.Trainer, module: L.LightningModule) -> None:
        if _on_any_rank(trainer, self.at_end or bool(self.received)):
            self._save(trainer)

    def _save(self, trainer: L.Trainer) -> None:
        if trainer.is_global_zero:
            with self.destination() as path:
                trainer.save_checkpoint(path, weights_only=False)
        else:
            trainer.save_checkpoint(devnull, weights_only=False)  # Every rank takes part, and only the first writes.
        self.saved_at = time.monotonic()
        for number, handler in self.earlier_handlers.items():
            if _on_any_rank(trainer, number in self.received):
                self.received = [other for other in self.received if other != number]
                if callable(handler):
                    handler(number, None)
                elif handler != signal.SIG_IGN:
                    raise Terminated(number)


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
