"""The data of a run: text or token ids, in a part that trains and a part that is held out."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import UserError
from . import text, tokens
from .ids import Ids, Source, pieces, split
from .options import Data

ARCHIVES = {
    b"\x1f\x8b\x08": "gzip",
    b"PK\x03\x04": "zip",
    b"\xfd7zXZ": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"BZh9": "bzip2",
}


@dataclass(frozen=True)
class Corpus:
    alphabet: str | None
    """For a text, the character of each id."""
    train: Ids
    held_out: Ids
    train_counts: np.ndarray
    sha256: str
    val_sha256: str | None = None
    """Of the held-out part, if that is a file of its own."""

    @property
    def vocabulary_size(self) -> int:
        return len(self.train_counts)

    def frequencies(self) -> np.ndarray:
        """Each id counts once more than it occurs, so that none is impossible."""
        counts = self.train_counts + 1
        return counts / counts.sum()


class File(NamedTuple):
    """`size` and `modified` make an edited file miss the cache. Python's library source has no `path`."""

    path: Path | None
    name: str
    size: int
    modified: int


def load_corpus(data: Data, start: Path = Path()) -> Corpus:
    """A relative path starts at `start`."""
    corpus = _corpus(_find("data.path", data.path, start), _find("data.val_path", data.val_path, start), data.dtype)
    name, window = data.path or "The default text", data.context + 1

    def check_length(name: str, length: int, least: int) -> None:
        if length < least:
            size = f"{length} {'characters' if corpus.alphabet else 'tokens'}"
            raise UserError(f"{name} is too short: it has {size}, and data.context={data.context} needs {least}.")

    if data.val_path:
        check_length(name, len(corpus.train), window)
        check_length(data.val_path, len(corpus.held_out), window)
    elif len(corpus.held_out) < window:
        check_length(name, len(corpus.train) + len(corpus.held_out), 10 * window)
    return corpus


def _find(key: str, typed: str | None, start: Path) -> File | None:
    if typed is None:
        return None
    if typed == text.LIBRARY:
        return File(None, f"{key}: {typed}", 0, 0)
    path, name = (start / typed).absolute(), f"{key}: {typed}"
    if not path.is_file():
        raise UserError(f"{name} {'is not a file' if path.exists() else 'does not exist'}.")
    return File(path, name, path.stat().st_size, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=2)
def _corpus(file: File | None, val_file: File | None, dtype: str | None) -> Corpus:
    source = _read(file, dtype) if file else text.encode(text.default_text(), "The default text")
    if file and np.count_nonzero(source.counts) < 2:
        unit = "character" if source.alphabet else "id"
        raise UserError(f"{file.name} has only one distinct {unit}, so there is nothing to predict.")
    if val_file:
        return _joined(source, _read(val_file, dtype), val_file.name)
    train, held_out = split(source.ids, len(source.ids) * 9 // 10)
    counts = source.counts.copy()
    for piece in pieces(held_out):
        counts -= np.bincount(piece.astype(np.int64), minlength=len(counts))
    return Corpus(source.alphabet, train, held_out, counts, source.sha256)


def _joined(train: Source, held_out: Source, name: str) -> Corpus:
    if train.alphabet and held_out.alphabet:
        alphabet = "".join(sorted({*train.alphabet, *held_out.alphabet}))
        train, held_out = text.in_alphabet(train, alphabet), text.in_alphabet(held_out, alphabet)
    elif train.alphabet or held_out.alphabet:
        raise UserError(f"{name} and the training data must both be text, or both token ids.")
    counts = np.pad(train.counts, (0, max(len(held_out.counts) - len(train.counts), 0)))
    return Corpus(train.alphabet, train.ids, held_out.ids, counts, train.sha256, held_out.sha256)


def _read(file: File, dtype: str | None) -> Source:
    """The end of its name says whether a file holds ids or text."""
    if file.path is None:
        return text.encode(text.library_text(), "Python's library source")
    with file.path.open("rb") as opened:
        start = opened.read(8)
    for magic, kind in ARCHIVES.items():
        if start.startswith(magic):
            raise UserError(f"{file.name} is compressed with {kind}. Unpack it first.")
    if start.startswith(b"\x93NUMPY"):
        return tokens.read_npy(file.path, file.name)
    if file.path.suffix.lower() in (".bin", ".npy"):
        return tokens.read_raw(file.path, file.name, dtype)
    return text.read(file.path, file.name)
