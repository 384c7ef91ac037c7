import itertools

import pytest
import torch
from helpers import ORDERINGS, randomize, seeded
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import blocks
from blocks import Ordering, SublayerWrapper, TransformerStack, final_norm

DIM, DEPTH = 12, 8
NORMS = {
    "layer": lambda m, x: F.layer_norm(x, (DIM,), m.weight, m.bias, 1e-5),
    "rms": lambda m, x: F.rms_norm(x, (DIM,), m.weight, 1e-5),
    "rms1p": lambda m, x: (1 + m.weight) * F.rms_norm(x, (DIM,), eps=1e-5),
    "dyt": lambda m, x: m.weight * torch.tanh(m.alpha * x) + m.bias,
}
# w is the wrapper, for its parameters; n the norm; f the sublayer; k the block's number, from 1.
EQUATIONS = {
    "post": lambda w, n, f, x, k: n(w.norm_out, x + f(x)),
    "pre": lambda w, n, f, x, k: x + f(n(w.norm_in, x)),
    "sandwich": lambda w, n, f, x, k: x + n(w.norm_branch, f(n(w.norm_in, x))),
    "branch": lambda w, n, f, x, k: x + n(w.norm_branch, f(x)),
    "deepnorm": lambda w, n, f, x, k: n(w.norm_out, 2 * x + f(x)),
    "mix": lambda w, n, f, x, k: EQUATIONS["post" if k <= 2 else "pre"](w, n, f, x, k),
    "scaled_pre": lambda w, n, f, x, k: x + f(n(w.norm_in, x) / k**0.5),
    "rezero": lambda w, n, f, x, k: x + w.gate * f(x),
}


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("ordering", ORDERINGS)
def test_each_ordering_is_its_equation(ordering, norm):
    sublayer, x = nn.Linear(DIM, DIM), torch.randn(2, 5, DIM)
    for layer in 0, 1, 2, 7:
        wrapper = randomize(SublayerWrapper(DIM, ordering, norm, layer=layer, depth=DEPTH)).eval()
        assert_close(wrapper(x, sublayer), EQUATIONS[ordering](wrapper, NORMS[norm], sublayer, x, layer + 1))


def test_post_ln_differs_from_its_look_alikes():
    sublayer, x = nn.Linear(DIM, DIM), torch.randn(5, DIM) + 1
    choices = ("post", "layer"), ("pre", "layer"), ("branch", "layer"), ("post", "rms")
    outputs = [SublayerWrapper(DIM, *choice)(x, sublayer) for choice in choices]
    outputs.append(blocks.LayerNorm(DIM)(x) + sublayer(x))
    assert_close(outputs[-1], F.layer_norm(x, (DIM,)) + sublayer(x))
    assert all((a - b).abs().max() > 0.1 for a, b in itertools.combinations(outputs, 2))


@pytest.mark.parametrize("init", ["xavier", "normal"])
@pytest.mark.parametrize("ordering", ORDERINGS)
def test_initialisation_rule_and_final_norm(ordering, init):
    def build(name):
        torch.manual_seed(0)
        return TransformerStack(64, 2, DEPTH, name, init=init)

    stack, plain = build(ordering), build("post")
    scale = 64**-0.25 if ordering == "deepnorm" else 1
    ours, base = stack.blocks[3], plain.blocks[3]
    assert torch.equal(ours.attention.qkv.weight[:128], base.attention.qkv.weight[:128])
    assert_close(ours.attention.qkv.weight[128:], scale * base.attention.qkv.weight[128:])
    for name, fans in ("attention.output", 128), ("feed_forward.hidden", 320), ("feed_forward.output", 320):
        weight = base.get_submodule(name).weight
        assert_close(ours.get_submodule(name).weight, scale * weight)
        assert weight.std().item() == pytest.approx(0.02 if init == "normal" else (2 / fans) ** 0.5, rel=0.05)
    ends_in_a_norm = ordering not in ("post", "deepnorm", "rezero")
    assert isinstance(stack.final_norm, nn.LayerNorm) == ends_in_a_norm
    assert isinstance(blocks.final_norm(64, ordering, "rms"), nn.RMSNorm if ends_in_a_norm else nn.Identity)


