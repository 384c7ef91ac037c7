"""What we build on the meta device gets its initial values as it leaves."""

import copy

import pytest
import torch
from helpers import EVERY_ORDERING, seeded
from torch import nn
from torch.testing import assert_close

import blocks

pytestmark = pytest.mark.usefixtures("garbage")
PLACE = {"layer": 0, "depth": 1, "sublayer": 0, "sublayers": 1}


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
    assert (stack.blocks[0].mlp.weight == 77).all()
    stack.blocks[0].gate.detach().fill_(3)
    assert stack.double().to("cpu").blocks[0].gate == 3


def test_assigned_weights_are_kept():
    trained = blocks.SublayerWrapper(8, "sandwich")
    nn.init.normal_(trained.norm_in.weight)
    empty = blocks.SublayerWrapper(8, "sandwich", device="meta")
    empty.load_state_dict(copy.deepcopy(trained.state_dict()), assign=True)
    empty.apply(lambda module: setattr(module, "_is_hf_initialized", True))  # As transformers' post_init() does.
    assert torch.equal(empty.to("cpu").norm_in.weight, trained.norm_in.weight)


class Scaling(blocks.Design):
    def __init__(self, at):
        super().__init__(at)
        self.factor = nn.Parameter(torch.ones(at.dim))

    def write(self, kept, branch):
        return kept + self.factor * branch


class Fixed(nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.inner = nn.ParameterList([torch.ones(dim)])


class Tempered(nn.LayerNorm):
    """The `reset_parameters` that it inherits does not know all its parameters."""

    def __init__(self, dim, eps):
        super().__init__(dim, eps)
        self.temperature = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    "build, name",
    [
        (lambda **place: blocks.SublayerWrapper(8, "pre", Tempered, **place), "Tempered.temperature"),
        (lambda **place: blocks.SublayerWrapper(8, Scaling, **place), "Scaling.factor"),
        (lambda **place: blocks.TransformerStack(8, 2, 1, "pre", Fixed, **place), "Fixed.inner.0"),
        (lambda **place: blocks.final_norm(8, "pre", Fixed, **place), "Fixed.inner.0"),
    ],
)
def test_what_nothing_could_initialise_is_refused_there(build, name):
    with pytest.raises(TypeError, match=f"{name} is on the meta device.*reset_parameters"):
        build(device="meta")
    with pytest.raises(TypeError, match=name), torch.device("meta"):
        build()


class Indirect(blocks.Design):
    """It has no parameter of its own."""

    def __init__(self, at):
        super().__init__(at)
        self.linear, self.factor = nn.Linear(at.dim, at.dim), nn.Buffer(torch.empty(at.dim), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.linear.weight)
        nn.init.ones_(self.linear.bias)
        self.factor.fill_(0.5)

    def write(self, kept, branch):
        return kept + self.factor * self.linear(kept) * branch


class Gain(nn.Module):
    def __init__(self, dim, eps):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(dim))

    def reset_parameters(self):
        nn.init.ones_(self.gain)

    def forward(self, x):
        return self.gain * x


def test_a_design_with_only_a_submodule_and_a_buffer():
    wrapper, x = late(lambda: blocks.SublayerWrapper(8, Indirect, Gain)), torch.randn(3, 8)
    assert_close(wrapper(x, torch.sin), x + x.sin() / 2)


@pytest.mark.parametrize("norm", [nn.RMSNorm, Gain])
def test_a_foreign_final_norm_alone(norm):
    def build():
        return blocks.final_norm(8, "pre", norm)

    assert_close(late(build).state_dict(), build().state_dict())
    assert vars(late(build)).keys() == vars(build()).keys()
    assert isinstance(late(build), norm)
    assert_close(late(lambda: copy.deepcopy(build())).state_dict(), build().state_dict())


def test_a_transformer_draws_what_the_same_seed_draws_elsewhere():
    def build():
        return blocks.TransformerStack(8, 2, 2, "deepnorm", nn.RMSNorm, qk_norm=True, cross_attention=True)

    assert_close(late(build).state_dict(), seeded(build).state_dict(), rtol=0, atol=0)
