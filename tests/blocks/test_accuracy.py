"""The promises of docs/speed.md."""

import functools
import math

import pytest
import torch
from blocks.experiments.benchmark.accuracy import hard_tokens, parameter_errors, token_errors
from helpers import DTYPES, Backend, both_norms, every_dtype, sampled
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

PROMISED = {torch.float32: 8, torch.float64: 8, torch.bfloat16: 1, torch.float16: 1}  # Machine epsilons.


def assert_promise(backend, token, weight, bias, upstream, eps=1e-5, center=True, **options):
    norm = functools.partial(backend.norm, eps=eps, center=center, **options)
    errors = token_errors(norm, token, weight, bias * center, upstream, eps, center)
    assert max(errors) <= PROMISED[token.dtype], errors


@st.composite
def cases(draw, dtype):
    """A token of any offset and spread that its dtype holds, and parameters from 1e-6 to 1e6."""
    limits = torch.finfo(dtype)
    width = draw(st.sampled_from([1, 2, 3, 8, 16, 17, 47, 256, 300, 777]))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**20)))
    uniform = torch.rand(4, width, generator=generator, dtype=torch.float64) * 2 - 1
    pattern = draw(st.sampled_from([uniform[0], uniform[0].sign(), uniform[0] ** 51, 0 * uniform[0]]))
    exponents = st.integers(int(math.log2(limits.tiny * limits.eps)), int(math.log2(limits.max)) - 1)
    spread = 2.0 ** draw(exponents | st.integers(-12, 12))
    offset = spread * draw(st.sampled_from([0, 0.2, -0.5, 1, 30.7, -1e3, 0.3 / limits.eps, 1 / limits.eps]))
    token = (pattern * 1.9 * spread + offset).nan_to_num().clamp(-limits.max, limits.max)
    most = 4 if dtype == torch.float16 else 6
    sizes = [10.0 ** draw(st.integers(-5, most)) for _ in range(3)]
    others = [row.sign() * row.abs().clamp(min=0.1) * size for row, size in zip(uniform[1:], sizes, strict=True)]
    others[1] *= draw(st.booleans())
    return *(tensor.to(dtype) for tensor in (token, *others)), 10.0 ** draw(st.integers(-20, 3))


@pytest.mark.heavy
@pytest.mark.parametrize("dtype", sampled(DTYPES, torch.float32, rest="slow"), ids=str)
@both_norms
@settings(max_examples=150)
@given(data=st.data())
def test_output_and_input_gradient(backend, dtype, center, data):
    assert_promise(backend, *data.draw(cases(dtype)), center)


@pytest.mark.parametrize("dtype", sampled(DTYPES, torch.float32, rest="slow"), ids=str)
@both_norms
@settings(max_examples=150)
@given(data=st.data())
def test_memory_efficient(dtype, center, data):
    """Two thirds of the cases have biases at or within the limit up to which the output is kept."""
    token, weight, bias, upstream, eps = data.draw(cases(dtype))
    share = data.draw(st.sampled_from([None, 0.3, 4.0]))
    if share is not None:
        bias = (share * weight * bias.sign()).nan_to_num()
    if data.draw(st.booleans()):  # The worst upstream gradient has one size, and the signs of the normalized token.
        upstream = (token.double() - token.double().mean() * center).sign().to(dtype) * weight.sign()
    assert_promise(Backend("fused"), token, weight, bias, upstream, eps, center, memory_efficient=True)


@pytest.mark.parametrize("dtype", sampled(DTYPES, torch.float32, rest="slow"), ids=str)
@both_norms
@pytest.mark.parametrize("gain", [0, 1e-30, 1e-5, 1])
@pytest.mark.parametrize("bias_size", [0, 1e-5, 1])
def test_memory_efficient_with_small_gains(backend, dtype, center, gain, bias_size):
    token, weight, bias, upstream = torch.rand(4, 47, dtype=torch.float64) * 2 - 1
    weight = weight + weight.sign()
    weight[::5] = gain
    tensors = (tensor.to(dtype) for tensor in (token, weight, bias * bias_size, upstream))
    assert_promise(backend, *tensors, center=center, memory_efficient=True)


