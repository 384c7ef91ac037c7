"""`experiment=compare` from the command to the answer. Most tests put a formula in the place of training."""

import math
import shutil
import signal
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
from blocks.experiments.command import job
from blocks.experiments.store.plan import Plan, Tuning, add_to_plan, read_plan
from helpers import ADDNORM, STORED, TINY, run_addnorm

COMPARE = ["experiment=compare", "hydra/launcher=basic", "optim.lr=0.01", "out=lab"]
PAIR = [*COMPARE, "norm=layer", "compare.seeds=3"]
# By ordering: the best rate, the loss there with four blocks, and the noise.
CURVES = {
    "pre": (0.01, 1.75, 0.001),
    "post": (0.0025, 1.81, 0.001),
    "deepnorm": (0.04, 1.70, 0.001),
    "mix": (0.01, 1.752, 0.001),
    "branch": (0.01, 1.76, 0.1),
    "rezero": (0.01, 1.6, 0.001),
}


@pytest.fixture
def trained(monkeypatch):
    """The runs that were trained, in order. The one whose number is in `stops` raises what is given there."""

    class Log(list):
        pass

    def formula(settings, folder, known, alone):
        name, depth, rate = settings.ordering.name, settings.model.depth, settings.optim.lr
        if stop := log.stops.pop(len(log), None):
            raise stop
        log.append((name, depth, rate, settings.seed))
        best, loss, noise = CURVES[name]
        generator = np.random.default_rng([settings.seed, list(CURVES).index(name)])
        loss += (
            0.08 * math.log2(rate / best) ** 2
            + 0.1 * math.log2(4 / depth)
            + generator.normal(0, noise if settings.seed < 100 else 0.001)
        )
        if (name == "post" and rate > 0.003) or (name == "rezero" and settings.seed == 1):
            loss = 3.3 + rate
        result = {"status": "learned" if loss < 3.1 else "collapsed", "val_loss": loss, "initial_loss": 5.0}
        history = {"metrics": [{"step": 1, "train_loss": loss}], "blocks": []}
        return result | {"frequency_loss": 3.3, "steps": 1, "seconds": 1.0, "parameters": 1000 * depth}, history

    log = Log()
    log.stops = {}
    monkeypatch.setattr(job, "_train", formula)
    return log


@pytest.mark.slow
@pytest.mark.figures
def test_the_answer(addnorm, trained, tmp_path):
    output = addnorm(*COMPARE, f"ordering={','.join(CURVES)}", "norm=layer", "compare.seeds=6").succeeded()
    runs, summary = pd.read_csv("lab/runs.csv"), pd.read_csv("lab/summary.csv").set_index("ordering")
    tests, pilots = runs[runs.stage == "test"], runs[runs.stage == "pilot"]
    assert set(runs.stage) == {"pilot", "test", "yardstick"}
    assert len(runs) == len(trained) == len(set(trained))
    assert summary.lr.to_dict() == {name: curve[0] for name, curve in CURVES.items()}
    assert tests.groupby("ordering").seed.agg(list).tolist() == [list(range(6))] * 6
    assert not set(pilots.seed) & set(tests.seed)
    assert summary.loss.to_dict() == pytest.approx(tests.groupby("ordering").val_loss.mean().to_dict())
    assert summary.rates.to_dict() == pilots.groupby("ordering").lr.nunique().to_dict()
    assert not summary.at_edge.any()
    assert list(summary.index[summary.cliff]) == ["post"]
    assert summary.conclusion.to_dict() == {
        "pre": "baseline",
        "post": "worse",
        "deepnorm": "better",
        "mix": "equal",
        "branch": "undecided",
        "rezero": "failed",
    }

    yardsticks = pd.read_csv("lab/yardsticks.csv")
    assert list(yardsticks) == ["setting", "name", "loss", "variant"]
    assert list(yardsticks.name) == ["frequencies", "pairs", "triples", "one_block"]
    assert set(yardsticks.setting) == set(summary.setting)
    shallow = runs[runs.stage == "yardstick"]
    assert set(zip(shallow.variant, shallow.depth, strict=True)) == {("pre/layer", 1)}
    assert yardsticks.loss.iloc[-1] == pytest.approx(shallow.val_loss[shallow.seed < 6].mean())

    post, deep, branch = (summary.loc[name] for name in ("post", "deepnorm", "branch"))
    page, answer = (tmp_path / "lab/report.html").read_text(), output.partition("The answer")[2]
    for sentence in (
        f"post/layer is worse than pre/layer by {post.difference:.3f} nats (interval {post.low:.3f} to ",
        f"deepnorm/layer is better than pre/layer by {-deep.difference:.3f} nats (interval {-deep.high:.3f} to ",
        "mix/layer equals pre/layer within 0.02",
        "rezero/layer failed to learn in 1 of 6 runs.",
        f"About {branch.seeds_needed:.0f} seeds would settle it, if the spread is as estimated from these 6.",
        "Each variant was tested at the learning rate that the pilot chose",
    ):
        assert sentence in answer
        assert sentence in page.partition("<img")[0]
    facts = "post/layer beats the counts of pairs in the pilot at learning rates from 0.000625 to 0.0025, has 4,000"
    assert f"{facts} param" in answer
    assert "A cliff lies beside the chosen rate of post/layer (0.0025)" in output
    assert "confirm" not in output
    addnorm("experiment=report", "out=lab", "report.margin=0.2").succeeded()
    assert set(pd.read_csv("lab/summary.csv").conclusion) == {"baseline", "equal", "failed"}


