import cmath
from functools import partial

import pytest
import torch
from helpers import randomize, with_gradients
from torch import nn
from torch.testing import assert_close

import blocks
from blocks import TransformerBlock, TransformerStack

PADDING = torch.tensor([[False] * 5, [False, False, False, True, True]])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("padding", [None, PADDING], ids=["full", "padded"])
@pytest.mark.parametrize("ordering, place", [("post", "norm_out"), ("pre", "norm_in")])
def test_a_block_matches_pytorchs_encoder_layer(ordering, place, padding, causal):
    theirs = randomize(nn.TransformerEncoderLayer(16, 4, 64, 0.0, batch_first=True, norm_first=ordering == "pre"))
    ours = TransformerBlock(16, 4, ordering, causal=causal)
    names = {
        "attention.qkv.": "self_attn.in_proj_",
        "attention.output.": "self_attn.out_proj.",
        "feed_forward.hidden.": "linear1.",
        "feed_forward.output.": "linear2.",
        f"attention_residual.{place}.": "norm1.",
        f"feed_forward_residual.{place}.": "norm2.",
    }
    ours.load_state_dict(
        {a + kind: theirs.state_dict()[b + kind] for a, b in names.items() for kind in ("weight", "bias")}
    )
    x, future = torch.randn(2, 5, 16, requires_grad=True), torch.ones(5, 5, dtype=torch.bool).triu(1)
    expected = theirs(x, future if causal else None, padding)
    assert_close(with_gradients(ours(x, padding_mask=padding), x), with_gradients(expected, x))


def test_a_causal_stack_does_not_see_the_future():
    stack, x = TransformerStack(16, 4, 2, "pre", causal=True), torch.randn(1, 5, 16)
    assert_close(stack(x)[:, :3], stack(x[:, :3]))


def test_left_padding_under_a_causal_mask_stays_finite():
    stack, x = TransformerStack(16, 4, 2, causal=True), torch.randn(2, 5, 16, requires_grad=True)
    y, gradient = with_gradients(stack(x, padding_mask=PADDING.flip(1)), x)
    assert gradient.isfinite().all()
    assert_close(y[1:, 2:], stack(x[1:, 2:]))


def test_qk_norm_normalizes_each_head():
    attention, x = randomize(TransformerBlock(16, 4, norm="rms", qk_norm=True)).attention, torch.randn(2, 5, 16)
    q, k, v = attention.qkv(x).view(2, 5, 3, 4, 4).permute(2, 0, 3, 1, 4)
    q, k = nn.RMSNorm.forward(attention.query_norm, q), nn.RMSNorm.forward(attention.key_norm, k)
    mixed = (q @ k.mT / 2).softmax(-1) @ v
    assert_close(attention(x), attention.output(mixed.transpose(1, 2).flatten(2)))


@pytest.mark.parametrize("base", [100, 10000])
def test_rotary_positions_against_complex_numbers(base):
    block = TransformerBlock(24, 3, qk_norm=True, positions="rotary", rotary_base=base, dtype=torch.float64)
    attention, x = randomize(block).attention, torch.randn(2, 7, 24, dtype=torch.float64, requires_grad=True)
    q, k, v = attention.qkv(x).view(2, 7, 3, 3, 8).permute(2, 0, 3, 1, 4)
    turns = [[cmath.exp(1j * token * base ** (-2 * pair / 8)) for pair in range(4)] for token in range(7)]
    q, k = (
        torch.complex(part[..., :4], part[..., 4:]) * torch.tensor(turns, dtype=torch.complex128)
        for part in (attention.query_norm(q), attention.key_norm(k))
    )
    expected = attention.output((((q @ k.mH).real / 8**0.5).softmax(-1) @ v).transpose(1, 2).flatten(2))
    assert_close(with_gradients(attention(x), x), with_gradients(expected, x))


@pytest.mark.parametrize("dtype, tolerance", [(torch.float32, 1e-4), (torch.bfloat16, 0.1)], ids=str)
def test_rotary_positions_see_distances_alone(dtype, tolerance):
    stack = TransformerStack(16, 2, 2, "pre", causal=True, positions="rotary", dtype=dtype)
    x = torch.randn(1, 700, 16, dtype=dtype)
    late = stack(x, padding_mask=torch.arange(700)[None] < 695)[:, 695:]
    assert_close(late, stack(x[:, 695:]), rtol=0, atol=tolerance)
    last_two_swapped = stack(x[:, [0, 1, 3, 2]])
    assert (last_two_swapped[:, 3] - stack(x[:, [1, 0, 3, 2]])[:, 3]).abs().max() > tolerance


def test_swiglu():
    feed_forward = randomize(TransformerBlock(64, 2, "deepnorm", activation="swiglu", ff_dim=96, depth=2)).feed_forward
    x = torch.randn(3, 64)
    gate, value = (x @ feed_forward.hidden.weight.T + feed_forward.hidden.bias).split(96, -1)
    assert_close(feed_forward(x), feed_forward.output(gate * gate.sigmoid() * value))
    for matrix in feed_forward.hidden.weight.split(96):
        assert matrix.std().item() == pytest.approx(0.5 * (2 / (64 + 96)) ** 0.5, rel=0.05)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: TransformerStack(6, 2, 1, positions="rotary"), "must be even, got 3"),
        (lambda: TransformerStack(8, 2, 1, positions="learned"), "positions must be one of rotary"),
        (lambda: TransformerStack(8, 2, 1, positions="rotary", rotary_base=0), "rotary_base"),
        (lambda: TransformerBlock(10, 4), "heads must divide"),
        (lambda: TransformerStack(8, 2, 0), "depth must be at least 1"),
        (lambda: TransformerStack(8, 2, 1, init="he"), "xavier, normal"),
        (lambda: TransformerBlock(8, 2)(torch.ones(2, 5, 4)), r"\[batch, tokens, 8\]"),
        (lambda: TransformerBlock(8, 2)(torch.ones(2, 5, 8), padding_mask=PADDING.long()), "must be bool"),
        (lambda: TransformerBlock(8, 2)(torch.ones(2, 5, 8), padding_mask=PADDING.T), r"got \(5, 2\)"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("option", [{"norm": "layer"}, {"device": "meta"}, {"eps": 0.1}], ids=str)
def test_a_site_refuses_what_it_would_ignore(option):
    for build in partial(blocks.SublayerWrapper, ordering="pre"), partial(blocks.TransformerBlock, heads=2):
        with pytest.raises(TypeError, match=f"A Site has its own {min(option)}="):
            build(blocks.Site(8, "rms"), **option)


@pytest.mark.slow
def test_compiled_attention_residuals_miss_no_block():
    stack = blocks.TransformerStack(8, 2, 3, "attnres")
    del stack.blocks[1]
    with pytest.raises(ValueError, match="count all wrappers"):
        torch.compile(stack, backend="eager")(torch.randn(2, 5, 8))
    torch.compiler.reset()  # It would skip from now on the frames that raised.
