"""Token ids, held-out data of the user's choice, and the tables of counts."""

import gzip
import io
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.data import ids
from blocks.experiments.data.batches import Batches
from blocks.experiments.data.corpus import load_corpus
from blocks.experiments.data.counts import count_losses
from blocks.experiments.data.options import Data
from blocks.experiments.errors import UserError
from blocks.experiments.trained import load_model
from helpers import HERE, run_python

IDS = np.random.default_rng(0).zipf(1.5, 3000) % 300


def data(path, val_path=None, context=8, dtype="uint16"):
    paths = dict(path=str(path), val_path=val_path and str(val_path))
    return Data(**paths, dtype=dtype, context=context, batch_size=6, val_tokens=None)


def npy(array):
    np.save(buffer := io.BytesIO(), array)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "name, content",
    [
        ("a.bin", IDS.astype("<u2").tobytes()),
        *(("a.npy", npy(IDS.astype(kind))) for kind in ("<u2", ">i4", "i8", "u8")),
    ],
    ids=range(5),
)
def test_ids_are_read_as_they_are(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    corpus = load_corpus(data(tmp_path / name))
    assert (corpus.alphabet, corpus.vocabulary_size) == (None, IDS.max() + 1)
    assert (corpus.train[:].tolist(), corpus.held_out[:].tolist()) == (IDS[:2700].tolist(), IDS[2700:].tolist())
    assert corpus.train_counts.tolist() == np.bincount(IDS[:2700], minlength=IDS.max() + 1).tolist()
    validation = next(Batches(corpus, data(""), 0).validation(10**6))
    assert validation.tolist() == [IDS[start : start + 9].tolist() for start in range(2700, 2992, 8)]


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.npy", npy(IDS.astype("f4")), "float32 values"),
        ("a.npy", npy(IDS - 100), "negative id -99"),
        ("a.npy", npy(IDS)[:-64], "cut short"),
        ("a.npy", npy(IDS)[:40], "cut short"),
        ("a.npy", npy(IDS.astype(object)), "no array of numbers"),
        ("a.npy", npy(IDS.reshape(30, 100)), r"shape \(30, 100\)"),
        ("a.npy", npy(IDS[:0]), "is empty"),
        ("a.npy", npy(IDS[:50]), "50 tokens.*needs 90"),
        ("a.npy", npy(IDS * 0), "one distinct id"),
        ("a.npy", npy(IDS << 30), "over the limit"),
        ("a.bin", IDS.astype("<u2").tobytes()[:-1], "cut short"),
        ("a.bin", np.array([20240520, 1], "<i4").tobytes() + bytes(2000), "llm.c"),
        ("a.bin", b"", "is empty"),
        ("a.bin.gz", gzip.compress(IDS.tobytes()), "compressed with gzip"),
        ("a.txt.gz", gzip.compress(b"some text " * 99), "compressed with gzip"),
    ],
    ids=range(15),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        load_corpus(data(tmp_path / name))


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "int64"])
@pytest.mark.parametrize("name, advice", [("a.bin", "nanoGPT writes data.dtype=uint16"), ("a.npy", "OLMo")])
def test_a_file_without_a_header_needs_its_dtype(tmp_path, name, advice, dtype):
    (IDS % 96).astype(dtype).tofile(path := tmp_path / name)
    assert load_corpus(data(path, dtype=dtype)).train[:].tolist() == (IDS[:2700] % 96).tolist()
    with pytest.raises(UserError, match=f"{name} has no header.*set data.dtype. {advice}"):
        load_corpus(data(path, dtype=None))


def test_ids_that_look_like_text_are_ids_once_their_dtype_is_given(tmp_path):
    (tmp_path / "a.bin").write_bytes(b"ab\r\n" * 50)
    assert load_corpus(data(tmp_path / "a.bin", dtype="uint8")).train[:4].tolist() == [97, 98, 13, 10]


def test_the_name_and_not_the_content_tells_ids_from_text(tmp_path):
    for name in "a.gz", "a.bin":
        (tmp_path / name).write_bytes("ça va\n".encode() * 50)  # Small ids in uint8 are valid UTF-8 too.
    assert load_corpus(data(tmp_path / "a.gz", dtype=None)).alphabet == "\n avç"
    with pytest.raises(UserError, match=r"set data.dtype.*If it is text, rename it"):
        load_corpus(data(tmp_path / "a.bin", dtype=None))


def test_ids_that_change_under_a_run_stop_it(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(IDS))
    batches = Batches(load_corpus(data(tmp_path / "a.npy")), data(""), 0)
    (tmp_path / "a.npy").write_bytes(npy(IDS[::-1]))
    with pytest.raises(UserError, match="changed while"):
        batches.training(0)


