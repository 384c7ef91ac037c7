import doctest
import math

import pytest
import torch
from helpers import both_norms, every_dtype, inputs, oracle, with_gradients
from torch.nn import functional as F
from torch.testing import assert_close

import blocks
from blocks import reference

EXACT = {"rtol": 0, "atol": 0}


def assert_within_epsilons(found, expected, count):
    for value, truth in zip(found, expected, strict=True):
        tolerance = count * torch.finfo(value.dtype).eps * max(truth.abs().max().item(), 1)
        assert_close(value.double(), truth.double(), rtol=0, atol=tolerance)


def test_the_reference_opens_with_a_true_doctest():
    failed, attempted = doctest.testmod(reference)
    assert attempted and not failed


@every_dtype
@pytest.mark.parametrize("shape", [(5,), (3, 1), (2, 3, 17), (2, 1, 2, 32)])
def test_shape_and_dtype_are_kept_and_inputs_untouched(backend, dtype, shape):
    tensors, upstream = inputs(*shape, dtype=dtype), torch.randn(shape).to(dtype)
    before = [tensor.detach().clone() for tensor in (*tensors, upstream)]
    y = backend.post_norm_residual(*tensors)
    y.backward(upstream)
    assert (y.shape, y.dtype) == (shape, dtype)
    assert_close([*tensors, upstream], before, **EXACT)


def test_a_device_without_a_kernel():
    x = torch.empty(2, 4, device="meta")
    assert blocks.layer_norm(x, None, None).device == x.device


def test_analytical_case(backend):
    x, s, weight, bias = torch.tensor([[1.0, 1, 1], [0, 2, 4], [2, -3, 0.5], [0.1, 0.2, -1]])
    expected = torch.tensor([-2.0, 0, 2]) / math.sqrt(8 / 3 + 0.1) * weight + bias
    assert_close(backend.post_norm_residual(x, s, weight, bias, 0.1), expected)
    assert_close(blocks.layer_norm_forward(x + s, gamma=weight, beta=bias, eps=0.1), expected)


@pytest.mark.heavy
@every_dtype
@both_norms
@pytest.mark.parametrize("shape", [(7, 5), (40, 64), (19, 301), (2, 16500)])
def test_values_and_gradients_match_pytorch(backend, dtype, center, shape):
    tensors = inputs(*shape, dtype=dtype)
    y, z = backend.add_norm(*tensors, center=center)
    found = with_gradients(y, tensors)
    wide = [tensor.detach().double().requires_grad_() for tensor in (z, *tensors[2:])]
    expected = oracle(wide[0], 0, *wide[1:], center=center)
    upstream = torch.randn(shape, generator=torch.Generator().manual_seed(1)).to(dtype).double()
    grad_z, *grad_parameters = torch.autograd.grad(expected, wide, upstream)
    assert torch.equal(z, tensors[0] + tensors[1])
    assert_within_epsilons(found, [expected, grad_z, grad_z, *grad_parameters], 8 if dtype.itemsize > 2 else 1)


@every_dtype
def test_the_sum_is_rounded_as_x_plus_s(backend, dtype):
    x, s, weight, bias = inputs(6, 70, dtype=dtype)
    assert torch.equal(backend.post_norm_residual(x, s, weight, bias), backend.layer_norm(x + s, weight, bias))


@pytest.mark.parametrize("has_weight, has_bias", [(True, False), (False, True), (False, False)])
def test_parameters_may_be_absent(backend, has_weight, has_bias):
    x, s, weight, bias = inputs(20, 37)
    tensors = [x, s, weight if has_weight else None, bias if has_bias else None]
    present = [tensor for tensor in tensors if tensor is not None]
    assert_close(
        with_gradients(backend.post_norm_residual(*tensors), present), with_gradients(oracle(*tensors), present)
    )


@pytest.mark.parametrize("wanted", range(4))
def test_each_gradient_alone(backend, wanted):
    tensors = [tensor.requires_grad_(index == wanted) for index, tensor in enumerate(inputs(20, 37))]
    found = with_gradients(backend.post_norm_residual(*tensors), tensors[wanted])
    assert_close(found, with_gradients(oracle(*tensors), tensors[wanted]))


