"""The yardsticks that need no training: the loss of predicting each token from tables of counts."""

import numpy as np

from .batches import Batches
from .ids import Ids, pieces

FALLBACK_WEIGHT = 5
"""A table's counts are mixed with this many draws from the next shorter table."""


def count_losses(batches: Batches) -> dict[str, float]:
    """Counted on all the training data, and scored on the windows that score a model."""
    corpus, size = batches.corpus, batches.corpus.vocabulary_size
    windows = np.concatenate([batch.numpy() for batch in batches.validation(1 << 20)])
    chance = corpus.frequencies()[windows[:, 1:]]
    losses = {"frequencies": float(-np.log(chance).mean())}
    for name, length in ("pairs", 2), ("triples", 3):
        if size**length >= 2**63 or length > windows.shape[1]:
            break
        seen, context_seen = _count(corpus.train, _numbered(windows, length, size), length, size)
        first = length - 2  # Like a model, a table sees nothing from before the window.
        chance[:, first:] = (seen + FALLBACK_WEIGHT * chance[:, first:]) / (context_seen + FALLBACK_WEIGHT)
        losses[name] = float(-np.log(chance).mean())
    return losses


def _numbered(ids: np.ndarray, length: int, size: int) -> np.ndarray:
    """Each stretch of `length` ids as one number, whose last digit in base `size` is the last id."""
    count = max(ids.shape[-1] - length + 1, 0)
    numbers = ids[..., :count].astype(np.int64)
    for place in range(1, length):
        numbers = numbers * size + ids[..., place : place + count].astype(np.int64)
    return numbers


def _count(train: Ids, wanted: np.ndarray, length: int, size: int) -> tuple[np.ndarray, np.ndarray]:
    """How often each wanted stretch occurs, and how often its context does. No whole table is ever held."""
    keys, places = np.unique(wanted, return_inverse=True)
    first_of_context = keys - keys % size
    bounds = np.stack([keys, keys + 1, first_of_context, first_of_context + size])
    below = np.zeros_like(bounds)
    for piece in pieces(train, overlap=length - 1):
        below += np.searchsorted(np.sort(_numbered(piece, length, size)), bounds)
    places = places.reshape(wanted.shape)
    return (below[1] - below[0])[places], (below[3] - below[2])[places]
