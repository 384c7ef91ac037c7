"""Batches of text. Each is a function of the seed and the step alone, so a resumed run sees the same ones."""

import lightning as L
import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from ..command.settings import Data
from .text import load_corpus


class TextData(L.LightningDataModule):
    """Windows of context + 1 characters: all but the last are the input, and all but the first the targets."""

    def __init__(self, data: Data, seed: int, steps: range = range(0)) -> None:
        super().__init__()
        self.data, self.seed, self.steps = data, seed, steps
        self.corpus = load_corpus(data)
        starts = np.arange(0, len(self.corpus.held_out) - data.context, data.context)
        if data.val_tokens is not None:
            count = min(len(starts), max(data.val_tokens // data.context, 1))
            starts = starts[np.linspace(0, len(starts) - 1, count).astype(int)]
        self.validation = self._windows(self.corpus.held_out, starts)

    def batch(self, step: int) -> Tensor:
        generator = np.random.default_rng([self.seed, step])
        starts = generator.integers(len(self.corpus.train) - self.data.context, size=self.data.batch_size)
        return self._windows(self.corpus.train, starts)

    def train_dataloader(self) -> DataLoader:
        """Under DDP each device takes its share of the same batch."""
        rank, devices = (self.trainer.global_rank, self.trainer.world_size) if self.trainer else (0, 1)
        return DataLoader(self.steps, batch_size=None, collate_fn=lambda step: self.batch(step)[rank::devices])  # type: ignore[arg-type]

    def frequency_loss(self) -> float:
        """The validation loss of a model that knows only how common each character is."""
        counts = self.corpus.train_counts + 1
        return float(-np.log(counts / counts.sum())[self.validation[:, 1:].numpy()].mean())

    def _windows(self, text: np.ndarray, starts: np.ndarray) -> Tensor:
        return torch.from_numpy(text[starts[:, None] + np.arange(self.data.context + 1)].astype(np.int64))
