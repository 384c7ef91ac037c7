"""Devices without a kernel, and the choice of the Triton kernels, both without a GPU."""

import importlib.util
import sys
import warnings
import weakref
from pathlib import Path
from unittest.mock import Mock

import numpy
import pytest
import torch
from helpers import both_norms, every_dtype, inputs, oracle, with_gradients
from rerouting import through_triton, without_a_kernel
from torch.nn import functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import blocks
from blocks import reference
from blocks.kernels import devices


class Watch(TorchDispatchMode):
    """The operations that run, and the most memory that their results hold at once."""

    def __init__(self):
        super().__init__()
        self.names, self.alive, self.peak = [], weakref.WeakSet(), 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        results = operator(*arguments, **(options or {}))
        given, made = (
            {leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)}
            for tree in (arguments, results)
        )
        self.alive |= made - given
        self.names.append(operator.__name__)
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.alive))
        return results


@both_norms
@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("backward", [False, True])
def test_without_a_kernel_the_peak_is_within_its_documented_limit(center, device, adds, backward, monkeypatch):
    without_a_kernel(monkeypatch)
    x, s, weight, bias = tensors = [t.detach().to(device).requires_grad_(backward) for t in inputs(64, 256)]

    def ours():
        if adds:
            return blocks.add_norm(*tensors, center=center)[0]
        return blocks.layer_norm(x, weight, bias) if center else blocks.rms_norm(x, weight)

    def peak(function):
        with Watch() as watch:
            y = function()
            if backward:
                torch.autograd.grad(y, [x, weight], s)
        return watch.peak

    # PyTorch's LayerNorm is the peer of both, because its RMSNorm is not fused on every device.
    assert x.nbytes <= peak(ours) <= 2.5 * peak(lambda: F.layer_norm(x + s if adds else x, [256], weight, bias))


@every_dtype
def test_without_a_kernel_only_the_input_is_kept(dtype):
    x, s, weight, bias = (tensor.to("meta") for tensor in inputs(64, 256, dtype=dtype))
    for function in lambda: blocks.post_norm_residual(x, s, weight, bias), lambda: blocks.rms_norm(x, weight):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, kept=kept: kept.append(t.nbytes), lambda t: t):
            function()
        assert kept == [x.nbytes, weight.nbytes]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_references_scale_is_a_power_of_two_without_pow(dtype):
    largest = int(numpy.log2(torch.finfo(dtype).max))
    x = torch.tensor([[1.5 * 2.0**exponent] for exponent in range(-100, largest)], dtype=dtype)
    with Watch() as watch:
        scale = reference.shrinking_power_of_two(x)
    shrunk = x * scale
    assert (scale.frexp().mantissa == 0.5).all()
    assert shrunk.max() < 2.0 ** (largest / 4)
    assert torch.equal(shrunk >= 1, x >= 1)
    assert not [name for name in watch.names if "pow" in name or "exp" in name]


def test_a_missing_triton_warns_and_falls_back(monkeypatch):
    without_a_kernel(monkeypatch)
    monkeypatch.setattr(devices, "PACKAGES", {"cpu": ".cuda.passes"})
    monkeypatch.setattr(devices, "failures", {})
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "blocks.kernels.cuda.passes", raising=False)
    tensors = inputs(4, 8)
    with pytest.warns(match="kernels failed.*triton"):
        assert_close(blocks.post_norm_residual(*tensors), oracle(*tensors))


