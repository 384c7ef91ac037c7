"""The manual's table of published models, against their layers in transformers.

Our wrappers get a layer's own attention and feed-forward, and copies of its norms' parameters.
"""

import re

import pytest
import torch
from helpers import ROOT, disturb, randomize, with_gradients
from torch import nn
from torch.testing import assert_close

import blocks

pytestmark = pytest.mark.slow
DIM, EPS, RANK = 16, 1e-3, 5
TABLE = (ROOT / "docs/orderings.md").read_text().partition("## Published models")[2].partition("\n## ")[0]
ARGUMENTS = dict(re.findall(r"^\| ([\w ]+) \| `(.*?)` \|", TABLE, re.MULTILINE))
SIZES = {"hidden_size": DIM, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
AROUND = [{"norm_in": "input_layernorm"}, {"norm_in": "post_attention_layernorm"}]
# The model's class, and for each sublayer the modules whose parameters ours take.
DECODERS = {
    "Llama": ("LlamaModel", AROUND),
    "Granite": ("GraniteModel", AROUND),
    "Cohere": ("CohereModel", AROUND[:1]),
    "OLMo 2": (
        "Olmo2Model",
        [{"norm_branch": "post_attention_layernorm"}, {"norm_branch": "post_feedforward_layernorm"}],
    ),
    "Gemma 2": (
        "Gemma2Model",
        [
            {"norm_in": "input_layernorm", "norm_branch": "post_attention_layernorm"},
            {"norm_in": "pre_feedforward_layernorm", "norm_branch": "post_feedforward_layernorm"},
        ],
    ),
}


def build(class_name, **options):
    import transformers

    kind = getattr(transformers, class_name)
    config = kind.config_class(**SIZES, initializer_range=0.3, attn_implementation="eager", **options)
    return randomize(kind(config)).eval()


def assert_same_layer(name, layer, run_layer, sublayers, sources):
    arguments = eval(f"dict({ARGUMENTS[name]})", {"Ordering": blocks.Ordering, "m": 0.22})
    x, upstream = torch.randn(2, 5, DIM, requires_grad=True), torch.randn(2, 5, DIM)
    y, theirs, ours = x, [x], [x]
    for place, (sublayer, source) in enumerate(zip(sublayers, sources, strict=True)):
        wrapper = blocks.SublayerWrapper(DIM, eps=EPS, sublayer=place, sublayers=len(sublayers), **arguments)
        copied = {}
        for own_name, their_name in source.items():
            for key, parameter in layer.get_submodule(their_name).named_parameters():
                copied[own_name if own_name == "layer_scale" else f"{own_name}.{key}"] = parameter
        wrapper.load_state_dict(copied)
        theirs += copied.values()
        ours += map(wrapper.get_parameter, copied)
        y = wrapper(y, sublayer)
    shared = [parameter for parameter in layer.parameters() if all(parameter is not other for other in theirs)]
    expected = run_layer(x)
    assert (expected - x).abs().max() > 0.1
    assert_close(y, expected, rtol=1e-4, atol=1e-5)
    gradients = torch.autograd.grad(y, ours + shared, upstream)
    assert_close(gradients, torch.autograd.grad(expected, theirs + shared, upstream), rtol=1e-4, atol=1e-4)


def test_every_row_of_the_table_is_tested():
    assert set(ARGUMENTS) == {"BERT", "DINOv2", "DeepSeek V4", "Qwen4", *DECODERS}


@pytest.mark.parametrize("name", DECODERS)
def test_decoders(name):
    class_name, sources = DECODERS[name]
    options = {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "num_key_value_heads": 2}
    model = build(class_name, **options, head_dim=8, rms_norm_eps=EPS, layer_norm_eps=EPS, residual_multiplier=0.22)
    layer, turns = model.layers[0], model.rotary_emb(torch.zeros(1), torch.arange(5)[None])
    context = {"position_embeddings": turns, "attention_mask": None}

    def attend(inner):
        return layer.self_attn(inner, **context)[0]

    sublayers = [lambda inner: attend(inner) + layer.mlp(inner)] if name == "Cohere" else [attend, layer.mlp]
    assert_same_layer(name, layer, lambda x: layer(x, **context), sublayers, sources)


def test_bert():
    layer = build("BertModel", vocab_size=8, layer_norm_eps=EPS).encoder.layer[0]
    sublayers = [
        lambda inner: layer.attention.output.dense(layer.attention.self(inner)[0]),
        nn.Sequential(layer.intermediate, layer.output.dense),
    ]
    sources = [{"norm_out": "attention.output.LayerNorm"}, {"norm_out": "output.LayerNorm"}]
    assert_same_layer("BERT", layer, layer, sublayers, sources)


def test_dinov2():
    model = build("Dinov2Model", image_size=14, layer_norm_eps=EPS)
    (layer,) = (module for module in model.modules() if type(module).__name__ == "Dinov2Layer")
    sources = [{"norm_in": f"norm{number}", "layer_scale": f"layer_scale{number}"} for number in (1, 2)]
    assert_same_layer("DINOv2", layer, layer, [lambda inner: layer.attention(inner)[0], layer.mlp], sources)


class AsTheirs(nn.Module):
    """One of our sublayers in the place of a model's own, which needs positions, masks or experts."""

    def __init__(self, sublayer, returns_weights):
        super().__init__()
        self.sublayer, self.returns_weights = sublayer, returns_weights

    def forward(self, hidden_states, *_, **__):
        y = self.sublayer(hidden_states)
        return (y, None) if self.returns_weights else y


def assert_same_stack(name, backend, make_layer, parts, head, end, **context):
    """`parts` names the layer's modules that take the parameters of our two wrappers, in order."""
    options = eval(f"dict({ARGUMENTS[name]})", {"GatedStreams": blocks.GatedStreams, "r": RANK})
    stack = disturb(blocks.TransformerStack(DIM, 2, 2, eps=EPS, activation="gelu", backend=backend, **options))
    x = torch.randn(2, 5, DIM, requires_grad=True)
    state, theirs, ours = x[..., None, :].repeat(1, 1, 4, 1), [], []

    def copy_into(modules, module):
        own = [parameter for other in modules for parameter in other.parameters()]
        for parameter, value in zip(own, module.parameters(), strict=True):
            assert parameter.shape == value.shape
            parameter.detach().copy_(value)
        theirs.extend(own)
        ours.extend(module.parameters())

    state = state.flatten(-2) if name == "Qwen4" else state
    for block in stack.blocks:
        layer = make_layer()
        layer.self_attn, layer.mlp = AsTheirs(block.attention, True), AsTheirs(block.feed_forward, False)
        for names, wrapper in zip(parts, (block.attention_residual, block.feed_forward_residual), strict=True):
            copy_into(map(layer.get_submodule, names), wrapper)
        state = layer(state, **context)
    copy_into([head, end], stack.final_norm)
    shared = [x, *(parameter for key, parameter in stack.blocks.named_parameters() if "residual" not in key)]
    found, expected = with_gradients(stack(x), ours + shared), with_gradients(end(head(state)), theirs + shared)
    for own, other in zip(found, expected, strict=True):
        assert_close(own, other, rtol=0, atol=1e-4 * max(other.abs().max().item(), 1))


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_deepseek_v4(backend):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as models

    config = models.DeepseekV4Config(hidden_size=DIM, rms_norm_eps=EPS, num_hidden_layers=1)
    head, end = models.DeepseekV4HyperHead(config), models.DeepseekV4RMSNorm(DIM, EPS)
    parts = [["attn_hc", "input_layernorm"], ["ffn_hc", "post_attention_layernorm"]]

    def make_layer():
        with torch.device("meta"):  # Its own attention and experts are large.
            layer = models.DeepseekV4DecoderLayer(config, 0)
        layer.self_attn = layer.mlp = None
        return layer.to_empty(device="cpu")

    assert_same_stack("DeepSeek V4", backend, make_layer, parts, head, end)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_qwen4(backend):
    from transformers.models.qwen4 import modeling_qwen4 as models

    sizes = SIZES | {"num_key_value_heads": 2, "hc_lowrank": RANK, "layer_types": ["full_attention"]}
    config = models.Qwen4TextConfig(**sizes, rms_norm_eps=EPS)
    head, parts = models.Qwen4TextGatedResidual(config, False), [["attn_hyper_connection"], ["mlp_hyper_connection"]]

    def make_layer():
        return models.Qwen4TextDecoderLayer(config, 0)

    assert_same_stack("Qwen4", backend, make_layer, parts, head, nn.Identity(), position_embeddings=None)
