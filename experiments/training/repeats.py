"""Estimates how much of the held-out data also stands in the training data."""

import numpy as np

from .text import Corpus

BLOCK, PROBES, PIECE = 32, 500, 1 << 21
NOTABLE = 0.2


def repeated_share(corpus: Corpus) -> float:
    """The share of evenly spread held-out passages, of two blocks each, that hold a block of the training data.

    A passage that is copied whole always does, wherever it starts. So one pass over the training data is enough.
    """
    block = max(min(BLOCK, len(corpus.held_out) // 2), 1)
    weights = np.random.default_rng(0).integers(2**64, size=block, dtype=np.uint64)
    starts = np.linspace(0, len(corpus.held_out) - 2 * block, PROBES).astype(int)
    passages = np.stack([corpus.held_out[start : start + 2 * block] for start in starts]).astype(np.uint64)
    hashes = np.lib.stride_tricks.sliding_window_view(passages, block, axis=1) @ weights
    found, step = np.zeros(hashes.shape, bool), PIECE // block * block
    for first in range(0, len(corpus.train) - block + 1, step):
        piece = corpus.train[first : first + step]
        blocks = piece[: len(piece) // block * block].reshape(-1, block)
        found |= np.isin(hashes, blocks.astype(np.uint64) @ weights)
    return float(found.any(axis=1).mean())


def caution(name: str, share: float) -> str:
    return (
        f"About {share:.0%} of the held-out part of {name} repeats its training part, "
        "so a low loss may be memory and not learning. Remove the repeats."
    )
