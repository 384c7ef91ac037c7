"""The LightningModule that trains a `CharacterModel` and keeps the history of its run."""

import math
import statistics
from typing import Any

import lightning as L
import numpy as np
import torch
from torch import Tensor

from ..command.settings import Optim, TrainSettings
from ..diagnostics import BlockMonitor, output_change, quiet_output
from .batches import TextData
from .model import CharacterModel

FIRST_UPDATES = (1, 2, 4, 8)
LOGGED_POINTS, MONITORED_POINTS, EVALUATED_TOKENS = 50, 4, 2048


def learning_rate(optim: Optim, step: int, max_steps: int) -> float:
    """A linear warm-up, then a cosine down to `final_lr_fraction` of the rate."""
    if step < optim.warmup_steps:
        return optim.lr * (step + 1) / optim.warmup_steps
    remaining = (1 + math.cos(math.pi * (step - optim.warmup_steps) / (max_steps - optim.warmup_steps))) / 2
    return optim.lr * (optim.final_lr_fraction + (1 - optim.final_lr_fraction) * remaining)


def make_optimizer(model: torch.nn.Module, optim: Optim) -> torch.optim.Optimizer:
    matrices = [parameter for parameter in model.parameters() if parameter.dim() > 1]
    vectors = [parameter for parameter in model.parameters() if parameter.dim() <= 1]
    groups = [{"params": matrices, "weight_decay": optim.weight_decay}, {"params": vectors, "weight_decay": 0.0}]
    return torch.optim.AdamW(groups, lr=optim.lr, betas=optim.betas, fused=True)


class Learner(L.LightningModule):
    """It counts its own steps and validates by that count: Lightning's loops do not resume mid-epoch exactly."""

    def __init__(self, settings: TrainSettings, checkpoint: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.settings = settings
        self.text = TextData(settings.data, settings.seed)
        self.model = CharacterModel(settings, len(self.text.corpus.alphabet))
        self.history: dict[str, Any] = {"step": 0, "diverged": False, "losses": [], "metrics": [], "blocks": []}
        self._optimizer_state = checkpoint["optimizer_states"][0] if checkpoint else None
        self._monitor: BlockMonitor | None = None
        if checkpoint:
            self.load_state_dict(checkpoint["state_dict"])
            self.history = checkpoint["history"]
        self.text.steps = range(0 if self.history["diverged"] else settings.trainer.max_steps)[self.history["step"] :]

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = make_optimizer(self.model, self.settings.optim)
        if self._optimizer_state:
            optimizer.load_state_dict(self._optimizer_state)
        return optimizer

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint.update(history=self.history, global_step=self.history["step"], alphabet=self.text.corpus.alphabet)

    def on_train_start(self) -> None:
        if self.history["step"] == 0:
            self.history["metrics"].append({"step": 0, "val_loss": self.validation_loss()})
            if self.settings.trainer.diagnostics:
                self.history["initial_output"] = self._probe_output().cpu()

    def training_step(self, windows: Tensor) -> Tensor:
        settings, step = self.settings, self.history["step"]
        for group in self.trainer.optimizers[0].param_groups:
            group["lr"] = learning_rate(settings.optim, step, settings.trainer.max_steps)
        # A resumed run then draws the same dropout, and so does a user's module that draws anything.
        seed = int(np.random.SeedSequence([settings.seed, step, self.global_rank]).generate_state(1)[0])
        (torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed)(seed)
        if settings.trainer.diagnostics and (step == 0 or self._is_due(step + 1, MONITORED_POINTS)):
            self._monitor = BlockMonitor(self.model.stack).__enter__()
        return self.model(windows)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self._monitor:
            self._monitor.__exit__()
            self.history["blocks"] += [{"step": self.history["step"], **row} for row in self._monitor.rows]
            self._monitor = None
        if self.settings.optim.clip:
            torch.nn.utils.clip_grad_norm_(self.parameters(), self.settings.optim.clip, foreach=True)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        history, trainer = self.history, self.settings.trainer
        step = history["step"] = history["step"] + 1
        loss = float(self.trainer.strategy.reduce(outputs["loss"]))
        history["losses"].append(loss)
        row = {}
        if trainer.diagnostics and step in FIRST_UPDATES:
            row["output_change"] = output_change(history["initial_output"], self._probe_output())
        if self._is_due(step, trainer.evaluations):
            row["val_loss"] = self.validation_loss()
        if not math.isfinite(loss + row.get("val_loss", 0)):
            history["diverged"] = self.trainer.should_stop = True
        if self._is_due(step, LOGGED_POINTS) or history["diverged"]:
            row["train_loss"] = statistics.mean(history["losses"])
            row["lr"] = self.trainer.optimizers[0].param_groups[0]["lr"]
            history["losses"] = []
            self.log("loss", row["train_loss"], prog_bar=True)
        if row:
            history["metrics"].append({"step": step, **row})

    def validation_loss(self) -> float:
        windows = self.text.validation
        batches = windows.split(max(EVALUATED_TOKENS // windows.shape[1], 1))
        total = quiet_output(self, lambda: torch.stack([self.model(b.to(self.device)) * len(b) for b in batches]).sum())
        return total.item() / len(windows)

    def _probe_output(self) -> Tensor:
        return quiet_output(self, lambda: self.model.hidden(self.text.validation[:4, :-1].to(self.device)))

    def _is_due(self, step: int, times: int) -> bool:
        """True at `times` evenly spread steps, the last step among them."""
        steps = self.settings.trainer.max_steps
        return step * times // steps > (step - 1) * times // steps
