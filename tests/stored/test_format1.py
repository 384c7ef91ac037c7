"""What the first release wrote, in tests/stored/format1, still opens."""

import json

import pandas as pd
import pytest
import torch
import yaml
from blocks.experiments.settings import TASKS
from blocks.experiments.store import migrations, names
from helpers import STORED, contents, read_result, run_name
from stored import kinds
from stored.comparing import LOSS_TOLERANCE, OUTPUT_TOLERANCE, assert_same_table, counted_steps
from torch.testing import assert_close

RECORD = json.loads((STORED / "commands.json").read_text())
COMMANDS = {name: command.split() for name, command in RECORD["commands"].items()}


def assert_resumes(addnorm, lab, monkeypatch):
    (checkpoint,) = lab.glob("sweep/*/last.ckpt")
    done = torch.load(checkpoint, weights_only=True)["global_step"]
    finished, steps = contents(lab, "sweep/*/result.json"), counted_steps(monkeypatch)
    addnorm(*COMMANDS["sweep"]).succeeded()
    assert 0 < len(steps) == 40 - done < 40
    assert len(finished) == 7
    assert finished.items() < contents(lab, "sweep/*/result.json").items()
    assert_same_table(checkpoint.with_name("metrics.csv"), lab / "resumed/metrics.csv", LOSS_TOLERANCE)
    assert_same_table(lab / "sweep/runs.csv", lab / "resumed/runs.csv", LOSS_TOLERANCE, but=["seconds"])
    # With two seeds an interval is 13 standard errors wide on each side, and the detectable difference 16.
    assert_same_table(lab / "sweep/summary.csv", lab / "resumed/summary.csv", 16 * LOSS_TOLERANCE)


def test_the_same_command_skips_finished_runs_and_resumes_the_cut_one(addnorm, lab, monkeypatch):
    assert_resumes(addnorm, lab, monkeypatch)


@pytest.mark.slow
def test_a_copy_without_dotfiles_reports_and_resumes(addnorm, lab, monkeypatch):
    for path in list(lab.rglob(".*")):
        path.unlink()
    assert "unfinished: 1 of 8" in addnorm("experiment=report", "out=sweep").succeeded()
    assert_resumes(addnorm, lab, monkeypatch)
    finished = (lab / "single/result.json").read_bytes()
    addnorm(*COMMANDS["single"]).succeeded()
    assert (lab / "single/result.json").read_bytes() == finished
    assert "other settings" in addnorm(*COMMANDS["single"], "seed=1").refused()
    addnorm(*COMMANDS["toy"]).succeeded()


def keys_of(settings):
    """An added section that may be absent, such as `compare`, counts as one key."""
    keys = set()
    for name, field in settings.model_fields.items():
        inner = getattr(field.annotation, "model_fields", None)
        keys |= {f"{name}.{key}" for key in inner} if inner else {name}
    return keys


def test_every_added_key_names_the_value_that_means_as_before():
    released = set(names.flattened(yaml.safe_load((STORED / "single/config.yaml").read_text())))
    released |= {"toy.eps", "papers.seeds", "papers.depths"}
    released |= {f"benchmark.{key}" for key in ["device", "shapes", "dtypes", "operations", "allocators"]}
    released |= {"benchmark.compile", "benchmark.compiled_block", "benchmark.rounds"}
    assert set().union(*map(keys_of, TASKS.values())) == released | set(migrations.AS_BEFORE)
    assert not released & set(migrations.AS_BEFORE)


@pytest.mark.slow
@pytest.mark.parametrize("new_first", [False, True])
def test_runs_with_an_added_key_are_a_setting_of_their_own(addnorm, lab, new_first):
    addnorm(*COMMANDS["sweep"], "ordering=pre", "optim.lr=3e-2", "optim.schedule=cosine,linear").succeeded()
    for number, path in enumerate(sorted(lab.glob("sweep/*/result.json"))):
        if read_result(path.parent)["format"] > 1:
            path.parent.rename(lab / "sweep" / f"{'a' if new_first else 'z'}{number}")
    addnorm("experiment=report", "out=sweep").succeeded()
    runs = pd.read_csv("sweep/runs.csv")
    assert runs.groupby(["optim.schedule", "setting"]).size().droplevel(1).to_dict() == {"cosine": 7, "linear": 2}


def test_the_report_has_the_same_tables(addnorm, lab):
    assert "unfinished: 1 of 8" in addnorm("experiment=report", "out=sweep").succeeded()
    for name in "runs.csv", "summary.csv":
        assert_same_table(lab / "sweep" / name, STORED / "sweep" / name, 1e-12)


def test_a_finished_single_run_is_left_as_it_is(addnorm, lab):
    before = contents(lab, "single/*")
    assert f"{read_result('single')['val_loss']:.4f}" in addnorm(*COMMANDS["single"]).succeeded()
    assert contents(lab, "single/*") == before


def test_a_single_run_trains_to_the_same_numbers(addnorm, lab, monkeypatch):
    # At step 19 one input of a ReLU lies within 1e-6 of zero, so rounding decides its gradient. It was 1 when stored.
    monkeypatch.setattr(torch.nn.ReLU, "forward", lambda _, x: torch.where(x > -3e-6, x, 0))
    addnorm(*COMMANDS["single"][:-1], "out=again").succeeded()
    for name in "metrics.csv", "diagnostics.csv":
        assert_same_table(lab / "again" / name, lab / "single" / name, LOSS_TOLERANCE)


def test_the_toy_runs_again_in_its_folder(addnorm, lab):
    addnorm(*COMMANDS["toy"]).succeeded()
    assert_close(read_result("toy")["output"], read_result(STORED / "toy")["output"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.parametrize("options, name", RECORD["names"].items())
def test_each_experiment_keeps_its_run_names(options, name, monkeypatch):
    monkeypatch.chdir(STORED)
    # The full grid has grown, and another grid is another run.
    first_grid = "benchmark.shapes=[[1,768],[768,128],[512,768],[4096,768],[4096,4096],[2048,1000],[4096,200]]"
    assert run_name(*options.replace("benchmark=full", f"benchmark=full {first_grid}").split()) == name


def test_a_pickled_fx_graph():
    stored = torch.load(STORED / "traced.pt", weights_only=False)
    calls = [node.target.__name__ for node in stored["module"].graph.nodes if node.op == "call_function"]
    assert calls == ["_normalize_axes", "_normalize_axes", "normalize", "getitem"]
    assert_close(stored["module"](stored["x"]), stored["output"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.parametrize("kind", kinds.format1())
def test_pickles_and_state_dicts_give_the_same_outputs(kind):
    stored = torch.load(STORED / "states.pt", weights_only=True)
    pickled, built = torch.load(STORED / "pickles.pt", weights_only=False)[kind], kinds.format1()[kind]
    built.load_state_dict(stored["states"][kind])
    assert list(pickled.state_dict()) == list(built.state_dict()) == list(stored["states"][kind])
    assert repr(pickled)
    for module in pickled, built:
        assert_close(kinds.output(module, stored["x"]), stored["outputs"][kind], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.parametrize("rule, dtypes", [("input", "bf"), ("weight", "fb"), ("promoted", "ff")])
def test_a_pickled_conversion_keeps_its_rule_for_dtypes(rule, dtypes):
    norm = torch.load(STORED / "pickles.pt", weights_only=False)[f"converted own class, {rule}"]
    found = norm(torch.ones(8).bfloat16()).dtype, norm.bfloat16()(torch.ones(8)).dtype
    assert found == tuple({"b": torch.bfloat16, "f": torch.float32}[letter] for letter in dtypes)
