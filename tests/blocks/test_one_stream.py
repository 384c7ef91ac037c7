"""Each sublayer's own terms, the scales on the branch, parallel blocks, drop-path and the stream's dtype."""

import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
import torch
from blocks.experiments.trained import load_model
from helpers import HERE, ROOT, TINY, kernel_calls, randomize, read_result, run_name, seeded, with_gradients
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import blocks
from blocks import Ordering, SublayerWrapper, TransformerBlock, TransformerStack

DIM = 16
SCALED = Ordering(norm_in=True, norm_branch=True, final_norm=True, branch_scale=0.25, layer_scale=0.1, gate=2.0)


def layer_norm(module, x):
    return F.layer_norm(x, (DIM,), module.weight, module.bias)


def test_the_keel_example_is_the_papers():
    keel = runpy.run_path(str(ROOT / "docs/keel/keel.py"))["keel"]
    stack, x = randomize(TransformerStack(DIM, 2, 3, keel)), torch.randn(2, 5, DIM)
    h = x
    for number, block in enumerate(stack.blocks):
        for name in "attention", "feed_forward":
            wrapper, sublayer = block.get_submodule(f"{name}_residual"), block.get_submodule(name)
            h = (6 if number else 1) * h + sublayer(layer_norm(wrapper.norm_in, h))
            h = h if (number, name) == (0, "attention") else layer_norm(wrapper.norm_out, h)
    assert_close(stack(x), h)


def test_each_sublayer_has_its_own_gate_and_initial_scale():
    def uneven(at):
        return Ordering(gate=at.sublayer + 1.0, init_scale=(0.5, 0.25)[at.sublayer])

    plain, block = (seeded(TransformerBlock, DIM, 2, ordering) for ordering in (Ordering(), uneven))
    assert [key for key in block.state_dict() if "gate" in key] == [
        "attention_residual.gate",
        "feed_forward_residual.gate",
    ]
    assert_close(block.attention.output.weight, 0.5 * plain.attention.output.weight)
    assert_close(block.feed_forward.output.weight, 0.25 * plain.feed_forward.output.weight)
    x = torch.randn(2, 5, DIM)
    middle = x + block.attention(x)
    assert_close(block(x), middle + 2 * block.feed_forward(middle))


def test_the_last_sublayer_decides_the_final_norm():
    def third(at):
        return Ordering(final_norm=(at.layer, at.sublayer, at.sublayers) == (3, 2, 3))

    assert isinstance(blocks.final_norm(DIM, third, depth=4, sublayers=3), nn.LayerNorm)
    assert isinstance(blocks.final_norm(DIM, third, depth=4), nn.Identity)


def test_the_scales_on_the_branch():
    wrapper, x = SublayerWrapper(DIM, SCALED), torch.randn(3, DIM, requires_grad=True)
    assert wrapper.layer_scale.tolist() == pytest.approx([0.1] * DIM)
    randomize(wrapper)
    branch = layer_norm(wrapper.norm_branch, layer_norm(wrapper.norm_in, x).sin())
    expected, tensors = x + 0.25 * wrapper.gate * wrapper.layer_scale * branch, [x, *wrapper.parameters()]
    assert_close(with_gradients(wrapper(x, torch.sin), tensors), with_gradients(expected, tensors))


def test_a_small_layer_scale_survives_a_float16_branch():
    wrapper = SublayerWrapper(DIM, Ordering(layer_scale=1e-6))
    y = wrapper(torch.zeros(DIM), torch.full((DIM,), 2**-7).half())
    assert_close(y, torch.full((DIM,), 1e-6 / 128), rtol=1e-6, atol=0)


def test_a_parallel_block():
    block, x = randomize(TransformerBlock(DIM, 2, "parallel")), torch.randn(2, 5, DIM, requires_grad=True)
    mask = torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    (norm,) = (module for module in block.modules() if isinstance(module, nn.LayerNorm))
    expected = x + block.attention(layer_norm(norm, x), mask) + block.feed_forward(layer_norm(norm, x))
    tensors = [x, *block.parameters()]
    assert_close(with_gradients(block(x, mask), tensors), with_gradients(expected, tensors))
    assert isinstance(TransformerStack(DIM, 2, 2, "parallel").final_norm, nn.LayerNorm)