@pytest.mark.slow
@pytest.mark.heavy
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("halved", ["x", "s", "xs", "xsw", "wb", "xb"])
def test_mixed_precision(backend, half, halved):
    tensors = [
        t.detach().to(half).requires_grad_() if n in halved else t for n, t in zip("xswb", inputs(20, 40), strict=True)
    ]
    x, s, weight, bias = tensors
    found = with_gradients(backend.post_norm_residual(*tensors), tensors)
    expected = F.layer_norm((x + s).float(), (40,), weight.float(), bias.float()).to((x + s).dtype)
    assert [value.dtype for value in found] == [(x + s).dtype, *(tensor.dtype for tensor in tensors)]
    for value, truth in zip(found, with_gradients(expected, tensors), strict=True):
        assert_within_epsilons([value], [truth], 8 if value.dtype == torch.float32 else 1)


@both_norms
def test_first_and_second_derivatives_in_float64(backend, center):
    def function(x, s, weight, bias):  # The weight is used twice, as in a model that shares a norm.
        y, z = backend.add_norm(x, s, weight, bias, center=center)
        return backend.norm(y, weight, bias, center=center), z

    tensors = inputs(3, 5, dtype=torch.float64)
    assert torch.autograd.gradcheck(function, tensors, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, tensors)
    plain, differentiable = (
        torch.autograd.grad(function(*tensors)[0].sin().sum(), tensors, create_graph=graph) for graph in (False, True)
    )
    assert_close(plain, differentiable)


@both_norms
def test_add_norm_has_gradients_through_both_results(backend, center):
    x, s, weight, bias = tensors = inputs(9, 33)
    for gradient in torch.autograd.grad(backend.add_norm(*tensors, center=center)[1].sum(), (x, s)):
        assert torch.equal(gradient, torch.ones_like(x))
    y, z = backend.add_norm(*tensors, center=center)
    expected = oracle(x, s, weight, bias, center=center) * (x + s)
    assert_close(with_gradients(y * z, tensors), with_gradients(expected, tensors))


@pytest.mark.parametrize("create_graph", [False, True])
def test_an_upstream_gradient_of_lazy_zeros(backend, create_graph):
    tensors = inputs(3, 5)
    gradients = torch.autograd.grad(
        backend.post_norm_residual(*tensors).sgn().sum(), tensors, create_graph=create_graph
    )
    assert not any(gradient.any() for gradient in gradients)


@every_dtype
def test_rms_norm_has_pytorchs_default_eps(backend, dtype):
    x = torch.full((4,), 1e-8 if dtype == torch.float64 else 1e-3, dtype=dtype)
    assert_close(backend.rms_norm(x, None), F.rms_norm(x, (4,)))


def test_tiny_variance_shows_eps(backend):
    y = backend.layer_norm(torch.tensor([-1e-4, 1e-4]), None, None)
    assert y.var(correction=0).item() == pytest.approx(1e-8 / (1e-8 + 1e-5))


def test_an_eps_below_float32_does_not_divide_by_zero(backend):
    assert torch.equal(backend.layer_norm(torch.ones(4), None, None, 1e-300), torch.zeros(4))


@every_dtype
@both_norms
@pytest.mark.parametrize("poison", [7.0, math.nan, math.inf, "overflow"])
def test_one_token_touches_no_other(backend, dtype, center, poison):
    x, s, weight, bias = (tensor.detach() for tensor in inputs(2, 3, 20, dtype=dtype))
    before = backend.add_norm(x, s, weight, bias, center=center)[0]
    x[1, 1, 3] = s[1, 1, 3] = torch.finfo(dtype).max if poison == "overflow" else poison
    after = backend.add_norm(x, s, weight, bias, center=center)[0]
    assert (after != before).any(-1).tolist() == [[False] * 3, [False, True, False]]
    assert after[1, 1].isfinite().all() == (poison == 7.0)


@pytest.mark.parametrize("bits", [0x7FFFFFFF, -1])
def test_a_nan_of_any_payload_survives_rounding_to_bfloat16(backend, bits):
    weight = torch.full((20,), bits, dtype=torch.int32).view(torch.float32)
    assert backend.layer_norm(torch.randn(20).bfloat16(), weight, None).isnan().all()


def test_shift_and_scale_invariance(backend):
    x, _, weight, bias = inputs(4, 24)
    x = (x * 64).round() / 64  # So that the shift is exact.
    expected = backend.layer_norm(x, weight, bias, 0.01)
    assert_close(backend.layer_norm(x + 1000, weight, bias, 0.01), expected)
    assert_close(backend.layer_norm(x * 300, weight, bias, 0.01 * 300**2), expected)


