"""Under transformers' initialisation our modules keep their values, and anywhere a weight is scaled once."""

import copy

import pytest
import torch
from helpers import disturb, seeded
from torch import nn
from torch.testing import assert_close

import blocks

from_transformers = pytest.mark.slow
SCALE = 8**-0.25  # That of `deepnorm` for two steps.


class Gain(nn.Module):
    """transformers does not know it, and its `reset_parameters` passes by transformers' guard."""

    def __init__(self, dim, eps):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.empty(dim)), nn.Buffer(torch.empty(dim), persistent=False)
        self.reset_parameters()

    def reset_parameters(self):
        self.gain.data.fill_(2)
        self.shift.fill_(0.5)

    def forward(self, x):
        return self.gain * x + self.shift


class Projected(blocks.Design):
    """It has no parameter of its own, and overrides the start of its submodule's."""

    def __init__(self, at):
        super().__init__(at)
        self.linear = nn.Linear(at.dim, at.dim)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.zeros_(self.linear.weight)
        nn.init.ones_(self.linear.bias)

    def write(self, kept, branch):
        return kept + self.linear(kept) * branch


def own_stack(ordering, norm="layer", **options):
    return blocks.Stack(8, [dict(first=nn.Identity(), second=nn.Identity())], ordering, norm, **options)


OURS = {
    "norm": lambda: blocks.RMSNorm(8),
    "final norm": lambda: blocks.final_norm(8, "pre", nn.RMSNorm),
    "own final norm": lambda: blocks.final_norm(8, "pre", Gain),
    "gate": lambda: own_stack("rezero"),
    "design": lambda: own_stack("mhc", "rms1p"),
    "own design and norm": lambda: own_stack(Projected, Gain),
}


def model_of_transformers(build):
    import transformers

    class Model(transformers.PreTrainedModel):
        config_class = transformers.PretrainedConfig

        def __init__(self, config=None):
            super().__init__(config or transformers.PretrainedConfig())
            self.linear, self.ours = nn.Linear(8, 8), build()
            self.post_init()

        def _init_weights(self, module):
            for parameter in module.parameters(recurse=False):
                nn.init.constant_(parameter, 9)

    return Model


def tensors(module):
    return dict([*module.named_parameters(), *module.named_buffers()])


def rewired_gemma(**options):
    from surveys.families import tiny

    return blocks.rewire(tiny("gemma2"), "pre", **options)


@from_transformers
@pytest.mark.parametrize("kind", [*OURS, "transformer"])
@pytest.mark.parametrize("was_on_meta", [False, True])
def test_a_larger_model_keeps_what_we_hold(kind, was_on_meta):
    with torch.device("meta" if was_on_meta else "cpu"):
        ours = OURS.get(kind, lambda: blocks.TransformerStack(8, 2, 1, "deepnorm", qk_norm=True))()
    ours = copy.deepcopy(disturb(ours.to_empty(device="cpu") if was_on_meta else ours))
    before, model = copy.deepcopy(tensors(ours)), model_of_transformers(lambda: ours)()
    assert_close(tensors(ours), before, rtol=0, atol=0)
    assert (model.linear.weight == 9).all()


@from_transformers
@pytest.mark.parametrize("ordering, norm", [("pre", "rms"), ("sandwich", None), ("mhc", nn.RMSNorm)])
def test_a_larger_model_keeps_what_rewire_added(ordering, norm):
    from surveys.families import tiny

    rewired = disturb(blocks.rewire(tiny("llama").model, ordering, norm=norm))
    before = copy.deepcopy(rewired.state_dict())
    model_of_transformers(lambda: rewired)()
    assert_close(rewired.state_dict(), before, rtol=0, atol=0)


@from_transformers
@pytest.mark.parametrize("norm", ["rms", nn.RMSNorm])
def test_new_norms_in_a_gemma_keep_a_gain_of_one(norm, garbage):
    with torch.device("meta"):
        model = rewired_gemma(norm=norm)
    model.to_empty(device="cpu").init_weights()
    assert {own.mean().item() for _, own in blocks.residual_parameters(model)} == {1.0}


