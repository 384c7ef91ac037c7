"""What is particular to the CPU kernel: its bits, its threads and its targets."""

import concurrent.futures
import contextlib
import ctypes
import threading

import pytest
import torch
from helpers import ROOT, every_dtype, inputs, oracle, run_python, with_gradients
from torch.testing import assert_close

import blocks
from blocks.kernels import cpu, devices
from blocks.kernels.cpu.norm import operators


def results(tensors):
    return with_gradients(blocks.post_norm_residual(*tensors, backend="fused"), tensors)


@contextlib.contextmanager
def watched_threads():
    """The thread of each share of the work, for the forward and the backward kernels that are compiled by now."""
    shares = [[] for _ in range(operators.KINDS)]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

    def watching(kind, kernel):
        return signature(lambda *arguments: (shares[kind].append(threading.get_ident()), kernel(*arguments))[1])

    table = {slot: address for slot, address in enumerate(cpu._table) if address}
    watchers = {slot: watching(slot % operators.KINDS, signature(address)) for slot, address in table.items()}
    for slot, watcher in watchers.items():
        cpu._table[slot] = ctypes.cast(watcher, ctypes.c_void_p).value
    try:
        yield shares[operators.FORWARD], shares[operators.BACKWARD]
    finally:
        for slot, address in table.items():
            cpu._table[slot] = address


@pytest.fixture
def two_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(threads)


@every_dtype
@pytest.mark.parametrize("shape", [(1001, 1100), (9001, 20)])
def test_every_thread_count_gives_the_same_bits(dtype, shape, two_threads):
    tensors = inputs(*shape, dtype=dtype)
    expected = results(tensors)
    for threads in 1, 2, 6:  # Six get unequal shares of the 16 or 80 blocks.
        torch.set_num_threads(threads)
        with watched_threads() as (forward, backward):
            assert_close(results(tensors), expected, rtol=0, atol=0)
        assert len(set(forward)) == len(set(backward)) == threads


@every_dtype
@pytest.mark.parametrize("width", [8, 50, 768])
def test_a_token_is_the_same_in_any_batch(dtype, width):
    """Tokens are measured in groups, so some here need a second look while their neighbours do not."""
    (x, s, weight, bias), upstream = inputs(33, width, dtype=dtype), torch.randn(33, width).to(dtype)
    with torch.no_grad():
        x[1] += 300
        x[4] *= torch.finfo(dtype).max / 8
        x[10], s[10] = torch.finfo(dtype).max / 3, 0
        x[11, 0], x[20, 1] = torch.nan, torch.inf

    def output_and_gradient(x, s, upstream):
        y = blocks.post_norm_residual(x, s, weight, bias)
        return torch.cat([y, *torch.autograd.grad(y, x, upstream)], -1)

    alone = [output_and_gradient(*token) for token in zip(x, s, upstream, strict=True)]
    assert_close(torch.stack(alone), output_and_gradient(x, s, upstream), rtol=0, atol=0, equal_nan=True)


@every_dtype
def test_every_tail_reads_nothing_past_its_token(dtype):
    for width in range(1, 67):
        memory = torch.full((4, 3 * width + 40), torch.nan, dtype=dtype)
        memory[:, :width], memory[:2, : 3 * width] = torch.randn(4, width), torch.randn(2, 3 * width)
        tensors = [*memory[:2, : 3 * width].unflatten(1, (3, width)), *memory[2:, :width]]
        tensors = [tensor.detach().requires_grad_() for tensor in tensors]
        expected = with_gradients(blocks.post_norm_residual(*tensors, backend="reference"), tensors)
        tolerance = 200 * torch.finfo(dtype).eps if dtype.itemsize > 2 else 2 * torch.finfo(dtype).eps
        assert_close(
            results(tensors), expected, rtol=tolerance, atol=tolerance * expected[1].abs().max().clamp(1).item()
        )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("width", [8, 64])
