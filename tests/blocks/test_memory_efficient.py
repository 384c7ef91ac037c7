"""`memory_efficient`: what is kept, and that nothing else changes. test_accuracy.py has its accuracy."""

import copy
import pickle
import weakref

import pytest
import torch
from blocks.experiments.benchmark.model_costs import saved_bytes
from helpers import EVERY_ORDERING, both_norms, disturb, oracle, seeded, with_gradients
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import blocks


def inputs(*shape, dtype=torch.float32):
    """x, a sublayer's output, and a weight and bias with which the output gives the input back."""
    x, s = torch.randn(2, *shape, dtype=dtype)
    weight = (0.5 + torch.rand(shape[-1], dtype=dtype)) * torch.randn(shape[-1]).sign()
    return [tensor.clone().requires_grad_() for tensor in (x, s, weight, torch.rand(shape[-1], dtype=dtype) - 0.5)]


def keeps(y):
    """Which of the two the norm's node has saved."""
    return "output" if y.grad_fn.saved_tensors[0].data_ptr() == y.data_ptr() else "input"


FUNCTIONS = {
    "layer_norm": lambda x, s, w, b, **options: blocks.layer_norm(x + s, w, b, **options),
    "rms_norm": lambda x, s, w, b, **options: blocks.rms_norm(x + s, w, 1e-5, **options),
    "post_norm_residual": blocks.post_norm_residual,
    "add_norm": lambda *tensors, **options: blocks.add_norm(*tensors, **options)[0],
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("shape", [(5,), (3, 7, 40), (300, 131), (0, 8)], ids=str)
def test_the_functions_keep_the_output(name, shape):
    tensors = inputs(*shape)
    y = FUNCTIONS[name](*tensors, memory_efficient=True)
    assert keeps(y) == "output"
    assert torch.equal(y, FUNCTIONS[name](*tensors))
    x, s, weight, bias = wide = [tensor.double() for tensor in tensors]
    exact = oracle(x, s, weight, None, center=False) if name == "rms_norm" else oracle(x, s, weight, bias)
    used, upstream = 3 if name == "rms_norm" else 4, torch.randn(shape)
    found, expected = (
        torch.autograd.grad(y, tensors[:used], upstream),
        torch.autograd.grad(exact, wide[:used], upstream),
    )
    assert_close(found, expected, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.slow
@both_norms
@pytest.mark.parametrize("absent", [(), (2,), (2, 3)], ids=["affine", "bias only", "plain"])
def test_both_results_and_their_second_derivatives(center, absent):
    tensors = [None if place in absent else own for place, own in enumerate(inputs(3, 5, dtype=torch.float64))]

    def both(*tensors):
        return blocks.add_norm(*tensors, eps=0.1, center=center, memory_efficient=True)

    assert keeps(both(*tensors)[0]) == "output"
    assert torch.autograd.gradcheck(both, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(both, tensors)


@pytest.mark.parametrize(
    "weight, bias, kept",
    [
        (0.0, 0.0, "input"),
        (1e-30, 0.0, "input"),
        (1e-5, 0.1, "input"),
        (1e-5, 0.0, "output"),
        (-0.25, 1.0, "output"),
        (0.25, -1.01, "input"),
        (1e30, 0.0, "input"),
        (torch.nan, 0.0, "input"),
        (1.0, torch.nan, "input"),
    ],
)
def test_one_feature_decides_what_is_kept_at_each_call(weight, bias, kept):
    norm, x = blocks.LayerNorm(40, memory_efficient=True), torch.randn(5, 40)
    assert keeps(norm(x)) == "output"
    norm.weight.data[37], norm.bias.data[37] = weight, bias
    assert keeps(norm(x)) == kept


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_keep_the_input(dtype):
    assert keeps(blocks.LayerNorm(8, dtype=dtype, memory_efficient=True)(torch.randn(3, 8, dtype=dtype))) == "input"


def test_a_first_call_and_a_watched_one_keep_the_output_too(monkeypatch):
    monkeypatch.setattr("blocks.kernels.autograd.registered_on_cpu", set())
    assert keeps(blocks.post_norm_residual(*inputs(4, 8), memory_efficient=True)) == "output"


def test_a_change_of_the_output_in_place_raises_autograds_error():
    x, _, weight, bias = inputs(4, 8)
    y = blocks.layer_norm(x, weight, bias, memory_efficient=True).mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("how", ["in place", "data", "fused optimizer"])
def test_parameters_that_change_before_the_backward_pass_leave_the_gradients_right(how):
    norm, x, upstream = (
        blocks.LayerNorm(8, memory_efficient=True),
        torch.randn(4, 8, requires_grad=True),
        torch.randn(4, 8),
    )
    tensors = [x, *norm.parameters()]
    expected = torch.autograd.grad(nn.functional.layer_norm(x, [8], norm.weight, norm.bias), tensors, upstream)
    y = norm(x)
    assert "FromOutput" in y.grad_fn.name()
    for parameter in norm.parameters():
        parameter.grad = torch.ones(8)
        if how != "fused optimizer":
            (parameter.data if how == "data" else parameter.detach()).add_(0.5)
    if how == "fused optimizer":
        torch.optim.Adam(norm.parameters(), lr=0.5, fused=True).step()
    torch.testing.assert_close(torch.autograd.grad(y, tensors, upstream), expected)


@pytest.mark.parametrize("is_checkpointed", [False, True], ids=["offloaded", "checkpointed"])
def test_a_change_in_place_raises_under_saved_tensor_hooks_too(is_checkpointed):
    model = nn.Sequential(blocks.LayerNorm(8, memory_efficient=True), nn.ReLU(inplace=True), nn.Linear(8, 8))
    x = torch.randn(4, 8, requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        y = checkpoint(model, x, use_reentrant=False) if is_checkpointed else model(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_checkpointing_frees_the_output():
    norm, storages = blocks.LayerNorm(8, memory_efficient=True), []
    norm.register_forward_hook(lambda _, inputs, y: storages.append(weakref.ref(y.untyped_storage())))
    y = checkpoint(nn.Sequential(norm, nn.Linear(8, 8)), torch.randn(4, 8), use_reentrant=False)
    assert y.requires_grad and storages[0]() is None


@pytest.mark.parametrize("scale, kept", [(1, "output"), (3e-3, "output"), (1e-3, "input"), (1e-11, "input")])
def test_tokens_far_below_eps_are_not_lost_beside_a_bias(scale, kept):
    x, upstream = torch.randn(2, 64, 32) * torch.tensor([scale, 1])[:, None, None]
    weight = torch.ones(32, requires_grad=True)
    y = blocks.layer_norm(x, weight, torch.ones(32), memory_efficient=True)
    assert keeps(y) == kept
    exact = (upstream * oracle(x.double(), 0, torch.ones(32).double(), None)).sum(0)
    assert (torch.autograd.grad(y, weight, upstream)[0] - exact).abs().max() <= 8 * 2**-23 * exact.abs().max()
    assert keeps(blocks.layer_norm(x, weight, None, memory_efficient=True)) == "output"


@pytest.mark.parametrize(
    "build",
    [
        lambda **options: blocks.LayerNorm((3, 8), **options),
        lambda **options: blocks.RMSNorm(8, elementwise_affine=False, **options),
        lambda **options: blocks.final_norm(8, "pre", "rms1p", **options),
    ],
)
@pytest.mark.parametrize(
    "copied", [copy.deepcopy, torch.fx.symbolic_trace, lambda own: pickle.loads(pickle.dumps(own))]
)
def test_a_linear_layer_after_a_norm_shares_what_it_keeps(build, copied):
    x = torch.randn(50, 3, 8, requires_grad=True)
    usual, efficient = (copied(nn.Sequential(build(memory_efficient=own), nn.Linear(8, 8))) for own in (False, True))
    assert saved_bytes(usual, x) >= 2 * x.nbytes
    assert saved_bytes(efficient, x) <= saved_bytes(usual, x) - x.nbytes * 7 / 8  # All but a number for each token.


@pytest.mark.parametrize("ordering", ["post", "pre"])
def test_a_stack_keeps_fewer_activations_than_with_pytorchs_norm(ordering):
    x = torch.randn(4, 32, 32, requires_grad=True)
    ours = blocks.TransformerStack(32, 2, 4, ordering, memory_efficient=True)
    assert saved_bytes(ours, x) <= 0.87 * saved_bytes(blocks.TransformerStack(32, 2, 4, ordering, nn.LayerNorm), x)


@pytest.mark.parametrize("ordering", EVERY_ORDERING)
def test_every_ordering_passes_it_to_every_norm_and_trains_alike(ordering):
    def build(**options):
        return disturb(blocks.TransformerStack(16, 2, 2, ordering, qk_norm=True, **options), 0.1)

    usual, efficient, x = seeded(build), seeded(build, memory_efficient=True), torch.randn(2, 5, 16)
    assert all(module.memory_efficient for module in efficient.modules() if isinstance(module, blocks.LayerNorm))
    expected = with_gradients(usual(x), list(usual.parameters()))
    assert_close(with_gradients(efficient(x), list(efficient.parameters())), expected, rtol=1e-4, atol=1e-4)
    efficient.zero_grad()
    y = checkpoint(efficient, x, use_reentrant=False)
    assert_close(with_gradients(y, list(efficient.parameters())), expected, rtol=1e-4, atol=1e-4)


def test_the_flag_must_be_true_or_false():
    for call in (
        lambda: blocks.layer_norm(torch.ones(3), None, None, memory_efficient="no"),
        lambda: blocks.RMSNorm(3, memory_efficient="no"),
        lambda: blocks.SublayerWrapper(3, "rezero", memory_efficient="no"),
    ):
        with pytest.raises(TypeError, match="memory_efficient must be True or False"):
            call()
