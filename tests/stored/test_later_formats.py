"""What the releases after the first wrote, in tests/stored/format2 to format4, still opens."""

import copy
import functools
import json
import pickle
import shutil

import pytest
import torch
from blocks.experiments.trained import load_model
from helpers import ROOT, contents, read_result, run_name, seeded
from stored import kinds
from stored.comparing import LOSS_TOLERANCE, OUTPUT_TOLERANCE, assert_same_table, counted_steps
from torch.testing import assert_close

import blocks

FOLDERS = {number: ROOT / f"tests/stored/format{number}" for number in (2, 3, 4)}
RECORDS = {number: json.loads((folder / "commands.json").read_text()) for number, folder in FOLDERS.items()}
BUILDERS = {
    (2, "modules.pt"): kinds.format2,
    (2, "transformers.pt"): kinds.from_transformers,
    (3, "modules.pt"): kinds.format3,
    (4, "modules.pt"): kinds.format4,
}
KINDS = [(number, "modules.pt", kind) for number in FOLDERS for kind in BUILDERS[number, "modules.pt"]()]
KINDS += [pytest.param(2, "transformers.pt", kind, marks=pytest.mark.slow) for kind in ("Llama", "Gemma", "ConvNeXt")]
every_format = pytest.mark.parametrize("number", FOLDERS)


@functools.cache
def load(number, name):
    return torch.load(FOLDERS[number] / name, weights_only=False)


def command(number, name):
    return RECORDS[number]["commands"][name].split()


@pytest.fixture
def lab(tmp_path, number):
    shutil.copytree(FOLDERS[number], tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.mark.filterwarnings("ignore:These deepnorm weights are from before")
@pytest.mark.parametrize("number, file, kind", KINDS)
def test_pickles_graphs_and_state_dicts_give_the_same_outputs(number, file, kind):
    stored, x = load(number, file)["kinds"][kind], load(number, file)["x"]
    pickled, built = stored["module"], seeded(BUILDERS[number, file])[kind]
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
    stack, x = copy.deepcopy(load(2, "modules.pt")["kinds"][kind]["module"]).eval(), load(2, "modules.pt")["x"]
    future, cache = torch.ones(3, 3, dtype=torch.bool).triu(1), stack.new_cache()
    pieces = [stack(x[:, :2], attn_mask=future[:2, :2], cache=cache), stack(x[:, 2:], None, future[2:], cache=cache)]
    assert_close(torch.cat(pieces, 1), stack(x, attn_mask=future))
    for module in stack.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert torch.equal(stack(x), x) == (kind == "rezero")


def test_pickled_options():
    stored = load(2, "others.pt")
    assert stored["options"] == kinds.options()
    assert (stored["position"].layer, stored["position"].sublayers) == (1, 3)
    assert (load(4, "others.pt")["position"].index, load(4, "others.pt")["position"].steps) == (2, 5)


@pytest.mark.parametrize("number", [3, 4])
def test_a_pickled_cache_goes_on_decoding(number):
    decoder, x, cache = copy.deepcopy(load(number, "others.pt")["decoding"]).values()
    assert_close(decoder(x[:, 2:], cache=cache), decoder(x, memory=x.cos())[:, 2:])


@every_format
def test_pickled_exports_and_a_trained_model(number):
    stored = load(number, "others.pt")
    assert stored["exports"] == {name: getattr(blocks, name) for name in stored["exports"]}
    for model in stored["model"], load_model(FOLDERS[number] / "single")[0]:
        assert_close(model(stored["ids"]), stored["logits"], rtol=0, atol=OUTPUT_TOLERANCE)


@every_format
def test_the_same_command_resumes_the_cut_comparison(addnorm, lab, monkeypatch, number):
    (checkpoint,) = lab.glob("compare/*/last.ckpt")
    done = torch.load(checkpoint, weights_only=True)["global_step"]
    finished, steps = contents(lab, "compare/*/result.json"), counted_steps(monkeypatch)
    addnorm(*command(number, "compare")).succeeded()
    assert 0 < len(steps) == 40 - done < 40
    assert finished.items() < contents(lab, "compare/*/result.json").items()
    assert_same_table(checkpoint.with_name("metrics.csv"), lab / "resumed/metrics.csv", LOSS_TOLERANCE)
    assert_same_table(lab / "compare/runs.csv", lab / "resumed/runs.csv", LOSS_TOLERANCE, but=["seconds"])
    assert_same_table(lab / "compare/yardsticks.csv", lab / "resumed/yardsticks.csv", LOSS_TOLERANCE)
    # With two seeds an interval is 13 standard errors wide on each side, and the detectable difference 16.
    unstable = ["seconds", "seeds_needed"]
    assert_same_table(lab / "compare/summary.csv", lab / "resumed/summary.csv", 16 * LOSS_TOLERANCE, but=unstable)


@pytest.mark.parametrize("number, planned", [(2, 16), (3, 14), (4, 14)])
def test_the_report_has_the_same_tables(addnorm, lab, number, planned):
    assert f"unfinished: 1 of {planned}" in addnorm("experiment=report", "out=compare").succeeded()
    for name in "runs.csv", "summary.csv", "yardsticks.csv":
        assert_same_table(lab / "compare" / name, FOLDERS[number] / "compare" / name, 1e-12)


@pytest.mark.parametrize("number, name", [(2, "single"), (2, "own"), (3, "single"), (4, "single")])
def test_a_finished_run_is_left_as_it_is_and_trains_to_the_same_numbers(addnorm, lab, number, name):
    before = contents(lab, f"{name}/*")
    assert f"{read_result(name)['val_loss']:.4f}" in addnorm(*command(number, name)).succeeded()
    assert contents(lab, f"{name}/*") == before
    words = [word for word in command(number, name)[:-1] if (name, word) != ("own", "model.ff_dim=8")]  # It is unused.
    addnorm(*words, "out=again").succeeded()
    assert_same_table(lab / "again/metrics.csv", lab / name / "metrics.csv", LOSS_TOLERANCE)
    found, expected = (load_model(folder, config_dir=lab / "mine")[0] for folder in ("again", name))
    assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=10 * LOSS_TOLERANCE)


