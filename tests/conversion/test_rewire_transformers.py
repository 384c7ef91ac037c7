"""`rewire` on the models of transformers, built at random."""

import copy
import pickle

import pytest
import torch
from blocks.experiments.huggingface import Logits
from helpers import disturb, sampled, with_gradients
from surveys.families import tiny
from torch.nn import functional as F
from torch.testing import assert_close

import blocks

pytestmark = pytest.mark.slow
IDS = torch.randint(3, 128, (2, 6), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def new_norm(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


# n is the model's own norm, f the sublayer, k the block's number from 1, and b its gate.
EQUATIONS = {
    "post": lambda n, f, x, k, b: n(x + f(x)),
    "pre": lambda n, f, x, k, b: x + f(n(x)),
    "sandwich": lambda n, f, x, k, b: x + new_norm(f(n(x))),
    "branch": lambda n, f, x, k, b: x + n(f(x)),
    "deepnorm": lambda n, f, x, k, b: n(8**0.25 * x + f(x)),
    "mix": lambda n, f, x, k, b: n(x + f(x)) if k == 1 else x + f(n(x)),
    "scaled_pre": lambda n, f, x, k, b: x + f(n(x) / k**0.5),
    "rezero": lambda n, f, x, k, b: x + b * f(x),
}


@pytest.mark.parametrize("ordering", EQUATIONS)
def test_llama_is_the_equation_written_out(ordering):
    plain = tiny("llama")
    model = blocks.rewire(copy.deepcopy(plain), ordering, scaled_weights=[])
    x = plain.model.embed_tokens(IDS)
    turns = plain.model.rotary_emb(x, torch.arange(6)[None])
    for k, layer in enumerate(plain.model.layers, 1):
        if ordering == "rezero":
            torch.nn.init.constant_(model.model.layers[k - 1].rewiring.gate, 1 / k)

        def attend(h, layer=layer):
            return layer.self_attn(h, position_embeddings=turns, attention_mask=None)[0]

        for norm, sublayer in (layer.input_layernorm, attend), (layer.post_attention_layernorm, layer.mlp):
            x = EQUATIONS[ordering](norm, sublayer, x, k, 1 / k)
    expected = plain.lm_head(x if ordering in ("post", "deepnorm", "rezero") else plain.model.norm(x))
    names = [name for name, own in model.named_parameters() if own.requires_grad and ".rewiring." not in name]
    found = with_gradients(logits(model), list(map(model.get_parameter, names)))
    assert_close(found, with_gradients(expected, list(map(plain.get_parameter, names))), rtol=1e-4, atol=1e-4)


def test_a_new_norm_is_of_the_models_kind_and_starts_neutral():
    for family, gain in ("llama", 1), ("gemma", 0):
        layer = blocks.rewire(tiny(family), "sandwich").model.layers[0]
        new = layer.rewiring.step0_residual.norm_branch
        assert type(new) is type(tiny(family).model.norm)
        assert new.weight.tolist() == [gain] * 32


def other_model(transformers, name):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_hidden_layers": 2}
    if name == "bert":
        return transformers.BertModel(transformers.BertConfig(vocab_size=128, **sizes)), {"input_ids": IDS}
    if name == "t5":
        config = transformers.T5Config(vocab_size=128, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4)
        config.decoder_start_token_id = 0
        return transformers.T5ForConditionalGeneration(config), {"input_ids": IDS, "decoder_input_ids": IDS[:, :3]}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=8, patch_size=4, **sizes))
    return model, {"pixel_values": torch.randn(2, 3, 8, 8)}


@pytest.mark.parametrize("name, own, steps", [("bert", "post", 4), ("t5", "pre", 10), ("vit", "pre", 4)])
def test_bert_t5_and_a_vit(transformers, name, own, steps, tmp_path):
    plain, inputs = other_model(transformers, name)
    disturb(plain.eval(), 0.1)
    example = inputs if name == "vit" else None
    assert torch.equal(blocks.rewire(copy.deepcopy(plain), own, example=example)(**inputs)[0], plain(**inputs)[0])
    for ordering in "post" if own == "pre" else "pre", "mhc", "attnres":
        model = disturb(blocks.rewire(copy.deepcopy(plain), ordering, example=example), 0.1)
        assert sum(isinstance(module, blocks.SublayerWrapper) for module in model.modules()) == steps
        y = model(**inputs)[0]
        new = [parameter for key, parameter in model.named_parameters() if ".rewiring." in key]
        assert all(gradient.any() for gradient in with_gradients(y, new or [next(model.parameters())]))
        model.save_pretrained(tmp_path / ordering)
        assert torch.equal(blocks.from_pretrained(type(plain), tmp_path / ordering)(**inputs)[0], y)
    if name == "t5":
        assert torch.equal(*(model.generate(IDS, max_new_tokens=4, use_cache=cache) for cache in (True, False)))


