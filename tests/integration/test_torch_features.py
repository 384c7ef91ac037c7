"""PyTorch's features, with the default back end."""

import contextlib
import copy
import functools
import io
import pickle

import pytest
import torch
from helpers import ORDERINGS, inputs, kernel_calls, needs_torchscript, oracle, randomize, sampled, with_gradients
from torch import func, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import blocks

pytestmark = pytest.mark.filterwarnings(
    "error::DeprecationWarning",
    "error::FutureWarning",
    # PyTorch's compiler, exporter and forward mode set these off themselves. We call none of them.
    "ignore:`torch.jit.script(_method)?` is deprecated",
    "ignore:`isinstance.treespec, LeafSpec.` is deprecated",
    # Deprecated features that users still have, and that two tests call on purpose.
    "ignore:`torch.jit.(trace|trace_method|save|load)` is deprecated",
    "ignore:You are using the legacy TorchScript-based ONNX export",
    "ignore:The feature will be removed:DeprecationWarning",
)


def model():
    return randomize(
        nn.Sequential(
            blocks.TransformerBlock(16, 2),
            blocks.TransformerBlock(16, 2, "pre", "rms", causal=True, positions="rotary", activation="swiglu"),
            blocks.LayerNorm(16, elementwise_affine=False),
        )
    ).eval()


def test_the_default_backend_runs_the_kernel_both_ways():
    with kernel_calls() as calls:
        model()(torch.randn(2, 5, 16)).sum().backward()
    assert calls == ["forward"] * 5 + ["backward"] * 5


@pytest.mark.slow
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.rare)])
@pytest.mark.parametrize("dynamic", sampled([False, True], False))
def test_compile(compiler, dynamic):
    torch.compiler.reset()
    eager = model()
    compiled = torch.compile(eager, fullgraph=True, dynamic=dynamic, backend=compiler)
    for shape in [(2, 5, 16), (3, 7, 16)][: 1 + dynamic]:
        tensors = [torch.randn(shape, requires_grad=True), *eager.parameters()]
        found, expected = (with_gradients(version(tensors[0]), tensors) for version in (compiled, eager))
        assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
def test_the_fused_backend_runs_between_compiled_graphs():
    tensors = inputs(4, 16)
    compiled = torch.compile(lambda *t: blocks.post_norm_residual(*t, backend="fused") * 2, backend="aot_eager")
    assert_close(with_gradients(compiled(*tensors), tensors), with_gradients(oracle(*tensors) * 2, tensors))


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fused", "auto"])
def test_a_compiled_function_calls_backward_after_the_kernel(backend):
    torch.compiler.reset()
    tensors = inputs(4, 16)
    norm = functools.partial(blocks.post_norm_residual, backend=backend)
    norm = torch.compiler.disable(norm) if backend == "auto" else norm
    with kernel_calls() as calls:
        torch.compile(lambda: norm(*tensors).sin().sum().backward(), backend="aot_eager")()
    assert calls == ["forward", "backward"]
    assert_close([tensor.grad for tensor in tensors], list(torch.autograd.grad(oracle(*tensors).sin().sum(), tensors)))


@pytest.mark.slow
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    eager, x = model(), torch.randn(4, 5, 16)
    program = torch.export.export(eager, (x[:2],), dynamic_shapes=[{0: torch.export.Dim("batch")}], strict=strict)
    assert_close(program.module()(x), eager(x))
    assert "ops.addnorm" not in program.graph_module.code


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@needs_torchscript
def test_jit_trace():
    eager, x, saved = model(), torch.randn(4, 5, 16), io.BytesIO()
    eager(x)  # The kernels are ready, and must still stay out of the trace.
    torch.jit.save(traced := torch.jit.trace(eager, torch.randn(2, 5, 16)), saved)
    assert "addnorm::" not in str(traced.inlined_graph)
    assert_close(torch.jit.load(io.BytesIO(saved.getvalue()))(x), eager(x))


@pytest.mark.parametrize(
    "trace",
    [
        lambda module, x: torch.fx.symbolic_trace(module),
        lambda module, x: make_fx(module)(x),
        lambda module, x: make_fx(module, pre_dispatch=True)(x),
    ],
    ids=["symbolic_trace", "make_fx", "pre_dispatch"],
)
def test_fx(trace):
    eager, x = randomize(nn.Sequential(blocks.LayerNorm(8), blocks.RMSNorm((3, 8)))), torch.randn(2, 3, 8)
    expected, traced = eager(x), trace(eager, torch.randn_like(x))
    assert_close(traced(x), expected)
    assert "ops.addnorm" not in traced.code


