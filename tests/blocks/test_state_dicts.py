"""A strict load takes only weights that were saved under the same ordering and kinds of norm."""

import io
import itertools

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


def test_a_norm_alone_takes_any_weights_that_fit_as_pytorchs_do():
    norms = [disturb(blocks.RMSNorm(8, 0.1)), blocks.LayerNorm(8, bias=False), nn.RMSNorm(8), blocks.RMSNorm(8)]
    for source, target in itertools.pairwise(norms):
        target.load_state_dict(saved(source))
    assert torch.equal(norms[-1].weight, norms[0].weight)


def test_a_printed_wrapper_shows_its_ordering():
    assert "ordering=post(norm_out, norm=layer)" in repr(SublayerWrapper(8))
    assert "ordering=deepnorm(norm_out, residual_scale=1.86121," in repr(SublayerWrapper(8, "deepnorm", depth=6))
    assert repr(stack("mhc").blocks[0]).count("ordering=mhc(") == 2


def test_a_users_design_is_known_by_its_name():
    class Third(blocks.Design):
        def write(self, kept, branch):
            return (kept + branch) / 3

    with pytest.raises(RuntimeError, match="saved from Halving.*but is Third"):
        stack(Third).load_state_dict(saved(stack(Halving)))


def test_causal_weights_serve_a_stack_that_is_given_the_mask():
    causal, masked = stack("pre", causal=True), stack("pre")
    masked.load_state_dict(saved(causal))
    assert_close(masked(X, attn_mask=torch.ones(5, 5, dtype=torch.bool).triu(1)), causal(X))


@pytest.mark.parametrize("kind", [blocks.TransformerBlock, SublayerWrapper])
@pytest.mark.parametrize("wrapped", [[0], [1, 2], [0, 1, 2]], ids=["source", "target", "both"])
def test_the_check_survives_activation_checkpointing(wrapped, kind):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    source, same, other = stacks = stack("post"), stack("post"), stack("deepnorm")
    for place in wrapped:
        apply_activation_checkpointing(stacks[place], check_fn=lambda module: isinstance(module, kind))
    same.load_state_dict(saved(source))
    with pytest.raises(RuntimeError, match="saved from post"):
        other.load_state_dict(saved(source))


def test_a_load_without_its_keys_leaves_a_deepnorm_wrapper_unscaled():
    model = nn.ModuleDict({"wrapper": SublayerWrapper(8, "deepnorm", depth=6), "linear": nn.Linear(8, 8)})
    model.load_state_dict({"linear.bias": torch.ones(8)}, strict=False)
    with pytest.raises(RuntimeError, match="scale_init_"):
        model.wrapper(X, model.linear).sum().backward()
    model.load_state_dict(model.state_dict())
    model.wrapper(X, model.linear).sum().backward()


def test_weights_without_a_version_are_todays():
    def build(**options):
        return SublayerWrapper(8, "deepnorm", depth=6, **{"sublayers": 3} | options)

    wrapper = build()
    with pytest.raises(RuntimeError, match="was saved from deepnorm"):
        wrapper.load_state_dict(saved(build(sublayers=2)))
    wrapper.load_state_dict(dict(saved(build())))
    assert wrapper.ordering.residual_scale == 18**0.25


@pytest.mark.parametrize("place", [{}, {"depth": 6}])
def test_a_users_function_called_deepnorm_keeps_its_scale(place):
    def deepnorm(at):
        return Ordering(norm_out=True, residual_scale=1.5)

    wrapper = SublayerWrapper(8, deepnorm, **place)
    wrapper.load_state_dict(nn.ModuleDict({"norm_out": nn.LayerNorm(8)}).state_dict())  # It has no record.
    assert wrapper.ordering.residual_scale == 1.5
