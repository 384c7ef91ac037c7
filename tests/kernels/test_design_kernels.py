"""The designs' CPU kernels against their definitions in float64."""

import warnings

import pytest
import torch
from helpers import DESIGNS, disturb, needs_torchscript, seeded, with_gradients
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import blocks
from blocks.kernels import devices, steps
from blocks.kernels.step_operators import ATTEND, GATE, HC_READ, IHC_READ, MHC_READ, ROTATE, SWIGLU, WRITE, Sizes
from blocks.streams import attnres, gated, hc, mhc, shared
from blocks.transformer.rotary import split_and_rotate
from blocks.transformer.sublayers import swiglu

STEPS = {
    "hc_read": (hc.hyper_read, ()),
    "mhc_step": (mhc.mixed_read, (1e-5, mhc.E, mhc.ROUNDS)),
    "ihc_step": (mhc.unmixed_read, (1e-5, mhc.E)),
    "write": (shared.add_branch, ()),
    "attend": (attnres.attend, (2, 1e-5)),
    "rotate": (split_and_rotate, (4, 2, 100.0, 3)),
    "swiglu": (swiglu, ()),
    "gated_read": (gated.gated_read, (1e-5, "auto", True)),
    "gated_end": (gated.gated_read, (1e-5, "auto", False)),
}
OPERATORS = {
    operator.name: operator
    for step in (HC_READ, MHC_READ, IHC_READ, WRITE, ATTEND, GATE, ROTATE, SWIGLU)
    for operator in step
}
every_step = pytest.mark.parametrize("name", STEPS)


def options_of(name):
    name = name.removesuffix("_backward").replace("ihc_read", "ihc_step").replace("mhc_read", "mhc_step")
    return () if name.startswith("gate") else STEPS[name][1]


def inputs(name, tokens=(3, 7), n=4, width=40, dtype=torch.float32):
    if name.startswith("gated"):
        rank, flat = 5, n * width
        shapes = (*tokens, n, width), (flat,), (rank + n * (name == "gated_read"), flat), (flat, rank)
        return [(0.5 * torch.randn(shape)).to(dtype) for shape in shapes]
    if name.endswith("step"):  # It computes its operator's z from a weight.
        streams, z, *others = inputs(name.replace("step", "read"), tokens, n, width, dtype)
        return [streams, torch.randn(z.shape[-1], n * width, dtype=z.dtype) / (n * width) ** 0.5, *others]
    if name.startswith(("rotate", "swiglu")):
        tokens, width = tokens or (1,), 2 * width
    options = dict(zip(OPERATORS[name].options, options_of(name), strict=True))
    sizes = Sizes(tokens, n, width, 3 if name.startswith("mhc") else 2, dtype, options, OPERATORS[name].mixes)
    return [(0.5 * torch.randn(shape)).to(own) for shape, own in map(sizes.of, OPERATORS[name].inputs)]


def results(name, tensors, backend="auto"):
    (step, options), tensors = STEPS[name], [tensor.detach().requires_grad_() for tensor in tensors]
    outputs = step(*tensors, *options, backend=backend)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    has_kernel = backend == "auto" and not (name.startswith("gated") and tensors[0].itemsize == 2)
    assert isinstance(outputs[0].grad_fn, torch.autograd.function.BackwardCFunction) == has_kernel
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randint(-8, 9, output.shape, generator=generator).to(output) / 8 for output in outputs]
    return [*outputs, *torch.autograd.grad(outputs, tensors, upstream)]


def assert_matches_the_definition(name, tensors, epsilons=30):
    expected = results(name, [tensor.double() for tensor in tensors], "reference")
    for found, exact in zip(results(name, tensors), expected, strict=True):
        eps = torch.finfo(found.dtype).eps * (epsilons if found.itemsize > 2 else 1)
        assert_close(found.double(), exact, rtol=0, atol=eps * max(exact.abs().max().item(), 1))