def tables(folder):
    return [pd.read_csv(f"{folder}/{name}.csv").drop(columns="seconds") for name in ("runs", "summary")]


@pytest.mark.rare
def test_a_comparison_cut_or_failed_anywhere_resumes_to_the_same_numbers(addnorm, trained):
    addnorm(*PAIR, "out=whole").succeeded()
    whole = sorted(trained)
    trained.clear()
    trained.stops |= {
        2: KeyboardInterrupt,
        4: ZeroDivisionError,
        15: KeyboardInterrupt,
        len(whole) - 1: KeyboardInterrupt,
    }
    assert addnorm(*PAIR).status == 130
    assert "This sweep is unfinished" in addnorm("experiment=report", "out=lab").succeeded()
    while addnorm(*PAIR).status:
        assert "unfinished" in addnorm("experiment=report", "out=lab").succeeded()
    assert not trained.stops
    assert sorted(trained) == whole
    for found, expected in zip(tables("lab"), tables("whole"), strict=True):
        pd.testing.assert_frame_equal(found, expected)


@pytest.mark.slow
def test_more_seeds_reuse_the_pilot_and_a_lost_plan_comes_back(addnorm, trained, tmp_path):
    addnorm(*PAIR).succeeded()
    trained.clear()
    (tmp_path / "lab/sweep.json").write_text("")
    addnorm(*PAIR, "compare.seeds=4").succeeded()
    assert sorted(trained) == [("post", 4, 0.0025, 3), ("pre", 1, 0.01, 3), ("pre", 4, 0.01, 3)]
    assert list(pd.read_csv("lab/summary.csv").runs) == [4, 4]


@pytest.mark.slow
@pytest.mark.figures
def test_each_setting_is_tuned_and_a_swept_number_is_plotted(addnorm, trained, tmp_path):
    addnorm(*PAIR, "model.depth=1,8", "seed=5,7", "optim.lr=1e-3,3e-3,1e-2", "report.baseline=post").succeeded()
    runs, summary = pd.read_csv("lab/runs.csv"), pd.read_csv("lab/summary.csv")
    assert sorted(summary["model.depth"]) == [1, 1, 8, 8]
    assert set(runs.stage) == {"pilot", "test"}  # The yardstick is one of the settings.
    assert set(runs.seed[runs.stage == "test"]) == {5, 7}
    shallow = summary[(summary["model.depth"] == 1) & (summary.ordering == "post")].loss.item()
    assert list(pd.read_csv("lab/yardsticks.csv").query("name == 'one_block'").loss) == pytest.approx([shallow] * 2)
    for name in "differences", "loss_vs_lr", "loss_vs_model.depth":
        assert "<svg" in (tmp_path / f"lab/{name}.svg").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "option, message",
    [
        ("compare.seeds=1", "compare.seeds=1"),
        ("compare.seeds=3,4", "takes one value"),
        ("seed=999999", "one of the pilot's"),
        ("model.heads=32", "even model.dim / heads"),
        ("hydra.sweep.subdir=${hydra.job.num}", "no fixed numbers"),
        ("report.margin=0", "report.margin=0"),
        ("+report.runs=x.csv", "belongs to experiment=report"),
    ],
)
def test_a_mistake_stops_it_before_any_run(addnorm, tmp_path, option, message):
    assert message in addnorm(*COMPARE, option).refused()
    assert not (tmp_path / "lab").exists()


