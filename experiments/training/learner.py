"""The LightningModule that trains a model on its batches and keeps the history of its run."""

import math
import statistics
from collections.abc import Callable
from time import perf_counter
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from blocks.calls import quietly

from ..any_block import first_stack
from ..data.batches import Batches
from ..diagnostics import BlockMonitor, loss_rises, output_change
from .model import LanguageModel, mean_loss
from .optimizers import adamw, design_parameters, muon_share, muon_with_adamw
from .options import Optim, Trainer

FIRST_UPDATES = (1, 2, 4, 8)
LOGGED_POINTS, MONITORED_POINTS, EVALUATED_TOKENS = 50, 4, 2048
UNTIMED_STEPS = 10  # They load, compile and fill caches.
MOST_SKIPPED = 12  # Each takes a pass through the whole model.


def learning_rate(optim: Optim, step: int, max_steps: int) -> float:
    """A linear warm-up, the full rate until `hold_fraction` of the steps, then a fall to `final_lr_fraction` of it."""
    if step < optim.warmup_steps:
        return optim.lr * (step + 1) / optim.warmup_steps
    start = max(optim.warmup_steps, optim.hold_fraction * max_steps)
    fallen = max(step - start, 0) / (max_steps - start)
    remaining = 1 - fallen if optim.schedule == "linear" else (1 + math.cos(math.pi * fallen)) / 2
    return optim.lr * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * remaining)