@pytest.mark.parametrize("forward", ["traced", "eager", "checkpointed", "reentrant"])
def test_make_fx_of_a_backward_pass(forward):
    tensors, upstream = inputs(4, 8), torch.randn(4, 8)
    eager = blocks.post_norm_residual(*tensors)
    expected = torch.autograd.grad(eager, tensors[0], upstream, retain_graph=True)[0]

    def step(upstream):
        if forward in ("checkpointed", "reentrant"):
            y = checkpoint(blocks.post_norm_residual, *tensors, use_reentrant=forward == "reentrant")
        else:
            y = eager if forward == "eager" else blocks.post_norm_residual(*tensors)
        y.backward(upstream)
        return tensors[0].grad

    traced = make_fx(step)(torch.randn(4, 8))
    assert "ops.addnorm" not in traced.code
    assert_close(traced(upstream), expected)


@pytest.mark.parametrize("ordering", [*ORDERINGS, "parallel"])
def test_symbolic_trace_of_the_block_and_the_stack(ordering):
    options = {"causal": True, "qk_norm": True, "positions": "rotary", "activation": "swiglu"}
    stack = randomize(blocks.TransformerStack(16, 2, 4, ordering, **options))
    x, mask = torch.randn(2, 5, 16), torch.tensor([[False] * 5, [False] * 3 + [True] * 2])
    assert not torch.equal(stack(x, mask), stack(x))
    for module in stack, stack.blocks[0]:
        traced = torch.fx.symbolic_trace(module)
        assert torch.equal(traced(x), module(x))
        assert torch.equal(traced(x, mask), module(x, padding_mask=mask))
        with pytest.raises(TypeError, match="padding_mask must be bool"):
            traced(x, mask.long())


@pytest.mark.parametrize("ordering", ["post", "pre", "rezero"])
def test_symbolic_trace_of_the_wrapper(ordering):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.attention, self.wrapper = nn.MultiheadAttention(8, 2), blocks.SublayerWrapper(8, ordering)

        def forward(self, x):
            return self.wrapper(x, lambda h: self.attention(h, h, h))

    layer, (x, s) = randomize(Layer()), torch.randn(2, 3, 8)
    assert_close(torch.fx.symbolic_trace(layer)(x), layer(x), rtol=0, atol=0)
    traced = torch.fx.symbolic_trace(layer.wrapper)
    assert torch.equal(traced(x, torch.sin), layer.wrapper(x, torch.sin))
    if ordering == "pre":
        with pytest.raises(ValueError, match="precomputed"):
            traced(x, s)
    else:
        assert torch.equal(traced(x, s), layer.wrapper(x, s))


@pytest.mark.parametrize(
    "dynamo, opset, backend, layer_norms, rms_norms",
    [
        (False, 17, "auto", 3, 0),
        (False, 17, "reference", 0, 0),
        pytest.param(True, 18, "auto", 3, 0, marks=pytest.mark.rare),
        pytest.param(True, 23, "auto", 3, 2, marks=pytest.mark.rare),
        pytest.param(True, 23, "reference", 0, 0, marks=pytest.mark.rare),
    ],
)
def test_onnx(dynamo, opset, backend, layer_norms, rms_norms, tmp_path):
    import onnx
    import onnxruntime

    eager, x, path = model(), torch.randn(2, 5, 16), tmp_path / "model.onnx"
    for module in eager.modules():
        module.backend = backend
    torch.onnx.export(eager, (torch.randn_like(x),), path, input_names=["x"], dynamo=dynamo, opset_version=opset)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    assert_close(torch.from_numpy(found), eager(x))
    nodes = onnx.load(path).graph.node
    kinds = [node.op_type for node in nodes]
    assert (kinds.count("LayerNormalization"), kinds.count("RMSNormalization")) == (layer_norms, rms_norms)
    assert {node.domain for node in nodes} == {""}


def formula(x, s, weight, bias):
    centered = x + s - (x + s).mean(-1, keepdim=True)
    return weight * centered / (centered.square().mean(-1, keepdim=True) + 1e-5).sqrt() + bias


