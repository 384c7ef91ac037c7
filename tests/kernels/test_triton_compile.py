"""The Triton kernels compile for real GPUs. Their numbers are tested wherever the `backend` fixture is used."""

import copy

import pytest
import torch
from helpers import (
    EVERY_ORDERING,
    disturb,
    inputs,
    kernel_calls,
    oracle,
    randomize,
    run_python,
    sampled,
    with_gradients,
)

import blocks

COMPILE = """
import sys, torch, triton
from types import SimpleNamespace
from triton.backends.compiler import GPUTarget
from blocks.kernels.cuda import compiler, launch, passes

name, count = sys.argv[1], int(sys.argv[2])
target = GPUTarget("hip", name, 64) if name.startswith("gfx") else GPUTarget("cuda", int(name[3:]), 32)
driver = dict(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
triton.runtime.driver.set_active(SimpleNamespace(**driver))
compiler.warp_size = lambda device: target.warp_size

def checking(warmup):
    def compile_and_check(*arguments, **options):
        kernel = warmup(*arguments, **options)
        assert kernel.kernel and kernel.metadata.num_warps * target.warp_size <= 1024
        assert "tt.atomic" not in kernel.asm["ttir"]
        assert "tt.divisibility = 16" in kernel.asm["ttir"]
        assert "tt.pointer_range" not in kernel.asm["ttir"]  # Or it would not serve a storage of over 2 GB.
        print("compiled", kernel.name)
        return kernel
    return compile_and_check

for kernel in passes.forward, passes.backward, passes.wide_backward, passes.wide_sums, passes.add_up:
    kernel.warmup = checking(kernel.warmup)

single, brain, half = torch.float32, torch.bfloat16, torch.float16
MIXES = [(single,) * 3, (brain,) * 3, (half, half, single), (single, brain, single), (brain, None, None)]
CASES = [(mix, width) for mix in MIXES for width in (1000, 9000, 1, 70000)]
for index, ((token, residual, parameter), width) in enumerate(CASES[:count]):
    device, center, adds, wants = torch.device("cpu"), index % 3 > 0, bool(residual), bool(parameter)
    launch.Forward(device, width, (token, residual, parameter, parameter), center, adds)
    launch.Backward(device, width, (token, token, residual and token, parameter), center, wants, wants)
"""
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.triton
@pytest.mark.parametrize(
    "target, cases", sampled([("gfx942", 2), ("gfx942", 8), ("sm_80", 8), ("sm_90", 20)], ("gfx942", 2))
)
def test_kernels_compile(target, cases, tmp_path):
    output = run_python(COMPILE, target, cases, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    kernels = "forward", "backward", "wide_backward", "wide_sums", "add_up"
    assert [output.count(f"compiled {name}\n") for name in kernels] == [cases, *[cases // 2] * 3, cases]


@pytest.mark.gpu
@needs_gpu
def test_gradients_repeat_bit_for_bit():
    tensors = [tensor.cuda() for tensor in inputs(5000, 1000)]
    first, second = (with_gradients(blocks.post_norm_residual(*tensors, backend="fused"), tensors) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.gpu
@needs_gpu
def test_a_cuda_graph_captures_the_kernel():
    tensors = [tensor.detach().cuda() for tensor in inputs(64, 256)]
    blocks.post_norm_residual(*tensors, backend="fused")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = blocks.post_norm_residual(*tensors, backend="fused")
    tensors[0].normal_()
    graph.replay()
    torch.testing.assert_close(y, blocks.post_norm_residual(*tensors, backend="reference"))


@pytest.mark.gpu
@needs_gpu
def test_offsets_past_2_to_the_31():
    x = torch.randn(2**19 + 1, 4096, device="cuda", dtype=torch.bfloat16)
    assert torch.equal(*(blocks.layer_norm(t, None, None, backend="fused")[-1] for t in (x, x[-1:])))


@pytest.mark.gpu
@needs_gpu
def test_the_default_backend_takes_the_kernels_and_checks_none_in_a_capture():
    x = torch.randn(64, 250, device="cuda")
    with kernel_calls() as calls:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = blocks.layer_norm(x, None, None)
        assert calls == []
        graph.replay()
        torch.testing.assert_close(y, blocks.layer_norm(x, None, None))
    assert calls == ["forward"]


def on_gpu(*shape, dtype=torch.float32):
    return [tensor.detach().cuda().requires_grad_() for tensor in inputs(*shape, dtype=dtype)]


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(
    "tokens, width", [(70001, 40), (1500, 1000), (700, 8192), (600, 9000), (600, 16384), (9, 40000)]
)
@pytest.mark.parametrize("dtypes", ["float32 float32", "bfloat16 bfloat16", "float16 float32"])
def test_many_tokens_of_every_tiling(tokens, width, dtypes):
    """Every third token is far from zero, so that the threads of a program have to branch together."""
    token, parameter = (getattr(torch, name) for name in dtypes.split())
    x, s, weight, bias = (tensor.detach() for tensor in on_gpu(tokens, width))
    x[::3] += 30
    tensors = [
        tensor.requires_grad_() for tensor in (x.to(token), s.to(token), weight.to(parameter), bias.to(parameter))
    ]
    upstream = torch.randn(2, tokens, width, device="cuda").to(token)
    with kernel_calls() as calls:
        y, z = blocks.add_norm(*tensors)
        found = [y, *torch.autograd.grad((y, z), tensors[1:], tuple(upstream))]
    assert calls == ["forward", "backward"]
    wide = [tensor.detach().double().requires_grad_() for tensor in (tensors[0] + tensors[1], *tensors[2:])]
    exact = oracle(wide[0], 0, *wide[1:])
    expected = [exact, *torch.autograd.grad((exact, wide[0]), wide, tuple(upstream.double()))]
    for value, truth in zip(found, expected, strict=True):
        assert (value - truth).abs().max() <= max(torch.finfo(value.dtype).eps, 1e-6) * truth.abs().max()


@pytest.mark.gpu
@needs_gpu
def test_a_training_step_never_waits_for_the_gpu():
    tensors, upstream = on_gpu(64, 256), torch.randn(64, 256, device="cuda")

    def step():
        return torch.autograd.grad(blocks.post_norm_residual(*tensors, memory_efficient=True), tensors, upstream)

    expected = step()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(stream):
            found = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    stream.synchronize()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.gpu
@needs_gpu
def test_a_kernel_that_is_ready_still_refuses_misfits():
    x, s, weight, bias = (tensor.detach() for tensor in on_gpu(4, 8))
    blocks.post_norm_residual(x, s, weight, bias)
    freed = s.clone()
    freed.untyped_storage().resize_(0)
    for wrong, message in (s[1:], "shape"), (s.cpu(), "device"), (s.double(), "dtype"), (freed, "freed"):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            blocks.post_norm_residual(x, wrong, weight, bias)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("ordering", EVERY_ORDERING)
def test_a_stack_gives_the_cpus_results(ordering):
    options = {"causal": True, "positions": "rotary", "qk_norm": True, "memory_efficient": True}
    stack, x = disturb(blocks.TransformerStack(32, 2, 2, ordering, **options), 0.1), torch.randn(3, 7, 32)
    expected = with_gradients(stack(x), list(stack.parameters()))
    stack = copy.deepcopy(stack).cuda()
    found = with_gradients(stack(x.cuda()), list(stack.parameters()))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3, check_device=False)
    with torch.autocast("cuda", torch.bfloat16):
        mixed = with_gradients(stack(x.cuda()), list(stack.parameters()))
    torch.testing.assert_close(mixed[0].float(), found[0], rtol=0.1, atol=0.1)
    assert all(gradient.isfinite().all() for gradient in mixed)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("kind", [torch.nn.LayerNorm, torch.nn.RMSNorm])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_converted_norm_keeps_its_dtype_under_autocast(kind, dtype):
    original, x = randomize(kind(64, eps=1e-5, device="cuda")), torch.randn(5, 64, device="cuda", dtype=dtype)
    converted = blocks.convert(copy.deepcopy(original))
    with torch.autocast("cuda", torch.bfloat16):
        torch.testing.assert_close(converted(x), original(x))
