"""Sequences of token ids, in memory or in a file."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import UserError

PIECE = 1 << 21


@dataclass(frozen=True)
class MappedIds:
    """Ids in a file. It is mapped afresh for each read, because a lasting map keeps every page that was touched."""

    path: Path
    modified: int
    dtype: np.dtype
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: slice | np.ndarray) -> np.ndarray:
        if self.path.stat().st_mtime_ns != self.modified:
            raise UserError(f"{self.path} changed while it was in use.")
        return np.array(np.memmap(self.path, self.dtype, "r", self.offset, self.length)[index])


Ids = np.ndarray | MappedIds


@dataclass(frozen=True)
class Source:
    """One file's content. `counts` says how often each id occurs, and `alphabet` is None unless it is text."""

    ids: Ids
    counts: np.ndarray
    sha256: str
    alphabet: str | None = None


def split(ids: Ids, at: int) -> tuple[Ids, Ids]:
    if isinstance(ids, np.ndarray):
        return ids[:at], ids[at:]
    return replace(ids, length=at), replace(ids, offset=ids.offset + at * ids.dtype.itemsize, length=len(ids) - at)


def pieces(ids: Ids, size: int = PIECE, overlap: int = 0) -> Iterator[np.ndarray]:
    """Each piece starts `size` after the last, and has `overlap` more ids where there are any."""
    for first in range(0, len(ids), size):
        yield ids[first : first + size + overlap]


def windows(ids: Ids, starts: np.ndarray, length: int) -> np.ndarray:
    """[len(starts), length]. The system may map megabytes around each place in a file, so a few are read at a time."""
    places = starts[:, None] + np.arange(length)
    if isinstance(ids, np.ndarray):
        return ids[places].astype(np.int64)
    return np.concatenate([ids[places[first : first + 4]] for first in range(0, len(starts), 4)]).astype(np.int64)
