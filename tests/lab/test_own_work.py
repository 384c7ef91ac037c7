"""A user's own architecture, arguments and logger, and the models that they trained."""

import shutil
import struct
import sys

import pandas as pd
import pytest
import torch
from blocks.experiments.trained import load_model
from helpers import HERE, ROOT, STORED, TINY, read_result

SINGLE = ["experiment=train", *TINY, "out=run"]
LLAMA = ["--config-dir", "llama", "architecture=llama"]
MODELS = """
import torch, blocks
from torch import nn

class Model(nn.Module):
    def __init__(self, vocabulary_size, context, dim, depth, ordering, norm, fault):
        super().__init__()
        self.fault, self.embed, self.head = fault, nn.Embedding(vocabulary_size, dim), nn.Linear(dim, vocabulary_size)
        ordering = "post" if fault == "forgetful" else ordering
        self.stack = blocks.TransformerStack(dim, 2, depth, ordering, norm, causal=fault != "attention", dropout=0.1)
        self.over_time = nn.BatchNorm1d(dim) if fault == "batch norm" else nn.Identity()
        nn.init.zeros_(self.head.weight)

    def forward(self, ids):
        x = self.embed(ids)
        if self.fault == "next token":
            x = x + self.embed(torch.cat([ids[:, 1:], ids[:, -1:]], 1))
        logits = self.head(self.over_time(self.stack(x).mT).mT)
        return {"tuple": (logits,), "narrow": logits[..., :3]}.get(self.fault, logits)
"""


@pytest.fixture
def mine(tmp_path):
    shutil.copytree(ROOT / "docs/llama", tmp_path / "llama")
    shutil.copytree(STORED / "mine", tmp_path / "mine")
    shutil.copy(STORED / "book.txt", tmp_path)
    (tmp_path / "mine/models.py").write_text(MODELS)
    (tmp_path / "mine/architecture").mkdir()
    (tmp_path / "mine/architecture/own.yaml").write_text(
        "name: own\n_target_: models.Model\n_partial_: true\nfault: no\n"
    )
    return ["--config-dir", "mine"]