def loss(function):
    return lambda *tensors: function(*tensors).sin().sum()


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: func.vmap(f, (0, 0, None, None)),
        lambda f: func.grad(loss(f), (0, 1, 2, 3)),
        lambda f: func.vmap(func.grad(loss(f), 2), (0, 0, None, None)),
        lambda f: func.jacrev(f, (0, 2)),
        lambda f: func.jacfwd(f, (0, 2)),
        lambda f: func.hessian(loss(f)),
        func.functionalize,
    ],
    ids=["vmap", "grad", "per sample", "jacrev", "jacfwd", "hessian", "functionalize"],
)
def test_torch_func(transform):
    tensors = inputs(3, 5, dtype=torch.float64)
    assert_close(transform(blocks.post_norm_residual)(*tensors), transform(formula)(*tensors))


@pytest.mark.parametrize("outer", [func.jacfwd, func.jacrev])
@pytest.mark.parametrize("inner", [func.jacfwd, func.jacrev])
def test_a_second_derivative_that_pytorch_gets_wrong(outer, inner):
    def total(t):
        return blocks.layer_norm(torch.stack([t, 0 * t]), torch.tensor([1.0, 2]).double(), None, 0.25).sum()

    assert outer(inner(total))(torch.tensor(0.7, dtype=torch.float64)).item() == pytest.approx(0.7749142080, abs=1e-10)


@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")
def test_linearize():
    (x, *others), tangent = inputs(3, 5), torch.randn(3, 5)
    found, expected = (func.linearize(lambda x, f=f: f(x, *others), x)[1] for f in (blocks.post_norm_residual, formula))
    assert_close(found(tangent), expected(tangent))


def test_forward_mode():
    (x, *others), tangent = inputs(3, 5), torch.randn(3, 5)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x.detach(), tangent)
        assert_close(*(forward_ad.unpack_dual(f(dual, *others)) for f in (blocks.post_norm_residual, formula)))


def test_transforms_over_the_backward_pass_of_a_fused_call():
    tensors, upstreams = inputs(3, 5), torch.randn(4, 3, 5)

    def batched_gradients(y):
        return func.vmap(lambda upstream: torch.autograd.grad(y, tensors, upstream, retain_graph=True))(upstreams)

    assert_close(batched_gradients(blocks.post_norm_residual(*tensors)), batched_gradients(formula(*tensors)))


def test_double_backward():
    tensors = inputs(3, 5, dtype=torch.float64)

    def penalty_gradients(function):
        (gradient,) = torch.autograd.grad(loss(function)(*tensors), tensors[0], create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), tensors)

    assert_close(penalty_gradients(blocks.post_norm_residual), penalty_gradients(formula))


def test_a_hook_runs_once_in_a_differentiable_backward_pass():
    x, _, weight, bias = inputs(3, 5)
    x.register_hook(lambda gradient: 2 * gradient)
    outputs = blocks.layer_norm(x, weight, bias), formula(x, 0, weight, bias)
    assert_close(*(torch.autograd.grad(y, x, x.cos(), create_graph=True) for y in outputs))


def test_an_explicit_fused_backend_says_why_it_cannot_run():
    with pytest.raises(ValueError, match="torch.func"):
        func.vmap(blocks.LayerNorm(4, backend="fused"))(torch.randn(2, 4))


def test_a_tensor_subclass_keeps_its_class():
    class Tagged(torch.Tensor):
        pass

    assert type(blocks.LayerNorm(4)(torch.randn(2, 4).as_subclass(Tagged))) is Tagged