@pytest.mark.parametrize("dtype", sampled([torch.float32, torch.float64], torch.float32, rest="slow"), ids=str)
@both_norms
def test_memory_efficient_with_the_largest_tokens(dtype, center):
    token = torch.randn(64, dtype=dtype).sign() * torch.finfo(dtype).max
    weight, upstream = 1e6 * (1 + torch.rand(2, 64, dtype=dtype))
    assert_promise(Backend("fused"), token, weight, 4 * weight, upstream, center=center, memory_efficient=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", sampled(DTYPES, torch.float32), ids=str)
@pytest.mark.parametrize("gain, bias", [(0, 0), (1e-30, 0), (1e-5, 0), (1e-5, 1), (0.3, 1.19)])
def test_parameter_gradients_with_memory_efficient(dtype, gain, bias):
    def norm(x, weights, biases):
        """These gradients do not depend on the parameters' values."""
        weights.data.fill_(1)[::3] = gain
        biases.data.fill_(bias)
        return Backend("fused").norm(x, weights, biases, memory_efficient=True)

    assert max(parameter_errors(norm, dtype)) <= PROMISED[dtype]


@every_dtype
@pytest.mark.parametrize("width", [1, 3, 48, 777])
def test_a_constant_token_gives_exactly_the_bias(backend, dtype, width):
    limits = torch.finfo(dtype)
    values = [0, limits.tiny / 4, 0.1, -1 / 3, 1000.1, limits.max**0.5, limits.max / 3, -limits.max]
    x = torch.tensor(values, dtype=dtype)[:, None].expand(-1, width)
    weight, bias = torch.randn(2, width).to(dtype)
    for eps in 1e-20, 1e-5, 1e3:
        assert torch.equal(backend.layer_norm(x, weight, bias, eps), bias.expand_as(x))


@both_norms
@pytest.mark.parametrize("name", hard_tokens())
def test_hard_tokens(backend, center, name):
    token = hard_tokens()[name]
    weight, bias, upstream = torch.randn(3, len(token))
    assert_promise(backend, token, weight, bias, upstream, center=center)
    assert_promise(backend, token, weight, bias.tanh() * weight, upstream, center=center, memory_efficient=True)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("dtype", sampled([torch.float32, torch.float64], torch.float32), ids=str)
@pytest.mark.parametrize("pair", [(0.1, 0.7), (-1.1, 1.3)])
def test_two_alternating_values_at_width_2_to_the_20(backend, dtype, pair):
    others = torch.randn(3, 4, dtype=dtype).repeat(1, 2**18)
    assert_promise(backend, torch.tensor(pair, dtype=dtype).repeat(2**19), *others)


@both_norms
@pytest.mark.parametrize("width", [768, 20000])
def test_one_outlier_under_a_constant_upstream_gradient(backend, center, width):
    token = torch.randn(width)
    token[0] = width**0.5
    assert_promise(backend, token, torch.ones(width), torch.zeros(width), torch.full((width,), 0.7), center=center)


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("dtype", sampled(DTYPES, torch.float32), ids=str)
@both_norms
def test_parameter_gradients(backend, dtype, center):
    tokens = 600 if backend.name == "interpreted" else 262144  # The interpreter takes 10 ms a token.
    errors = parameter_errors(functools.partial(backend.norm, center=center), dtype, center, tokens)
    assert max(errors) <= PROMISED[dtype], errors


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_yardstick_measures_a_known_error(dtype):
    """The token normalizes to (-1, 1), and each result is moved by 32 epsilons of its size."""
    wrong = 1 + 32 * torch.finfo(dtype).eps

    def norm(x, weight, bias, eps=1e-5):
        return (F.layer_norm(x.double(), x.shape[-1:], weight.double(), bias.double(), eps) * wrong).to(dtype)

    token, weight, bias, upstream = torch.tensor([[-1, 1, -1, 1], [1] * 4, [0] * 4, [1, 0, -1, 0]], dtype=dtype)
    errors = token_errors(functools.partial(norm, eps=1e-20), token, weight, bias, upstream, 1e-20)
    assert errors == pytest.approx((32, 32))
    assert parameter_errors(norm, dtype, tokens=4096) == pytest.approx([32, 32], abs=1.5)


def test_the_yardstick_catches_pytorch():
    def pytorch(x, weight, bias):
        return F.layer_norm(x, x.shape[-1:], weight, bias)

    others = torch.randn(3, 768)
    assert max(token_errors(pytorch, hard_tokens()["ordinary"], *others, 1e-5)) < 8
    assert token_errors(pytorch, hard_tokens()["offset 1e6"], *others, 1e-5)[0] > 1000