@every_step
@pytest.mark.parametrize("tokens, n, width", [((), 1, 1), ((16,), 2, 8), ((3, 7), 4, 40), ((33,), 7, 131)])
def test_shapes(name, tokens, n, width):
    assert_matches_the_definition(name, inputs(name, tokens, n, width))


@every_step
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(torch.float64, marks=pytest.mark.slow), pytest.param(torch.bfloat16, marks=pytest.mark.rare)],
    ids=str,
)
def test_dtypes(name, dtype):
    if name.startswith("gated") and dtype == torch.bfloat16:
        assert_close(*(results(name, seeded(inputs, name, dtype=dtype), own) for own in ("auto", "reference")))
        return
    assert_matches_the_definition(name, inputs(name, width=70, dtype=dtype))


@pytest.mark.parametrize("name", ["hc_read", "mhc_step", "ihc_step", "attend", "gated_read"])
def test_saturated_scores_and_zero_tokens(name):
    tensors = inputs(name)
    tensors[0][0, 0] = 0
    tensors[1] *= 200
    assert_matches_the_definition(name, tensors, epsilons=3000)


@every_step
def test_strides_change_nothing(name):
    tensors = inputs(name)
    strided = [torch.stack([tensor, tensor], -1)[..., 1] for tensor in tensors]
    assert_close(results(name, strided), results(name, tensors), rtol=0, atol=0)


@every_step
def test_a_nan_stays_in_its_token(name):
    tensors = inputs(name, (20,))
    clean = results(name, tensors)[0]
    tensors[0].select(1 if name == "attend" else 0, 19)[..., 0] = torch.nan
    found = results(name, tensors)[0]
    assert found[19].isnan().any()
    assert torch.equal(found[:19], clean[:19])


@pytest.mark.parametrize("name", OPERATORS)
def test_every_thread_count_gives_the_same_bits(name):
    tensors, found, threads = inputs(name, (1001,), width=100), [], torch.get_num_threads()
    assert devices.prepare(name, tensors, insist=True) is None
    try:
        for count in 1, 2, 5:
            torch.set_num_threads(count)
            found.append(OPERATORS[name].call(tensors, options_of(name)))
    finally:
        torch.set_num_threads(threads)
    assert_close(found[1:], [found[0]] * 2, rtol=0, atol=0)


