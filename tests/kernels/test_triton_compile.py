"""The Triton kernels compile for real GPUs. Their numbers are tested wherever the `backend` fixture is used."""

import pytest
import torch
from helpers import inputs, kernel_calls, run_python, sampled, with_gradients

import blocks

COMPILE = """
import itertools, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from blocks.kernels.cuda import launch, passes

def build(kernel, held, width, center, types):
    tiling = launch.tiling(width, held)
    options = {name: tiling.pop(name) for name in ("num_warps", "enable_fp_fusion")}
    constants = {"CENTER": center, **tiling} | {name: None for name, kind in types.items() if kind is None}
    types = {name: kind and "*" + kind for name, kind in types.items()} | {"eps": "fp32"}
    if width == 1:  # A launch turns integers that equal 1 into constants.
        constants |= {"width": 1}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=target, options=options)
    assert compiled.asm["cubin"] and "atom." not in compiled.asm["ptx"]
    print("compiled")

MIXES = [("fp32", "fp32", "fp32"), ("bf16", "bf16", "bf16"), ("fp16", "fp16", "fp32")]
MIXES += [("fp32", "bf16", "fp32"), ("bf16", None, None)]
CASES = list(itertools.product(MIXES, [1, 1000, 70000]))
for index, ((token, residual, parameter), width) in enumerate(CASES[: int(sys.argv[2])]):
    center, sums, kept = index % 2 == 0, parameter and "fp32", residual and token
    build(passes.forward, launch.HELD_FORWARD, width, center,
          dict(x=token, s=residual, weight=parameter, bias=parameter, y=token, kept_sum=kept))
    build(passes.backward, launch.HELD_BACKWARD, width, center,
          dict(z=token, grad_y=token, grad_sum=kept, weight=parameter, grad_z=token, weight_sums=sums, bias_sums=sums))
"""
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.triton
@pytest.mark.parametrize("capability, cases", sampled([(90, 2), (80, 15), (90, 15)], (90, 2)))
def test_kernels_compile(capability, cases, tmp_path):
    output = run_python(COMPILE, capability, cases, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert output.count("compiled") == 2 * cases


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