@pytest.mark.parametrize(
    "number, options, name", [(number, *named) for number in RECORDS for named in RECORDS[number]["names"].items()]
)
def test_each_experiment_keeps_its_run_names(number, options, name, monkeypatch):
    monkeypatch.chdir(FOLDERS[number])
    assert run_name(*options.replace("experiment=designs", "experiment=compare").split()) == name


def test_weights_from_a_wrapper_that_counted_two_sublayers_keep_their_scale():
    def build():
        return kinds.format3()["wrapper of three sublayers"]

    first, second, stored = build(), build(), load(3, "modules.pt")["kinds"]["wrapper of three sublayers"]
    first.load_state_dict(second.state_dict())
    assert first.ordering.residual_scale == 18**0.25
    with pytest.warns(UserWarning, match="residual_scale of 1.86121"):
        first.load_state_dict(stored["state"])
    second.load_state_dict(first.state_dict())  # As when that model trains on, and is saved again.
    assert first.ordering.residual_scale == second.ordering.residual_scale == 12**0.25


def test_a_pickled_conversion_of_pytorchs_norms_reverts():
    model = copy.deepcopy(load(3, "modules.pt")["kinds"]["converted"]["module"])
    assert list(map(type, blocks.revert(model)[:2])) == [torch.nn.LayerNorm, torch.nn.RMSNorm]
    assert vars(model[0]).keys() == vars(torch.nn.LayerNorm(8)).keys()


@pytest.fixture
def unfinished():
    return torch.load(FOLDERS[4] / "unfinished.pt", weights_only=False)


@pytest.mark.parametrize("kind", kinds.for_the_meta_device())
def test_a_pickle_on_the_meta_device_is_initialised_as_it_leaves(unfinished, kind, garbage):
    with torch.device("meta"):
        built = kinds.for_the_meta_device()[kind]
    found, expected = (seeded(own.to_empty, device="cpu").state_dict() for own in (unfinished["meta"][kind], built))
    assert_close(found, expected, rtol=0, atol=0)
    assert all(own.abs().max() < 10 for own in found.values())


def test_pickles_that_await_scaling_still_do(unfinished):
    x, stack = load(4, "modules.pt")["x"], unfinished["unscaled stack"].to_empty(device="cpu")
    for name in "unscaled wrapper", "unscaled graph":
        with pytest.raises(RuntimeError, match="scale_init_"):
            unfinished[name](x.clone().requires_grad_(), torch.sin).sum().backward()
    with pytest.raises(RuntimeError, match="scale_init_"):
        stack(x)
    stack.load_state_dict((built := kinds.scaled_stack()).state_dict())
    assert_close(stack(x), built(x))


def test_a_pickled_design_that_was_never_filled_takes_its_weights(unfinished):
    built, x = blocks.SublayerWrapper(8, kinds.Averaging, layer=0, sublayer=0), load(4, "modules.pt")["x"]
    unfinished["unfilled"].load_state_dict(built.state_dict())
    assert_close(kinds.output(unfinished["unfilled"], x), kinds.output(built, x))


def test_the_older_scale_of_deepnorm_survives_a_second_release(unfinished):
    stored, kind = unfinished["older deepnorm"], "wrapper of three sublayers"
    built, pickled = kinds.format4()[kind], copy.deepcopy(load(4, "modules.pt")["kinds"][kind]["module"])
    for wrapper in built, pickled, stored["module"]:
        wrapper.load_state_dict(stored["state"])
        assert_close(kinds.output(wrapper, load(4, "modules.pt")["x"]), stored["output"], rtol=0, atol=OUTPUT_TOLERANCE)
