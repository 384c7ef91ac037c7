"""What a run does when something stops it: a signal, the user's own code, the disk or the memory."""

import errno
import os
import signal
import sys
from collections import Counter
from fractions import Fraction
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pandas as pd
import pytest
import torch
from blocks.experiments.command import grid
from blocks.experiments.command.assembly import build_learner, build_model
from blocks.experiments.errors import UserError
from blocks.experiments.store import files
from blocks.experiments.training.learner import Learner
from blocks.experiments.training.memory import least_training_bytes
from helpers import HERE, TINY, read_result, run_name, settings_for
from hydra._internal.config_loader_impl import ConfigLoaderImpl

SINGLE = ["experiment=train", *TINY, "out=run"]


def before_step(monkeypatch, step, act):
    training_step, steps = Learner.training_step, []

    def acting(self, windows):
        steps.append(self.history["step"])
        if len(steps) == step + 1:
            act()
        return training_step(self, windows)

    monkeypatch.setattr(Learner, "training_step", acting)
    return steps


@pytest.mark.parametrize("step", [0, 2, 5])
def test_sigterm_saves_a_checkpoint_and_ends_the_run(addnorm, monkeypatch, step):
    steps = before_step(monkeypatch, step, lambda: os.kill(os.getpid(), signal.SIGTERM))
    assert addnorm("-m", *HERE).status == 143
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    addnorm("-m", *HERE).succeeded()
    assert steps == list(range(6))


def test_under_submitit_sigterm_saves_and_waits_for_the_requeue(addnorm, monkeypatch, tmp_path):
    from submitit.core.job_environment import SignalHandler

    handler, saved = SignalHandler(None, None, None), []
    earlier = signal.signal(signal.SIGTERM, handler.bypass)
    before_step(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGTERM))
    before_step(monkeypatch, 4, lambda: (saved.extend(tmp_path.glob("sweep/*/last.ckpt")), handler._exit()))
    try:
        assert addnorm("-m", *HERE).status == -1
    finally:
        signal.signal(signal.SIGTERM, earlier)
    assert [torch.load(path)["global_step"] for path in saved] == [2]
    assert not list(tmp_path.glob("sweep/*/result.json"))


@pytest.mark.parametrize("requeues", [0, 1])
def test_at_slurms_time_limit_a_run_saves_and_does_not_count_as_failed(addnorm, monkeypatch, tmp_path, requeues):
    from submitit.core.job_environment import SignalHandler

    requeued = []
    job = SimpleNamespace(_timeout_min=0, _timeout_countdown=requeues, function=None)
    handler = SignalHandler(SimpleNamespace(global_rank=0, _requeue=requeued.append), MagicMock(), job)
    job.function, handler._logger = SimpleNamespace(checkpoint=None), MagicMock()  # Its log outlives a test's stream.
    monkeypatch.setattr("submitit.core.job_environment._checkpoint", lambda *_: "")
    earlier = signal.signal(signal.SIGUSR2, handler.checkpoint_and_try_requeue)
    steps = before_step(monkeypatch, 1, lambda: os.kill(os.getpid(), signal.SIGUSR2))
    try:
        finished = addnorm("-m", *HERE)
    finally:
        signal.signal(signal.SIGUSR2, earlier)
    assert requeued == [0] * requeues
    assert finished.status == -1 if requeues else "To continue" in finished.refused()
    assert not list(tmp_path.glob("sweep/*/result.json"))
    addnorm("-m", *HERE).succeeded()
    assert steps == list(range(6))


@pytest.mark.parametrize("typed, expected", [([], 100), (["hydra.launcher.max_num_timeout=0"], 0)])
def test_slurms_launcher_requeues_unless_it_is_told_not_to(addnorm, monkeypatch, typed, expected):
    def executor(**options):
        raise UserError(f"it would requeue {options['slurm_max_num_timeout']} times")

    monkeypatch.setattr("submitit.AutoExecutor", executor)
    assert f"requeue {expected} times" in addnorm("-m", *SINGLE, "hydra/launcher=submitit_slurm", *typed).refused()


def test_an_exit_in_training_fails_only_its_own_run(addnorm, monkeypatch):
    before_step(monkeypatch, 2, lambda: sys.exit(0))
    assert "a call of sys.exit(0) in your code" in addnorm(*HERE, "seed=0,1").refused()
    assert list(pd.read_csv("sweep/runs.csv").status) == ["failed", "collapsed"]


