"""Reads a file of token ids: a NumPy array, or raw numbers as nanoGPT writes them."""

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


def read_raw(path: Path, name: str, dtype: str | None) -> Source:
    with path.open("rb") as file:
        if file.read(len(LLM_C_START)) == LLM_C_START:
            raise UserError(f"{name} starts with llm.c's header. Save the ids after its first 1,024 bytes as .npy.")
    if dtype is None:
        known = "nanoGPT writes data.dtype=uint16."
        if path.suffix.lower() == ".npy":
            known = "OLMo writes such files with data.dtype=uint32 for a vocabulary over 65,536, and else with uint16."
        raise UserError(
            f"{name} has no header that gives the type of its ids, so set data.dtype. {known} If it is text, rename it."
        )
    status, kind = path.stat(), np.dtype(dtype).newbyteorder("<")
    if status.st_size % kind.itemsize:
        raise UserError(f"{name} is cut short, or does not hold the {8 * kind.itemsize}-bit ids of data.dtype={dtype}.")
    return _scan(MappedIds(path, status.st_mtime_ns, kind, 0, status.st_size // kind.itemsize), name)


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
