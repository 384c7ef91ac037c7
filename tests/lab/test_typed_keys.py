"""What the user types takes effect, or gets a message."""

import shutil

import pandas as pd
import pytest
import torch
from blocks.experiments.command import job
from blocks.experiments.command.assembly import build_learner
from blocks.experiments.command.launching import Launching
from blocks.experiments.errors import SeesLaterTokens
from blocks.experiments.store.migrations import holds_an_older_run
from blocks.experiments.training import architecture
from helpers import HERE, ROOT, TINY, run_name, sampled, settings_for
from torch import nn

LLAMA = ["--config-dir", ROOT / "docs/llama", "architecture=llama"]
OWN = """
import blocks, torch

class Leaky(blocks.Design):
    def read(self, x):
        return x + x.roll(-1, -2), x

class Later(blocks.Design):
    def __init__(self, at):
        super().__init__(at)
        self.gate = torch.nn.Parameter(torch.zeros(1))

    def write(self, x, branch):
        return x + branch + self.gate * x.mean(-2, keepdim=True)

class OverTokens(torch.nn.Module):
    def __init__(self, dim, eps):
        super().__init__()

    def forward(self, x):
        return x / x.std((-2, -1), keepdim=True)
"""


@pytest.mark.parametrize("group, name", [("ordering", "Leaky"), ("ordering", "Later"), ("norm", "OverTokens")])
@pytest.mark.parametrize("sweeps", [False, True])
def test_a_design_or_norm_that_sees_later_tokens_is_refused(addnorm, tmp_path, group, name, sweeps):
    (tmp_path / "mine" / group).mkdir(parents=True)
    (tmp_path / "mine/own.py").write_text(OWN)
    (tmp_path / f"mine/{group}/mine.yaml").write_text(f"name: mine\n_target_: own.{name}\n_partial_: true\n")
    output = addnorm("--config-dir", "mine", *HERE, f"{group}=mine", "seed=0,1" if sweeps else "seed=0").refused()
    assert "can see later tokens" in output
    assert not list(tmp_path.rglob("result.json"))


@pytest.mark.parametrize(
    "typed, key",
    [
        ("model.dropout=0.5", "dropout"),
        ("model.dropout=0.0", "dropout"),  # It is our default, but need not be the architecture's.
        ("model.qk_norm=false,true", "qk_norm"),
        ("+init=normal", "init"),
        ("model={eps:0.1}", "eps"),
    ],
)
def test_a_key_that_cannot_reach_the_architecture_is_refused(addnorm, tmp_path, typed, key):
    assert f"model.{key} does not reach architecture=llama" in addnorm(*LLAMA, *HERE, typed).refused()
    assert not list(tmp_path.rglob("config.yaml"))


@pytest.mark.parametrize("sweeps", [False, True])
@pytest.mark.parametrize("start", ["train", "compare"])
def test_so_is_a_key_in_a_users_file(addnorm, tmp_path, start, sweeps):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    shutil.copytree(ROOT / "docs/llama", tmp_path / "mine", dirs_exist_ok=True)
    for name, model in ("mine", "{activation: gelu}"), ("usual", "{dropout: 0.0}"), ("harmless", "{depth: 1}"):
        (tmp_path / f"mine/experiment/{name}.yaml").write_text(
            f"# @package _global_\ndefaults: [{start}, _self_]\nmodel: {model}"
        )
    command = [*["-m"] * sweeps, "--config-dir", "mine", "architecture=llama", *HERE[1:]]
    assert "model.activation does not reach architecture=llama" in addnorm(*command, "experiment=mine").refused()
    assert "model.dropout does not reach architecture=llama" in addnorm(*command, "experiment=usual").refused()
    assert "data.path: absent" in addnorm(*command, "experiment=harmless", "data.path=absent").refused()


@pytest.mark.parametrize(
    "target, trainer, is_older",
    [("a.Model", "{}", True), ("b.Model", "{}", False), ("a.Model", "{timed_steps: null}", False)],
)
def test_only_an_older_run_of_that_architecture_excuses_such_a_key(tmp_path, target, trainer, is_older):
    stored = f"architecture: {{_target_: {target}}}\nmodel: {{dropout: 0.3}}\ntrainer: {trainer}"
    (tmp_path / "config.yaml").write_text(stored)
    assert holds_an_older_run(tmp_path, "a.Model", "dropout", 0.3) == is_older


