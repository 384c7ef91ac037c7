"""What the second release wrote, in tests/stored/format2, still opens."""

import copy
import functools
import json
import pickle
import shutil

import pytest
import torch
from blocks.experiments.trained import load_model
from helpers import STORED_2, contents, read_result, run_name, seeded
from stored import kinds
from stored.comparing import LOSS_TOLERANCE, OUTPUT_TOLERANCE, assert_same_table, counted_steps
from torch.testing import assert_close

import blocks

RECORD = json.loads((STORED_2 / "commands.json").read_text())
COMMANDS = {name: command.split() for name, command in RECORD["commands"].items()}
BUILDERS = {"modules.pt": kinds.format2, "transformers.pt": kinds.from_transformers}
KINDS = [("modules.pt", kind) for kind in kinds.format2()]
KINDS += [pytest.param("transformers.pt", kind, marks=pytest.mark.slow) for kind in ("Llama", "Gemma", "ConvNeXt")]


@functools.cache
def load(name):
    return torch.load(STORED_2 / name, weights_only=False)


@pytest.fixture
def lab(tmp_path):
    shutil.copytree(STORED_2, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.parametrize("file, kind", KINDS)
def test_pickles_graphs_and_state_dicts_give_the_same_outputs(file, kind):
    stored, x = load(file)["kinds"][kind], load(file)["x"]
    pickled, built = stored["module"], seeded(BUILDERS[file])[kind]
    tolerance = 0.04 if stored["seeded"].dtype == torch.bfloat16 else OUTPUT_TOLERANCE
    weights = torch.cat([parameter.flatten() for parameter in built.parameters()])
    assert_close(weights, stored["seeded"], rtol=0, atol=tolerance)  # The same draws, in the same order.
    built.load_state_dict(stored["state"])
    assert list(pickled.state_dict()) == list(built.state_dict()) == list(stored["state"])
    assert repr(pickled)
    for module in pickled, pickle.loads(pickle.dumps(pickled)), stored["graph"], built:
        assert_close(kinds.output(module, x, like=built), stored["output"], rtol=0, atol=tolerance)


@pytest.mark.parametrize("kind", ["mhc", "rezero", "parallel"])
def test_a_pickled_stack_has_what_was_added_since(kind):
    stack, x = copy.deepcopy(load("modules.pt")["kinds"][kind]["module"]).eval(), load("modules.pt")["x"]
    future, cache = torch.ones(3, 3, dtype=torch.bool).triu(1), stack.new_cache()
    pieces = [stack(x[:, :2], attn_mask=future[:2, :2], cache=cache), stack(x[:, 2:], None, future[2:], cache=cache)]
    assert_close(torch.cat(pieces, 1), stack(x, attn_mask=future))
    for module in stack.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert torch.equal(stack(x), x) == (kind == "rezero")


def test_pickled_options_exports_and_a_trained_model():
    stored = load("others.pt")
    assert stored["options"] == kinds.options()
    assert stored["exports"] == {name: getattr(blocks, name) for name in stored["exports"]}
    assert (stored["position"].layer, stored["position"].sublayers) == (1, 3)
    for model in stored["model"], load_model(STORED_2 / "single")[0]:
        assert_close(model(stored["ids"]), stored["logits"], rtol=0, atol=OUTPUT_TOLERANCE)


def test_the_same_command_resumes_the_cut_comparison(addnorm, lab, monkeypatch):
    (checkpoint,) = lab.glob("compare/*/last.ckpt")
    done = torch.load(checkpoint, weights_only=True)["global_step"]
    finished, steps = contents(lab, "compare/*/result.json"), counted_steps(monkeypatch)
    addnorm(*COMMANDS["compare"]).succeeded()
    assert 0 < len(steps) == 40 - done < 40
    assert finished.items() < contents(lab, "compare/*/result.json").items()
    assert_same_table(checkpoint.with_name("metrics.csv"), lab / "resumed/metrics.csv", LOSS_TOLERANCE)
    assert_same_table(lab / "compare/runs.csv", lab / "resumed/runs.csv", LOSS_TOLERANCE, but=["seconds"])
    assert_same_table(lab / "compare/yardsticks.csv", lab / "resumed/yardsticks.csv", LOSS_TOLERANCE)
    # With two seeds an interval is 13 standard errors wide on each side, and the detectable difference 16.
    unstable = ["seconds", "seeds_needed"]
    assert_same_table(lab / "compare/summary.csv", lab / "resumed/summary.csv", 16 * LOSS_TOLERANCE, but=unstable)


def test_the_report_has_the_same_tables(addnorm, lab):
    assert "unfinished: 1 of 16" in addnorm("experiment=report", "out=compare").succeeded()
    for name in "runs.csv", "summary.csv", "yardsticks.csv":
        assert_same_table(lab / "compare" / name, STORED_2 / "compare" / name, 1e-12)


@pytest.mark.parametrize("name", ["single", "own"])
def test_a_finished_run_is_left_as_it_is_and_trains_to_the_same_numbers(addnorm, lab, name):
    before = contents(lab, f"{name}/*")
    assert f"{read_result(name)['val_loss']:.4f}" in addnorm(*COMMANDS[name]).succeeded()
    assert contents(lab, f"{name}/*") == before
    addnorm(*COMMANDS[name][:-1], "out=again").succeeded()
    assert_same_table(lab / "again/metrics.csv", lab / name / "metrics.csv", LOSS_TOLERANCE)
    found, expected = (load_model(folder, config_dir=lab / "mine")[0] for folder in ("again", name))
    assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=10 * LOSS_TOLERANCE)


@pytest.mark.parametrize("options, name", RECORD["names"].items())
def test_each_experiment_keeps_its_run_names(options, name, monkeypatch):
    monkeypatch.chdir(STORED_2)
    assert run_name(*options.split()) == name