def held_out_loss(model, alphabet):
    text = (STORED / "book.txt").read_text(encoding="utf-8")
    ids = torch.tensor([alphabet.index(character) for character in text[len(text) * 9 // 10 :]])
    windows = ids.unfold(0, 9, 8)
    return torch.nn.functional.cross_entropy(model(windows[:, :-1]).mT, windows[:, 1:]).item()


@pytest.mark.slow
def test_the_manuals_llama_learns_and_loads(addnorm, mine, tmp_path):
    options = ["data.path=book.txt", "data.val_tokens=null", "trainer.max_steps=40", "optim.lr=1e-2", "model.heads=2"]
    options += ["architecture=llama,transformer", "ordering=pre,deepnorm", "trainer.keep_checkpoints=true"]
    addnorm(*LLAMA, *HERE, *options).succeeded()
    runs = pd.read_csv("sweep/runs.csv")
    assert set(runs.status) == {"learned"}
    assert sorted(pd.read_csv("sweep/summary.csv").architecture) == ["llama"] * 2 + ["transformer"] * 2
    sys.path.remove(str(tmp_path / "llama"))
    del sys.modules["llama"]
    state = torch.get_rng_state()
    for run in runs.itertuples():
        model, alphabet = load_model(tmp_path / "sweep" / run.run)
        assert held_out_loss(model, alphabet) == pytest.approx(run.val_loss, abs=1e-5)
        assert sum(parameter.numel() for parameter in model.parameters()) == run.parameters
        assert isinstance(model, torch.nn.Sequential) == (run.architecture == "llama")
        assert not model.training
    assert torch.equal(state, torch.get_rng_state())

    addnorm(*LLAMA, *HERE, *options[:-1]).succeeded()
    assert len(list(tmp_path.glob("sweep/*/last.ckpt"))) == 4
    with (tmp_path / "llama/llama.py").open("a") as file:
        file.write("# edited")
    addnorm(*LLAMA, *HERE, *options, "ordering=pre").succeeded()
    assert pd.read_csv("sweep/runs.csv")["architecture.code"].nunique() == 2
    folder = tmp_path / "sweep" / runs.run[runs.architecture == "llama"].iloc[0]
    with pytest.raises(ValueError, match="architecture=llama has changed"):
        load_model(folder)
    assert load_model(folder, allow_edits=True)[1]


@pytest.mark.slow
@pytest.mark.figures
def test_a_number_that_an_architecture_passes_on_is_plotted(addnorm, mine, tmp_path):
    addnorm(*LLAMA, *HERE, "model.heads=2,4").succeeded()
    assert (tmp_path / "sweep/loss_vs_model.heads.svg").exists()


def test_the_first_releases_model_loads():
    model, alphabet = load_model(STORED / "single")
    assert held_out_loss(model, alphabet) == pytest.approx(read_result(STORED / "single")["val_loss"], abs=1e-5)


def test_a_run_without_its_final_checkpoint_says_so(addnorm, tmp_path):
    addnorm(*HERE, "seed=0,1").succeeded()
    assert "2 runs had finished without" in addnorm(*HERE, "seed=0,1", "trainer.keep_checkpoints=true").succeeded()
    with pytest.raises(FileNotFoundError, match="keep_checkpoints=true"):
        load_model(next(tmp_path.glob("sweep/post*")))
    with pytest.raises(FileNotFoundError, match="no finished training run"):
        load_model(next(STORED.glob("sweep/*/last.ckpt")).parent)
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        load_model(STORED / "single/last.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options, message",
    [
        (["architecture.fault=attention"], "can see later tokens"),
        (["architecture.fault=attention", "ordering=rezero"], "can see later tokens"),
        (["architecture.fault=next token"], "can see later tokens"),
        (["architecture.fault=batch norm"], "can see later tokens"),
        (["architecture.fault=no,attention"], "can see later tokens"),
        (["architecture.fault=tuple"], "tensor of logits, got tuple"),
        (["architecture.fault=narrow"], "logits of shape"),
        (["model.dim=15"], "models.py, line 10)"),
        (["+architecture.width=3"], "unexpected keyword argument 'width'"),
        (["+architecture.dim=3"], "sets dim"),
    ],
)
def test_a_faulty_model_is_caught_before_training(addnorm, mine, tmp_path, options, message):
    assert message in addnorm(*mine, *SINGLE, "architecture=own", *options).refused()
    assert not list(tmp_path.rglob("config.yaml"))


def test_a_causal_model_with_our_stack_passes_and_is_measured(addnorm, mine):
    addnorm(*mine, *SINGLE, "architecture=own").succeeded()
    assert set(pd.read_csv("run/diagnostics.csv").block) == {0, 1}


@pytest.mark.rare
def test_an_ordering_that_has_no_effect_is_named(addnorm, mine):
    sweep = [
        *mine,
        *HERE,
        "architecture=own",
        "seed=0,1",
        "trainer.max_steps=60",
        "optim.lr=2e-2",
        "data.path=book.txt",
    ]
    output = addnorm(*sweep, "ordering=pre,post", "architecture.fault=forgetful").succeeded()
    assert "post/layer has the very same loss as pre/layer on every seed." in output
    assert "very same" not in addnorm(*sweep, "ordering=pre,post", "out=heeded").succeeded()


@pytest.mark.slow
@pytest.mark.parametrize(
    "values, variants",
    [("0.5,1", ["leaky/layer[a=0.5]", "leaky/layer[a=1]", "pre/layer"]), ("0.5", ["leaky/layer", "pre/layer"])],
)
@pytest.mark.figures
def test_an_argument_applies_to_the_choices_that_have_it(addnorm, mine, tmp_path, values, variants):
    addnorm(*mine, *HERE, "ordering=pre,leaky", f"ordering.a={values}").succeeded()
    runs = pd.read_csv("sweep/runs.csv")
    assert list(runs.variant) == variants
    assert read_result(f"sweep/{runs.run[0]}")["settings"]["ordering"]["a"] == 0.5
    assert ("ordering.a" in pd.read_csv("sweep/summary.csv")) == (len(variants) == 3)
    assert (tmp_path / "sweep/loss_vs_ordering.a.svg").exists() == (len(variants) == 3)


def test_an_argument_that_no_choice_has_is_refused(addnorm, mine):
    assert (
        "ordering.b is an argument of none" in addnorm(*mine, *HERE, "ordering=pre,leaky", "ordering.b=1,2").refused()
    )


def scalars(path):
    from tensorboardX.proto.event_pb2 import Event

    content = path.read_bytes()
    while content:
        (length,) = struct.unpack_from("<Q", content)
        event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
        yield from ((value.tag, event.step, value.simple_value) for value in event.summary.value)


def test_a_logger_changes_neither_name_nor_numbers(addnorm, tmp_path):
    loggers = {
        "none": [],
        "board": ["logger=tensorboard"],
        "csv": ["+logger._target_=lightning.pytorch.loggers.CSVLogger"],
    }
    for out, options in loggers.items():
        addnorm(*SINGLE, "model.dropout=0.1", *options, f"out={out}").succeeded()
        for name in ".run", "metrics.csv":
            assert (tmp_path / out / name).read_text() == (tmp_path / "none" / name).read_text()
    loss = read_result("none")["val_loss"]
    events = [row for path in tmp_path.glob("board/tensorboard/events*") for row in scalars(path)]
    assert ("val_loss", 6, pytest.approx(loss)) in events
    assert "_hparams_/session_start_info" in [tag for tag, _, _ in events]
    assert b"model.dropout" in next(tmp_path.glob("board/tensorboard/events*")).read_bytes()
    assert pd.read_csv(next(tmp_path.glob("csv/*/*/metrics.csv"))).val_loss.iloc[-1] == pytest.approx(loss)


@pytest.mark.parametrize("target, message", [("nowhere.Logger", "cannot load"), ("pathlib.Path", "not a Lightning")])
def test_a_wrong_logger_is_refused_before_any_run(addnorm, tmp_path, target, message):
    assert message in addnorm(*HERE, "seed=0,1", f"+logger._target_={target}").refused()
    assert not (tmp_path / "sweep").exists()


def test_each_job_ends_its_loggers_run(addnorm, mine, tmp_path):
    (tmp_path / "mine/boards.py").write_text(
        "from lightning.pytorch.loggers.logger import DummyLogger\n"
        "class Board(DummyLogger):\n"
        "    experiment = type('Run', (), {'finish': lambda self: print('finished')})()\n"
    )
    assert addnorm(*mine, *HERE, "seed=0,1", "+logger._target_=boards.Board").succeeded().count("finished\n") == 2


@pytest.mark.slow
def test_the_value_residual_trains_under_any_ordering_and_changes_the_loss(addnorm):
    choices = ["architecture=values", "architecture.residual=false,true", "ordering=pre,deepnorm,ihc"]
    addnorm("--config-dir", ROOT / "docs/values", *HERE, *choices, "report.across=architecture").succeeded()
    runs = pd.read_csv("sweep/runs.csv")
    assert (runs.val_loss.nunique(), runs.setting.nunique()) == (6, 1)