def test_rezero_has_one_gate_a_block_and_starts_as_the_identity():
    stack, x = TransformerStack(DIM, 2, 2, "rezero"), torch.randn(2, 5, DIM)
    assert [key for key in stack.state_dict() if "gate" in key] == ["blocks.0.gate", "blocks.1.gate"]
    assert torch.equal(stack(x), x)
    block = randomize(stack.blocks[0])
    middle = x + block.gate * block.attention(x)
    assert_close(block(x), middle + block.gate * block.feed_forward(middle))


def test_dyt_starts_at_one_half():
    x = torch.randn(DIM)
    assert_close(blocks.final_norm(DIM, "pre", "dyt")(x), torch.tanh(0.5 * x))


def test_state_dict_keys_say_where_a_norm_sits():
    assert list(SublayerWrapper(4).state_dict()) == ["norm_out.weight", "norm_out.bias"]
    assert list(SublayerWrapper(4, "sandwich", "rms").state_dict()) == ["norm_in.weight", "norm_branch.weight"]
    assert type(SublayerWrapper(4).norm_out) is blocks.PostNormResidual


def test_precomputed_outputs_and_tuples():
    wrapper, x = SublayerWrapper(DIM), torch.randn(3, DIM)
    y, extra = wrapper(x, lambda inner: (inner.sin(), "weights"))
    assert extra == "weights"
    assert torch.equal(y, wrapper(x, x.sin()))


def test_dropout_acts_on_the_branch_while_training():
    wrapper, x = SublayerWrapper(DIM, "pre", dropout=0.5), torch.zeros(50, DIM)
    assert wrapper(x, torch.ones_like).unique().tolist() == [0, 2]
    assert wrapper.eval()(x, torch.ones_like).unique().tolist() == [1]


def test_a_users_own_ordering_and_norm():
    def growing(at):
        return blocks.Ordering(norm_out=True, residual_scale=at.layer + at.depth)

    wrapper, x = SublayerWrapper(DIM, growing, nn.RMSNorm, layer=1, depth=2, eps=0.1), torch.randn(3, DIM)
    assert_close(wrapper(x, torch.sin), F.rms_norm(3 * x + x.sin(), (DIM,), eps=0.1))


class Translator(nn.Module):
    """A user's encoder-decoder of one block each, with DeepNorm's constants for that architecture."""

    def __init__(self, ordering):
        super().__init__()
        encoder, decoder = (
            {"residual_scale": 0.81, "init_scale": 0.87},
            {"residual_scale": 3**0.25, "init_scale": 12**-0.25},
        )
        scales = [encoder, decoder, decoder] if ordering == "deepnorm" else [{}] * 3
        self.attentions = nn.ModuleList(nn.MultiheadAttention(DIM, 2, batch_first=True) for _ in scales)
        self.wrappers = nn.ModuleList(SublayerWrapper(DIM, ordering, layer=0, depth=1, **own) for own in scales)
        self.ends = nn.ModuleList(blocks.final_norm(DIM, ordering, "layer") for _ in range(2))
        for wrapper, attention in zip(self.wrappers, self.attentions, strict=True):
            wrapper.scale_init_(attention.in_proj_weight[2 * DIM :], attention.out_proj.weight)

    def forward(self, source, target):
        memory = self.ends[0](self.wrappers[0](source, lambda h: self.attentions[0](h, h, h))[0])
        y, _ = self.wrappers[1](target, lambda h: self.attentions[1](h, h, h))
        y, weights = self.wrappers[2](y, lambda h: self.attentions[2](h, memory, memory))
        return self.ends[1](y), weights


@pytest.mark.parametrize("ordering", ORDERINGS)
def test_the_switch_in_an_encoder_decoder(ordering):
    model = Translator(ordering)
    y, weights = model(torch.randn(2, 7, DIM), torch.randn(2, 5, DIM))
    y.backward(torch.randn_like(y))
    assert weights.shape == (2, 5, 7)
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())
    assert torch.allclose(y.var(-1, correction=0), torch.ones(2, 5), atol=1e-3) == (ordering != "rezero")


