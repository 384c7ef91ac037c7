"""`optim.name=muon`, against PyTorch's Muon and AdamW."""

import copy
import shutil

import pytest
import torch
from blocks.experiments.command.assembly import build_model
from blocks.experiments.errors import UserError
from blocks.experiments.trained import load_model
from blocks.experiments.training.learner import Learner
from blocks.experiments.training.muon import CUBIC, LINEAR, QUINTIC, Muon, orthogonalized
from blocks.experiments.training.optimizers import muon_with_adamw, sublayer_matrices
from helpers import DESIGNS, ROOT, TINY, read_result, run_addnorm, settings_for
from torch import nn
from torch.testing import assert_close

MUON = ["experiment=train", *TINY, "optim.name=muon", "ordering=pre"]
IDS = torch.zeros(1, 8, dtype=torch.long)


@pytest.mark.parametrize("shape", [(8, 8), (5, 20), (20, 5)])
def test_the_iteration_applies_its_polynomial_to_the_singular_values(shape):
    matrices = torch.randn(3, *shape, dtype=torch.float64) * torch.tensor([1e-4, 1, 1e4])[:, None, None]
    left, values, right = torch.linalg.svd(matrices, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = LINEAR * values + CUBIC * values**3 + QUINTIC * values**5
    assert_close(orthogonalized(matrices), left * values[:, None] @ right)


def test_a_packed_weight_moves_as_its_matrices_do_under_pytorchs_muon():
    start, rows = torch.randn(40, 16) / 10, [16, 12, 12]
    packed, apart = nn.Parameter(start.clone()), [nn.Parameter(own.clone()) for own in start.split(rows)]
    ours = Muon([{"params": [packed], "rows": rows}], lr=0.01, weight_decay=2)
    theirs = torch.optim.Muon(apart, lr=0.01, weight_decay=2, adjust_lr_fn="match_rms_adamw")
    for _ in range(8):
        packed.grad = torch.randn(40, 16)
        for own, grad in zip(apart, packed.grad.split(rows), strict=True):
            own.grad = grad.clone()
        ours.step()
        theirs.step()
    moved = torch.cat(apart) - start
    assert (packed - start - moved).norm() < 0.03 * moved.norm()  # PyTorch's rounds to bfloat16.


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_with_fast_bfloat16_the_iteration_runs_in_it(device, monkeypatch):
    matrices = torch.randn(3, 40, 16)
    exact = orthogonalized(matrices)
    assert not torch.equal(exact, exact.bfloat16().float())
    if device == "cpu":
        monkeypatch.setattr("blocks.experiments.training.muon.has_fast_bfloat16", lambda _: True)
    elif not (torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)):
        pytest.skip("no CUDA device with bfloat16")
    found = orthogonalized(matrices.to(device)).cpu()
    assert_close(found, found.bfloat16().float(), rtol=0, atol=0)
    assert (found - exact).norm() < 0.05 * exact.norm()


def named(model, matrices):
    found = {name: matrices[weight] for name, weight in model.named_parameters() if weight in matrices}
    return {name: tuple(map(len, packing.parts)) for name, packing in found.items()}


@pytest.mark.parametrize("ordering", ["pre", *DESIGNS])
@pytest.mark.parametrize("tied", [False, True])
def test_muon_takes_the_sublayers_matrices_and_adamw_all_the_rest(ordering, tied):
    settings = settings_for(*MUON, f"ordering={ordering}", f"model.tie_head={tied}", "model.activation=swiglu")
    model = build_model(settings, 16)
    rows = {"attention.qkv": (16,) * 3, "attention.output": (16,)}
    rows |= {"feed_forward.hidden": (64, 64), "feed_forward.output": (16,)}
    expected = {f"stack.blocks.{block}.{name}.weight": own for block in range(2) for name, own in rows.items()}
    assert named(model, sublayer_matrices(model, IDS)) == expected
    groups = muon_with_adamw(model, settings.optim, IDS).param_groups
    assert sorted(id(own) for group in groups for own in group["params"]) == sorted(map(id, model.parameters()))


