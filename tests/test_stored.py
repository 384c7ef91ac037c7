"""What each release wrote, in tests/stored, still opens."""

import json
import shutil

import pandas as pd
import pytest
import torch
from helpers import ROOT, read_result, run_name
from stored import kinds
from torch.testing import assert_close

STORED = ROOT / "tests/stored/format1"
RECORD = json.loads((STORED / "commands.json").read_text())
COMMANDS = {name: command.split() for name, command in RECORD["commands"].items()}
# Kernels and processors change the last bits, and 40 steps of training enlarge that.
LOSS_TOLERANCE, OUTPUT_TOLERANCE = 1e-3, 1e-5


@pytest.fixture
def lab(tmp_path):
    shutil.copytree(STORED, tmp_path, dirs_exist_ok=True)
    return tmp_path


def contents(folder, pattern):
    return {path: path.read_bytes() for path in folder.glob(pattern)}


def assert_same_table(found, expected, tolerance, but=()):
    expected = pd.read_csv(expected).drop(columns=list(but))
    found = pd.read_csv(found).drop(columns=list(but))
    assert list(found)[: len(list(expected))] == list(expected)
    pd.testing.assert_frame_equal(found[list(expected)], expected, rtol=1e-9, atol=tolerance)


def assert_resumes(addnorm, lab, monkeypatch):
    (checkpoint,) = lab.glob("sweep/*/last.ckpt")
    done = torch.load(checkpoint, weights_only=True)["global_step"]
    finished, steps, step = contents(lab, "sweep/*/result.json"), [], torch.optim.AdamW.step
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *a, **k: (steps.append(1), step(*a, **k))[1])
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


def test_the_report_has_the_same_tables(addnorm, lab):
    assert "unfinished: 1 of 8" in addnorm("experiment=report", "out=sweep").succeeded()
    for name in "runs.csv", "summary.csv":
        assert_same_table(lab / "sweep" / name, STORED / "sweep" / name, 1e-12)


def test_a_finished_single_run_is_left_as_it_is(addnorm, lab):
    before = contents(lab, "single/*")
    assert f"{read_result('single')['val_loss']:.4f}" in addnorm(*COMMANDS["single"]).succeeded()
    assert contents(lab, "single/*") == before


def test_a_single_run_trains_to_the_same_numbers(addnorm, lab):
    addnorm(*COMMANDS["single"][:-1], "out=again").succeeded()
    for name in "metrics.csv", "diagnostics.csv":
        assert_same_table(lab / "again" / name, lab / "single" / name, LOSS_TOLERANCE)


def test_the_toy_runs_again_in_its_folder(addnorm, lab):
    addnorm(*COMMANDS["toy"]).succeeded()
    assert_close(read_result("toy")["output"], read_result(STORED / "toy")["output"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.parametrize("options, name", RECORD["names"].items())
def test_each_experiment_keeps_its_run_names(options, name, monkeypatch):
    monkeypatch.chdir(STORED)
    assert run_name(*options.split()) == name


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
