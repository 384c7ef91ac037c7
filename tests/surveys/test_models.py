"""Surveys of other libraries' models, and the shapes of model that they found. `pytest -s` shows their figures."""

import ast
import copy
import re
from collections import OrderedDict

import pytest
import torch
from surveys import families, other_models
from surveys.pretrained import losses
from surveys.survey import WORKS, survey, survey_others
from torch import nn

import blocks
from blocks.rewiring import finding, pretrained, saving

SAMPLE = [
    "llama",
    "gpt2",
    "gptj",
    "gpt_neox",
    "falcon",
    "bloom",
    "opt",
    "olmo2",
    "gemma2",
    "mixtral",
    "bart",
    "nanochat",
]
OTHER_SAMPLE = ["DINOv2 backbone", "Swin", "PoolFormer", "Whisper classifier", "LLaVA"]
REFUSED_FAMILIES = "beam deepseek_v4 doge dory gpt_neox_japanese hrm_text hy_v4 minimax rwkv xlm"
OBSTACLES = {
    "PoolFormer": "its features are not on the last axis",
    "ConvNeXt": "its stack has no norm on the stream",
    "SD3": "it returns its stream after another result",
    "Flux": "it returns its stream after another result",
}
STAGED = "Swin", "SegFormer", "timm Swin", "Stable Diffusion UNet"


@pytest.mark.slow
def test_a_sample_of_families_rewires_trains_generates_and_reloads():
    assert survey(SAMPLE) == dict.fromkeys(SAMPLE, WORKS)


@pytest.mark.rare
def test_every_family_rewires_or_is_refused_unchanged():
    outcomes = survey(families.every_family())
    others = {family: outcome for family, outcome in outcomes.items() if not outcome.startswith(WORKS)}
    for outcome in dict.fromkeys(outcomes.values()):
        names = [family for family, own in outcomes.items() if own == outcome]
        print(f"{len(names)} of {len(outcomes)} families: {outcome}", "" if outcome == WORKS else names)
    assert {family: outcome for family, outcome in others.items() if not outcome.startswith("refused")} == {}
    assert others.keys() <= set(REFUSED_FAMILIES.split())
    assert len(outcomes) - len(others) >= 141
    assert list(outcomes.values()).count(WORKS) >= 120


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow if name in OTHER_SAMPLE else pytest.mark.rare)
        for name in other_models.MODELS
    ],
)
def test_another_model_is_right_or_is_refused_for_its_true_obstacle(name):
    pytest.importorskip(other_models.MODELS[name].library)
    outcome = survey_others([name])[name]
    print(f"{name}: {outcome}")
    if name in OBSTACLES:
        assert outcome.startswith(f"refused under hc: {OBSTACLES[name]}")
    else:
        assert outcome == (f"{WORKS}; needs layers=" if name in STAGED else WORKS)


@pytest.mark.slow
def test_the_survey_notices_another_start(monkeypatch):
    rewire = blocks.rewire
    monkeypatch.setattr(blocks, "rewire", lambda model, ordering, **options: rewire(model, "post", **options))
    assert survey_others(["ViT"])["ViT"].startswith("WRONG under hc: it starts")


@pytest.mark.slow
def test_the_survey_notices_a_folder_that_loads_as_a_plain_model(monkeypatch):
    monkeypatch.setattr(saving, "record_of", lambda model: None)
    assert survey(["llama"]) == {"llama": "WRONG under mhc: it loads as a plain model"}


@pytest.mark.slow
def test_the_survey_notices_weights_that_are_lost_in_loading(monkeypatch):
    def forgetting(*args):
        model = pretrained.from_pretrained(*args)
        for parameter in model.model.layers[1].rewiring.parameters():
            parameter.detach().zero_()
        return model

    monkeypatch.setattr(blocks, "from_pretrained", forgetting)
    assert survey(["llama"])["llama"].startswith("WRONG under mhc: saved and loaded")


@pytest.mark.rare
@pytest.mark.pretrained
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_pretrained_model_keeps_its_loss_under_a_design_only(dtype):
    found = losses(dtype, ["hc", "mhc", "ihc", "attnres", "post"])
    print(dtype, ", ".join(f"{name} {loss:.3f}" for name, loss in found.items()))
    plain, post = found.pop("as it is"), found.pop("post")
    assert list(found.values()) == pytest.approx([plain] * 4, abs=0.01)
    assert post > 2 * plain


class Block(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(dim), nn.Linear(dim, dim)

    def forward(self, x):
        return x + self.mlp(self.norm(x))


class Stage(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.blocks, self.widen = nn.Sequential(Block(dim), Block(dim)), nn.Linear(dim, 2 * dim)

    def forward(self, x):
        return self.widen(self.blocks(x))


def as_in_timm():
    return nn.Sequential(Stage(4), Stage(8))


def as_in_torchvision():
    return nn.Sequential(Stage(4).blocks, nn.Linear(4, 8), Stage(8).blocks)


@pytest.mark.parametrize(
    ("build", "hint"),
    [(as_in_timm, ["*.blocks"]), (as_in_torchvision, [["0.*"], ["2.*"]])],
    ids=["timm", "torchvision"],
)
def test_the_hint_for_stages_that_are_sequentials_can_be_followed(build, hint):
    plain, x = build(), torch.randn(2, 3, 4)
    with pytest.raises(ValueError, match="inside it, pass layers=") as refusal:
        blocks.rewire(plain, "mhc", example=(x,))
    assert ast.literal_eval(re.search(r"layers=(\[.*\])", str(refusal.value))[1]) == hint
    model = blocks.rewire(copy.deepcopy(plain), "mhc", example=(x,), layers=hint)
    assert [hasattr(own, "rewiring") for own in model.modules() if isinstance(own, Block)] == [True] * 4
    torch.testing.assert_close(model(x), plain(x), rtol=1e-3, atol=1e-3)


def test_sequentials_in_a_list_are_still_its_blocks():
    stack = nn.Sequential(OrderedDict(first=Stage(4).blocks, second=Stage(4).blocks))
    assert finding.named(stack, stack) == [["first", "second"]]


def test_a_stream_that_is_not_the_first_result_is_named_as_the_obstacle():
    class Joint(Block):
        def forward(self, x):
            return None, super().forward(x)

    class Model(nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x)[1])[1]

    with pytest.raises(ValueError, match="returns its stream after another result"):
        blocks.rewire(Model([Joint(4), Joint(4)]), "mhc", example=(torch.randn(2, 3, 4),))
