import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import pandas as pd
import pytest
from blocks.experiments.command import user_code
from blocks.experiments.settings import Choice
from helpers import ADDNORM, HERE, ROOT, TINY, read_result, run_addnorm

LONGER = ["experiment=train", *TINY, "trainer.max_steps=300", "trainer.checkpoint_seconds=0.2", "seed=0,1,2"]


def written(folder):
    return {path.parent.name: path.stat().st_mtime_ns for path in folder.glob("*/result.json")}


def numbers(folder):
    return {path.relative_to(folder): path.read_text() for path in folder.glob("*/*.csv")}


@pytest.mark.slow
def test_a_tiny_ablation_through_the_real_command(tmp_path):
    (tmp_path / "mine/norm").mkdir(parents=True)
    (tmp_path / "mine/norm/rms.yaml").write_text("name: rms1p\n")  # The jobs' processes must prefer it to ours too.
    command = ["-cd", "mine", "experiment=ablation", *TINY, "seed=0", "optim.lr=1e-3,1e30", "out=s"]
    output = run_addnorm(*command, cwd=tmp_path).succeeded()
    runs = pd.read_csv(tmp_path / "s/runs.csv")
    assert (len(runs), set(runs.norm)) == (8, {"layer", "rms1p"})
    assert list(runs)[:7] == ["ordering", "norm", "depth", "lr", "seed", "status", "val_loss"]
    assert set(runs.status) == {"collapsed", "diverged"}
    assert "init=xavier, depth=2, warmup_steps=0" in output
    assert output.splitlines()[-1] == f"Report: {tmp_path / 's/report.html'}"
    assert "Even the best variant does not beat a table of counts" in output
    assert {path.name for path in tmp_path.glob("s/*.*g")} == {
        *("differences.png", "differences.svg", "loss_vs_lr.png", "loss_vs_lr.svg", "curves_1.svg", "blocks_1.svg")
    }


@pytest.mark.slow
def test_a_repeated_command_adds_only_what_is_new(addnorm, tmp_path):
    (tmp_path / "text").write_text("the first text\n" * 30)
    command = [*HERE, "data.path=text", "trainer.checkpoint_seconds=0"]
    addnorm(*command, "seed=0,1").succeeded()
    first = written(tmp_path / "sweep")
    addnorm(*command, "seed=2,1,0").succeeded()
    (tmp_path / "text").write_text("an edited text\n" * 30)
    addnorm(*command, "seed=0,1").succeeded()
    addnorm(*command, "seed=0", "optim.clip=1,1.0").succeeded()
    assert first.items() < written(tmp_path / "sweep").items()
    assert sorted(pd.read_csv("sweep/summary.csv").runs) == [1, 2, 3]
    assert not list(tmp_path.glob("sweep/*/*.ckpt"))


def test_a_run_that_is_there_twice_is_one_seed(addnorm):
    addnorm(*HERE).succeeded()
    addnorm(*HERE, "seed=0,1").succeeded()
    assert list(pd.read_csv("sweep/runs.csv").seed) == [0, 1]


def test_a_text_edited_during_a_run_does_not_relabel_it(addnorm, tmp_path, monkeypatch):
    from blocks.experiments.training import loop as fitting

    (tmp_path / "text").write_bytes(text := b"the first text\n" * 30)
    fit = fitting.fit
    monkeypatch.setattr(fitting, "fit", lambda *arguments: (fit(*arguments), (tmp_path / "text").unlink())[0])
    addnorm(*HERE, "data.path=text").succeeded()
    assert read_result("sweep")["data_sha256"] == hashlib.sha256(text).hexdigest()


