"""The operators in `torch.ops.addnorm`, and what happens when they cannot run."""

import gc
import weakref

import pytest
import torch
from helpers import every_dtype, inputs, needs_torchscript, run_python
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import blocks
from blocks.kernels import devices

OPS = torch.ops.addnorm
BACKENDS = pytest.mark.parametrize("backend_name", ["auto", "fused", "reference"])


@pytest.mark.slow
@every_dtype
@pytest.mark.parametrize("parameters", [True, False])
def test_opcheck(dtype, parameters):
    x, s, weight, bias = (tensor.detach() for tensor in inputs(3, 5, 8, dtype=dtype))
    x, s = x.transpose(0, 1), s.transpose(0, 1)
    weight, bias = (weight, bias) if parameters else (None, None)
    calls = [
        (OPS.graph_forward, (x, s, weight, bias, 1e-5, parameters, False)),
        (OPS.graph_forward, (x, s, weight, bias, 1e-5, True, True)),
        (OPS.graph_backward, (x, s, None, weight, 1e-5, True, parameters, parameters)),
    ]
    for operator, arguments in calls:
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


def test_a_fake_mode_takes_real_tensors():
    blocks.post_norm_residual(*(tensors := inputs(4, 8)))
    with FakeTensorMode(allow_non_fake_inputs=True):
        y = blocks.post_norm_residual(*tensors)
    assert (type(y), y.shape) == (FakeTensor, (4, 8))


def freed(tensor, size=0):
    tensor.untyped_storage().resize_(size)
    return tensor


MISFITS = {
    "absent": lambda t: None,
    "shorter": lambda t: t[..., 1:],
    "another rank": lambda t: t[None],
    "a scalar": lambda t: t.sum(),
    "integers": lambda t: t.to(torch.uint8),
    "float64": lambda t: t.double(),
    "freed": lambda t: freed(t.clone()),
    "a view of freed storage": lambda t: freed(torch.stack([t, t])[1]),
    "one byte short": lambda t: freed(t.clone(), t.nbytes - 1),
    "strided past the end": lambda t: freed(torch.stack([t, t], -1)[..., 1], t.nbytes),
}


@pytest.mark.parametrize("misfit", MISFITS)
def test_the_compiled_operators_check_their_arguments_and_release_them(misfit):
    x, s, weight, bias = (tensor.detach() for tensor in inputs(4, 8))
    calls = {
        "add_norm": [x, s, weight, bias, 1e-5, True],
        "backward": [x, s, s, weight, 1e-5, True, True, True],
        "backward_from_output": [x, s, s, weight, bias, torch.ones(4), True, True, True],
    }
    for name, arguments in calls.items():
        assert devices.run(name, "fused", arguments)[0].shape == x.shape
        for place in range(2 if misfit == "absent" else sum(map(torch.is_tensor, arguments))):
            wrong = MISFITS[misfit](arguments[place])
            results = getattr(OPS, name)(*arguments[:place], wrong, *arguments[place + 1 :])
            assert all(result is None for result in results), (name, place)
            if wrong is not None:
                storage, wrong = weakref.ref(wrong.untyped_storage()), None
                assert misfit in ("shorter", "another rank") or storage() is None


def test_no_memory_stays_allocated():
    def work():
        x, s, weight, bias = inputs(30, 40)
        blocks.post_norm_residual(x.T.contiguous().T, s, weight, bias).sum().backward()
        assert OPS.norm(x.T, x.T, weight, bias, 1e-5, True) is None  # It declines after copying two tensors.

    work()
    gc.collect()
    with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
        work()
    changes = [event.self_cpu_memory_usage for event in profile.events()]
    assert max(changes) >= 30 * 40 * 4
    assert sum(changes) == 0


def test_the_sum_is_allocated_before_the_output_and_scratch_after_the_gradient():
    """In any other order glibc shrinks the heap after most calls, and the next pays page faults."""
    x, s, weight, bias = (tensor.detach() for tensor in inputs(300, 32))
    arguments = x, s, None, weight, 1e-5, True, True, True
    devices.run("add_norm", "fused", (x, s, weight, bias, 1e-5, True))
    devices.run("backward", "fused", arguments)
    with torch.profiler.profile(profile_memory=True, record_shapes=True, with_stack=True) as profile:
        y, z = OPS.add_norm(x, s, weight, bias, 1e-5, True)
        grad_z = OPS.backward(*arguments)[0]

    def allocations(events):
        for event in events:
            if getattr(event.extra_fields, "alloc_size", 0) > 0:
                yield event.extra_fields.ptr
            yield from allocations(event.children)

    addresses = list(allocations(profile.profiler.kineto_results.experimental_event_tree()))
    assert addresses[:3] == [z.data_ptr(), y.data_ptr(), grad_z.data_ptr()]