@pytest.mark.slow
@every_step
def test_second_derivatives_and_batched_gradients(name):
    step, options = STEPS[name]
    tensors = [tensor.requires_grad_() for tensor in inputs(name, (2,), 3, 3, torch.float64)]

    def run(*tensors):
        return step(*tensors, *options, backend="auto")

    assert torch.autograd.gradcheck(run, tensors, check_batched_grad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(run, tensors, fast_mode=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_the_operators_check_their_tensors(name):
    options, tensors = options_of(name), inputs(name)
    assert devices.prepare(name, tensors, insist=True) is None
    operator, plan = (
        getattr(torch.ops.addnorm, name).default,
        OPERATORS[name].plan(tensors[0].shape, torch.float32, options),
    )
    torch.library.opcheck(operator, (*tensors, plan.words), test_utils="test_schema")
    for not_a_plan in torch.zeros_like(plan.words), plan.words[:3], None:
        assert not any(map(torch.is_tensor, tree_leaves(operator(*tensors, not_a_plan))))
    for place, tensor in enumerate(tensors):
        freed = tensor.clone()
        freed.untyped_storage().resize_(4)
        for wrong, error in (
            (tensor[..., None], ValueError),
            (tensor.int(), (TypeError, ValueError)),
            (freed, RuntimeError),
        ):
            with pytest.raises(error):
                OPERATORS[name].call((*tensors[:place], wrong, *tensors[place + 1 :]), options)


@pytest.mark.parametrize(
    "ordering, read",
    [("hc", "hc_read"), ("mhc", "mhc_read"), ("ihc", "ihc_read"), ("attnres", "attend"), ("gated", "gate")],
)
def test_a_stack_runs_the_kernels_or_falls_back(ordering, read, monkeypatch):
    stack, x = disturb(blocks.TransformerStack(16, 2, 2, ordering), 0.1), torch.randn(2, 5, 16, requires_grad=True)

    def run():
        with torch.profiler.profile() as profile:
            found = with_gradients(stack(x), x)
        return found, [event.name for event in profile.events()]

    expected, names = run()
    assert (
        names.count(f"addnorm::{read}")
        == names.count(f"addnorm::{read}_backward")
        == (5 if read in ("gate", "ihc_read") else 4)
    )
    monkeypatch.setattr(steps, "_ready", set())
    monkeypatch.setitem(devices.failures, "cpu", "Numba failed")
    found, names = run()
    assert f"addnorm::{read}" not in names
    assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_ihc_passes_its_streams_on_without_a_copy():
    tensors = inputs("ihc_step")
    assert results("ihc_step", tensors)[1].data_ptr() == tensors[0].data_ptr()


@pytest.mark.parametrize("width", [1, 8, 16, 37])
def test_the_rotary_kernel_has_the_bits_of_the_tensor_operations(width):
    tensors = inputs("rotate", width=width)
    assert_close(results("rotate", tensors), results("rotate", tensors, "reference"), rtol=0, atol=0)


def test_the_rotary_table_is_computed_once_and_serves_every_mode():
    stack, x = blocks.TransformerStack(16, 2, 3, positions="rotary", rotary_base=77.0), torch.randn(2, 5, 16)
    with torch.profiler.profile() as profile:
        with torch.inference_mode():
            expected = stack(x)
        found = stack(x)
        found.sum().backward()
    names = [event.name for event in profile.events()]
    assert [names.count(name) for name in ("aten::cos", "addnorm::rotate", "addnorm::rotate_backward")] == [1, 6, 3]
    assert torch.equal(found, expected)
    with torch.profiler.profile() as profile:
        assert_close(blocks.convert(stack, backend="reference")(x), expected)
    assert not [event.name for event in profile.events() if "addnorm" in event.name]


def test_swiglu_of_extreme_gates():
    gates = torch.tensor([-1e30, -1e4, -60, -49, -20, 0, 20, 60, 1e30])
    tensors = [torch.cat([gates, torch.randn(9)])]
    assert_close(results("swiglu", tensors), results("swiglu", tensors, "reference"), rtol=1e-6, atol=1e-20)


LLAMA = {"positions": "rotary", "activation": "swiglu"}


@pytest.mark.parametrize("ordering", DESIGNS)
def test_a_gradient_penalty_under_saved_tensor_hooks(ordering):
    stack, x = disturb(blocks.TransformerStack(16, 2, 1, ordering, **LLAMA), 0.1), torch.randn(2, 5, 16)

    def penalty_gradients():
        with torch.autograd.graph.save_on_cpu(), sdpa_kernel(SDPBackend.MATH):
            (slope,) = torch.autograd.grad(stack(x.requires_grad_()).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), list(stack.parameters()), materialize_grads=True)

    found = penalty_gradients()
    blocks.convert(stack, backend="reference")
    assert_close(found, penalty_gradients(), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("ordering", DESIGNS)
def test_the_parameters_gradients_are_contiguous(ordering):
    stack = blocks.TransformerStack(16, 2, 1, ordering, **LLAMA)
    gradients = torch.autograd.grad(stack(torch.randn(2, 5, 16)).sum(), list(stack.parameters()))
    assert all(gradient.is_contiguous() for gradient in gradients)


@needs_torchscript
def test_swiglu_under_torchscript():
    feed_forward, x = blocks.TransformerBlock(8, 2, activation="swiglu").feed_forward, torch.randn(3, 8)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert_close(torch.jit.script(feed_forward)(x), feed_forward(x))


def test_swiglu_on_fake_tensors():
    feed_forward, x = blocks.TransformerBlock(8, 2, activation="swiglu").feed_forward, torch.randn(3, 8)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert feed_forward.activation(x).shape == (3, 4)