def test_a_users_own_compare_experiment_wins(addnorm, trained, tmp_path):
    (tmp_path / "mine/experiment").mkdir(parents=True)
    (tmp_path / "mine/experiment/compare.yaml").write_text("# @package _global_\ndefaults: [train]\nseed: 7\n")
    addnorm("-cd", "mine", "-m", *COMPARE).succeeded()
    assert trained == [("post", 6, 0.01, 7)]


REAL = ["experiment=compare", *TINY, "data.path=book.txt", "trainer.max_steps=40", "optim.warmup_steps=4"]
REAL += ["ordering=pre", "norm=layer", "model.depth=1", "compare.seeds=2", "compare.pilot_seeds=1", "optim.lr=0.04"]


@pytest.mark.rare
def test_killed_in_either_stage_and_finished_on_another_launcher(addnorm, tmp_path):
    shutil.copy(STORED / "book.txt", tmp_path)
    addnorm(*REAL, "hydra/launcher=basic", "out=whole").succeeded()
    pilots = (pd.read_csv("whole/runs.csv").stage == "pilot").sum()
    for finished in 0, pilots:
        process = subprocess.Popen([ADDNORM, *REAL, "trainer.checkpoint_seconds=0", "out=cut"])
        while len(list(tmp_path.glob("cut/*/result.json"))) < finished or not [
            path for path in tmp_path.glob("cut/*/last.ckpt") if not path.with_name("result.json").exists()
        ]:
            assert process.poll() is None
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
        process.wait()
    run_addnorm(*REAL, "hydra/launcher=submitit_local", "out=cut", cwd=tmp_path).succeeded()
    for found, expected in zip(tables("cut"), tables("whole"), strict=True):
        pd.testing.assert_frame_equal(found, expected, check_exact=True)


@pytest.mark.slow
def test_without_its_plan_a_comparison_still_tests_no_pilot_seed(addnorm, trained, tmp_path):
    addnorm(*PAIR).succeeded()
    before = pd.read_csv("lab/summary.csv")
    (tmp_path / "lab/sweep.json").unlink()
    addnorm("experiment=report", "out=lab").succeeded()
    after = pd.read_csv("lab/summary.csv").query("`model.depth` == 4")
    assert after[["lr", "runs", "loss"]].to_numpy().tolist() == before[["lr", "runs", "loss"]].to_numpy().tolist()


def test_two_commands_add_to_one_plan(tmp_path):
    first = Plan(runs=["a"], tunings={"a": Tuning(), "both": Tuning(lr=0.1)})
    second = Plan(runs=["b"], tunings={"both": Tuning(yardstick=True)})
    for plan in first, second, Plan(tunings={"a": Tuning(lr=0.2)}), second:
        add_to_plan(tmp_path, plan)
    tunings = {"a": Tuning(lr=0.2), "both": Tuning(lr=0.1)}
    assert read_plan(tmp_path) == Plan(runs=["a", "b"], tunings=tunings)


@pytest.mark.slow
@pytest.mark.figures
def test_an_error_is_not_called_a_failure_to_learn(addnorm, trained, monkeypatch):
    def crashing(settings, *rest, formula=job._train):
        if settings.ordering.name == "post" or (settings.ordering.name, settings.seed) == ("mix", 1):
            raise OSError("disk full")
        return formula(settings, *rest)

    monkeypatch.setattr(job, "_train", crashing)
    output = addnorm(*PAIR, "ordering=pre,post,mix").refused()
    assert "post/layer is untested: its pilot stopped at an error (OSError: disk full" in output
    assert "mix/layer is untested: 1 of 3 runs ended in an error." in output
    assert "failed to learn" not in output
