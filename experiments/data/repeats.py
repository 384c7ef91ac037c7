"""Estimates how much of the held-out data also stands in the training data."""

import numpy as np

from .corpus import Corpus
from .ids import pieces, windows

BLOCK, PROBES = 32, 500


def repeated_share(corpus: Corpus) -> float:
    """The share of evenly spread held-out passages, of two blocks each, that hold a block of the training data.

    A passage that is copied whole always does, wherever it starts. So one pass over the training data is enough.
    """
    block = max(min(BLOCK, len(corpus.held_out) // 2), 1)
    weights = np.random.default_rng(0).integers(2**64, size=block, dtype=np.uint64)
    starts = np.linspace(0, len(corpus.held_out) - 2 * block, PROBES).astype(int)
    passages = windows(corpus.held_out, starts, 2 * block).astype(np.uint64)
    hashes = np.lib.stride_tricks.sliding_window_view(passages, block, axis=1) @ weights
    found = np.zeros(hashes.shape, bool)
    for piece in pieces(corpus.train, size=block << 16):
        blocks = piece[: len(piece) // block * block].reshape(-1, block)
        found |= np.isin(hashes, blocks.astype(np.uint64) @ weights)
    return float(found.any(axis=1).mean())
