"""Runs the programs in docs/programs, and checks what they are meant to show."""

import re
import runpy
import textwrap

import pytest
import torch
from helpers import ROOT, disturb, on_ranks, sampled
from torch.nn import functional as F
from torch.testing import assert_close

import blocks

PAGE = (ROOT / "docs/training.md").read_text(encoding="utf-8")


def run(name):
    return runpy.run_path(str(ROOT / f"docs/programs/{name}.py"))


@pytest.mark.slow
def test_the_encoder_decoder_learns_to_reverse():
    assert run("reverse")["share_right"] > 0.95


def test_the_own_decoder_decodes_from_its_cache():
    differences = run("own_decoder")["differences"]
    assert len(differences) == 4
    assert max(differences.values()) < 1e-4


@pytest.mark.parametrize("ordering", ["pre", "sandwich"])
def test_the_adaln_zero_block_is_the_papers(ordering):
    def norm(h):
        return F.layer_norm(h, h.shape[-1:])

    names = run("adaln_zero")
    block, x, condition = names["Block"](ordering, 0), names["x"], names["condition"]
    assert torch.equal(block(x, condition), x)
    parts, h = disturb(block).modulation(condition)[:, None].chunk(6, -1), x
    sublayers = [lambda tokens: block.attention(tokens, tokens, tokens)[0], block.mlp]
    for sublayer, (shift, scale, gate) in zip(sublayers, (parts[:3], parts[3:]), strict=True):
        branch = sublayer(norm(h) * (1 + scale) + shift)
        h = h + gate * (norm(branch) if ordering == "sandwich" else branch)
    assert_close(block(x, condition), h)


@pytest.mark.parametrize("number, name", enumerate(["plain_training", "own_optimizer", "sharded_training"]))
def test_the_page_shows_the_lines_of_the_script(number, name):
    shown = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)[number].splitlines(keepends=True)
    lines = "".join(line[1:] or line for line in shown if line[0] != "-")
    script = (ROOT / f"docs/programs/{name}.py").read_text(encoding="utf-8")
    assert lines in script or textwrap.indent(lines, "    ") in script


@pytest.mark.slow
def test_the_plain_script_trains_every_parameter_once_and_reloads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "docs/programs")
    names = run("plain_training")
    model, ids = names["model"], names["batch"]()[0]
    held = [id(own) for name in ("muon", "adamw") for group in names[name].param_groups for own in group["params"]]
    assert sorted(held) == sorted(map(id, model.parameters()))
    assert names["loss"] < 0.1  # Guessing has 2.77.
    assert all(own.any() for own in names["ours"].values())
    assert torch.equal(names["reloaded"](ids), model(ids))


@pytest.mark.slow
def test_an_optimizer_of_their_own_gets_our_parameters_past_nanochats_limits_on_eight_ranks(tmp_path, monkeypatch):
    def train(rank):
        names = run("own_optimizer")
        model, flat = names["model"], torch.nn.utils.parameters_to_vector(names["model"].parameters()).detach()
        assert names["loss"] < 2  # Guessing has 2.77.
        assert all(own.any() for own in names["ours"])
        torch.distributed.broadcast(first := flat.clone(), 0)
        assert torch.equal(flat, first)

        large = [own for own in names["ours"] if own.numel() >= 1024]
        small = [own for own in names["ours"] if own.numel() < 1024]
        for parameters, error, message in (large, ValueError, "cannot split"), (small, Exception, "fullgraph=True"):
            with pytest.raises(error, match=message):
                names["train"](model, [names["SplitAdamW"](parameters, lr=0.005)], steps=1)

    monkeypatch.syspath_prepend(ROOT / "docs/programs")
    monkeypatch.setattr("gpt.train.__defaults__", (4,))  # Its steps.
    on_ranks(8, tmp_path, train)


@pytest.mark.slow
@pytest.mark.parametrize("backend", sampled(["eager", "aot_eager", "inductor"], "eager"))
def test_the_sharded_script_has_the_losses_of_one_process_and_resumes(backend, tmp_path, monkeypatch, garbage):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.tensor import init_device_mesh

    def train(rank):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model, optimizer = names["build"](mesh)
        start = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        assert_close({key: start[key] for key in ours}, ours)
        alone.load_state_dict(start)
        adamw = names["optimizer_for"](alone)
        assert [len(group["params"]) for group in optimizer.param_groups if not group["weight_decay"]] == [len(ours)]
        expected = [names["step"](alone, adamw, number) for number in range(8)]

        with torch.compiler.set_stance(force_backend=backend):
            losses = names["train"](mesh, model, optimizer, tmp_path / "checkpoint", steps=4)
            losses += names["train"](mesh, *names["build"](mesh), tmp_path / "checkpoint", steps=4)
        torch.distributed.all_reduce(mean := torch.tensor(losses) / 4)
        assert mean.tolist() == pytest.approx(expected, rel=1e-4)
        assert expected[-1] < expected[0] - 0.3

    monkeypatch.syspath_prepend(ROOT / "docs/programs")
    names = run("sharded_training")
    alone = blocks.rewire(names["Llama"](), "ihc", example=(names["batch"]()[0],))
    ours = {key: own.detach().clone() for key, own in blocks.residual_parameters(alone)}
    on_ranks(4, tmp_path, train)


@pytest.mark.slow
def test_the_pages_trainer_decays_none_of_our_parameters(tmp_path):
    transformers, names = pytest.importorskip("transformers"), {}
    from surveys.families import tiny

    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    model = blocks.rewire(tiny("llama"), blocks.Ordering(norm_in=True, gate=1.0, layer_scale=0.5, final_norm=True))
    ours, decayed = {own for _, own in blocks.residual_parameters(model)}, []
    for kind in transformers.Trainer, names["Trainer"]:
        trainer = kind(model, transformers.TrainingArguments(str(tmp_path), use_cpu=True, weight_decay=0.1))
        groups = trainer.create_optimizer().param_groups
        decayed.append({own for group in groups if group["weight_decay"] for own in group["params"]})
    assert decayed[0] - decayed[1] == ours != set()