class Learner(L.LightningModule):
    """It counts its own steps and validates by that count: Lightning's loops do not resume mid-epoch exactly."""

    def __init__(self, model: nn.Module, batches: Batches, optim: Optim, options: Trainer, seed: int) -> None:
        super().__init__()
        self.model, self.batches, self.optim, self.options, self.seed = model, batches, optim, options, seed
        self.history: dict[str, Any] = {"step": 0, "diverged": False, "losses": [], "metrics": [], "blocks": []}
        self._optimizer_state: dict[str, Any] | None = None
        self._monitor: BlockMonitor | None = None
        self._training_loss: Callable[[nn.Module, Tensor], Tensor] = mean_loss
        self._step_started, self._step_times = 0.0, list[float]()

    def restore(self, checkpoint: dict[str, Any]) -> None:
        self.load_state_dict(checkpoint["state_dict"])
        self.history, self._optimizer_state = checkpoint["history"], checkpoint["optimizer_states"][0]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        corpus, self.history["step_seconds"] = self.batches.corpus, self.step_seconds()
        checkpoint.update(history=self.history, global_step=self.history["step"])
        checkpoint.update(alphabet=corpus.alphabet, vocabulary_size=corpus.vocabulary_size)

    def step_seconds(self) -> float | None:
        """The median time of a training step, which leaves out the few that are compiled or measured."""
        if settled := self._step_times[UNTIMED_STEPS:]:
            return statistics.median(settled)
        return self.history.get("step_seconds") or min(self._step_times, default=None)

    def remaining_steps(self) -> range:
        if self.history["diverged"]:
            return range(0)
        return range(self.history["step"], self.options.max_steps)

    def train_dataloader(self) -> DataLoader:
        def own_share(step: Any) -> Tensor:
            """Under DDP each device takes its share of the same batch."""
            return self.batches.training(step)[self.global_rank :: self.trainer.world_size]

        steps: Any = self.remaining_steps()
        return DataLoader(steps, batch_size=None, collate_fn=own_share)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer: torch.optim.Optimizer
        if self.optim.name == "muon":
            optimizer = muon_with_adamw(
                self.model, self.optim, self.batches.first_validation(1)[:, :-1].to(self.device)
            )
            self.history["muon_share"] = muon_share(optimizer)
        else:
            optimizer = adamw(self.model.parameters(), self.optim, design_parameters(self.model))
        if self._optimizer_state:
            optimizer.load_state_dict(self._optimizer_state)
        return optimizer

    def on_train_start(self) -> None:
        if self.options.compile:  # A function and not the model, whose keys in a checkpoint would change.
            torch.compiler.reset()  # A sweep's worker would reach the limit of graphs, and go on without compiling.
            self._training_loss = torch.compile(mean_loss, dynamic=False)
        if self.history["step"] == 0:
            self._record(0, {"val_loss": self.validation_loss()})
            if self.options.diagnostics:
                self.history["initial_output"] = self._probe_output().cpu()
        self._step_started = perf_counter()

    def training_step(self, windows: Tensor) -> Tensor:
        step = self.history["step"]
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = learning_rate(self.optim, step, self.options.max_steps) * group.get("lr_scale", 1)
        # A resumed run then draws the same dropout, and so does a user's module that draws anything.
        seed = int(np.random.SeedSequence([self.seed, step, self.global_rank]).generate_state(1)[0])
        if self.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # Quicker than seeding every kind of device.
        else:
            torch.manual_seed(seed)
        if self.options.diagnostics and (step == 0 or self._is_due(step + 1, MONITORED_POINTS)):
            self._start_monitor()
        if self._monitor:  # A compiled graph would not see its hooks.
            return mean_loss(self.model, windows)
        return self._training_loss(self.model, windows)

    def _start_monitor(self) -> None:
        """A user's own model has blocks that can be measured only if it holds a stack of ours, or is rewired."""
        if blocks := first_stack(self.model):
            self._monitor = BlockMonitor(blocks)
            self._monitor.start()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._monitor:
            self._monitor.stop()
            if self.history["step"] + 1 == self.options.max_steps:
                self._add_loss_rises(self._monitor)
            self.history["blocks"] += [{"step": self.history["step"], **row} for row in self._monitor.rows]
            self._monitor = None
        if self.optim.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.optim.clip)

    def _add_loss_rises(self, monitor: BlockMonitor) -> None:
        depth = len(monitor.blocks)
        places = np.linspace(0, depth - 1, min(depth, MOST_SKIPPED)).round().astype(int)
        windows = next(self.batches.validation(EVALUATED_TOKENS)).to(self.device)
        rises = loss_rises(self, [monitor.blocks[place] for place in places], lambda: mean_loss(self.model, windows))
        for place, rise in zip(places, rises, strict=True):
            monitor.rows[place]["loss_rise"] = rise

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        history, options = self.history, self.options
        step = history["step"] = history["step"] + 1
        loss = float(self.trainer.strategy.reduce(outputs["loss"]))
        self._step_times.append(perf_counter() - self._step_started)  # Reading the loss has waited for a GPU.
        history["losses"].append(loss)
        row = {}
        if options.diagnostics and step in FIRST_UPDATES:
            row["output_change"] = output_change(history["initial_output"], self._probe_output())
        if self._is_due(step, options.evaluations):
            row["val_loss"] = self.validation_loss()
        if not math.isfinite(loss + row.get("val_loss", 0)):
            history["diverged"] = self.trainer.should_stop = True
        if self._is_due(step, LOGGED_POINTS) or history["diverged"]:
            row["train_loss"] = statistics.mean(history["losses"])
            row["lr"] = self.trainer.optimizers[0].param_groups[0]["lr"]
            history["losses"] = []
        if row:
            self._record(step, row)
        self._step_started = perf_counter()

    def _record(self, step: int, row: dict[str, float]) -> None:
        self.history["metrics"].append({"step": step, **row})
        if self.logger:
            self.logger.log_metrics(row, step)

    def validation_loss(self) -> float:
        with quietly(self):
            batches = self.batches.validation(EVALUATED_TOKENS)
            total = torch.stack([mean_loss(self.model, batch.to(self.device)) * len(batch) for batch in batches]).sum()
        return total.item() / self.batches.validation_windows

    def _probe_output(self) -> Tensor:
        ids = self.batches.first_validation(4)[:, :-1].to(self.device)
        output = self.model.hidden if isinstance(self.model, LanguageModel) else self.model
        with quietly(self):
            return output(ids)

    def _is_due(self, step: int, times: int) -> bool:
        """True at `times` evenly spread steps, the last step among them."""
        steps = self.options.max_steps
        return step * times // steps > (step - 1) * times // steps