@pytest.fixture
def launches(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the kernels run on the GPU instead")
    monkeypatch.setattr("blocks.kernels.cuda.passed", {})
    with numpy.errstate(over="ignore", invalid="ignore"):  # The interpreter computes with NumPy.
        yield through_triton(monkeypatch)


def assert_right(*shape, **options):
    tensors = inputs(*shape, **options)
    found = with_gradients(blocks.post_norm_residual(*tensors), tensors)
    assert_close(found, with_gradients(oracle(*tensors), tensors), rtol=1e-4, atol=1e-4)


@pytest.mark.triton
@pytest.mark.parametrize(
    "width, dtype, expected",
    [
        (8192, torch.float32, ["add_norm", "backward"]),
        (8193, torch.float32, ["add_norm", "backward"]),
        (16385, torch.float32, ["add_norm", "backward"]),
        (8, torch.float64, []),
    ],
)
def test_tokens_of_any_width_get_the_triton_kernels(launches, width, dtype, expected, monkeypatch):
    from blocks.kernels.cuda import checking, launch

    for module in checking, launch:  # Fewer programs to interpret.
        monkeypatch.setattr(module, "ADD_UP", launch.Tiling(block=256, threads=256))
    assert_right(2, width, dtype=dtype)
    assert launches == expected


@pytest.mark.triton
def test_each_triton_kernel_is_checked_once_and_unseen(launches, monkeypatch):
    from blocks.kernels import cuda

    checks, check, x = [], cuda.check, torch.randn(5, 8)
    monkeypatch.setattr(cuda, "check", lambda *arguments: checks.append(check(*arguments)))
    state, seen = torch.get_rng_state(), []
    for tokens in x, x[:2], x.half(), x.view(4, 10):
        with Watch() as watch:
            blocks.layer_norm(tokens, None, None)
        seen.append(watch.names)
    blocks.rms_norm(x, None)
    assert len(checks) == 4
    assert seen[0] == seen[1]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.triton
def test_the_check_needs_no_new_thread(launches, monkeypatch):
    """A server may live on in a worker thread after the main thread has returned, when no pool takes work."""
    monkeypatch.setattr("threading.Thread.start", Mock(side_effect=RuntimeError("cannot start a thread")))
    assert_right(4, 20)
    assert launches == ["add_norm", "backward"]


@pytest.mark.triton
@pytest.mark.parametrize("hip, width, most", [(None, 64, 2**31 - 1), ("7.0", 64, 2**26 - 1), ("7.0", 16384, 2**22 - 1)])
def test_no_launch_exceeds_the_devices_grid(launches, monkeypatch, hip, width, most):
    from blocks.kernels import cuda

    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(cuda, "most_tokens", cuda.most_tokens.__wrapped__)
    tokens = torch.zeros(width).expand(most + 1, width)
    assert f"at most {most:,} tokens" in cuda.prepare("norm", (tokens, None, None, None, 1e-5, True), False)


@pytest.mark.triton
def test_running_out_of_memory_in_a_check_condemns_no_kernel(launches, monkeypatch):
    with monkeypatch.context() as full, pytest.raises(torch.OutOfMemoryError):
        full.setattr("blocks.kernels.cuda.check", Mock(side_effect=torch.OutOfMemoryError))
        assert_right(4, 20)
    assert_right(4, 20)
    assert launches == ["add_norm", "backward"]


@pytest.mark.triton
@pytest.mark.parametrize("fault", ["wrong", "nan", "raises"])
@pytest.mark.parametrize("kernel, output", [("forward", 4), ("forward", 5), ("backward", 4), ("add_up", 2)])
def test_a_planted_fault_warns_once_and_falls_back(launches, monkeypatch, fault, kernel, output):
    from blocks.kernels.cuda import passes

    class Faulty:
        def __init__(self, real):
            self.real, self.arg_names, self.warmup = real, real.arg_names, real.warmup

        def __getitem__(self, grid):
            def launch(*arguments, **options):
                if fault == "raises":
                    raise RuntimeError("out of registers")
                self.real[grid](*arguments, **options)
                arguments[output].view(-1)[-1] += 0.1 if fault == "wrong" else torch.nan

            return launch

    monkeypatch.setattr(passes, kernel, Faulty(getattr(passes, kernel)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert_right(4, 20)
        assert_right(4, 24)
    messages = [str(warning.message) for warning in caught if "addnorm" in str(warning.message)]
    assert ["out of registers" in message for message in messages] == [fault == "raises"]
    assert launches == ([] if kernel == "forward" else ["add_norm"])
    with pytest.raises(ValueError, match="kernels failed"):
        blocks.layer_norm(torch.ones(3), None, None, backend="fused")


# Each changes a line of `passes.py` that no batch of a few ordinary tokens depends on.
FAULTS = {
    "loop": ("ahead = tl.minimum(at + WIDTH, end - WIDTH)", "ahead = at"),
    "sum in the loop": ("bias_total += grad\n        along", "bias_total = grad\n        along"),
    "wide loop": ("bias_total += grad\n        token", "bias_total = grad\n        token"),
    "second round": ("total += tl.load(sums", "total = tl.load(sums"),
    "overflow": ("2.0**-80, tl.float32", "1.0, tl.float32"),
    "overflow's gradient": (" * statistics[3] * statistics[0]", " * statistics[3]"),
}


@pytest.fixture
def plant(launches, monkeypatch, tmp_path):
    from blocks.kernels.cuda import launch, passes

    def plant(fault):
        source, (right, wrong) = Path(passes.__file__).read_text(), FAULTS[fault]
        assert source.count(right) == 1
        (tmp_path / "faulty.py").write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location("faulty", tmp_path / "faulty.py")
        monkeypatch.setattr(launch, "passes", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(launch.passes)

    return plant


@pytest.mark.triton
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_check_finds_a_fault_that_only_a_large_batch_or_a_huge_token_meets(plant, monkeypatch, fault, dtype):
    def step():
        sum(blocks.add_norm(*inputs(3, 20, dtype=dtype), backend="fused")).sum().backward()

    if fault == "wide loop":
        monkeypatch.setattr("blocks.kernels.cuda.launch.MOST_SUMMED", 16)
    plant(fault)
    with monkeypatch.context() as unchecked:
        unchecked.setattr("blocks.kernels.cuda.passed", {})
        unchecked.setattr("blocks.kernels.cuda.check", Mock())
        assert_right(3, 20)
    kernel = "add_norm" if fault == "overflow" else "backward"
    with pytest.warns(match="addnorm uses tensor"), pytest.raises(ValueError, match=f"{kernel} kernel gave a wrong"):
        step()


@pytest.mark.triton
def test_the_widest_tokens_get_their_long_sums_checked_by_the_first_large_batch(plant, launches, monkeypatch):
    monkeypatch.setattr("blocks.kernels.cuda.checking.MOST_HELD", 16)
    for module in "checking", "launch":
        monkeypatch.setattr(f"blocks.kernels.cuda.{module}.ADD_UP_ROWS", 4)
    plant("second round")
    assert_right(4, 20)
    with pytest.warns(match="backward kernel gave a wrong result"):
        assert_right(5, 20)
    assert launches == ["add_norm", "backward", "add_norm"]


@pytest.mark.triton
@both_norms
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_the_check_passes_sound_kernels_where_gradients_cancel(launches, center, dtype):
    for width in 1, 2, 3:
        sum(blocks.add_norm(*inputs(2, width, dtype=dtype), center=center, backend="fused")).sum().backward()
    assert launches == ["add_norm", "backward"] * 3