@pytest.mark.parametrize(
    "arguments",
    [
        {"_target_": "kit.rules.rule"},
        {"_target_": "hydra.utils.get_method", "path": "kit.rules.rule"},
        {"_target_": "functools.partial", "_args_": [{"_target_": "kit.rules.rule"}]},
    ],
)
def test_an_edit_to_any_file_behind_a_target_changes_its_fingerprint(arguments, tmp_path, monkeypatch):
    sources = {"__init__": "", "sizes": "A = 2", "rules": "from functools import partial\nfrom .sizes import A"}
    sources["rules"] += "\nrule = partial(max, A)"
    (tmp_path / "kit").mkdir()
    for name, source in sources.items():
        (tmp_path / f"kit/{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    fingerprints = set()
    for name, source in sources.items():
        (tmp_path / f"kit/{name}.py").write_text(f"{source}\n# edited")
        user_code._source.cache_clear()
        fingerprints.add(user_code.fingerprint(Choice(name="mine", **arguments)))
    for name in "kit", "kit.rules", "kit.sizes":
        del sys.modules[name]
    assert len(fingerprints) == 3


@pytest.mark.slow
@pytest.mark.figures
def test_a_failing_run_is_named_and_retried(addnorm, tmp_path, monkeypatch):
    from blocks.experiments.training import loop as fitting

    fit = fitting.fit
    with monkeypatch.context() as patch:
        patch.setattr(fitting, "fit", lambda learner, *rest: fit(learner, *rest) if learner.seed else 1 / 0)
        status, output = addnorm(*HERE, "seed=0,1")
    runs = pd.read_csv("sweep/runs.csv")
    assert status == 1
    assert list(runs.status) == ["failed", "collapsed"]
    assert f"{runs.run[0]}: ZeroDivisionError" in output
    addnorm(*HERE, "seed=0,1").succeeded()
    assert list(pd.read_csv("sweep/runs.csv").status) == ["collapsed"] * 2


@pytest.mark.slow
@pytest.mark.figures
def test_the_report_of_an_unfinished_sweep(addnorm, tmp_path):
    addnorm(*HERE, "ordering=post,pre", "report.baseline=post").succeeded()
    next(tmp_path.glob("sweep/post-*/result.json")).unlink()
    assert "unfinished: 1 of 2" in addnorm("experiment=report", "out=sweep").succeeded()
    (row,) = pd.read_csv("sweep/summary.csv").itertuples()
    assert row.variant != row.baseline and pd.isna(row.difference)


@pytest.mark.slow
def test_the_confirming_commands_run_fresh_seeds(addnorm, monkeypatch):
    monkeypatch.setattr("blocks.experiments.report.confirmation.FRESH_SEEDS", 2)
    output = addnorm(*HERE, "ordering=post,pre", "optim.lr=1e-2", "trainer.max_steps=60").succeeded()
    commands = [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  addnorm")]
    for command in commands:
        addnorm(*command, "hydra/launcher=basic").succeeded()
    runs = pd.read_csv("sweep/confirm/runs.csv")
    assert sorted(zip(runs.ordering, runs.seed, strict=True)) == [("post", 1), ("post", 2), ("pre", 1), ("pre", 2)]


@pytest.mark.slow
@pytest.mark.figures
def test_a_users_norm_and_its_name_stay_text(addnorm, tmp_path):
    (tmp_path / "mine/norm").mkdir(parents=True)
    (tmp_path / "mine/my_norm.py").write_text("from my_parts import Norm\ndef build(dim, eps): return Norm(dim, eps)\n")
    name = r"=<b>$\x$[/b]"
    for kind in "RMSNorm", "LayerNorm":  # An edit to an imported file makes a new run.
        (tmp_path / "mine/my_parts.py").write_text(f"from torch.nn import {kind} as Norm\n")
        (tmp_path / "mine/norm/odd.yaml").write_text(f"name: '{name}'\n_target_: my_norm.build\n_partial_: true\n")
        assert name in addnorm("-m", *HERE, "--config-dir", "mine", "norm=odd").succeeded()
        del sys.modules["my_norm"], sys.modules["my_parts"]
    runs = pd.read_csv("sweep/runs.csv")
    assert runs.variant.nunique() == runs.val_loss.nunique() == 2
    assert set(runs.norm) == {f"'{name}"}
    assert "<b>" not in (tmp_path / "sweep/report.html").read_text()


@pytest.mark.rare
@pytest.mark.parametrize("launcher", ["cores", "submitit_local"])
def test_keel_from_a_users_folder(tmp_path, launcher):
    shutil.copytree(ROOT / "docs/keel", tmp_path / "mine")
    command = ["--config-dir", "mine", "experiment=train", *TINY, "ordering=pre,keel", f"hydra/launcher={launcher}"]
    run_addnorm(*command, "out=sweep", cwd=tmp_path).succeeded()
    runs = pd.read_csv(tmp_path / "sweep/runs.csv")
    assert list(runs.variant) == ["keel/layer", "pre/layer"]
    assert runs.val_loss.nunique() == 2
    assert "keel/layer" in (tmp_path / "sweep/report.html").read_text()


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    run_addnorm(*LONGER, f"out={folder}").succeeded()
    return numbers(folder)


@pytest.mark.rare
@pytest.mark.parametrize(
    "send, number",
    [(os.killpg, signal.SIGKILL), (os.kill, signal.SIGKILL), (os.killpg, signal.SIGINT)],
    ids=["kill group", "kill parent", "ctrl-c"],
)
def test_a_cut_sweep_ends_with_the_same_numbers(tmp_path, undisturbed, send, number):
    command = [*LONGER, f"out={tmp_path}"]
    process = subprocess.Popen(
        [ADDNORM, *command],
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background shell would ignore it.
    )
    while not list(tmp_path.glob("*/last.ckpt")):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.02)
    send(process.pid, number)
    errors = process.communicate(timeout=60)[1]  # Returns once the workers, which share the pipe, are gone too.
    assert len(written(tmp_path)) < 3
    if number == signal.SIGINT:
        assert f"To continue:\n  addnorm {shlex.join(command)}" in errors
        assert "Traceback" not in errors
    run_addnorm(*command).succeeded()
    assert len(undisturbed) == 6
    assert numbers(tmp_path) == undisturbed
