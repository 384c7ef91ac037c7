"""Reads the text to train on and turns it into characters' numbers."""

import functools
import hashlib
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import UserError
from .options import Data

SIZE_LIMIT = 500_000_000
PIECE = 1 << 22  # Characters read at a time, so that the whole text is never held as a string.
OVERLAP = 32  # A piece can end between a letter and its accents, of which Unicode's stream-safe form allows 30.


@dataclass(frozen=True)
class Corpus:
    """The first 90% of a text trains, and the rest is held out."""

    alphabet: str
    train: np.ndarray
    held_out: np.ndarray
    train_counts: np.ndarray
    sha256: str


def load_corpus(data: Data, start: Path = Path()) -> Corpus:
    """A relative path starts at `start`."""
    corpus = _default_corpus() if data.path is None else _file_corpus(*_checked(start / data.path))
    if len(corpus.held_out) <= data.context:
        raise UserError(
            f"{data.path or 'The default text'} is too short: it has {len(corpus.train) + len(corpus.held_out)} "
            f"characters, and data.context={data.context} needs {10 * (data.context + 1)}."
        )
    return corpus


def default_text() -> str:
    """Python's reference prose, each paragraph once. A fifth of it repeats, and would leak into validation."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name]):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph.strip("\n"))
    return "\n\n".join(paragraphs.values())


def _checked(path: Path) -> tuple[Path, int, int]:
    if not path.is_file():
        raise UserError(f"data.path: {path} {'is not a file' if path.exists() else 'does not exist'}.")
    status = path.stat()
    if status.st_size > SIZE_LIMIT:
        raise UserError(f"data.path: {path} has {status.st_size:,} bytes, over the limit of {SIZE_LIMIT // 10**6} MB.")
    return path.absolute(), status.st_size, status.st_mtime_ns


@functools.cache
def _default_corpus() -> Corpus:
    text = default_text()
    return _encode(lambda: [text], "The default text")


@functools.lru_cache(maxsize=2)
def _file_corpus(path: Path, size: int, modified: int) -> Corpus:
    """`size` and `modified` make an edited file miss the cache."""

    def pieces() -> Iterator[str]:
        composed = ""
        with path.open(encoding="utf-8-sig") as file:
            while piece := file.read(PIECE):
                yield composed[:-OVERLAP]
                composed = unicodedata.normalize("NFC", composed[-OVERLAP:] + piece)
        yield composed

    try:
        return _encode(pieces, f"data.path: {path}")
    except UnicodeDecodeError as error:
        raise UserError(f"data.path: {path} is not UTF-8 text ({error.reason}). Save it as UTF-8.") from None


def _encode(pieces: Callable[[], Iterable[str]], name: str) -> Corpus:
    counts, digest = np.zeros(sys.maxunicode + 1, np.int64), hashlib.sha256()
    for piece in pieces():
        counts += np.bincount(_code_points(piece), minlength=len(counts))
        digest.update(piece.encode())
    if not counts.any():
        raise UserError(f"{name} is empty.")
    if counts[0]:
        raise UserError(f"{name} holds NUL characters, so it is not UTF-8 text. Save it as UTF-8.")
    used = np.flatnonzero(counts)
    if len(used) < 2:
        raise UserError(f"{name} has only one distinct character, so there is nothing to predict.")
    numbers = np.zeros(len(counts), np.min_scalar_type(len(used)))
    numbers[used] = np.arange(len(used))
    encoded, at = np.empty(counts.sum(), numbers.dtype), 0
    for piece in pieces():
        encoded[at : at + len(piece)] = numbers[_code_points(piece)]
        at += len(piece)
    train, held_out = np.split(encoded, [len(encoded) * 9 // 10])
    train_counts = counts[used] - np.bincount(held_out, minlength=len(used))
    return Corpus("".join(map(chr, used)), train, held_out, train_counts, digest.hexdigest())


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
