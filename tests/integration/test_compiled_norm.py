"""The norm under `torch.compile`: the CPU kernel inside the graph, and tensor operations where that does not suit."""

import functools
import math

import pytest
import torch
from blocks.experiments.benchmark.accuracy import hard_tokens, token_errors
from helpers import DTYPES, both_norms, inputs, kernel_calls, oracle, randomize, run_python, sampled, with_gradients
from rerouting import without_a_kernel
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import blocks

pytestmark = pytest.mark.slow
LARGE, SMALL = (4, 128, 64), (4, 8, 64)
BOTH_PASSES = ["forward", "backward"]
compilers = pytest.mark.parametrize("compiler", sampled(["aot_eager", "eager", "inductor"], "aot_eager"))
BITS = [("aot_eager", True), ("aot_eager", False), ("inductor", True)]
assert_near = functools.partial(assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


def compiled(function, compiler="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=compiler, **options)


def graph_of(function, *arguments):
    """The code that Dynamo hands to a compiler."""
    graphs = []
    compiled(function, lambda graph, _: graphs.append(graph.code) or graph)(*arguments)
    return graphs[0]


@pytest.mark.parametrize("dtype", sampled(DTYPES, torch.float32), ids=str)
@pytest.mark.parametrize("center", sampled([True, False], True), ids=["layer", "rms"])
@pytest.mark.parametrize("copies, runs_kernel", [(1, False), (64, True)], ids=["tensor operations", "kernel"])
def test_inductor_keeps_the_promised_accuracy_on_offset_huge_and_constant_tokens(dtype, center, copies, runs_kernel):
    limits, noise = torch.finfo(dtype), torch.randn(768, dtype=torch.float64)
    constants = [torch.full((768,), size, dtype=dtype) for size in (0, 0.1, -1000.1, limits.max / 3, -limits.max)]
    almost_constant = constants[2].clone()
    almost_constant[0] = almost_constant[0].nextafter(torch.tensor(math.inf, dtype=dtype))
    tokens = [noise + 0.1 / limits.eps, noise * (limits.max / 8), noise.sign() * limits.max, almost_constant]
    tokens += [noise.index_fill(0, torch.tensor(0), 1e4), (noise * limits.eps * 8 + 1) * (limits.max / 2), *constants]
    if dtype == torch.float32:
        tokens += [token for token in hard_tokens().values() if len(token) == 768]
    weight, bias, upstream = torch.randn(3, 768).to(dtype)
    run = compiled(blocks.layer_norm if center else lambda x, weight, _: blocks.rms_norm(x, weight, 1e-5), "inductor")

    def norm(token, weight, bias):
        return run(token.repeat(copies, 1), weight, bias)[0]

    with kernel_calls() as calls:
        for token in tokens:
            errors = token_errors(norm, token.to(dtype), weight, bias * center, upstream, 1e-5, center)
            assert max(errors) <= (8 if dtype.itemsize > 2 else 1), (token[:3], errors)
    assert calls == BOTH_PASSES * len(tokens) * runs_kernel
    for token in constants if center else []:
        assert torch.equal(norm(token.requires_grad_(), weight, bias), bias)


@compilers
@both_norms
@pytest.mark.parametrize("shape, expected", [(LARGE, BOTH_PASSES), (SMALL, [])], ids=["large", "small"])
def test_both_results_and_their_gradients(compiler, center, shape, expected):
    def ours(*tensors):
        y, z = blocks.add_norm(*tensors, center=center)
        return y * z.sin()

    x, s, *_ = tensors = inputs(*shape)
    with kernel_calls() as calls:
        found = with_gradients(compiled(ours, compiler)(*tensors), tensors)
    assert calls == expected
    assert_near(found, with_gradients(oracle(*tensors, center=center) * (x + s).sin(), tensors))
    with torch.inference_mode():
        assert_near(compiled(ours, compiler)(*tensors), found[0])


@pytest.mark.parametrize("compiler, has_kernel", sampled(BITS, *BITS[:2]))
@pytest.mark.parametrize("case", ["strided", "half", "half branch", "half tokens", "bias alone", "frozen input"])
def test_a_graph_gives_the_bits_of_eager_mode(compiler, has_kernel, case, monkeypatch):
    if not has_kernel:
        without_a_kernel(monkeypatch)
    x, s, weight, bias = inputs(256, 256)
    x, s, weight, bias = {
        "strided": (x.T, s.T, weight, bias),
        "half": (x.bfloat16(), s.bfloat16(), weight.bfloat16(), bias.bfloat16()),
        "half branch": (x.bfloat16(), s, weight, None),
        "half tokens": (x.half(), s.half(), weight, bias),
        "bias alone": (x.bfloat16(), s.bfloat16(), None, bias.bfloat16()),
        "frozen input": (x.detach(), s.detach(), weight, None),
    }[case]
    trained = [tensor for tensor in (x, s, weight, bias) if tensor is not None and tensor.requires_grad]
    versions = compiled(blocks.post_norm_residual, compiler), blocks.post_norm_residual
    assert_close(*(with_gradients(norm(x, s, weight, bias), trained) for norm in versions), rtol=0, atol=0)


@compilers
def test_one_graph_serves_every_dynamic_shape(compiler):
    norm = compiled(blocks.post_norm_residual, compiler, dynamic=True)
    for shape, stance in (SMALL, "default"), (LARGE, "fail_on_recompile"), ((3, 5, 48), "fail_on_recompile"):
        tensors = inputs(*shape)
        with torch.compiler.set_stance(stance), kernel_calls() as calls:
            assert_near(with_gradients(norm(*tensors), tensors), with_gradients(oracle(*tensors), tensors))
        assert calls == BOTH_PASSES


def test_a_number_of_tokens_that_depends_on_the_data():
    x, _, weight, bias = inputs(40, 16)
    norm = compiled(lambda x, kept: blocks.layer_norm(x[kept], weight, bias))
    for kept in x[:, 0] > 0, x[:, 0] > 100:
        assert_near(with_gradients(norm(x, kept), x), with_gradients(oracle(x[kept], 0, weight, bias), x))


@compilers
@pytest.mark.parametrize("kind", ["plain", "reentrant", "selective"])
def test_checkpointing(compiler, kind):
    def policy(context, operator, *arguments, **options):
        return CheckpointPolicy.MUST_SAVE if operator.namespace == "addnorm" else CheckpointPolicy.PREFER_RECOMPUTE

    def layer(*tensors):
        return blocks.post_norm_residual(*tensors).sin()

    options = {"use_reentrant": kind == "reentrant"}
    if kind == "selective":
        options["context_fn"] = functools.partial(create_selective_checkpoint_contexts, policy)
    tensors, upstream = inputs(*LARGE), torch.randn(LARGE)
    with kernel_calls() as calls:
        compiled(lambda *tensors: checkpoint(layer, *tensors, **options), compiler)(*tensors).backward(upstream)
    assert calls == ["forward"] * (1 if kind == "selective" else 2) + ["backward"]
    assert_near([t.grad for t in tensors], list(torch.autograd.grad(oracle(*tensors).sin(), tensors, upstream)))


@compilers
@pytest.mark.parametrize("ordering", ["post", "pre"])
def test_a_block_under_autocast(compiler, ordering):
    block, x = randomize(blocks.TransformerBlock(64, 2, ordering, activation="gelu")), inputs(*LARGE)[0]
    with kernel_calls() as calls, torch.autocast("cpu", torch.bfloat16):
        found, expected = compiled(block, compiler)(x), block(x)
    assert calls == ["forward"] * 4
    assert_close(with_gradients(found, x), with_gradients(expected, x), rtol=0.05, atol=0.05)


def tangent_of(norm, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(norm(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda norm, x: func.vmap(norm)(torch.stack([x, x * x])),
        lambda norm, x: func.grad(lambda x: norm(x).sin().sum())(x),
        lambda norm, x: func.jvp(norm, (x,), (x.cos(),)),
        tangent_of,
    ],
    ids=["vmap", "grad", "jvp", "forward mode"],
)
def test_a_transform_inside_the_compiled_function(transform):
    x, _, weight, bias = (tensor.detach() for tensor in inputs(*LARGE))
    found = compiled(lambda x: transform(lambda x: blocks.layer_norm(x, weight, bias), x))(x)
    assert_near(found, transform(lambda x: oracle(x, 0, weight, bias), x))


def test_a_second_derivative_where_the_compiler_allows_one():
    tensors = inputs(*LARGE, dtype=torch.float64)

    def penalty_gradients(norm):
        (gradient,) = torch.autograd.grad(norm(*tensors).sin().sum(), tensors[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), tensors)

    assert_close(penalty_gradients(compiled(blocks.post_norm_residual, "eager")), penalty_gradients(oracle))


def test_only_plain_cpu_tensors_under_auto_get_the_kernel():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(LARGE)
    assert "ops.addnorm" in graph_of(blocks.LayerNorm(64), x)
    assert "ops.addnorm" not in graph_of(blocks.LayerNorm(64, backend="reference"), x)
    assert "ops.addnorm" not in graph_of(blocks.LayerNorm(64, device="meta"), x.to("meta"))
    assert "ops.addnorm" not in graph_of(blocks.LayerNorm(64), x.as_subclass(Tagged))


class Branching(nn.Module):
    """`torch.cond` sends its branches through Dynamo, whatever traces the rest."""

    def forward(self, x):
        def branch(x):
            return blocks.layer_norm(x, None, None)

        return torch.cond(x.sum() > 0, branch, lambda x: -branch(x), (x,))


@pytest.mark.parametrize("build", [lambda: blocks.LayerNorm(64), Branching], ids=["norm", "cond"])
@pytest.mark.parametrize(
    "export",
    [
        lambda module, x: torch.export.export(module, (x,), strict=True).module(),
        lambda module, x: torch.export.export(module, (x,), strict=False).module(),
        lambda module, x: make_fx(module)(x),
    ],
    ids=["strict", "not strict", "make_fx"],
)
def test_an_export_of_large_inputs_holds_only_standard_operators(build, export):
    module, x = randomize(build()), torch.randn(LARGE)
    expected, exported = compiled(module)(x), export(module, x)
    assert not [part for part in exported.modules() if "ops.addnorm" in getattr(part, "code", "")]
    assert_near(exported(x), expected)


@pytest.mark.rare
def test_a_graph_from_inductors_cache_runs_in_a_process_without_a_kernel_yet(tmp_path):
    code = """
    import torch, blocks
    from helpers import inputs, oracle, with_gradients
    tensors = inputs(512, 64)
    found = with_gradients(torch.compile(blocks.post_norm_residual, fullgraph=True)(*tensors), tensors)
    torch.testing.assert_close(found, with_gradients(oracle(*tensors), tensors), rtol=1e-4, atol=1e-4)
    print("hits:", torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"])
    """
    for hits in 0, 1:
        assert f"hits: {hits}" in run_python(code, TORCHINDUCTOR_CACHE_DIR=str(tmp_path))