def test_every_half_value_is_added_as_pytorch_adds_it(dtype, width):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, width)
    for s in x.roll(1), x.roll(300), x * 2**-9, x * 2**-12, x.flatten()[torch.randperm(2**16)].view_as(x):
        assert_close(blocks.add_norm(x, s, None, backend="fused")[1], x + s, rtol=0, atol=0, equal_nan=True)


def test_post_norm_keeps_no_more_for_the_backward_pass_than_pytorch():
    def saved_bytes(function):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: (sizes.append(t.nbytes), t)[1], lambda t: t):
            function(*inputs(32, 64))
        return sum(sizes)

    assert 0 < saved_bytes(blocks.post_norm_residual) <= saved_bytes(oracle)


def test_tensors_changed_after_the_forward_pass_are_checked_again():
    tensors = inputs(4, 64)
    y = blocks.post_norm_residual(*tensors)
    tensors[2].data = torch.ones(3)
    with pytest.raises(ValueError, match="weight must have shape"):
        y.sum().backward()


def test_parameters_narrowed_before_the_backward_pass_get_gradients_of_their_size():
    x, _, weight, _ = inputs(4, 768)
    upstream = torch.randn(4, 768)
    _, _, grad_bias = devices.run("backward", "fused", (x, upstream, None, weight.bfloat16(), 1e-5, True, True, True))
    assert_close(grad_bias, upstream.sum(0).bfloat16())


def test_lazy_negations_and_zeros_are_not_read_as_memory():
    x, s, weight, bias = (tensor.detach() for tensor in inputs(4, 20))
    assert_close(blocks.post_norm_residual(torch._neg_view(x), s, weight, bias), oracle(-x, s, weight, bias))
    y = blocks.post_norm_residual(x.requires_grad_(), s, weight, bias, backend="fused")
    assert_close(*(torch.autograd.grad(y, x, upstream, retain_graph=True) for upstream in (torch._neg_view(s), -s)))
    assert_close(
        blocks.post_norm_residual(x, torch._efficientzerotensor(4, 20), weight, bias), oracle(x, 0, weight, bias)
    )


def test_python_threads(two_threads):
    work, together = [inputs(200, 300) for _ in range(8)], threading.Barrier(4, timeout=120)
    expected = [results(tensors) for tensors in work]

    def at_once(tensors):
        together.wait()
        return results(tensors)

    with watched_threads() as (forward, backward), concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(at_once, work))
    assert len(forward) == len(backward) == 16
    assert len(set(forward)) == 8
    assert_close(found, expected, rtol=0, atol=0)


def test_forked_loader_workers(two_threads):
    x = torch.randn(4, 300, 300)
    expected = blocks.layer_norm(x, None, None)
    with watched_threads() as (forward, _):
        blocks.layer_norm(x, None, None)
    assert len(set(forward)) == 2  # The parent's threads are running before the fork.
    loader = torch.utils.data.DataLoader(
        x,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
        collate_fn=lambda batch: blocks.layer_norm(batch[0], None, None, backend="fused"),
    )
    assert torch.equal(torch.stack(list(loader)), expected)


@pytest.mark.slow
def test_import_loads_torch_alone():
    loaded = run_python("import sys, blocks; print(*sys.modules)").split()
    assert "blocks" in loaded
    assert not {"hydra", "lightning", "matplotlib", "numba", "triton"} & set(loaded)


EVERY_KERNEL = "(fused and not mixed) or every_half_value or same_bits or any_batch or every_tail"
HASWELL = "haswell", "+avx2,+fma,+f16c"


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, features, selection",
    [
        (*HASWELL, "every_tail and bfloat16"),
        pytest.param(*HASWELL, EVERY_KERNEL, marks=pytest.mark.rare),
        pytest.param("generic", "", EVERY_KERNEL, marks=pytest.mark.rare),
    ],
    ids=["sample", "haswell", "generic"],
)
def test_other_processors(name, features, selection):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this machine cannot run AVX2 code")
    files = [ROOT / "tests/blocks/test_accuracy.py", ROOT / "tests/blocks/test_functional.py", __file__]
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    assert " passed" in run_python(code, "-k", selection, *files, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features)