@from_transformers
@pytest.mark.parametrize("kind", OURS)
@pytest.mark.parametrize("step", [1, 2], ids=["all missing", "every second missing"])
def test_from_pretrained_keeps_what_it_loads_and_we_fill_the_rest(kind, step, tmp_path, garbage):
    model_class, new = model_of_transformers(OURS[kind]), tensors(OURS[kind]())
    model = disturb(model_class())
    missing = list(model.ours.state_dict())[step - 1 :: step]
    kept = {key: own for key, own in model.state_dict().items() if key.removeprefix("ours.") not in missing}
    model.save_pretrained(tmp_path, state_dict=kept)
    expected = tensors(model.ours) | {key: new[key] for key in missing}
    assert_close(tensors(model_class.from_pretrained(tmp_path).ours), expected, rtol=0, atol=0)


class Scaled(nn.Module):
    """One linear map under `deepnorm`, of which the last rows are scaled."""

    def __init__(self, is_a_stack):
        super().__init__()
        self.is_a_stack = is_a_stack
        if is_a_stack:
            names = {"mlp": [("weight", slice(4, None))]}
            self.stack = blocks.Stack(
                8, [dict(mlp=nn.Linear(8, 8), other=nn.Identity())], "deepnorm", scaled_weights=names
            )
        else:
            self.mlp, self.wrapper = nn.Linear(8, 8), blocks.SublayerWrapper(8, "deepnorm", depth=1)
            self.scale_init_()

    @property
    def weight(self):
        return (self.stack.blocks[0] if self.is_a_stack else self).mlp.weight

    def scale_init_(self):
        self.stack.scale_init_() if self.is_a_stack else self.wrapper.scale_init_(self.weight[4:6], self.weight[6:])

    def forward(self, x):
        return self.stack(x) if self.is_a_stack else self.wrapper(x, self.mlp)


def scaled(weight):
    return torch.cat([weight[:4], SCALE * weight[4:]])


both_ways = pytest.mark.parametrize("is_a_stack", [False, True], ids=["wrapper", "stack"])


@both_ways
def test_a_weight_is_scaled_once_for_each_time_that_it_is_drawn(is_a_stack):
    model, drawn = seeded(Scaled, is_a_stack), seeded(nn.Linear, 8, 8).weight
    for _ in range(2):
        model.scale_init_()
        assert_close(model.weight, scaled(drawn))
    for values in drawn, torch.randn(8, 8):
        model.weight.data.copy_(values)
        model.scale_init_()
        model.bfloat16().scale_init_()
        assert_close(model.weight, scaled(values).bfloat16())
        model.float()


@from_transformers
@both_ways
def test_post_init_and_from_pretrained_keep_the_scale(is_a_stack, tmp_path):
    model_class, x = model_of_transformers(lambda: seeded(Scaled, is_a_stack)), torch.randn(3, 8)
    model, expected = model_class(), scaled(seeded(nn.Linear, 8, 8).weight)
    assert_close(model.ours.weight, expected)
    model.ours.scale_init_()
    assert_close(model.ours.weight, expected)
    model.save_pretrained(tmp_path)
    assert_close(model_class.from_pretrained(tmp_path).train().ours(x), model.ours(x))


@from_transformers
@both_ways
def test_weights_that_from_pretrained_had_to_draw_await_their_scale(is_a_stack, tmp_path):
    model_of_transformers(nn.Identity)().save_pretrained(tmp_path)
    ours, x = (
        model_of_transformers(lambda: Scaled(is_a_stack)).from_pretrained(tmp_path).train().ours,
        torch.randn(3, 8),
    )
    with pytest.raises(RuntimeError, match="scale_init_"):
        ours(x)
    ours.scale_init_()
    assert_close(ours.weight, scaled(torch.full((8, 8), 9.0)))
    assert ours(x).requires_grad
