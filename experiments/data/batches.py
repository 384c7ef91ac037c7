"""Batches of a corpus. Each is a function of the seed and the step alone, so a resumed run sees the same ones."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from .corpus import Corpus
from .ids import Ids, windows
from .options import Data


class Batches:
    """Windows of context + 1 tokens: all but the last are the input, and all but the first the targets."""

    def __init__(self, corpus: Corpus, data: Data, seed: int) -> None:
        self.corpus, self.data, self.seed = corpus, data, seed
        available = (len(corpus.held_out) - 1) // data.context
        self.validation_windows = available
        if data.val_tokens is not None:
            self.validation_windows = min(available, max(data.val_tokens // data.context, 1))
        self._validation_starts = np.linspace(0, available - 1, self.validation_windows).astype(int) * data.context

    def training(self, step: int) -> Tensor:
        generator = np.random.default_rng([self.seed, step])
        starts = generator.integers(len(self.corpus.train) - self.data.context, size=self.data.batch_size)
        return self._windows(self.corpus.train, starts)

    def validation(self, tokens_each: int) -> Iterator[Tensor]:
        """The held-out windows that are scored, in batches of about this many tokens."""
        size = max(tokens_each // (self.data.context + 1), 1)
        for first in range(0, self.validation_windows, size):
            yield self._windows(self.corpus.held_out, self._validation_starts[first : first + size])

    def first_validation(self, count: int) -> Tensor:
        return self._windows(self.corpus.held_out, self._validation_starts[:count])

    def frequency_loss(self) -> float:
        """The validation loss of a model that knows only how common each token is."""
        surprise = -np.log(self.corpus.frequencies())
        total = sum(surprise[batch[:, 1:].numpy()].sum() for batch in self.validation(1 << 20))
        return float(total / (self.validation_windows * self.data.context))

    def _windows(self, ids: Ids, starts: np.ndarray) -> Tensor:
        return torch.from_numpy(windows(ids, starts, self.data.context + 1))
