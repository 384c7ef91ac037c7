"""Reads a text and turns it into its characters' numbers."""

import hashlib
import re
import sys
import sysconfig
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from ..errors import UserError
from .ids import Source, pieces

SIZE_LIMIT = 500_000_000
PIECE = 1 << 22  # Characters read at a time, so that the whole text is never held as a string.
OVERLAP = 32  # A piece can end between a letter and its accents, of which Unicode's stream-safe form allows 30.
LIBRARY, LIBRARY_PIECE = "python:library", 4000
REMEDY = "Save it as UTF-8. Token ids need a name that ends in .npy or .bin."


def default_text() -> str:
    """Python's reference prose, each paragraph once. A fifth of it repeats, and would leak into validation."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name]):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph.strip("\n"))
    return "\n\n".join(paragraphs.values())


def library_text() -> str:
    """The ASCII source files of Python's library, without tests, with a tab for four spaces.

    It is cut into pieces and shuffled, so that the held-out tenth is like the rest.
    """
    root, sources = Path(sysconfig.get_path("stdlib")), []
    folders = [folder for folder in root.iterdir() if folder.name.isidentifier()]  # Not site-packages.
    for path in sorted([*root.glob("*.py"), *(path for folder in folders for path in folder.rglob("*.py"))]):
        is_test = {"test", "tests", "idle_test"} & set(path.relative_to(root).parts)
        is_generated = path.name.startswith("_sysconfigdata") or path.parent.name in ("encodings", "pydoc_data")
        if not (is_test or is_generated) and (source := path.read_bytes()).isascii():
            sources.append(source.decode().replace("\r\n", "\n").replace("    ", "\t"))
    text = "".join(sources)
    parts = [text[start : start + LIBRARY_PIECE] for start in range(0, len(text), LIBRARY_PIECE)]
    return "".join(sorted(parts, key=lambda part: hashlib.sha256(part.encode()).digest()))


def read_library() -> Source:
    text = library_text()
    return _encode(lambda: [text], "Python's library source")


def read_default() -> Source:
    text = default_text()
    return _encode(lambda: [text], "The default text")


def read(path: Path, name: str) -> Source:
    if (size := path.stat().st_size) > SIZE_LIMIT:
        raise UserError(f"{name} has {size:,} bytes, over the limit of {SIZE_LIMIT // 10**6} MB for text.")

    def parts() -> Iterator[str]:
        composed = ""
        with path.open(encoding="utf-8-sig") as file:
            while part := file.read(PIECE):
                yield composed[:-OVERLAP]
                composed = unicodedata.normalize("NFC", composed[-OVERLAP:] + part)
        yield composed

    try:
        return _encode(parts, name)
    except UnicodeDecodeError as error:
        raise UserError(f"{name} is not UTF-8 text ({error.reason}). {REMEDY}") from None


def in_alphabet(source: Source, alphabet: str) -> Source:
    """The same text, numbered by a larger alphabet."""
    assert source.alphabet
    if source.alphabet == alphabet:
        return source
    numbers = np.searchsorted(_code_points(alphabet), _code_points(source.alphabet))
    counts = np.zeros(len(alphabet), np.int64)
    counts[numbers] = source.counts
    numbers = numbers.astype(np.min_scalar_type(len(alphabet)))
    return Source(np.concatenate([numbers[piece] for piece in pieces(source.ids)]), counts, source.sha256, alphabet)


def _encode(parts: Callable[[], Iterable[str]], name: str) -> Source:
    counts, digest = np.zeros(sys.maxunicode + 1, np.int64), hashlib.sha256()
    for part in parts():
        counts += np.bincount(_code_points(part), minlength=len(counts))
        digest.update(part.encode())
    if not counts.any():
        raise UserError(f"{name} is empty.")
    if counts[0]:
        raise UserError(f"{name} holds NUL characters, so it is not UTF-8 text. {REMEDY}")
    used = np.flatnonzero(counts)
    numbers = np.zeros(len(counts), np.min_scalar_type(len(used)))
    numbers[used] = np.arange(len(used))
    encoded, at = np.empty(counts.sum(), numbers.dtype), 0
    for part in parts():
        encoded[at : at + len(part)] = numbers[_code_points(part)]
        at += len(part)
    return Source(encoded, counts[used], digest.hexdigest(), "".join(map(chr, used)))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