def test_drop_path_drops_whole_samples_after_the_branchs_norm():
    wrapper, x = randomize(SublayerWrapper(DIM, "branch", drop_path=0.25)), torch.randn(400, 3, DIM)
    branch, added = layer_norm(wrapper.norm_branch, x.sin()), wrapper(x, torch.sin) - x
    kept = added.flatten(1).any(1)
    assert 270 < kept.sum() < 330
    assert_close(added[kept], branch[kept] / 0.75)
    assert {len((wrapper(x[0, 0], torch.sin) - x[0, 0]).nonzero()) for _ in range(30)} == {0, DIM}
    assert_close(wrapper.eval()(x, torch.sin), x + branch)


@pytest.mark.parametrize("ordering", ["pre", "post", "sandwich", "rezero", "parallel"])
def test_a_float32_stream_in_a_bfloat16_model(ordering):
    stack, seen = TransformerStack(DIM, 2, 2, ordering, stream_dtype=torch.float32).bfloat16(), set()
    for block in stack.blocks:
        block.register_forward_hook(lambda _, inputs, output: seen.add(("stream", output.dtype)))
        block.feed_forward.register_forward_hook(lambda _, inputs, output: seen.add(("sublayer", inputs[0].dtype)))
    y = stack(torch.randn(2, 5, DIM).bfloat16())
    y.backward(torch.randn_like(y))
    assert seen == {("stream", torch.float32), ("sublayer", torch.bfloat16)}
    assert {y.dtype, *(parameter.grad.dtype for parameter in stack.parameters())} == {torch.bfloat16}


@pytest.mark.parametrize("stream_dtype, total", [(None, 256), (torch.float32, 266)])
def test_a_float32_stream_keeps_small_branches(stream_dtype, total):
    wrapper = SublayerWrapper(DIM, "pre", dtype=torch.bfloat16, stream_dtype=stream_dtype)
    x = torch.full((DIM,), 256).bfloat16()
    for _ in range(20):
        x = wrapper(x, lambda inner: torch.full_like(inner, 0.5))
    assert x.tolist() == [total] * DIM


def test_rms1p_multiplies_in_float32_and_on_the_kernel():
    wrapper, (x, s) = SublayerWrapper(DIM, "post", "rms1p", dtype=torch.bfloat16), torch.randn(2, 50, DIM).bfloat16()
    nn.init.constant_(wrapper.norm_out.weight, 2**-8)  # In bfloat16, 1 plus this is 1.
    with kernel_calls() as calls:
        y = wrapper(x, s)
    assert calls == ["forward"]
    assert torch.equal(y, ((1 + 2**-8) * F.rms_norm((x + s).double(), (DIM,), eps=1e-5)).bfloat16())


def test_initialisers_and_convert_leave_rms1p_alone(caplog):
    norm, x = blocks.final_norm(DIM, "pre", "rms1p"), torch.randn(3, DIM)
    if isinstance(norm, nn.RMSNorm) or any(word in type(norm).__name__ for word in ("RMSNorm", "LayerNorm")):
        nn.init.ones_(norm.weight)  # As transformers does.
    assert_close(blocks.convert(norm)(x), F.rms_norm(x, (DIM,), eps=1e-5))
    assert not caplog.records


def test_dyt_takes_its_starting_alpha():
    norm, x = blocks.final_norm(DIM, "pre", blocks.DyT(alpha=0.8), bias=False), torch.randn(DIM)
    assert list(norm.state_dict()) == ["alpha", "weight"]
    assert_close(norm(x), torch.tanh(0.8 * x))
    randomize(norm).reset_parameters()
    assert_close(norm(x), torch.tanh(0.8 * x))


def everything(**options):
    options |= {"drop_path": 0.5, "stream_dtype": torch.float32, "dtype": torch.bfloat16}
    return TransformerStack(DIM, 2, 2, SCALED, "rms1p", **options)


