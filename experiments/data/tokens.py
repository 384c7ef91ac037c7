"""Reads a file of token ids: a NumPy array, or nanoGPT's raw 16-bit numbers."""

import hashlib
from pathlib import Path

import numpy as np

from ..errors import UserError
from .ids import MappedIds, Source, pieces

LARGEST_ID = 2**24
LLM_C_START = np.array([20240520], "<i4").tobytes()


def read_npy(path: Path, name: str) -> Source:
    try:
        array = np.load(path, mmap_mode="r")
    except (ValueError, EOFError) as error:
        raise UserError(f"{name} is cut short, or is no array of numbers ({error}).") from None
    if array.dtype.kind not in "iu":
        raise UserError(f"{name} holds {array.dtype} values, but token ids are integers.")
    if array.ndim != 1:
        raise UserError(f"{name} has shape {array.shape}, but the ids must be one sequence. Save array.ravel().")
    return _scan(MappedIds(path, path.stat().st_mtime_ns, array.dtype, array.offset, len(array)), name)


def read_bin(path: Path, name: str) -> Source:
    status = path.stat()
    if status.st_size % 2:
        raise UserError(f"{name} has an odd number of bytes, so it is cut short or does not hold 16-bit ids.")
    ids = MappedIds(path, status.st_mtime_ns, np.dtype("<u2"), 0, status.st_size // 2)
    start = ids[:4096]
    if start.tobytes().startswith(LLM_C_START):
        raise UserError(f"{name} starts with llm.c's header. Save the ids after its first 1,024 bytes as .npy.")
    if len(start) == 4096 and _alternates(start):
        raise UserError(f"{name} seems to hold 32-bit or 64-bit numbers, but a .bin holds 16-bit ids. Save it as .npy.")
    return _scan(ids, name)


def _alternates(ids: np.ndarray) -> bool:
    """The halves of wider numbers, whole or floating, follow different laws. Ids at even and odd places do not."""
    even, odd = (np.bincount(part >> 12, minlength=16) / len(part) for part in (ids[::2], ids[1::2]))
    return bool(np.abs(even - odd).sum() > 1 or ids[1::2].max() == 0 < ids[::2].max())


def _scan(ids: MappedIds, name: str) -> Source:
    if not len(ids):
        raise UserError(f"{name} is empty.")
    counts, digest = np.zeros(0, np.int64), hashlib.sha256(ids.dtype.str.encode())
    for piece in pieces(ids):
        if piece.min() < 0:
            raise UserError(f"{name} holds the negative id {piece.min()}. Take out padding and ignored labels.")
        if piece.max() > LARGEST_ID:
            raise UserError(f"{name} holds the id {piece.max():,}, over the limit of {LARGEST_ID:,}.")
        own = np.bincount(piece.astype(np.int64), minlength=len(counts))
        own[: len(counts)] += counts
        counts = own
        digest.update(piece.data)
    return Source(ids, counts, digest.hexdigest())
