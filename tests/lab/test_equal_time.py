"""`compare.equal=time`, and how a run's time is counted. A clock of the test's own stands in for the machine's."""

import json
import math
import re

import pandas as pd
import pytest
from blocks.experiments.command import equal_time, job
from blocks.experiments.training import learner
from helpers import HERE, TINY, read_result

COMPARE = ["experiment=compare", "hydra/launcher=basic", "optim.lr=0.01", "norm=rms", "compare.seeds=3", "out=lab"]
COMPARE += ["compare.equal=time"]
MILLISECONDS = {"pre": 10, "ihc": 16, "post": 8}


@pytest.fixture
def machine(monkeypatch):
    """What it has trained and timed. All orderings learn alike in a step, and a step's time grows with the depth."""
    log = {"trained": [], "timed": []}

    def formula(settings, folder, known, alone):
        log["trained"].append(settings)
        steps = settings.trainer.timed_steps or settings.trainer.max_steps
        loss = 1 + 100 / steps + 0.08 * math.log2(settings.optim.lr / 0.01) ** 2 + 0.001 * (settings.seed * steps % 7)
        result = {"status": "learned", "val_loss": loss + 0.1 / settings.model.depth, "initial_loss": 5.0, "steps": 1}
        result["seconds"] = steps * MILLISECONDS[settings.ordering.name] * settings.model.depth / 4000
        return result | {"parameters": 1000}, {"metrics": [{"step": 1, "train_loss": loss}], "blocks": []}

    def step_seconds(others, first):
        every = [own.training for own in (first, *others)]
        log["timed"].append([own.ordering.name for own in every])
        slowness = len(log["timed"])  # Each later measurement finds the machine busier.
        return [[slowness * MILLISECONDS[own.ordering.name] * own.model.depth / 4000] * 3 for own in every]

    monkeypatch.setattr(job, "_train", formula)
    monkeypatch.setattr(equal_time, "_step_seconds", step_seconds)
    return log


def steps(out="lab"):
    tested = pd.read_csv(f"{out}/runs.csv").query("stage == 'test'")
    return dict(zip(tested.variant, tested.timed_steps, strict=True))


def test_a_slower_variant_gets_fewer_steps_and_the_answer_says_so(addnorm, machine, tmp_path):
    output = addnorm(*COMPARE, "ordering=ihc,pre").succeeded()
    assert steps() == {"pre/rms": 400, "ihc/rms": 250}
    summary = pd.read_csv("lab/summary.csv").set_index("variant")
    assert (summary.conclusion["ihc/rms"], summary.difference["ihc/rms"]) == ("worse", pytest.approx(0.15, abs=0.005))
    sentence = "the steps that fit into 4 seconds: pre/rms 400 steps of 10.0 ms and ihc/rms 250 steps of 16.0 ms."
    sentence += " The intervals do not cover an error in that timing."
    assert sentence in output.partition("The answer")[2]
    assert sentence in (tmp_path / "lab/table.md").read_text()
    assert "| ihc/rms | 1,000 | 250 | 0.01 |" in (tmp_path / "lab/table.md").read_text()
    assert "the baseline with one block 1.35" in output
    assert "did not take equal time" not in output


def test_a_timing_that_the_runs_belie_gets_a_caution(addnorm, machine, monkeypatch, tmp_path):
    monkeypatch.setattr(equal_time, "_step_seconds", lambda others, first: [[0.01] * 3] * 2)
    caution = "trained pre/rms for 4.0 seconds and ihc/rms for 6.4 seconds"
    assert caution in addnorm(*COMPARE, "ordering=ihc,pre").succeeded()
    assert caution in (tmp_path / "lab/table.md").read_text()


@pytest.mark.slow
@pytest.mark.figures
@pytest.mark.parametrize(
    "keys, budget",
    [
        ([], ""),
        (["compare.equal=time"], " at equal time"),
        (["compare.equal=time", "model.parameters=30000"], " at equal size and time"),
        (["model.parameters=30000,40000"], " at equal size"),
        (["model.parameters=30000,40000", "report.across=model.parameters"], ""),
    ],
)
def test_the_figure_of_differences_says_what_was_equal(addnorm, machine, figures, keys, budget):
    addnorm(*COMPARE[:-1], "ordering=pre,post", *keys).succeeded()
    title = " ".join(figures["differences"].get_suptitle().split())
    assert re.fullmatch(rf"Validation loss minus that of pre/rms\S*{budget}, by .*", title)