@both_norms
def test_huge_values(backend, center):
    signs = torch.tensor([1.0, -1, 1, -1])
    assert_close(backend.norm(1e30 * signs, center=center), signs)


def test_large_offset(backend):
    expected = torch.tensor([-1.341635, -0.447212, 0.447212, 1.341635])
    assert_close(backend.norm(torch.arange(40000.0, 40004.0)), expected, rtol=0, atol=1e-6)


def test_float16_squares_do_not_overflow(backend):
    ones = torch.ones(1024, dtype=torch.float16)
    assert torch.equal(backend.rms_norm(1000 * ones, ones), ones)


@pytest.mark.heavy
def test_bfloat16_bias_gradient_counts_every_token(backend):
    tokens = 1024 if backend.name == "interpreted" else 32768  # The interpreter takes 10 ms a token.
    x, _, weight, bias = inputs(tokens, 8, dtype=torch.bfloat16)
    backend.layer_norm(x, weight, bias).sum().backward()
    assert bias.grad.tolist() == [tokens] * 8


@every_dtype
def test_empty_batch(backend, dtype):
    tensors = inputs(3, 0, 16, dtype=dtype)
    y, grad_x, _, grad_weight, grad_bias = with_gradients(backend.post_norm_residual(*tensors), tensors)
    assert y.shape == grad_x.shape == (3, 0, 16)
    assert grad_weight.tolist() == grad_bias.tolist() == [0] * 16


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.transpose(0, -1)[..., :12],
        lambda t: t[..., 1::2],
        lambda t: t[..., :1].expand(*t.shape[:-1], 12),
        lambda t: t[..., 5:17],
    ],
    ids=["transposed", "stepped", "expanded", "sliced"],
)
def test_strides_change_nothing(backend, view):
    strided = [view(tensor) for tensor in inputs(24, 24)]
    copies = [tensor.detach().clone(memory_format=torch.contiguous_format).requires_grad_() for tensor in strided]
    found, expected = backend.post_norm_residual(*strided), backend.post_norm_residual(*copies)
    assert torch.equal(found, expected)
    assert_close(torch.autograd.grad(found.sum(), strided), torch.autograd.grad(expected, copies, torch.ones(24, 12)))


X, V = torch.zeros(2, 4), torch.ones(4)


@pytest.mark.parametrize("backend_name", ["auto", "fused", "reference"])
@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (([1.0], X, V, V), TypeError, "x must be a torch.Tensor, got list"),
        ((X, None, V, V), TypeError, "sublayer_output must be a torch.Tensor"),
        ((X, X, V.numpy(), V), TypeError, "weight must be a torch.Tensor, got ndarray"),
        ((V[0], V[0], None, None), ValueError, "last axis"),
        ((X[:, :0], X[:, :0], None, None), ValueError, "at least one feature"),
        ((X, X[:1], V, V), ValueError, r"sublayer_output must have shape \(2, 4\).*got \(1, 4\)"),
        ((X, X, V[:3], V), ValueError, r"weight must have shape \(4,\).*got \(3,\)"),
        ((X, X, V, V[None]), ValueError, "bias must have shape"),
        ((X.long(), X.long(), None, None), TypeError, "got torch.int64"),
        ((X, X, V.double(), V), TypeError, "weight torch.float64"),
        ((X.half(), X.bfloat16(), V, V), TypeError, "one half type"),
        ((X, X, V.to("meta"), V), ValueError, "device of x, cpu, got meta"),
        *(((X, X, V, V, eps), ValueError, "positive and finite") for eps in (0, -1.0, math.nan, math.inf)),
        *(((X, X, V, V, eps), TypeError, "eps must be a number") for eps in (None, "1e-5", True)),
    ],
)
def test_bad_arguments_are_named(arguments, error, message, backend_name):
    with pytest.raises(error, match=message):
        blocks.post_norm_residual(*arguments, backend=backend_name)


def test_bad_backends_are_named():
    with pytest.raises(ValueError, match="auto, fused, reference, got 'fast'"):
        blocks.layer_norm(X, V, V, backend="fast")
    with pytest.raises(ValueError, match="no kernel for meta"):
        blocks.layer_norm(X.to("meta"), None, None, backend="fused")
