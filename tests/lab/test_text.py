import re
import unicodedata

import numpy as np
import pytest
import torch
from blocks.experiments.data import text
from blocks.experiments.data.batches import Batches
from blocks.experiments.data.corpus import load_corpus
from blocks.experiments.data.options import Data
from blocks.experiments.data.repeats import repeated_share
from blocks.experiments.errors import UserError
from helpers import settings_for

SAMPLE = "Ça va, 世界 🙂 Việt 한글\nsecond line\n\n" * 30


def data(path=None):
    return Data(path=path and str(path), val_path=None, dtype="uint16", context=8, batch_size=4, val_tokens=None)


def decode(corpus, numbers):
    return "".join(corpus.alphabet[number] for number in numbers)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("accents", ["NFC", "NFD"])
def test_a_file_as_users_save_it(tmp_path, monkeypatch, encoding, newline, accents):
    monkeypatch.setattr(text, "PIECE", 7)
    (tmp_path / "clean").write_bytes(SAMPLE.encode())
    (tmp_path / "saved").write_text(unicodedata.normalize(accents, SAMPLE), encoding, newline=newline)
    corpus = load_corpus(data(tmp_path / "saved"))
    assert decode(corpus, corpus.train) + decode(corpus, corpus.held_out) == SAMPLE
    assert len(corpus.train) == len(SAMPLE) * 9 // 10
    assert corpus.train_counts.tolist() == np.bincount(corpus.train).tolist()
    assert corpus.sha256 == load_corpus(data(tmp_path / "clean")).sha256


def test_an_alphabet_beyond_one_byte(tmp_path):
    sample = "".join(map(chr, range(0x4E00, 0x4E00 + 300)))
    (tmp_path / "wide").write_bytes(sample.encode())
    corpus = load_corpus(data(tmp_path / "wide"))
    assert decode(corpus, corpus.held_out) == sample[270:]


@pytest.mark.parametrize(
    "content, message",
    [
        (None, "does not exist"),
        (b"", "is empty"),
        (b"\xef\xbb\xbf", "is empty"),
        (b"short", "too short.*needs 90"),
        (b"a" * 500, "one distinct character"),
        ("café ".encode("cp1252") * 50, "not UTF-8"),
        (SAMPLE.encode("utf-16"), "not UTF-8"),
        (bytes([7, 0, 9, 0]) * 50, "ends in .npy or .bin"),
        ("plain text ".encode("utf-16-le") * 50, "not UTF-8"),
    ],
    ids=range(9),
)
def test_a_bad_file_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"bad.txt.*{message}"):
        load_corpus(data(tmp_path / "bad.txt"))


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(text.SIZE_LIMIT + 1)
    with pytest.raises(UserError, match="limit of 500 MB"):
        load_corpus(data(tmp_path / "huge"))


def test_no_paragraph_of_the_default_text_is_in_both_parts():
    corpus = load_corpus(data())
    train, held_out = (
        {" ".join(paragraph.split()) for paragraph in re.split(r"\n\s*\n", decode(corpus, part))[1:-1]}
        for part in (corpus.train, corpus.held_out)
    )
    assert len(held_out) > 50
    assert not train & held_out


def test_batches_depend_on_seed_and_step_alone():
    settings = settings_for("experiment=train")
    first, again, other = (Batches(load_corpus(settings.data), settings.data, seed) for seed in (0, 0, 1))
    assert torch.equal(first.training(5), again.training(5))
    assert not torch.equal(first.training(5), first.training(6))
    assert not torch.equal(first.training(5), other.training(5))
    assert torch.equal(next(first.validation(10**6)), next(other.validation(10**6)))
    assert 3.0 < first.frequency_loss() < 3.5


@pytest.mark.slow
def test_pythons_library_is_large_enough_for_the_deep_recipe_to_see_it_once():
    settings = settings_for("experiment=deep")
    corpus = load_corpus(settings.data)
    assert len(corpus.train) > 3 * settings.trainer.max_steps * settings.data.batch_size * settings.data.context
    assert corpus.alphabet.isascii() and repeated_share(corpus) < 0.2