def test_an_output_too_large_to_allocate_raises():
    blocks.layer_norm(torch.ones(8), None, None)
    with pytest.raises(RuntimeError, match="allocate"):
        blocks.layer_norm(torch.ones(8).expand(2**55, 8), None, None)


@BACKENDS
@pytest.mark.parametrize("place, name", list(enumerate(["x", "sublayer_output", "weight", "bias"])))
@pytest.mark.parametrize("misfit", ["freed", "a view of freed storage", "one byte short", "strided past the end"])
def test_freed_storage_raises(backend_name, place, name, misfit):
    tensors = inputs(4, 8)
    tensors[place] = MISFITS[misfit](tensors[place])
    with pytest.raises(RuntimeError, match=f"{name} needs [0-9]+ bytes"):
        blocks.post_norm_residual(*tensors, backend=backend_name)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")
@pytest.mark.parametrize(
    "disguise", ["negated", "subclass", "wrapper", "vmap", pytest.param("traced", marks=needs_torchscript)]
)
def test_freed_storage_raises_in_any_disguise(disguise):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(4, 8)
    blocks.layer_norm(x, None, None)
    weight = {
        "negated": torch._neg_view,
        "subclass": lambda t: t.as_subclass(Tagged),
        "wrapper": lambda t: TwoTensor(t.clone(), t),
    }.get(disguise, lambda t: t)(plain := torch.randn(4, 8) if disguise == "vmap" else torch.randn(8))
    freed(plain)
    with pytest.raises(RuntimeError, match="weight needs"):
        if disguise == "vmap":
            torch.vmap(lambda weight: blocks.layer_norm(x, weight, None))(weight)
        elif disguise == "traced":
            torch.jit.trace(lambda x: blocks.layer_norm(x, weight, None), x)
        else:
            blocks.layer_norm(x, weight, None)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_freed_nested_tensor_raises(layout):
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(3, 8)], layout=layout)
    freed(x.values())
    with pytest.raises(RuntimeError, match="x needs|storage"):
        blocks.post_norm_residual(x, x, None, None)


def test_freed_storage_raises_before_it_is_copied():
    with pytest.raises(RuntimeError, match="freed"):
        blocks.LayerNorm((3, 8))(freed(torch.randn(2, 8, 3).mT))


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("which", ["x", "weight", "gradient"])
def test_storage_freed_before_the_backward_pass_raises(which, create_graph):
    x, gradient, weight, bias = inputs(4, 8)
    y = blocks.layer_norm(x, weight, bias)
    freed({"x": x, "weight": weight, "gradient": gradient}[which])
    with pytest.raises(RuntimeError, match=f"{which} needs"):
        torch.autograd.grad(y, bias, gradient, create_graph=create_graph)


def test_more_axes_than_the_operator_takes():
    x = torch.randn(8).view(*[1] * 64, 8)
    with pytest.raises(ValueError, match="could not read"):
        blocks.layer_norm(x, None, None, backend="fused")


FALLS_BACK = """
import sys, warnings, pytest, torch, blocks
from helpers import inputs, oracle, with_gradients
exec(sys.argv[1])
tensors = inputs(4, 8)
with warnings.catch_warnings(record=True, action="always") as caught:
    for function in blocks.post_norm_residual, lambda *t: blocks.add_norm(*t)[0]:
        torch.testing.assert_close(*(with_gradients(f(*tensors), tensors) for f in (function, oracle)))
assert ["cpu kernels failed" in str(warning.message) for warning in caught] == [True], caught
with pytest.raises(ValueError, match="cpu kernels failed"):
    blocks.post_norm_residual(*tensors, backend="fused")
print("fell back")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "breakage",
    [
        "sys.modules['numba'] = None",
        pytest.param("import os; os.environ['NUMBA_DISABLE_JIT'] = '1'", marks=pytest.mark.rare),
        pytest.param("import numba.core.registry as r; del r.cpu_target", marks=pytest.mark.rare),
        pytest.param("import llvmlite.ir as ir; del ir.IRBuilder.shuffle_vector", marks=pytest.mark.rare),
    ],
)
def test_a_compiler_that_fails_warns_once_and_falls_back(breakage, tmp_path):
    assert "fell back" in run_python(FALLS_BACK, breakage, NUMBA_CACHE_DIR=str(tmp_path))
