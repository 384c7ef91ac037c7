import pytest
import torch
from helpers import randomize
from torch import nn
from torch.testing import assert_close

import blocks


@pytest.mark.parametrize("shape", [6, (6,), [3, 6], torch.Size([2, 3, 6])])
@pytest.mark.parametrize(
    "name, options",
    [
        ("LayerNorm", {}),
        ("LayerNorm", {"bias": False, "eps": 0.1}),
        ("LayerNorm", {"elementwise_affine": False}),
        ("RMSNorm", {}),
        ("RMSNorm", {"elementwise_affine": False, "eps": 0.1}),
    ],
)
def test_a_norm_stands_in_for_its_namesake(name, options, shape):
    theirs, ours = randomize(getattr(nn, name)(shape, **options)), getattr(blocks, name)(shape, **options)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(4, 2, 3, 6)
    assert isinstance(ours, type(theirs))
    assert_close(ours(x), theirs(x))


def test_post_norm_residual_is_a_layer_norm_of_the_sum():
    ours, (x, s) = randomize(blocks.PostNormResidual(6, eps=0.1)), torch.randn(2, 4, 6)
    assert isinstance(ours, nn.LayerNorm)
    assert_close(ours(x, s), nn.LayerNorm.forward(ours, x + s))


def test_gamma_and_beta_are_read_only_aliases():
    norm = blocks.LayerNorm(4)
    assert norm.gamma is norm.weight
    assert norm.beta is norm.bias
    assert list(norm.state_dict()) == ["weight", "bias"]
    with pytest.raises(AttributeError, match="Set weight"):
        norm.gamma = nn.Parameter(torch.ones(4))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: blocks.LayerNorm(0), "at least 1"),
        (lambda: blocks.LayerNorm(4.0), "integer"),
        (lambda: blocks.LayerNorm(4, eps=0), "positive"),
        (lambda: blocks.RMSNorm(4, backend="gpu"), "backend must be one of"),
        (lambda: blocks.LayerNorm(4)(torch.ones(2, 5)), r"got \(4,\)"),
        (lambda: blocks.RMSNorm(4, elementwise_affine=False)(torch.ones(2, 5)), r"must be \(4,\), got \(5,\)"),
        (lambda: blocks.LayerNorm((2, 3))(torch.ones(3, 2)), r"must be \(2, 3\), got \(3, 2\)"),
        (lambda: blocks.PostNormResidual(4)(torch.ones(4), None), "sublayer_output"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
