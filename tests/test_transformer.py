import pytest
import torch
from helpers import randomize, with_gradients
from torch import nn
from torch.testing import assert_close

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


@pytest.mark.parametrize(
    "call, message",
    [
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