@pytest.mark.parametrize("code", ["sys.exit(0)", "def build(**_): sys.exit(0)"], ids=["import", "build"])
@pytest.mark.parametrize("command", [SINGLE, [*HERE, "experiment=compare"]], ids=["alone", "compare"])
def test_an_exit_in_a_users_model_is_an_error(addnorm, tmp_path, code, command):
    (tmp_path / "mine/architecture").mkdir(parents=True)
    (tmp_path / "mine/quits.py").write_text(f"import sys\n{code}\n")
    (tmp_path / "mine/architecture/quits.yaml").write_text("_target_: quits.build\n")
    output = addnorm("-cd", "mine", *command, "architecture=quits").refused()
    assert "sys.exit(0) in your code" in output and "quits.py, line 2" in output


def test_an_intact_checkpoint_that_weights_only_refuses_is_kept(addnorm, tmp_path):
    addnorm(*SINGLE).succeeded()
    path = tmp_path / "run/last.ckpt"
    torch.save(torch.load(path) | {"own": Fraction(1, 3)}, path)
    (tmp_path / "run/result.json").unlink()
    before, output = path.read_bytes(), addnorm(*SINGLE).refused()
    assert "is intact, but holds fractions.Fraction" in output and "damaged" not in output
    assert path.read_bytes() == before
    with torch.serialization.safe_globals([Fraction]):
        addnorm(*SINGLE).succeeded()


def test_a_full_disk_names_the_file(addnorm, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert f"No space left on device: '{Path('run').absolute()}/" in addnorm(*SINGLE).refused()
    with pytest.raises(OSError, match="last.ckpt'"), files.replacing(Path("last.ckpt")):
        full()


def test_a_redirected_run_keeps_its_progress_out_of_the_results(addnorm, monkeypatch, capsys):
    monkeypatch.setattr(capsys, "readouterr", lambda read=capsys.readouterr: read()._replace(err=""))
    assert len(addnorm(*SINGLE, "trainer.max_steps=40").succeeded().splitlines()) == 2
    assert read_result("run")["steps"] == 40


def test_gradients_are_clipped_on_a_device_without_foreach_kernels(monkeypatch):
    for place in (
        "torch.nn.utils.clip_grad._has_foreach_support",
        "torch.nn.utils.clip_grad._device_has_foreach_support",
    ):
        monkeypatch.setattr(place, lambda *_: False)
    learner = build_learner(settings_for(*SINGLE, "optim.clip=0.5"))
    for parameter in learner.parameters():
        parameter.grad = torch.ones_like(parameter)
    learner.on_before_optimizer_step(None)
    assert torch.cat([own.grad.flatten() for own in learner.parameters()]).norm().item() == pytest.approx(0.5, 1e-4)


@pytest.mark.parametrize("ordering", ["hc", "mhc", "gated"])
def test_a_design_too_large_is_refused_at_once(addnorm, ordering):
    options = [f"ordering={ordering}", "ordering.streams=200000", "model.depth=12"]
    assert "ordering.streams=200000, data.batch_size=16" in addnorm("experiment=train", *options).refused()


@pytest.mark.parametrize("ordering", ["hc", "mhc", "gated"])
def test_the_bound_on_memory_counts_a_designs_weights(ordering):
    options = [f"ordering={ordering}", "ordering.streams=24", "model.depth=6", "data.batch_size=1", "data.context=1"]
    settings = settings_for(*SINGLE, *options)
    weights = sum(parameter.numel() for parameter in build_model(settings, 50).parameters())
    assert 0.8 * 16 * weights < least_training_bytes(settings, 50) < 1.1 * 16 * weights


@pytest.mark.parametrize("follows", [[], ["optim.warmup_steps=${seed}"]], ids=["plain", "follows"])
def test_each_variant_is_composed_once_and_each_run_checked_once(addnorm, monkeypatch, tmp_path, follows):
    calls = Counter()

    def counted(name, function):
        return lambda *arguments: calls.update([name]) or function(*arguments)

    monkeypatch.setattr(grid, "read_settings", counted("checked", grid.read_settings))
    monkeypatch.setattr(ConfigLoaderImpl, "load_sweep_config", counted("composed", ConfigLoaderImpl.load_sweep_config))
    addnorm(*HERE, "ordering=pre,post", *follows, "seed=0,1", "optim.lr=1e-3,3e-3").succeeded()
    assert calls == {"composed": 2, "checked": 8}
    result = read_result(tmp_path / "sweep" / run_name("experiment=train", *TINY, *follows, "seed=1", "optim.lr=3e-3"))
    assert (result["variant"], result["stage"]) == ({"ordering.name": "post", "norm.name": "layer"}, "test")
    assert result["setting"]["optim.warmup_steps"] == len(follows)
