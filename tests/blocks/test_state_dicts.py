"""A strict load takes only weights that were saved from the same function."""

import io

import pytest
import torch
from helpers import EVERY_ORDERING, disturb
from torch import nn
from torch.testing import assert_close

import blocks
from blocks import Ordering, SublayerWrapper, TransformerStack

X = torch.randn(2, 5, 8, generator=torch.Generator().manual_seed(0))


class Halving(blocks.Design):
    def write(self, kept, branch):
        return (kept + branch) / 2


class Renamed(Halving):
    pass


class OwnRMS(nn.RMSNorm):
    pass


def stack(ordering, norm="layer", **options):
    return disturb(TransformerStack(8, 2, 4, ordering, norm, ff_dim=4, bias=False, **options))


def saved(module):
    torch.save(module.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


VARIANTS = [(ordering,) for ordering in (*EVERY_ORDERING, Halving, blocks.AttentionResiduals(group=2))]
VARIANTS += [("pre", norm) for norm in ("rms", "rms1p", "dyt", nn.RMSNorm)]


def test_whatever_loads_strictly_computes_the_same():
    stacks, loaded = [stack(*variant) for variant in VARIANTS], 0
    for source in stacks:
        weights, expected = saved(source), source(X)
        for target in stacks:
            try:
                target.load_state_dict(weights)
            except RuntimeError:
                continue
            assert_close(target(X), expected)
            loaded += 1
    assert loaded == len(VARIANTS) + 2  # Each into itself, and our RMSNorm and PyTorch's into each other.


@pytest.mark.parametrize(
    "source, target, message",
    [
        (["post"], ["deepnorm"], r"saved from post\(.*but is deepnorm\(.*residual_scale=1.68"),
        (["pre"], ["scaled_pre"], r"blocks.1.attention_residual was saved from pre\(.*but is scaled_pre\("),
        (["pre", "rms"], ["pre", "rms1p"], r"norm=rms\), but is pre\(.*norm=rms1p\)"),
    ],
)
def test_the_error_names_both_and_strict_false_loads(source, target, message):
    weights, other = saved(stack(*source)), stack(*target)
    with pytest.raises(RuntimeError, match=message):
        other.load_state_dict(weights)
    assert not other.load_state_dict(weights, strict=False).missing_keys
    assert_close(other.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    "source, target",
    [
        (["pre"], [Ordering(norm_in=True, final_norm=True)]),
        (["deepnorm"], [Ordering(norm_out=True, residual_scale=8**0.25)]),
        (["pre"], [blocks.Design]),
        ([Halving], [Renamed]),
        (["mhc"], [blocks.ManifoldHyperConnections()]),
        (["pre", "rms"], ["pre", OwnRMS]),
    ],
)
def test_the_same_function_under_another_name_loads(source, target):
    first, second = stack(*source), stack(*target)
    if target == [blocks.Design]:  # Its final norm has another key.
        first, second = first.blocks[0], second.blocks[0]
    second.load_state_dict(saved(first))
    assert_close(second(X), first(X))


def test_a_norm_alone_is_checked_and_still_trades_weights_with_pytorchs():
    ours = blocks.RMSNorm(8)
    with pytest.raises(RuntimeError, match="saved from rms, but is layer"):
        blocks.LayerNorm(8, bias=False).load_state_dict(saved(ours))
    nn.RMSNorm(8).load_state_dict(saved(ours))
    ours.load_state_dict(saved(nn.RMSNorm(8)))


def test_a_printed_wrapper_shows_its_ordering():
    assert "ordering=post(norm_out, norm=layer)" in repr(SublayerWrapper(8))
    assert "ordering=deepnorm(norm_out, residual_scale=1.86121," in repr(SublayerWrapper(8, "deepnorm", depth=6))
    assert repr(stack("mhc").blocks[0]).count("ordering=mhc(") == 2