class Own(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.head, self.embed = None if tied else nn.Linear(8, 32), nn.Embedding(32, 8)
        self.layer = nn.TransformerEncoderLayer(8, 2, 32, batch_first=True)

    def forward(self, ids):
        x = self.layer(self.embed(ids))
        return x @ self.embed.weight.T if self.head is None else self.head(x)


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_of_a_users_model_is_told_from_a_matrix_of_its_shape(tied):
    rows = {"self_attn.in_proj_weight": (8, 8, 8), "self_attn.out_proj.weight": (8,)}
    rows |= {"linear1.weight": (32,), "linear2.weight": (8,)}
    model = Own(tied)
    assert named(model, sublayer_matrices(model, IDS)) == {f"layer.{name}": rows[name] for name in rows}


@pytest.mark.slow
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(
    "family, packed",
    [
        ("llama", {}),
        ("gptj", {}),
        ("mixtral", {"gate_up_proj": (24, 24)}),
        ("phi3", {"qkv_proj.weight": (16,) * 3, "gate_up_proj.weight": (24, 24)}),
        ("gpt2", {"c_attn.weight": (16,) * 3}),
        ("gpt_neox", {"query_key_value.weight": (16,) * 3}),
    ],
)
def test_muon_takes_every_matrix_in_a_familys_blocks_and_splits_the_packed(family, packed, heads):
    from blocks.experiments.huggingface import build

    further = {"rotary_dim": 4} if family == "gptj" else {}
    model = build(20, 8, 16, 2, "mhc", "", family, heads, 24, **further)
    found = named(model, sublayer_matrices(model, IDS))
    matrices = [name for name, own in model.named_parameters() if own.dim() > 1 and "rewiring" not in name]
    assert list(found) == [name for name in matrices if ".layers." in name or ".h." in name]
    for name, rows in found.items():
        expected = next((own for end, own in packed.items() if name.endswith(end)), None)
        assert rows == expected or (expected is None and len(rows) == 1), name


@pytest.mark.parametrize("by_columns", [False, True])
def test_interleaved_matrices_of_experts_move_as_they_would_alone(by_columns):
    start, gradient = torch.randn(2, 3, 10, 6)
    packed = nn.Parameter(start.mT.contiguous() if by_columns else start.clone())
    apart = [nn.Parameter(expert[first::2].clone()) for expert in start for first in (0, 1)]
    packed.grad = gradient.mT.contiguous() if by_columns else gradient
    for own, values in zip(apart, (expert[first::2] for expert in gradient for first in (0, 1)), strict=True):
        own.grad = values.clone()
    options = {"rows": [5, 5], "order": [0, 2, 4, 6, 8, 1, 3, 5, 7, 9], "by_columns": by_columns}
    Muon([{"params": [packed], **options}], 0.1, 0.5).step()
    Muon([{"params": apart, "rows": [5]}], 0.1, 0.5).step()
    moved = packed.mT if by_columns else packed
    assert_close([expert[first::2] for expert in moved for first in (0, 1)], apart)


def test_a_run_records_muons_share(addnorm):
    addnorm(*MUON, "out=run").succeeded()
    model = load_model("run")[0]
    sizes = [sum(own.numel() for own in module.parameters() if own.dim() > 1) for module in (model.stack, model)]
    assert read_result("run")["muon_share"] == pytest.approx(sizes[0] / sizes[1])


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_a_key_scales_the_rate_of_the_designs_own_parameters(addnorm, name):
    def first_step(scale):
        options = "ordering=ihc", f"optim.name={name}", f"optim.design_lr_scale={scale}", "trainer.max_steps=1"
        addnorm(*MUON, *options, f"out=run{scale}").succeeded()
        return load_model(f"run{scale}")[0].state_dict()

    still, usual, fast = map(first_step, (0, 1, 3))
    for key, values in still.items():
        if ".design." in key:
            assert_close(fast[key] - values, 3 * (usual[key] - values), rtol=1e-3, atol=2e-6)
        else:
            assert torch.equal(fast[key], values), key
    assert not torch.equal(usual["stack.final_norm.design.weight"], still["stack.final_norm.design.weight"])


def test_a_model_without_such_a_matrix_is_refused():
    with pytest.raises(UserError, match="found no weight"):
        muon_with_adamw(nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 9)), settings_for(*MUON).optim, IDS)


def test_one_rate_drives_both_after_loading():
    settings = settings_for(*MUON)
    model = build_model(settings, 16)
    optimizer, before = muon_with_adamw(model, settings.optim, IDS), copy.deepcopy(model.state_dict())
    optimizer.load_state_dict(optimizer.state_dict())
    for group in optimizer.param_groups:
        group["lr"] = 0
    optimizer.step(lambda: model(IDS).square().sum().backward())
    assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_cut_run_resumes_to_the_same_bits(addnorm, tmp_path, monkeypatch):
    command = [*MUON, "optim.warmup_steps=6", "optim.lr=0.02", "trainer.checkpoint_seconds=0"]
    addnorm(*command, "out=whole").succeeded()
    with monkeypatch.context() as patched:
        step = Learner.training_step
        patched.setattr(Learner, "training_step", lambda own, ids: step(own, ids) / (own.history["step"] != 3 or 1 / 0))
        addnorm(*command, "out=cut").refused()
    assert torch.load(tmp_path / "cut/last.ckpt")["global_step"] == 3
    addnorm(*command, "out=cut").succeeded()
    assert (tmp_path / "cut/metrics.csv").read_text() == (tmp_path / "whole/metrics.csv").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("options", [["--config-dir", "llama", "architecture=llama"], []], ids=["llama", "ours"])
def test_it_learns(addnorm, tmp_path, options):
    shutil.copytree(ROOT / "docs/llama", tmp_path / "llama")
    precision = [] if options else ["trainer.precision=bf16-mixed"]
    addnorm(*options, *MUON, *precision, "trainer.max_steps=60", "optim.lr=0.02", "out=run").succeeded()
    assert read_result("run")["status"] == "learned"


@pytest.mark.rare
def test_two_devices_train_as_one(addnorm, tmp_path):
    addnorm(*MUON, "optim.lr=0.02", "out=one").succeeded()
    run_addnorm(*MUON, "optim.lr=0.02", "trainer.devices=2", "out=two", cwd=tmp_path).succeeded()
    assert read_result("two")["val_loss"] == pytest.approx(read_result("one")["val_loss"], abs=1e-4)