@pytest.mark.parametrize("ordering", [*ORDERINGS, "parallel"])
def test_autocast(ordering):
    ours, theirs = (
        blocks.TransformerStack(16, 2, 2, ordering, norm, qk_norm=True, activation="gelu")
        for norm in ("layer", nn.LayerNorm)
    )
    theirs.load_state_dict(randomize(ours).state_dict())
    x = torch.randn(2, 5, 16, requires_grad=True)
    with kernel_calls() as calls:
        with torch.autocast("cpu", torch.bfloat16):
            found, expected = ours(x), theirs(x)
        assert_close(with_gradients(found, x), with_gradients(expected, x), rtol=0.05, atol=0.05)
    norms = sum(isinstance(module, nn.LayerNorm) for module in theirs.modules())
    assert calls == ["forward"] * norms + ["backward"] * norms


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(reentrant):
    eager, x = model(), torch.randn(2, 5, 16, requires_grad=True)
    upstream = torch.randn_like(x)
    with kernel_calls() as calls:
        checkpoint(eager, x, use_reentrant=reentrant).backward(upstream)
    assert calls == ["forward"] * 10 + ["backward"] * 5
    tensors = [x, *eager.parameters()]
    assert_close([tensor.grad for tensor in tensors], list(torch.autograd.grad(eager(x), tensors, upstream)))


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_checkpointing_with_a_dispatch_mode_around_one_pass(counted):
    eager, x = model(), torch.randn(2, 5, 16, requires_grad=True)
    modes = {"forward": contextlib.nullcontext(), "backward": contextlib.nullcontext()}
    modes[counted] = FlopCounterMode(display=False)
    with kernel_calls() as calls:
        with modes["forward"]:
            y = checkpoint(eager, x, use_reentrant=False)
        with modes["backward"]:
            y.sin().sum().backward()
    assert calls == ["forward"] * 10 + ["backward"] * 5
    assert_close(x.grad, torch.autograd.grad(eager(x).sin().sum(), x)[0])


@pytest.mark.parametrize("policy", [CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_RECOMPUTE])
def test_selective_checkpointing(policy):
    def choose(context, operator, *arguments, **options):
        return policy if operator.namespace == "addnorm" else CheckpointPolicy.PREFER_RECOMPUTE

    eager, x = model(), torch.randn(2, 5, 16, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, choose)
    found = with_gradients(checkpoint(eager, x, use_reentrant=False, context_fn=contexts), x)
    assert_close(found, with_gradients(eager(x), x))


def test_the_profiler_shows_the_operators():
    eager, x = model(), torch.randn(2, 5, 16)
    eager(x).sum().backward()
    with torch.profiler.profile(acc_events=True) as profile:
        eager(x).sum().backward()
    ours = [event for event in profile.key_averages() if event.key.startswith("addnorm::")]
    counts = dict(add_norm=2, norm=3, backward=5, rotate=1, rotate_backward=1, swiglu=1, swiglu_backward=1)
    assert {event.key.removeprefix("addnorm::"): event.count for event in ours} == counts
    assert all(event.self_cpu_time_total > 0 for event in ours)


def test_inference_mode_and_a_default_device():
    eager, x = model(), torch.randn(2, 5, 16)
    with torch.inference_mode(), kernel_calls() as calls:
        found = eager(x.clone())
    assert calls == ["forward"] * 5
    assert torch.equal(found, eager(x))
    tensors = inputs(21, 13)
    with torch.device("meta"):
        gradients = torch.autograd.grad(blocks.post_norm_residual(*tensors), tensors, tensors[0])
    assert_close(gradients, torch.autograd.grad(oracle(*tensors), tensors, tensors[0]))


def test_outputs_and_inputs_may_change_in_place():
    def run(function, x, s, weight, bias):
        x = x.clone()
        y = function(x, s, weight, bias)
        x.zero_()
        return y.relu_()

    tensors = inputs(3, 5)
    assert_close(*(with_gradients(run(f, *tensors), tensors) for f in (blocks.post_norm_residual, oracle)))


def test_a_strided_input_may_change_in_place():
    def run(norm, x, weight, bias):
        h = x.clone().T
        h += norm(h, weight, bias)
        return h

    x, _, weight, bias = inputs(5, 5)
    norms = blocks.layer_norm, lambda h, *parameters: formula(h, 0, *parameters)
    assert_close(*(with_gradients(run(norm, x, weight, bias), [x, weight]) for norm in norms))


@pytest.mark.parametrize("ordering", [*ORDERINGS, "parallel"])
def test_copies_and_the_meta_device(ordering):
    def build(device):
        return blocks.TransformerStack(16, 2, 4, ordering, "dyt" if ordering == "mix" else "layer", device=device)

    stack, x = build("cpu"), torch.randn(2, 5, 16)
    assert torch.equal(copy.deepcopy(stack)(x), stack(x))
    assert torch.equal(pickle.loads(pickle.dumps(stack))(x), stack(x))

    late = build("meta").to_empty(device="cpu")
    for parameter in late.parameters():
        parameter.detach().fill_(torch.nan)
    torch.manual_seed(0)
    for module in late.modules():
        getattr(module, "reset_parameters", lambda: None)()
    assert_close(late.state_dict(), stack.state_dict())
