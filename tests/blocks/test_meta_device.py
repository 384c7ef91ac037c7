"""What we build on the meta device gets its initial values as it leaves."""

import pytest
import torch
from helpers import EVERY_ORDERING, seeded
from torch import nn
from torch.testing import assert_close

import blocks

PLACE = {"layer": 0, "depth": 1, "sublayer": 0, "sublayers": 1}


@pytest.fixture(autouse=True)
def garbage(monkeypatch):
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, 7e20, **options))


def late(build):
    with torch.device("meta"):
        module = build()
    return seeded(module.to_empty, device="cpu")


@pytest.mark.parametrize("norm", ["layer", "rms1p", "dyt", nn.LayerNorm])
@pytest.mark.parametrize("ordering", [*EVERY_ORDERING, blocks.Ordering(layer_scale=0.1, gate=0.5)], ids=str)
def test_a_stack_has_all_but_its_sublayers(ordering, norm):
    def build():
        layers = [dict(first=nn.Identity(), second=nn.Identity()) for _ in range(2)]
        return blocks.Stack(8, layers, ordering, norm)

    assert_close(late(build).state_dict(), seeded(build).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "build",
    [
        lambda: blocks.PostNormResidual(8),
        lambda: blocks.final_norm(8, "pre", "dyt"),
        lambda: blocks.final_norm(8, "mhc", nn.LayerNorm, depth=2),
        lambda: blocks.SublayerWrapper(8, "hc", **PLACE),
    ],
)
def test_a_module_alone(build):
    assert_close(late(build).state_dict(), build().state_dict(), rtol=0, atol=0)


def test_the_users_sublayers_and_real_values_are_left_alone():
    stack = late(lambda: blocks.Stack(8, [dict(mlp=nn.Linear(8, 8))], "rezero"))
    assert (stack.blocks[0].mlp.weight == 7e20).all()
    stack.blocks[0].gate.detach().fill_(3)
    assert stack.double().to("cpu").blocks[0].gate == 3


def test_assigned_weights_are_kept():
    trained = blocks.SublayerWrapper(8, "sandwich")
    nn.init.normal_(trained.norm_in.weight)
    empty = blocks.SublayerWrapper(8, "sandwich", device="meta")
    empty.load_state_dict(trained.state_dict(), assign=True)
    assert torch.equal(empty.to("cpu").norm_in.weight, trained.norm_in.weight)


class Scaling(blocks.Design):
    def __init__(self, at):
        super().__init__(at)
        self.factor = nn.Parameter(torch.ones(at.dim))

    def write(self, kept, branch):
        return kept + self.factor * branch


def test_a_design_that_cannot_reset_itself_raises_until_it_is_filled():
    wrapper, x = late(lambda: blocks.SublayerWrapper(8, Scaling)), torch.randn(3, 8)
    with pytest.raises(RuntimeError, match="Scaling.factor has had no values"):
        wrapper(x, torch.sin)
    nn.init.ones_(wrapper.design.factor)
    assert_close(wrapper(x, torch.sin), blocks.SublayerWrapper(8, "pre")(x, torch.sin))
    assert not wrapper.design._forward_pre_hooks