@pytest.mark.parametrize("kind", ["Balancing", "Counting", "spectral"])
def test_a_causal_model_may_change_as_it_runs(kind):
    class Balancing(nn.Linear):
        def __init__(self, *sizes):
            super().__init__(*sizes)
            self.load = nn.Buffer(torch.zeros(sizes[1]))

        def forward(self, x):
            y = super().forward(x) - self.load
            self.load += y.mean((0, 1))
            return y

    class Counting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    class Leaking(Balancing):
        def forward(self, x):
            return super().forward(x) + self.load

    head = locals().get(kind, lambda *sizes: nn.utils.parametrizations.spectral_norm(nn.Linear(*sizes)))(8, 9)
    architecture.check(nn.Sequential(nn.Embedding(9, 8), head), 9, 6, torch.device("cpu"))
    with pytest.raises(SeesLaterTokens):
        architecture.check(nn.Sequential(nn.Embedding(9, 8), Leaking(8, 9)), 9, 6, torch.device("cpu"))


def test_a_key_that_the_architecture_passes_on_is_taken(addnorm):
    addnorm(*LLAMA, *HERE, "model.heads=2").succeeded()
    addnorm(*LLAMA, *HERE[:-1], "model.ff_dim=2", "architecture.heads=${model.ff_dim}", "out=other").succeeded()


def test_the_feed_forward_follows_the_width():
    assert settings_for("experiment=compare", "model.dim=256").model.ff_dim == 512
    assert settings_for("experiment=train", "model.dim=30", "model.heads=2", "model.ff_dim=2.5x").model.ff_dim == 75
    assert settings_for("experiment=deep", "architecture=huggingface").architecture.arguments["ff_dim"] == 64
    assert run_name("experiment=compare") == run_name("experiment=compare", "model.ff_dim=64")


@pytest.mark.slow
@pytest.mark.parametrize("role", ["report.across", "compare.tune"])
def test_a_feed_forward_that_follows_the_width_is_no_setting_of_its_own(addnorm, role):
    few = [
        "ordering=pre",
        "norm=rms",
        "model.depth=1",
        "compare.seeds=2",
        "compare.pilot_seeds=1",
        "optim.warmup_steps=0",
    ]
    addnorm("experiment=compare", *HERE[1:], *few, "model.dim=8,16", f"{role}=model.dim").succeeded()
    summary = pd.read_csv("sweep/summary.csv")
    assert (len(summary), summary.setting.nunique()) == (2 if role == "report.across" else 1, 1)
    assert "ff_dim" not in summary.setting[0]


KEYS = [
    "ordering",
    "norm",
    "architecture",
    "logger",
    "experiment",
    "task",
    "seed",
    "out",
    "model",
    "compare",
    "data.path",
]
KEYS += [
    "model.dim",
    "model.ff_dim",
    "optim.lr",
    "optim.betas",
    "ordering.name",
    "+ordering._target_",
    "+logger._target_",
]
KEYS += ["hydra/launcher", "report.across", "report.baseline", "+norm.alpha"]
VALUES = ["2", "2,3", "true", "[pre,post]", "{a:1}", "null"]


class Checked(BaseException):
    pass


@pytest.mark.parametrize("key", sampled(KEYS, "ordering", "+logger._target_"))
def test_a_value_of_the_wrong_type_never_ends_in_a_traceback(addnorm, monkeypatch, key):
    def stop(*_):
        raise Checked

    monkeypatch.setattr(Launching, "launch", lambda self, jobs, *_: jobs and stop())
    monkeypatch.setattr(job, "_attempt", stop)
    for value in VALUES:
        try:
            assert "addnorm: " in addnorm("experiment=train", *TINY, f"{key}={value}").refused()
        except Checked:  # The value has the right type.
            assert (key, value) not in [("ordering", value), ("optim.lr", "true"), ("seed", "true")]


def test_a_depth_beyond_the_limit_is_refused_at_once(addnorm):
    assert (
        "model.depth=100000: Input should be less than or equal to 2048"
        in addnorm(*HERE, "model.depth=100000").refused()
    )


@pytest.mark.parametrize("experiment, expected", [("compare", 4), ("deep", 6), ("train", 2)])
def test_a_comparison_validates_often_enough_for_a_curve(experiment, expected):
    settings = settings_for(f"experiment={experiment}", "data.path=null", "model.depth=1")
    assert build_learner(settings).options.evaluations == expected