def test_scales_can_be_overridden():
    plain, deep = (seeded(Translator, ordering) for ordering in ("post", "deepnorm"))
    ratio = deep.attentions[2].in_proj_weight / plain.attentions[2].in_proj_weight
    assert_close(ratio[:, 0], torch.tensor([1, 1, 12**-0.25]).repeat_interleave(DIM))
    x = torch.randn(3, DIM)
    assert_close(deep.wrappers[0](x, torch.sin), F.layer_norm(0.81 * x + x.sin(), (DIM,)))


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: SublayerWrapper(4, "prenorm"), "post, pre.*got 'prenorm'"),
        (lambda: SublayerWrapper(4, "rezero", "batch"), "layer, rms, rms1p, dyt"),
        (lambda: SublayerWrapper(4, norm=nn.LayerNorm(4)), "got an instance"),
        (lambda: SublayerWrapper(4, lambda at: "pre"), "returns one"),
        (lambda: SublayerWrapper(4, "deepnorm"), "Pass depth="),
        (lambda: SublayerWrapper(4, "scaled_pre"), "Pass layer="),
        (lambda: SublayerWrapper(4, "mix", layer=4, depth=4), "counts from 0"),
        (lambda: SublayerWrapper(4, "pre")(torch.ones(4), torch.ones(4)), "precomputed"),
        (lambda: SublayerWrapper(4, "pre")(torch.ones(2, 4), lambda x: x[:1]), "Nothing is broadcast"),
        (lambda: SublayerWrapper(4)(torch.ones(4), lambda x: None), "sublayer's output"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("sublayers, steps", [(3, 18), (1, 6), ([2, 3, 2, 3, 2, 3], 15)])
def test_a_deepnorm_wrapper_counts_the_steps_that_it_is_told_of(sublayers, steps):
    terms = SublayerWrapper(DIM, "deepnorm", layer=0, depth=6, sublayers=sublayers).ordering
    assert (terms.residual_scale, terms.init_scale) == pytest.approx((steps**0.25, (4 * steps) ** -0.25))


@pytest.mark.parametrize("remedy", ["scale", "load", "keep"])
def test_a_deepnorm_wrapper_does_not_train_on_weights_that_nobody_scaled(remedy):
    wrapper, linear, x = SublayerWrapper(DIM, "deepnorm", depth=6), nn.Linear(DIM, DIM), torch.randn(3, DIM)
    wrapper.scale_init_(linear.weight.to("meta"))  # That scales nothing.
    with torch.no_grad():
        assert_close(wrapper(x, linear), F.layer_norm(12**0.25 * x + linear(x), [DIM]))
    for train in lambda: wrapper(x, linear), lambda: torch.fx.symbolic_trace(wrapper):
        with pytest.raises(RuntimeError, match=r"scale_init_\(\)"):
            train()
    if remedy == "scale":
        wrapper.scale_init_(linear.weight)
    elif remedy == "load":
        wrapper.load_state_dict(wrapper.state_dict())
    else:
        wrapper = SublayerWrapper(DIM, "deepnorm", depth=6, init_scale=1)
    wrapper(x, linear).sin().sum().backward()
    assert linear.weight.grad.any()


@pytest.mark.parametrize("reads", ["layer", "depth", "index"])
def test_final_norm_does_not_guess_the_depth(reads):
    def ordering(at):
        return Ordering(norm_in=True, final_norm=getattr(at, reads) > 1)

    with pytest.raises(ValueError, match="Pass depth="):
        final_norm(DIM, ordering)
    assert isinstance(final_norm(DIM, ordering, depth=3), nn.LayerNorm)


def test_final_norm_needs_no_depth_where_it_cannot_matter():
    for ordering in "mix", "scaled_pre", lambda at: Ordering(final_norm=at.sublayer == 1):
        assert isinstance(final_norm(DIM, ordering), nn.LayerNorm)