@pytest.mark.parametrize(
    "transform",
    [
        torch.fx.symbolic_trace,
        lambda stack: pickle.loads(pickle.dumps(stack)),
        lambda stack: lambda x: torch.utils.checkpoint.checkpoint(stack, x, use_reentrant=False),
        lambda stack: torch.compile(stack, fullgraph=True, backend="eager"),
    ],
    ids=["fx", "pickle", "checkpoint", "compile"],
)
def test_all_options_together_under_pytorchs_features(transform):
    stack, x = randomize(everything()), torch.randn(6, 5, DIM).bfloat16().requires_grad_()
    found, expected = (with_gradients(seeded(model, x), x) for model in (transform(stack), stack))
    assert_close(found, expected, rtol=0.02, atol=0.02)


def test_all_options_together_from_the_meta_device():
    expected, late = everything().state_dict(), everything(device="meta").to_empty(device="cpu")
    for parameter in late.parameters():
        parameter.detach().fill_(torch.nan)
    torch.manual_seed(0)
    for module in late.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert_close(late.state_dict(), expected)


def test_numbers_of_any_type_are_fields():
    terms = Ordering(norm_in=np.True_, norm_out=0, residual_scale=np.float32(2), input_scale=torch.tensor(3.0), gate=1)
    x = torch.randn(3, DIM)
    assert_close(SublayerWrapper(DIM, terms)(x, torch.sin), 2 * x + torch.sin(3 * F.layer_norm(x, (DIM,))))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: Ordering(norm_in="rms"), "norm_in must be True or False, got 'rms'"),
        (lambda: Ordering(norm_out=nn.LayerNorm), "norm_out must be True or False"),
        (lambda: Ordering(branch_scale="1e-2"), "branch_scale must be a number"),
        (lambda: Ordering(residual_scale=None), "residual_scale must be a number"),
        (lambda: Ordering(layer_scale=float("nan")), "layer_scale must be finite"),
        (lambda: SublayerWrapper(4, init_scale=float("inf")), "init_scale must be finite"),
        (lambda: SublayerWrapper(4, lambda at: Ordering(gate=at.sublayer)), "Pass sublayer="),
        (lambda: SublayerWrapper(4, sublayer=2), "below sublayers=2"),
        (lambda: SublayerWrapper(4, "parallel"), "Wrap the sum of its sublayers"),
        (lambda: SublayerWrapper(4, drop_path=10), "drop_path must be a probability"),
        (lambda: SublayerWrapper(4, stream_dtype="float32"), "such as torch.float32"),
        (lambda: blocks.DyT(alpha=float("inf")), "alpha must be finite"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_the_lab_sweeps_parallel_rms1p_and_alpha(addnorm):
    sweep = ["ordering=parallel", "norm=rms1p,dyt", "norm.alpha=0.5,2", "trainer.keep_checkpoints=true"]
    addnorm(*HERE, *sweep).succeeded()
    runs = pd.read_csv("sweep/runs.csv").set_index("variant")
    assert list(runs.index) == ["parallel/dyt[alpha=0.5]", "parallel/dyt[alpha=2]", "parallel/rms1p"]
    assert runs.val_loss.nunique() == 3
    model = load_model(f"sweep/{runs.run['parallel/dyt[alpha=2]']}")[0]
    assert model.stack.final_norm.alpha.item() == pytest.approx(2, abs=0.01)


def test_the_default_alpha_leaves_a_runs_name_as_it_was():
    assert run_name("norm=dyt") == run_name("norm=dyt", "~norm.alpha") == "post-dyt-f2b68192a60d0838"
    assert run_name("norm=dyt", "norm.alpha=1") != run_name("norm=dyt")


@pytest.mark.parametrize(
    "option, message", [("norm.alpha=big", "norm.alpha must be a number"), ("+norm.beta=1", "dyt has beta but no")]
)
def test_the_lab_names_a_wrong_option(addnorm, option, message):
    assert message in addnorm("experiment=train", *TINY, "norm=dyt", option).refused()


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice", [["ordering=parallel", "norm=rms1p"], ["norm=rms1p"], ["norm=dyt", "norm.alpha=2"]], ids=" ".join
)
def test_the_toy_checks_the_added_choices(addnorm, choice):
    addnorm(*choice, "out=toy").succeeded()
    assert read_result("toy")["max_oracle_error"] < 1e-10
