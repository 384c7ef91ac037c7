"""Reads a text and turns it into its characters' numbers."""

import hashlib
import re
import sys
import sysconfig
import unicodedata
from pathlib import Path

import numpy as np

from ..errors import UserError
from .ids import Source, pieces

SIZE_LIMIT = 500_000_000
PIECE = 1 << 22  # Characters that are numbered at a time, at four bytes each.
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


def read(path: Path, name: str) -> Source:
    if (size := path.stat().st_size) > SIZE_LIMIT:
        raise UserError(f"{name} has {size:,} bytes, over the limit of {SIZE_LIMIT // 10**6} MB for text.")
    try:
        return encode(unicodedata.normalize("NFC", path.read_text("utf-8-sig")), name)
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


def encode(text: str, name: str) -> Source:
    if not text:
        raise UserError(f"{name} is empty.")
    if "\0" in text:
        raise UserError(f"{name} holds NUL characters, so it is not UTF-8 text. {REMEDY}")
    starts = range(0, len(text), PIECE)
    counts = sum(np.bincount(_code_points(text[at : at + PIECE]), minlength=sys.maxunicode + 1) for at in starts)
    used = np.flatnonzero(counts)
    numbers = np.zeros(sys.maxunicode + 1, np.min_scalar_type(len(used)))
    numbers[used] = np.arange(len(used))
    ids = np.concatenate([numbers[_code_points(text[at : at + PIECE])] for at in starts])
    return Source(ids, np.take(counts, used), hashlib.sha256(text.encode()).hexdigest(), "".join(map(chr, used)))


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le"), "<u4")
