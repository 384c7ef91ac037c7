"""The adapters of Liger's and fla's kernels, on a GPU or else on CPU tensors.

There Liger's kernels run in Triton's interpreter. fla's refuse, so its naive version takes their place.
"""

import copy
import functools
import importlib
import warnings
from unittest.mock import patch

import numpy
import pytest
import torch
from blocks.experiments.benchmark.counting import launches_with_liger
from helpers import disturb, tf32, with_gradients
from rerouting import round_bfloat16_to_nearest
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import blocks
from blocks.kernels import adapters, steps
from blocks.kernels.adapters import checking

DIM = 40
PIECES = {
    "hc": {"WeightedSum", "MixAndAdd"},
    "mhc": {"Coefficients", "WeightedSum", "MixAndAdd"},
    "ihc": {"WeightedSum"},
    "attnres": {"SoftmaxRead"},
}


def adapter_module(library):
    with warnings.catch_warnings(action="ignore"):  # fla warns of a machine without a GPU.
        return importlib.import_module(f"blocks.kernels.adapters.{library}")


@pytest.fixture(params=[pytest.param("cpu", marks=pytest.mark.triton), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if (request.param == "cuda") != torch.cuda.is_available():
        pytest.skip("the kernels run on a GPU if there is one, and otherwise in the interpreter")
    if not all(map(adapters.is_installed, ["liger_kernel", "fla"])):
        pytest.skip("the extra `gpu` is not installed")
    monkeypatch.setattr(adapters, "failures", {})
    if request.param == "cpu":
        fla = adapter_module("fla")
        from fla.ops.attnres import naive_attnres

        def naive(query, sources, *arguments, checkpoint_level, **options):
            return naive_attnres(query, [source.contiguous() for source in sources], *arguments, **options)

        monkeypatch.setattr(fla, "fused_attnres", naive)
        monkeypatch.setattr(adapters, "DEVICE", "cpu")
        monkeypatch.setattr(steps, "_has_kernel", lambda *_: False)
        round_bfloat16_to_nearest(monkeypatch)
    with numpy.errstate(invalid="ignore"):  # The interpreter also divides the lanes that are masked.
        yield request.param


@pytest.fixture
def used(monkeypatch):
    """The adapters that have served a call. A right answer alone could also come from the definition."""
    names, ready = set(), adapters._ready

    def noting(*arguments):
        if adapter := ready(*arguments):
            names.add(type(adapter).__name__)
        return adapter

    monkeypatch.setattr(adapters, "_ready", noting)
    return names


class Steps(torch.nn.Module):
    """Residual steps around a sine, and the design's end."""

    def __init__(self, ordering, count, dim=DIM):
        super().__init__()
        place = {"norm": torch.nn.Identity, "sublayers": [count]}
        wrappers = (blocks.SublayerWrapper(dim, ordering, layer=0, sublayer=k, **place) for k in range(count))
        self.wrappers, self.end = torch.nn.ModuleList(wrappers), blocks.final_norm(dim, ordering, **place)
        disturb(self, 0.1)

    def forward(self, state, run=lambda wrapper, *inputs: wrapper(*inputs)):
        for wrapper in self.wrappers:
            state = run(wrapper, state, torch.sin)
        return self.end(state)


def build(ordering, device, dtype=torch.float32, count=2, dim=DIM):
    """Steps, their input, and the same on the CPU in float64 and tensor operations."""
    model, x = Steps(ordering, count, dim).to(dtype), torch.randn(3, 2, dim).to(dtype).transpose(0, 1)
    exact = blocks.convert(copy.deepcopy(model).double(), backend="reference")
    return (model.to(device), x.to(device).requires_grad_()), (exact, x.detach().double().requires_grad_())


def results(model, x, **options):
    return with_gradients(model(x, **options), [x, *model.parameters()])


def assert_agree(found, expected, within=1e-5):
    for ours, exact in zip(found, expected, strict=True):
        assert_close(ours.double().cpu(), exact, rtol=0, atol=within * max(exact.abs().max().item(), 1))


@pytest.mark.parametrize("ordering", PIECES)
@pytest.mark.parametrize("dtype, within", [(torch.float32, 1e-5), (torch.bfloat16, 4e-2)], ids=str)
def test_a_design_equals_its_definition(device, used, ordering, dtype, within):
    ours, exact = build(ordering, device, dtype)
    found = results(*ours)
    assert_agree(found, results(*exact), within)
    assert {tensor.dtype for tensor in found} == {dtype}
    assert used == PIECES[ordering] | ({"Projection"} if dtype.itemsize == 2 and ordering in ("mhc", "ihc") else set())


@pytest.mark.parametrize(
    "ordering, options, pieces",
    [
        (blocks.HyperConnections(streams=2), {"dim": 131}, PIECES["hc"]),
        (blocks.ManifoldHyperConnections(streams=3), {}, {"WeightedSum"}),
        (blocks.AttentionResiduals(group=3), {"count": 8}, {"SoftmaxRead"}),
        ("attnres", {"count": 35}, {"SoftmaxRead"}),
        ("attnres", {"dim": 6}, set()),
        ("mhc", {"dtype": torch.float64}, set()),
    ],
)
def test_each_kernel_serves_what_it_suits(device, used, ordering, options, pieces):
    ours, exact = build(ordering, device, **options)
    assert_agree(results(*ours), results(*exact))
    assert used == pieces


def test_flas_own_kernels_in_the_interpreter(device, used, monkeypatch):
    """They run there once they take CPU tensors for CUDA's, are not tuned, and count their loops in tensors."""
    if device == "cuda":
        pytest.skip("the other tests run them on the GPU")
    from fla.ops.attnres import fused
    from triton import language

    def in_tensors(*bounds):
        return (language.full([], index, language.int32) for index in range(*bounds))

    def forward(*arguments, original=fused.fused_attnres_fwd, **options):
        with patch.object(torch.Tensor, "is_cuda", True):
            return original(*arguments, **options)

    for kernel in fused.attnres_fwd_kernel, fused.attnres_bwd_kernel_dv, fused.attnres_bwd_kernel_dqdw:
        monkeypatch.setattr(kernel, "configs", kernel.configs[:1])
    monkeypatch.setattr(fused, "range", in_tensors, raising=False)
    monkeypatch.setattr(fused, "fused_attnres_fwd", forward)
    monkeypatch.setattr(adapter_module("fla"), "fused_attnres", fused.fused_attnres)
    monkeypatch.setattr(adapters, "passed", set())
    monkeypatch.setattr(checking, "FEWEST_TOKENS", 1)  # The interpreter takes a token at a time.
    ours, exact = build(blocks.AttentionResiduals(group=2), device, count=3)
    assert_agree(results(*ours), results(*exact))
    assert used == {"SoftmaxRead"}


def test_float32_streams_are_projected_in_tf32_only_if_the_user_allows_it(device, used):
    ours, exact = build("ihc", device)
    with tf32():
        assert_agree(results(*ours), results(*exact), 1e-2)
    assert used == {"Projection", "WeightedSum"}


@pytest.mark.parametrize("ordering", ["mhc", "attnres"])
def test_autocast_no_tokens_and_second_derivatives(device, ordering):
    def penalized(model, x):
        (slope,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return with_gradients(slope, [x, *model.parameters()])

    (model, x), exact = build(ordering, device)
    with torch.autocast(device, torch.bfloat16):
        y = model(x)
    assert_agree([y], [exact[0](exact[1])])
    assert model(x[:0]).shape == (0, 3, DIM)
    assert_agree(penalized(model, x), penalized(*exact), 1e-4)


@pytest.mark.parametrize("mode", ["checkpoint", "inference"])
def test_the_check_can_run_wherever_the_first_call_does(device, used, mode, monkeypatch):
    monkeypatch.setattr(adapters, "passed", set())
    (model, x), exact = build("hc", device)
    seed = torch.get_rng_state()
    if mode == "inference":
        with torch.inference_mode():
            found = [model(x)]
    else:
        found = results(model, x, run=functools.partial(checkpoint, use_reentrant=False))
    assert_agree(found, results(*exact)[: len(found)])
    assert used == PIECES["hc"]
    assert torch.equal(torch.get_rng_state(), seed)


@pytest.fixture
def deterministic():
    yield functools.partial(torch.use_deterministic_algorithms, True, warn_only=True)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("ordering, pieces", [("mhc", {"Coefficients"}), ("attnres", set())])
def test_deterministic_mode_leaves_out_the_kernels_that_are_not(device, used, deterministic, ordering, pieces):
    deterministic()
    ours, exact = build(ordering, device)
    assert_agree(results(*ours), results(*exact))
    assert used == pieces


def test_deterministic_mode_may_begin_between_the_passes(device, deterministic, monkeypatch):
    (model, x), exact = build("hc", device)
    y = model(x)
    deterministic()
    for name in "mhc_pre_bwd", "mhc_post_res_bwd":
        monkeypatch.delattr(adapter_module("liger_kernel").liger, name)
    assert_agree(with_gradients(y, [x, *model.parameters()]), results(*exact))


@pytest.mark.parametrize("fault", ["forward", "backward", "nan", "error"])
def test_a_faulty_library_is_dropped_with_one_warning(device, used, fault, monkeypatch):
    liger = adapter_module("liger_kernel").liger
    name = "mhc_pre_bwd" if fault == "backward" else "mhc_pre_fwd"
    kernel = getattr(liger, name)

    def faulty(*arguments, **options):
        result = kernel(*arguments, **options)
        (result[1] if fault == "backward" else result)[-1] *= torch.nan if fault == "nan" else 1.01
        return result

    monkeypatch.setattr(liger, name, None if fault == "error" else faulty)
    monkeypatch.setattr(adapters, "passed", set())
    ours, exact = build("hc", device)
    with pytest.warns(UserWarning, match="because liger_kernel failed") as caught:
        assert_agree(results(*ours), results(*exact))
    assert sum("liger_kernel failed" in str(own.message) for own in caught) == 1
    assert not used


def test_the_reference_and_a_missing_library_use_no_adapter(device, used, monkeypatch):
    (model, x), exact = build("mhc", device)
    assert_agree(results(blocks.convert(copy.deepcopy(model), backend="reference"), x), results(*exact))
    monkeypatch.setattr(adapters, "is_installed", lambda _: False)
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert_agree(results(model, x), results(*exact))
    assert not used


@pytest.mark.triton
@pytest.mark.skipif(not adapters.is_installed("liger_kernel"), reason="the extra `gpu` is not installed")
def test_a_step_of_mhc_takes_few_launches(used):
    assert launches_with_liger("mhc") <= 40
    assert used == PIECES["mhc"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize("ordering", PIECES)
def test_a_cuda_graph_holds_the_kernels(ordering, used):
    (model, x), _ = build(ordering, "cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        model(x)
        used.clear()
        with torch.cuda.graph(graph):
            y = model(x)
        assert used == PIECES[ordering]
        x.normal_()
        graph.replay()
        assert_close(y, model(x))