def test_a_held_out_text_may_have_other_characters(tmp_path):
    texts = {"train": "bcd " * 20, "val": "a cé d" * 3}
    for name, text in texts.items():
        (tmp_path / name).write_text(text, encoding="utf-8")
    corpus = load_corpus(data(tmp_path / "train", tmp_path / "val"))
    assert ["".join(corpus.alphabet[id] for id in part) for part in (corpus.train, corpus.held_out)] == [
        *texts.values()
    ]
    assert corpus.train_counts.tolist() == [20, 0, 20, 20, 20, 0]
    (tmp_path / "val").write_text("short")
    with pytest.raises(UserError, match="val is too short: it has 5 characters"):
        load_corpus(data(tmp_path / "train", tmp_path / "val"))
    (tmp_path / "val").write_bytes(npy(IDS))
    with pytest.raises(UserError, match="must both be text"):
        load_corpus(data(tmp_path / "train", tmp_path / "val"))


@pytest.mark.slow
def test_a_sweep_on_ids_with_held_out_files(addnorm, tmp_path):
    for name, part in {"train.bin": IDS[:2000] % 200, "val.bin": IDS[2000:], "leak.bin": IDS[:500] % 200}.items():
        part.astype("<u2").tofile(name)
    options = [
        "data.path=train.bin",
        "data.val_path=val.bin,leak.bin",
        "data.dtype=uint16",
        "trainer.keep_checkpoints=true",
    ]
    assert "About 100% of the held-out data repeats" in addnorm(*HERE, *options).succeeded()
    runs = pd.read_csv("sweep/runs.csv")
    assert [label.partition("@")[0] for label in runs.held_out] == ["leak.bin", "val.bin"]
    model, alphabet = load_model(f"sweep/{runs.run[1]}")
    assert (model.head.out_features, alphabet) == (IDS[2000:].max() + 1, None)
    (tmp_path / "val.bin").rename("renamed.bin")
    addnorm("-m", *HERE, "data.path=train.bin", "data.val_path=renamed.bin", "data.dtype=uint16").succeeded()
    assert len(pd.read_csv("sweep/runs.csv")) == 2


@pytest.mark.parametrize("spread, names", [(1, 3), (170, 3), (8000, 2)], ids=["small", "gpt2", "huge"])
def test_the_counts_against_plain_python(tmp_path, monkeypatch, spread, names):
    monkeypatch.setattr(ids.pieces, "__defaults__", (101, 0))
    np.save(tmp_path / "a.npy", sequence := IDS * spread)
    train, held_out, size = sequence[:2700].tolist(), sequence[2700:].tolist(), sequence.max() + 1
    seen = Counter(tuple(train[at : at + n]) for n in (1, 2, 3) for at in range(2701 - n))
    followed = Counter(tuple(train[at : at + n - 1]) for n in (2, 3) for at in range(2701 - n))

    def chance(stretch):
        if len(stretch) == 1:
            return (seen[stretch] + 1) / (2700 + size)
        return (seen[stretch] + 5 * chance(stretch[1:])) / (followed[stretch[:-1]] + 5)

    windows = [tuple(held_out[start : start + 9]) for start in range(0, 292, 8)]
    expected = {
        name: np.mean([-math.log(chance(window[max(end - n, 0) : end])) for window in windows for end in range(2, 10)])
        for n, name in enumerate(["frequencies", "pairs", "triples"][:names], 1)
    }
    assert count_losses(Batches(load_corpus(data(tmp_path / "a.npy")), data(""), 0)) == pytest.approx(expected)


@pytest.mark.rare
def test_a_large_file_costs_no_more_memory_than_a_small_one(tmp_path):
    code = """
    import resource, sys
    from blocks.experiments.analysis import texts
    from lab.test_tokens import Batches, data, load_corpus
    for path in sys.argv[1:]:
        corpus, options = load_corpus(data(path)), data(path, context=256)
        texts.measure(corpus, options)
        batches = Batches(corpus, options, 0)
        for step in range(1000):
            batches.training(step)
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    """
    for name, megabytes in ("small.bin", 24), ("large.bin", 400):
        with (tmp_path / name).open("wb") as file:
            file.write(np.tile(IDS, 2).astype("<u2").tobytes())
            file.truncate(megabytes << 20)
    small, large = map(int, run_python(code, tmp_path / "small.bin", tmp_path / "large.bin").split())
    assert large < 1.1 * small
