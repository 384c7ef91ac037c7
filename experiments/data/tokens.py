"""Reads a file of token ids: a NumPy array, or raw numbers as nanoGPT writes them."""

import hashlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import UserError
from .ids import MappedIds, Source, pieces

LARGEST_ID = 2**24
STRETCH, STRETCHES = 64, 32  # Of 8-byte words.
FEWEST_JUDGED_BYTES = 2048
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


def read_bin(path: Path, name: str, dtype: str) -> Source:
    status, kind = path.stat(), np.dtype(dtype).newbyteorder("<")
    if status.st_size % kind.itemsize:
        raise UserError(f"{name} is cut short, or does not hold the {8 * kind.itemsize}-bit ids of data.dtype={dtype}.")
    ids = MappedIds(path, status.st_mtime_ns, kind, 0, status.st_size // kind.itemsize)
    if len(ids) and ids[:2].tobytes().startswith(LLM_C_START):
        raise UserError(f"{name} starts with llm.c's header. Save the ids after its first 1,024 bytes as .npy.")
    if status.st_size >= FEWEST_JUDGED_BYTES and (bits := _apparent_bits(ids)) not in (None, 8 * kind.itemsize):
        raise UserError(
            f"{name} seems to hold {bits}-bit numbers, but data.dtype is {dtype}. If they are token ids, set "
            f"data.dtype=uint{bits}. A .npy file is read with its own dtype."
        )
    return _scan(ids, name)


def _apparent_bits(ids: MappedIds) -> int | None:
    """The width of the file's numbers, judged on stretches from all over it. None if the file gives no sign."""
    words = replace(ids, dtype=np.dtype("<u8"), length=len(ids) * ids.dtype.itemsize // 8)
    starts = np.unique(np.linspace(0, len(words) // STRETCH - 1, STRETCHES).astype(int)) * STRETCH
    sample = np.concatenate([words[start : start + STRETCH] for start in starts])
    if _are_halves(sample.view("<u4")):
        return 64
    if _are_halves(sample.view("<u2")):
        return 32
    even, odd = (len(np.unique(sample.view("<u2")[first::2])) for first in (0, 1))
    return 16 if 1 < even < 2 * odd < 4 * even else None


def _are_halves(numbers: np.ndarray) -> bool:
    """Whether they look like the halves of wider numbers. Ids may differ at even and odd places too, but not so."""
    low, high, bits = numbers[::2], numbers[1::2], 8 * numbers.itemsize
    if 100 * np.count_nonzero(high) < np.count_nonzero(low):  # Integers that mostly fit into one half.
        return True
    if high.max() < 16 and low.max() >= 2 ** (bits - 1) and len(np.unique(low)) > 64:  # A tokenizer's that do not.
        return True
    shares = [np.bincount((half >> bits - 4).astype(int), minlength=16) / len(half) for half in (low, high)]
    return bool(np.abs(shares[0] - shares[1]).sum() > 1)  # Floats, whose exponents are alike.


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
