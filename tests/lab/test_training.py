import pandas as pd
import pytest
import torch
from blocks.experiments.command.assembly import build_learner, build_model
from blocks.experiments.training.learner import Learner, learning_rate
from blocks.experiments.training.loop import fit, outcome
from helpers import ORDERINGS, TINY, read_result, run_addnorm, settings_for
from torch.testing import assert_close


def tiny(*overrides):
    return settings_for("experiment=train", *TINY, *overrides)


def trained(settings):
    learner = build_learner(settings)
    fit(learner)
    return learner


@pytest.mark.parametrize(
    "overrides, status",
    [
        (["trainer.max_steps=60", "optim.lr=1e-2", "ordering=pre"], "learned"),
        (["trainer.max_steps=60", "optim.lr=1e-2", "ordering=pre", "trainer.precision=bf16-mixed"], "learned"),
        (["trainer.max_steps=60", "optim.lr=1e-2", "model.positions=rotary", "model.activation=swiglu"], "learned"),
        (["optim.lr=1e-9"], "collapsed"),
        (["optim.lr=1e30", "ordering=rezero"], "diverged"),
    ],
)
def test_outcomes(overrides, status):
    result = outcome(trained(tiny(*overrides)))
    assert result["status"] == status
    assert (result["val_loss"] is None) == (status == "diverged")


def test_variants_of_one_seed_start_from_the_same_weights():
    base = build_model(tiny(), 50).state_dict()
    shared = [key for key in base if "norm" not in key]
    for ordering in set(ORDERINGS) - {"deepnorm"}:
        other = build_model(tiny(f"ordering={ordering}", "norm=rms"), 50).state_dict()
        assert all(torch.equal(base[key], other[key]) for key in shared)


def test_nanogpts_recipe():
    settings = settings_for("experiment=nanogpt", "data.path=x")
    model = build_model(settings, 65)
    assert sum(parameter.numel() for parameter in model.parameters()) == 804096
    assert model.stack.blocks[0].feed_forward.output.weight.std().item() == pytest.approx(0.02 / 8**0.5, rel=0.02)
    scaled = build_model(settings_for("experiment=nanogpt", "data.path=x", "ordering=scaled_pre"), 65)
    assert scaled.stack.blocks[0].feed_forward.output.weight.std().item() == pytest.approx(0.02, rel=0.02)
    rates = [learning_rate(settings.optim, step, 2000) for step in (0, 99, 1050, 2000)]
    assert rates == pytest.approx([1e-5, 1e-3, 5.5e-4, 1e-4])


def test_the_schedule_of_compare():
    optim = tiny("optim.lr=1", "optim.warmup_steps=30", "optim.final_lr_fraction=0").optim
    optim = optim.model_copy(update={"schedule": "linear", "hold_fraction": 0.5})
    rates = [learning_rate(optim, step, 600) for step in (0, 29, 30, 300, 375, 599)]
    assert rates == pytest.approx([1 / 30, 1, 1, 1, 0.75, 1 / 300])


def test_diagnostics_do_not_change_the_result():
    watched, plain = (trained(tiny("model.dropout=0.1", f"trainer.diagnostics={on}")) for on in (True, False))
    assert len(watched.history["blocks"]) == 2 * 5
    assert [abs(row.get("loss_rise", 0)) > 0 for row in watched.history["blocks"]] == [False] * 8 + [True] * 2
    assert_close(watched.state_dict(), plain.state_dict(), rtol=0, atol=0)


def test_a_cut_run_resumes_to_the_same_bits(addnorm, tmp_path, monkeypatch):
    command = ["experiment=train", *TINY, "model.dropout=0.1", "optim.warmup_steps=4", "trainer.checkpoint_seconds=0"]
    addnorm(*command, "out=whole").succeeded()
    steps, training_step = [], Learner.training_step

    def cut_once(self, windows):
        steps.append(self.history["step"])
        if len(steps) == 4:
            raise KeyboardInterrupt
        return training_step(self, windows)

    monkeypatch.setattr(Learner, "training_step", cut_once)
    cut = addnorm(*command, "out=cut")
    assert cut.status == 130
    assert "To continue:\n  addnorm experiment=train" in cut.output
    addnorm(*command, "out=cut").succeeded()
    assert steps == [0, 1, 2, 3, 3, 4, 5]
    for name in "metrics.csv", "diagnostics.csv":
        assert (tmp_path / "cut" / name).read_text() == (tmp_path / "whole" / name).read_text()
    assert torch.load(tmp_path / "cut/last.ckpt", weights_only=True)["global_step"] == 6


def test_a_runs_folder_is_never_taken_by_another(addnorm, tmp_path):
    addnorm("experiment=train", *TINY, "out=run").succeeded()
    before = {path: path.read_bytes() for path in (tmp_path / "run").iterdir()}
    result = read_result("run")
    assert (result["format"], len(result["data_sha256"]), result["versions"]["torch"]) == (5, 64, torch.__version__)
    assert pd.read_csv("run/metrics.csv").val_loss.iloc[-1] == pytest.approx(result["val_loss"])
    addnorm("experiment=train", *TINY, "out=run").succeeded()
    for other in ["experiment=train", *TINY, "seed=1"], ["experiment=toy"]:
        assert "Choose another out=" in addnorm(*other, "out=run").output
    assert {path: path.read_bytes() for path in (tmp_path / "run").iterdir()} == before


@pytest.mark.rare
def test_two_devices_train_as_one(addnorm, tmp_path):
    addnorm("experiment=train", *TINY, "out=one").succeeded()
    run_addnorm(
        "experiment=train", *TINY, "trainer.devices=2", "trainer.checkpoint_seconds=0", cwd=tmp_path
    ).succeeded()
    (folder,) = tmp_path.glob("outputs/*/*")
    assert read_result(folder)["val_loss"] == pytest.approx(read_result("one")["val_loss"], abs=1e-4)
    assert (folder / "last.ckpt").exists()