@pytest.mark.parametrize("ordering", ["post", "mhc", "attnres"])
def test_checkpointing_beams_copies_and_convert(ordering):
    model = disturb(blocks.rewire(tiny("llama"), ordering), 0.1)
    beams = [model.generate(IDS, max_new_tokens=4, num_beams=3, use_cache=cache) for cache in (True, False)]
    assert torch.equal(*beams)

    def gradients(model):
        model.train()(input_ids=IDS, labels=IDS).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    expected = gradients(copy.deepcopy(model))
    for reentrant in True, False:
        twin, calls = pickle.loads(pickle.dumps(model)), []
        twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
        twin.model.layers[1].mlp.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        assert_close(gradients(twin), expected)
        assert len(calls) == 2
    assert_close(gradients(blocks.convert(model)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("family", ["llama", "gptj"])
@pytest.mark.parametrize("return_dict", [True, False])
def test_hidden_states_are_tokens(family, return_dict):
    plain = tiny(family)
    options = {"output_hidden_states": True, "use_cache": False, "return_dict": return_dict}
    expected = plain(IDS, **options)[-1]
    for design in "mhc", "attnres":
        found = blocks.rewire(copy.deepcopy(plain), design)(IDS, **options)[-1]
        assert [own.shape for own in found] == [own.shape for own in expected]
        if design == "mhc":  # It starts as the model was, so the mean of its streams is the old stream.
            assert_close(found, expected, rtol=0.02, atol=0.02)


def test_compiling_with_hidden_states_and_checkpointing(short_sinkhorn):
    model = disturb(blocks.rewire(tiny("llama"), "mhc"), 0.1).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    torch.compiler.reset()
    options = {"output_hidden_states": True, "use_cache": False}
    found, expected = torch.compile(model, backend="eager")(IDS, **options), model(IDS, **options)
    assert_close(found.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)
    weight = model.model.embed_tokens.weight
    assert_close(*(with_gradients(own.logits, weight) for own in (found, expected)), rtol=1e-4, atol=1e-4)


def test_layerdrop_is_refused_under_a_design_and_an_examples_cache_stays_empty(transformers):
    model, cache = tiny("opt"), transformers.DynamicCache()
    model.model.decoder.layerdrop = 0.3
    with pytest.raises(ValueError, match="LayerDrop"):
        blocks.rewire(model, "mhc")
    with pytest.raises(ValueError, match="before torch.compile"):
        blocks.rewire(torch.compile(model), "post")
    blocks.rewire(model, "post", example={"input_ids": IDS, "past_key_values": cache})
    assert cache.get_seq_length() == 0


def test_a_float16_t5_keeps_its_clamp(transformers):
    config = transformers.T5Config(d_model=32, d_ff=64, d_kv=8, num_layers=3, num_heads=4, vocab_size=128)
    plain = transformers.T5EncoderModel(config).eval()
    plain.encoder.block[1].layer[1].DenseReluDense.wo.weight.data[0] *= 5e4
    expected = copy.deepcopy(plain).half()(IDS)[0]
    assert_close(blocks.rewire(plain, "pre").half()(IDS)[0], expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize("design", ["hc", "mhc", "ihc", "attnres", blocks.AttentionResiduals(group=3)], ids=str)
@pytest.mark.parametrize("family", ["olmo2", "gemma2"])
def test_a_design_leaves_the_norms_on_the_branches(family, design, tmp_path):
    plain = disturb(tiny(family), 0.3)  # With small weights a sublayer is linear, and its norm would hide a scale.
    model = blocks.rewire(copy.deepcopy(plain), design)
    assert_close(logits(model), logits(plain), rtol=1e-3, atol=1e-3)
    assert all(own.requires_grad for own in model.parameters())
    assert not [name for name, _ in blocks.residual_parameters(model) if ".design." not in name]
    disturb(model, 0.1).save_pretrained(tmp_path)
    assert torch.equal(logits(blocks.from_pretrained(type(plain), tmp_path)), logits(model))


@pytest.mark.parametrize("design, norm", [("gated", None), ("ihc", "dyt")])
def test_so_do_a_design_with_its_own_norm_and_new_norms(design, norm):
    model = blocks.rewire(tiny("olmo2"), design, norm=norm)
    wrappers = [own for own in model.modules() if isinstance(own, blocks.SublayerWrapper)]
    assert {(own.norm_in, type(own.norm_branch).__name__) for own in wrappers} == {
        (None, "DynamicTanh" if norm else "Borrowed")
    }


def test_gemma_2_loses_the_norms_of_its_branches_under_pre():
    plain = tiny("gemma2")
    model = blocks.rewire(copy.deepcopy(plain), "pre")
    for layer in plain.model.layers:
        layer.post_attention_layernorm = layer.post_feedforward_layernorm = torch.nn.Identity()
    assert torch.equal(logits(model), logits(plain))


@pytest.mark.parametrize("ordering", sampled(["post", "mhc", "attnres"], "post"))
def test_a_llama_runs_in_onnxruntime(ordering, tmp_path, short_sinkhorn):
    import onnxruntime

    model = Logits(disturb(blocks.rewire(tiny("llama"), ordering), 0.1)).eval()
    torch.onnx.export(model, (IDS,), tmp_path / "model.onnx", verbose=False)
    (found,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"ids": IDS.flip(1).numpy()})
    assert_close(torch.from_numpy(found), model(IDS.flip(1)), rtol=1e-4, atol=1e-4)