@pytest.mark.slow
def test_the_steps_are_measured_once_and_a_later_variant_gets_the_same_time(addnorm, machine, tmp_path):
    addnorm(*COMPARE, "ordering=pre,ihc").succeeded()
    machine["trained"].clear()
    addnorm(*COMPARE, "ordering=pre,ihc").succeeded()
    (tmp_path / "lab/sweep.json").unlink()
    addnorm(*COMPARE, "ordering=pre,ihc").succeeded()
    assert machine == {"trained": [], "timed": [["pre", "ihc"]]}
    assert "sweep pre/rms too" in addnorm(*COMPARE, "ordering=post").refused()
    addnorm(*COMPARE, "ordering=post,ihc").succeeded()
    assert steps() == {"pre/rms": 400, "ihc/rms": 250, "post/rms": 500}
    assert pd.read_csv("lab/summary.csv").setting.nunique() == 1


@pytest.mark.slow
def test_each_setting_has_its_own_time_and_equal_steps_stay_apart(addnorm, machine):
    addnorm(*COMPARE, "ordering=pre,ihc", "model.depth=4,8").succeeded()
    addnorm(*COMPARE[:-1], "ordering=pre,ihc").succeeded()
    summary = pd.read_csv("lab/summary.csv").query("ordering == 'ihc'")
    assert sorted(summary["trainer.time_budget"].fillna(0)) == [0, 4, 16]
    assert list(summary.sort_values("trainer.time_budget").conclusion) == ["worse", "worse", "equal"]


@pytest.mark.slow
def test_compared_keys_and_equal_sizes_share_one_time(addnorm, machine):
    sizes = ["model.depth=2,8", "report.across=model.depth", "model.parameters=30000"]
    addnorm(*COMPARE, "ordering=pre", *sizes).succeeded()
    assert steps() == {"pre/rms[depth=2]": 400, "pre/rms[depth=8]": 100}
    assert pd.read_csv("lab/runs.csv").query("stage == 'test'").derived_dim.nunique() == 2
    swept = "trainer.max_steps=100,200", "report.across=trainer.max_steps", "out=other"
    assert "can only be a setting" in addnorm(*COMPARE, "ordering=pre", *swept).refused()


@pytest.mark.slow
def test_settings_that_were_timed_apart_cannot_become_variants(addnorm, machine):
    command = *COMPARE, "ordering=pre", "model.depth=2,4"
    addnorm(*command).succeeded()
    assert "timed as different settings" in addnorm(*command, "report.across=model.depth").refused()


@pytest.mark.slow
def test_one_block_takes_the_steps_of_a_later_baseline(addnorm, machine):
    addnorm(*COMPARE, "ordering=pre,ihc").succeeded()
    machine["trained"].clear()
    output = addnorm(*COMPARE, "ordering=pre,ihc", "report.baseline=ihc").succeeded()
    assert {(own.model.depth, own.trainer.max_steps) for own in machine["trained"]} == {(1, 250)}
    assert "the baseline with one block 1.50" in output


@pytest.mark.parametrize("key", ["time_budget", "timed_steps"])
@pytest.mark.parametrize("orderings", ["pre", "pre,post"])
def test_the_timing_cannot_be_typed(addnorm, machine, key, orderings):
    assert "compare.equal=time sets them" in addnorm(*HERE, f"ordering={orderings}", f"+trainer.{key}=5").refused()


@pytest.fixture
def clock(monkeypatch):
    """A step takes 1 second, and 2 under `post`. The first two also compile, and a validation takes long too."""
    now, training_step, validation_loss = [0.0], learner.Learner.training_step, learner.Learner.validation_loss

    def step(self, windows):
        now[0] += (
            1 + (self.model.stack.blocks[0].attention_residual.norm_out is not None) + 70 * (self.history["step"] < 2)
        )
        return training_step(self, windows)

    def validate(self):
        now[0] += 50
        return validation_loss(self)

    monkeypatch.setattr(learner, "perf_counter", lambda: now[0])
    monkeypatch.setattr(learner.Learner, "training_step", step)
    monkeypatch.setattr(learner.Learner, "validation_loss", validate)


@pytest.mark.parametrize("count", [6, 15])
def test_seconds_count_the_training_steps_alone(addnorm, clock, count):
    addnorm(*HERE, "ordering=pre", f"trainer.max_steps={count}", f"trainer.evaluations={count}").succeeded()
    assert read_result("sweep")["seconds"] == count


@pytest.mark.slow
def test_real_runs_take_the_steps_that_were_measured(addnorm, clock, monkeypatch, tmp_path):
    monkeypatch.setattr(equal_time, "TURNS", 2)
    monkeypatch.setattr(
        "blocks.experiments.analysis.pilot.next_rates", lambda trials, start, _: [] if trials else start
    )
    addnorm(*COMPARE, *TINY, "trainer.max_steps=14", "model.depth=1", "compare.seeds=2").succeeded()
    results = [json.loads(path.read_text()) for path in tmp_path.glob("lab/*/result.json")]
    assert {(own["variant"]["ordering.name"], own["steps"], own["seconds"]) for own in results} == {
        ("pre", 14, 14),
        ("post", 7, 14),
    }
