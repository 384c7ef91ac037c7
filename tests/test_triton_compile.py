"""The Triton kernels compile for real GPUs. Their numbers are tested wherever the `backend` fixture is used."""

import sys

import pytest
import torch
from helpers import inputs, run_python, with_gradients

import blocks
from blocks.kernels import eligibility

COMPILE = """
import itertools, sys, triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from blocks.kernels import cuda, cuda_passes

def build(kernel, held, width, center, types):
    tiling = cuda.tiling(width, held)
    options = {name: tiling.pop(name) for name in ("num_warps", "enable_fp_fusion")}
    constants = {"CENTER": center, **tiling} | {name: None for name, kind in types.items() if kind is None}
    types = {name: kind and "*" + kind for name, kind in types.items()} | {"eps": "fp32"}
    if width == 1:  # A launch turns integers that equal 1 into constants.
        constants |= {name: 1 for name in ("width", "tokens", "block_size") if name in kernel.arg_names}
    signature = {name: "constexpr" if name in constants else types.get(name, "i32") for name in kernel.arg_names}
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants), target=target, options=options)
    assert compiled.asm["cubin"] and "atom." not in compiled.asm["ptx"]
    print("compiled")

MIXES = [("fp32", "fp32", "fp32"), ("bf16", "bf16", "bf16"), ("fp16", "fp16", "fp32")]
MIXES += [("fp32", "bf16", "fp32"), ("bf16", None, None)]
for index, ((token, residual, parameter), width) in enumerate(itertools.product(MIXES, [1, 1000, 70000])):
    center, sums, kept = index % 2 == 0, parameter and "fp32", residual and token
    build(cuda_passes.forward, cuda.HELD_FORWARD, width, center,
          dict(x=token, s=residual, weight=parameter, bias=parameter, y=token, kept_sum=kept))
    build(cuda_passes.backward, cuda.HELD_BACKWARD, width, center,
          dict(z=token, grad_y=token, grad_sum=kept, weight=parameter, grad_z=token, weight_sums=sums, bias_sums=sums))
"""
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")


@pytest.mark.triton
@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_compile(capability, tmp_path):
    output = run_python(COMPILE, capability, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    assert output.count("compiled") == 30


def test_a_missing_triton_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "blocks.kernels.cuda", raising=False)
    eligibility.kernels_for.cache_clear()
    with pytest.warns(match="cuda kernels cannot load.*triton"):
        assert eligibility.kernels_for(torch.device("cuda")) is None
    eligibility.kernels_for.cache_clear()


def test_cuda_tensors_reach_the_kernels_only_on_request(monkeypatch):
    monkeypatch.setitem(eligibility.MODULES, "cuda", "cpu")  # Any module that imports without Triton.
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(2, 4, device="cuda")
        wide = torch.empty(2, 4, device="cuda", dtype=torch.float64)
    assert eligibility.device_obstacle(x, automatic=True)
    assert eligibility.device_obstacle(x, automatic=False) is None
    assert "float64" in eligibility.device_obstacle(wide, automatic=False)
    eligibility.kernels_for.cache_clear()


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
