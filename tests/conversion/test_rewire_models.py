"""Ways of writing a model that `rewire` takes, and what it advises where it cannot."""

import pickle

import pytest
import torch
from conversion.own_models import DIM, GPT, pre
from conversion.test_rewire import EXACT, IDS, branch, post, rewired
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

import blocks


@pytest.mark.parametrize("wiring", [pre, post, branch])
@pytest.mark.parametrize("ordering", ["pre", "post", "branch", "ihc"])
def test_a_hook_on_a_norm_sees_one_call_and_keeps_its_place(wiring, ordering):
    model, seen = pickle.loads(pickle.dumps(rewired(GPT(wiring), ordering))), []
    norm, expected = model.transformer.h[1].ln_1, model(IDS)
    norm.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape))
    norm.register_forward_hook(lambda *_: seen.append("second"))
    norm.register_forward_hook(lambda *_: seen.append("first"), prepend=True)
    assert torch.equal(model(IDS), expected)
    assert seen == [(*IDS.shape, DIM), "first", "second"]


def test_an_addition_with_an_alpha_of_one():
    def adding(block, x):
        x = torch.add(x, block.attn(block.ln_1(x)), alpha=1.0)
        return x.add(block.mlp(block.ln_2(x)), alpha=1)

    model = GPT()
    expected = rewired(model, "post")(IDS)
    for block in model.transformer.h:
        block.wiring = adding
    assert torch.equal(rewired(model, "post")(IDS), expected)


@pytest.mark.parametrize("garbage", [torch.nan, torch.inf, 3e38, 1e-40])
def test_weights_that_are_still_empty_memory(garbage):
    model = GPT()
    state, expected = {key: value.clone() for key, value in model.state_dict().items()}, rewired(model, "post")(IDS)
    for parameter in model.parameters():
        parameter.detach().fill_(garbage)
    blocks.rewire(model, "post", example=(IDS,))
    assert_close(model.lm_head.weight, torch.full_like(model.lm_head.weight, garbage), equal_nan=True, **EXACT)
    model.load_state_dict(state, strict=False)
    assert torch.equal(model(IDS), expected)


@pytest.mark.slow
@pytest.mark.parametrize("ordering", ["pre", "post", "ihc"])
def test_a_half_mamba_keeps_its_float32_stream(ordering):
    transformers = pytest.importorskip("transformers")
    config = transformers.MambaConfig(hidden_size=DIM, num_hidden_layers=2, vocab_size=20, residual_in_fp32=True)
    model, dtypes = transformers.MambaForCausalLM(config).bfloat16().eval(), []
    expected = model(IDS).logits
    for block in blocks.rewire(model, ordering).backbone.layers:
        block.register_forward_hook(lambda _, args, output: dtypes.append(output.dtype))
    assert ordering == "post" or torch.allclose(model(IDS).logits, expected, 0, 0 if ordering == "pre" else 0.02)
    model(IDS, labels=IDS).loss.backward()
    assert set(dtypes) == {torch.float32}


BY_HAND = {
    "rms": lambda x: x * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-5),
    "layer": lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "unit": lambda x: F.normalize(x, dim=-1) * DIM**0.5,
}


@pytest.mark.parametrize("norm", BY_HAND.values(), ids=BY_HAND)
@pytest.mark.parametrize("place", ["in", "branch", "final"])
def test_a_norm_that_is_written_by_hand_does_not_stay_in_its_place(norm, place):
    models = {
        "in": GPT(lambda block, x: x + block.mlp(norm(x))),
        "branch": GPT(lambda block, x: x + norm(block.mlp(block.ln_1(x)))),
        "final": GPT(between=norm, depth=1),
    }
    models["final"].transformer.ln_f = nn.Identity()
    with pytest.raises(ValueError, match="written by hand.*(?i:make) .* module"):
        rewired(models[place], "post", norm="rms", layers="transformer.h")


def test_a_sublayer_without_any_norm_gets_one():
    model = GPT(lambda block, x: x + block.mlp(x) * block.attn(x).mean(-1, keepdim=True), depth=1)
    block, x = model.transformer.h[0], model.transformer.wte(IDS)
    expected = model.lm_head(F.rms_norm(block(x), (DIM,), eps=1e-5))
    assert_close(rewired(model, "post", norm="rms")(IDS), expected)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.sublayer = nn.Sequential(nn.LayerNorm(DIM), nn.Linear(DIM, DIM))

    def forward(self, x):
        return x + self.sublayer(x)


class OwnLoop(nn.Module):
    def __init__(self, sublayers):
        super().__init__()
        self.layers, self.norm = sublayers, nn.LayerNorm(DIM)

    def forward(self, x):
        for layer in self.layers:
            x = x + (layer[1](layer[0](x)) if isinstance(layer, nn.ModuleList) else layer(x))
        return self.norm(x)


@pytest.mark.parametrize("kind", [nn.ModuleList, lambda parts: nn.Sequential(*parts)])
def test_layers_is_not_advised_where_the_models_own_loop_adds(kind):
    model = OwnLoop(nn.ModuleList(kind(list(Residual().sublayer)) for _ in range(2)))
    with pytest.raises(ValueError, match="own loop makes the additions") as refusal:
        blocks.rewire(model, "post", example=(torch.randn(2, 3, DIM),))
    assert "layers=" not in str(refusal.value)


def test_layers_is_advised_where_it_helps():
    class Unlisted(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = Residual(), Residual()

        def forward(self, x):
            return self.second(self.first(x))

    model, example = Unlisted(), (torch.randn(2, 3, DIM),)
    with pytest.raises(ValueError, match="Pass the blocks as layers=. One of them may be second"):
        blocks.rewire(model, "post", example=example)
    assert hasattr(blocks.rewire(model, "post", example=example, layers=["first", "second"]).first, "rewiring")


def test_a_users_design_is_told_to_define_each_stream():
    class Doubled(blocks.Design):
        def read(self, state):
            x = state if state.dim() == 3 else state[..., 0, :]
            return x, x

        def write(self, x, branch):
            return torch.stack([x + branch, x], -2)

        def summary(self, state):
            return state[..., 0, :]

    with pytest.raises(ValueError, match=r"Doubled\.each_stream\. Define that method"):
        rewired(GPT(between=lambda x: 0.9 * x), Doubled)
