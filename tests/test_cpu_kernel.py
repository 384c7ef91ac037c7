"""What is particular to the CPU kernel: its bits, its threads, its cache and its targets."""

import concurrent.futures
import ctypes
import threading

import pytest
import torch
from helpers import ROOT, every_dtype, finish, inputs, oracle, run_python, start_python, with_gradients
from torch.testing import assert_close

import blocks
from blocks.kernels import cpu, cpu_runtime

CHECK = """
import sys, torch, blocks
from helpers import inputs, oracle, with_gradients
torch.manual_seed(0)
for name in sys.argv[1:]:
    x, s, weight, bias = tensors = inputs(64, 600, dtype=getattr(torch, name))
    output = blocks.post_norm_residual(*tensors, backend="fused")
    upstream = torch.randn_like(output)
    found = output, *torch.autograd.grad(output, [x, weight, bias], upstream)
    z, weight, bias = wide = [tensor.detach().double().requires_grad_() for tensor in (x + s, weight, bias)]
    exact = oracle(z, 0, weight, bias)
    epsilons = 8 if name == "float32" else 1
    for value, truth in zip(found, [exact, *torch.autograd.grad(exact, wide, upstream.double())], strict=True):
        assert (value - truth).abs().max() <= epsilons * torch.finfo(value.dtype).eps * truth.abs().max()
"""


def results(tensors):
    return with_gradients(blocks.post_norm_residual(*tensors, backend="fused"), tensors)


@pytest.fixture
def teams(monkeypatch):
    """For each launch on PyTorch's threads, the threads that took part."""
    parallel_for, found = cpu_runtime._find_parallel_for(), []
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

    def watched(begin, end, grain, kernel, args):
        found.append(team := set())
        share = signature(lambda *arguments: (team.add(threading.get_ident()), signature(kernel.value)(*arguments))[1])
        return parallel_for(begin, end, grain, share, args)

    monkeypatch.setattr(cpu_runtime, "_find_parallel_for", lambda: parallel_for and watched)
    for plan in "_plan_forward", "_plan_backward":
        monkeypatch.setattr(cpu, plan, getattr(cpu, plan).__wrapped__)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    yield found
    torch.set_num_threads(threads)


@every_dtype
def test_every_thread_count_gives_the_same_bits(dtype, teams):
    tensors, runs = inputs(1001, 1100, dtype=dtype), []
    for threads in 1, 2, 5:
        torch.set_num_threads(threads)
        runs.append(results(tensors))
        forward, backward, _ = teams
        assert len(forward) == len(backward) == threads
        teams.clear()
    assert_close(runs[1:], [runs[0]] * 2, rtol=0, atol=0)


@every_dtype
@pytest.mark.parametrize("width", [8, 50, 768])
def test_a_token_is_the_same_in_any_batch(dtype, width):
    x, s, weight, bias = inputs(33, width, dtype=dtype)
    alone = [blocks.post_norm_residual(a.clone(), b.clone(), weight, bias) for a, b in zip(x, s, strict=True)]
    assert torch.equal(torch.stack(alone), blocks.post_norm_residual(x, s, weight, bias))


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
    _, _, grad_bias = cpu.backward(x, upstream, None, weight.bfloat16(), 1e-5, True, True, True)
    assert_close(grad_bias, upstream.sum(0).bfloat16())


def test_without_numba_only_the_fused_backend_fails():
    code = """
    import sys, pytest, torch, blocks
    sys.modules["numba"] = None
    print(blocks.layer_norm(torch.tensor([1.0, 3.0]), None, None))
    with pytest.raises(ValueError, match="does not import"):
        blocks.layer_norm(torch.ones(2), None, None, backend="fused")
    """
    assert "[-1.0000,  1.0000]" in run_python(code)


def test_lazy_negations_and_zeros_are_not_read_as_memory():
    x, s, weight, bias = (tensor.detach() for tensor in inputs(4, 20))
    assert_close(blocks.post_norm_residual(torch._neg_view(x), s, weight, bias), oracle(-x, s, weight, bias))
    assert_close(
        blocks.post_norm_residual(x, torch._efficientzerotensor(4, 20), weight, bias), oracle(x, 0, weight, bias)
    )


def test_python_threads(teams):
    work, together = [inputs(200, 300) for _ in range(8)], threading.Barrier(4, timeout=120)

    def at_once(tensors):
        together.wait()
        return results(tensors)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        found = list(pool.map(at_once, work))
    assert [len(team) for team in teams] == [2] * 16
    assert_close(found, [results(tensors) for tensors in work], rtol=0, atol=0)


def test_forked_loader_workers(teams):
    x = torch.randn(4, 300, 300)
    expected = blocks.layer_norm(x, None, None)
    assert [len(team) for team in teams] == [2]  # The parent's threads are running before the fork.
    loader = torch.utils.data.DataLoader(
        x,
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
        collate_fn=lambda batch: blocks.layer_norm(batch[0], None, None, backend="fused"),
    )
    assert torch.equal(torch.stack(list(loader)), expected)


def test_without_the_thread_entry_point(monkeypatch, teams):
    tensors = inputs(300, 300)
    expected = results(tensors)
    monkeypatch.setattr(cpu_runtime, "_find_parallel_for", lambda: None)
    assert_close(results(tensors), expected, rtol=0, atol=0)
    assert [len(team) for team in teams] == [2, 2]


def test_import_loads_torch_alone():
    loaded = run_python("import sys, blocks; print(*sys.modules)").split()
    assert "blocks" in loaded
    assert not {"hydra", "lightning", "matplotlib", "numba", "triton"} & set(loaded)


@pytest.mark.slow
def test_without_a_writable_cache(tmp_path):
    # Root can write anywhere, so the only permitted folder is put below a file.
    (tmp_path / "file").touch()
    locators = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    run_python(CHECK, "float32", NUMBA_CACHE_DIR=str(tmp_path / "file" / "cache"), **locators)


@pytest.mark.slow
def test_processes_share_one_cold_cache(tmp_path):
    orders = [("float32", "bfloat16"), ("bfloat16", "float32"), ("float32", "float16")]
    for process in [start_python(CHECK, *order, NUMBA_CACHE_DIR=str(tmp_path)) for order in orders]:
        finish(process)
    log = run_python(CHECK, "float16", "bfloat16", "float32", NUMBA_CACHE_DIR=str(tmp_path), NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log
    assert "data saved" not in log


@pytest.mark.slow
@pytest.mark.parametrize("name, features", [("generic", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_other_processors(name, features):
    if features and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this machine cannot run AVX2 code")
    files = [ROOT / "tests" / file for file in ("test_accuracy.py", "test_functional.py", "test_cpu_kernel.py")]
    selection = "(fused and not mixed) or every_half_value or same_bits or any_batch"
    code = "import sys, pytest; sys.exit(pytest.main(sys.argv[1:]))"
    assert " passed" in run_python(
        code, "-q", "-k", selection, *files, NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES=features
    )
