import copy
import pickle

import pytest
import torch
from helpers import randomize, with_gradients
from torch import nn
from torch.testing import assert_close

import blocks


def homemade(forward):
    """A model's own norm, under a name that does not say what it is."""
    module = type("Scale", (nn.Module,), {"forward": forward})()
    module.weight, module.variance_epsilon = nn.Parameter(torch.randn(8)), 1e-6
    return module


def unit(module, x, axis=-1):
    return (x.float() * (x.float().square().mean(axis, keepdim=True) + module.variance_epsilon).rsqrt()).to(x.dtype)


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.weight * unit(m, x),
        lambda m, x: (m.weight * unit(m, x.float())).to(x.dtype),
        lambda m, x: m.weight * unit(m, x).to(m.weight.dtype),
    ],
    ids=["llama", "olmo", "t5"],
)
def test_a_models_own_rms_norm_is_recognised_and_keeps_its_dtypes(forward):
    original = homemade(forward)
    state = torch.get_rng_state()
    converted = blocks.convert(copy.deepcopy(original))
    assert torch.equal(state, torch.get_rng_state())
    assert isinstance(converted, blocks.RMSNorm)
    assert converted.eps == converted.variance_epsilon == 1e-6
    x = torch.randn(3, 8) * 1e-3
    assert_close(pickle.loads(pickle.dumps(converted))(x), original(x))
    for tokens, weight in (torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16):
        assert_close(converted.to(weight)(x.to(tokens)), original.to(weight)(x.to(tokens)), rtol=0.02, atol=0)


class ChannelsFirst(nn.LayerNorm):
    def forward(self, x):
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda: homemade(lambda m, x: (1 + m.weight) * unit(m, x)),
        lambda: homemade(lambda m, x: m.weight[:, None, None] * unit(m, x, 1)),
        lambda: homemade(lambda m, x, gate=None: m.weight * unit(m, x if gate is None else x * gate)),
        lambda: homemade(lambda m, x: m.weight * unit(m, x - x.mean(-1, keepdim=True))),
        lambda: homemade(lambda m, x: m.weight * x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-6)),
        lambda: homemade(lambda m, x: m.weight * x / (x.detach().square().mean(-1, keepdim=True) + 1e-6).sqrt()),
        lambda: homemade(lambda m, x: nn.functional.dropout(m.weight * unit(m, x), 0.5, m.training)),
        lambda: ChannelsFirst(8),
        lambda: nn.LayerNorm(8, eps=0),
    ],
    ids=["1+weight", "channels", "gate", "centred", "eps outside", "detached", "dropout", "subclass", "eps 0"],
)
def test_a_look_alike_is_left_alone_and_logged(build, caplog):
    model = nn.ModuleDict({"odd": build()})
    kind = type(model.odd)
    assert type(blocks.convert(model).odd) is kind
    assert f"left 1 {kind.__name__} alone (first: odd)" in caplog.text


def test_only_methods_that_the_class_defines_keep_it_from_conversion():
    plain = homemade(lambda m, x: m.weight * unit(m, x))
    type(plain).attached_by_a_decorator = lambda self: True

    class WithMethod(type(plain)):
        def gain(self):
            return self.weight

    extended = copy.deepcopy(plain)
    extended.__class__ = WithMethod
    assert type(blocks.convert(extended)) is WithMethod
    assert isinstance(blocks.convert(plain), blocks.RMSNorm)


def test_everything_around_a_norm_remains():
    shared = nn.LayerNorm(8, eps=0.1)
    model = randomize(nn.Sequential(shared, nn.Linear(8, 8), nn.RMSNorm(8), shared, nn.LayerNorm((3, 8), bias=False)))
    model[2].eval().requires_grad_(False)
    calls = []
    shared.register_forward_hook(lambda *_: calls.append(1))
    x, parameters, keys = torch.randn(2, 3, 8), list(model.parameters()), list(model.state_dict())
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    expected = with_gradients(model(x), trained)

    assert blocks.convert(blocks.convert(model)) is model
    assert [type(model[i]) for i in (0, 2, 4)] == [blocks.LayerNorm, blocks.RMSNorm, blocks.LayerNorm]
    assert model[0] is model[3]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    assert list(model.state_dict()) == keys
    assert (model[0].training, model[2].training, model[2].weight.requires_grad) == (True, False, False)
    assert_close(with_gradients(model(x), trained), expected)
    assert len(calls) == 4


def test_conversion_on_the_meta_device_and_in_inference_mode():
    with torch.device("meta"), torch.inference_mode():
        assert isinstance(blocks.convert(homemade(lambda m, x: m.weight * unit(m, x))), blocks.RMSNorm)


@pytest.mark.filterwarnings("ignore:.*nested.tensor")
@pytest.mark.parametrize("hooked", [False, True], ids=["fast path", "hooked"])
@pytest.mark.parametrize("padded", [False, True])
def test_pytorchs_encoder_in_inference(padded, hooked, monkeypatch):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = randomize(nn.TransformerEncoder(layer, 2, nn.LayerNorm(16))).eval()
    if hooked:  # A hook turns the layer's fast path off, and its norms then receive the nested tensors.
        model.layers[0].norm1.register_forward_hook(lambda *_: None)
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]]) if padded else None
    seen, forward = [], blocks.LayerNorm.forward
    monkeypatch.setattr(blocks.LayerNorm, "forward", lambda self, x: seen.append(x.is_nested) or forward(self, x))
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=padding)
        assert_close(blocks.convert(model)(x, src_key_padding_mask=padding), expected)
    assert seen == [padded] * 2 * hooked + [False]


@pytest.mark.parametrize("affine", [True, False])
def test_jagged_tensors(affine):
    norm = randomize(nn.LayerNorm(8, elementwise_affine=affine))
    x = torch.nested.nested_tensor([torch.randn(2, 8), torch.randn(5, 8)], layout=torch.jagged)
    expected = norm(x.values()) + x.values()
    assert_close((blocks.convert(norm)(x) + x).values(), expected)
