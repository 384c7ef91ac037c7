"""`rewire` on the models of transformers, built at random, and the folders that they save."""

import copy
import json
import pickle
from collections import Counter

import pytest
import torch
from blocks.experiments.benchmark import families, rewiring
from blocks.experiments.benchmark.families import tiny
from helpers import ROOT, disturb, run_python, sampled, with_gradients
from torch.nn import functional as F
from torch.testing import assert_close

import blocks

pytestmark = pytest.mark.slow
IDS = torch.randint(3, 128, (2, 6), generator=torch.Generator().manual_seed(0))
STEP = {"additions": 1, "norms_in": ["ln_1"], "norm_branch": None, "norm_out": None}
SAMPLE = ["llama", "gpt2", "gptj", "gpt_neox", "falcon", "bloom", "opt", "olmo2", "gemma2", "mixtral", "bart"]


@pytest.fixture(scope="module")
def transformers():
    import transformers

    return transformers


def logits(model):
    return model(input_ids=IDS, use_cache=False).logits


def test_a_sample_of_families_rewires_trains_and_generates():
    assert rewiring.survey(SAMPLE) == dict.fromkeys(SAMPLE, rewiring.WORKS)


@pytest.mark.rare
def test_every_family_rewires_or_is_refused_unchanged():
    outcomes = rewiring.survey(families.every_family())
    assert {family: outcome for family, outcome in outcomes.items() if outcome.startswith("WRONG")} == {}
    assert Counter(outcomes.values())[rewiring.WORKS] >= 120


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
    model = blocks.rewire(copy.deepcopy(plain), ordering)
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
        assert type(new) is type(layer.input_layernorm)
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


def test_compiling_with_hidden_states_and_checkpointing():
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


def test_a_family_that_builds_some_parameters_off_the_meta_device_loads(transformers, tmp_path):
    (model := blocks.rewire(tiny("diffllama"), "mhc")).save_pretrained(tmp_path)
    assert torch.equal(logits(blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)), logits(model))


def test_the_trainer_trains_saves_and_resumes(transformers, tmp_path):
    def train(model, folder, **options):
        arguments = transformers.TrainingArguments(
            str(folder), use_cpu=True, max_steps=4, save_steps=2, learning_rate=1e-2, disable_tqdm=True
        )
        data = [{"input_ids": ids, "labels": ids} for ids in IDS]
        transformers.Trainer(model, arguments, train_dataset=data).train(**options)
        return model.eval()

    start = blocks.rewire(tiny("llama"), "mhc")
    whole = train(copy.deepcopy(start), tmp_path / "whole")
    assert whole(IDS, labels=IDS).loss < start(IDS, labels=IDS).loss - 0.1
    halfway = blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "whole/checkpoint-2")
    resumed = train(halfway, tmp_path / "again", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    assert_close(logits(resumed), logits(whole))


def own_ordering(at):
    return blocks.Ordering(norm_in=True, norm_out=at.sublayer == 1, residual_scale=1.5, layer_scale=0.5)


@pytest.mark.parametrize(
    "ordering", ["scaled_pre", "rezero", "gated", blocks.HyperConnections(streams=2), blocks.Ordering(gate=2)], ids=str
)
def test_a_folder_restores_the_model_and_refuses_a_plain_load(transformers, ordering, tmp_path):
    model = disturb(blocks.rewire(tiny("llama"), ordering), 0.1)
    for folder in tmp_path / "first", tmp_path / "second":
        model.save_pretrained(folder, max_shard_size="50KB")
        for kind in transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM, transformers.AutoModel:
            with pytest.raises(ValueError, match="load it with blocks.from_pretrained"):
                kind.from_pretrained(folder)
        loaded = blocks.from_pretrained(transformers.AutoModelForCausalLM, folder)
        assert type(loaded) is transformers.LlamaForCausalLM
        assert torch.equal(logits(loaded), logits(model))
        assert [own.requires_grad for own in loaded.parameters()] == [own.requires_grad for own in model.parameters()]
        model = pickle.loads(pickle.dumps(loaded))
    base = blocks.from_pretrained(transformers.AutoModel, folder, dtype=torch.bfloat16)
    assert_close(base(IDS)[0].float(), model.model(IDS)[0], rtol=0.1, atol=0.1)


def test_a_users_ordering_is_passed_again(transformers, tmp_path):
    model = disturb(blocks.rewire(tiny("llama"), own_ordering), 0.1)
    model.save_pretrained(tmp_path)

    def load(**options):
        return blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, **options)

    assert torch.equal(logits(load(ordering=lambda at: own_ordering(at))), logits(model))
    with pytest.raises(ValueError, match="your own ordering, own_ordering. Pass it again as ordering="):
        load()
    with pytest.raises(ValueError, match="do not fit this ordering"):
        load(ordering="pre")
    with pytest.raises(ValueError, match="not the one that .* was rewired to"):
        load(ordering=lambda at: blocks.Ordering(norm_in=True, norm_out=at.sublayer == 1, layer_scale=0.5))


def test_a_twin_of_the_same_config_stays_plain_and_an_owner_does_not(transformers, tmp_path):
    model = tiny("llama")
    twin = transformers.LlamaForCausalLM(model.config)
    blocks.rewire(model, "scaled_pre")
    twin.save_pretrained(tmp_path / "twin")
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "twin")), logits(twin))
    with pytest.raises(ValueError, match="records no rewiring"):
        blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "twin")
    blocks.rewire(twin.model, "scaled_pre")
    twin.save_pretrained(tmp_path / "owner")
    loaded = blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "owner")
    assert torch.equal(logits(loaded), logits(twin))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"format": 2}, "from a newer addnorm"),
        ({"ordering": {"class": "system", "options": {}}}, "is damaged"),
        ({"stacks": [{"dim": 32, "blocks": [["base_model.h.0", [STEP]]], "final_norm": None}]}, "does not have"),
    ],
)
def test_a_record_that_cannot_be_used_is_named(transformers, change, message, tmp_path):
    blocks.rewire(tiny("llama"), "post").save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["addnorm_rewiring"] |= change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)


@pytest.mark.parametrize("ordering", sampled(["mhc", "rezero", "sandwich"], "mhc"))
def test_the_manuals_recipe_for_lora(ordering, tmp_path, monkeypatch):
    page = (ROOT / "docs/rewiring.md").read_text().partition("## LoRA")[2]
    monkeypatch.chdir(tmp_path)
    names = {"model": blocks.rewire(tiny("llama"), ordering), "ids": IDS, "torch": torch, "blocks": blocks}
    start = copy.deepcopy(names["model"])
    exec("from transformers import AutoModelForCausalLM\n" + page.partition("```python")[2].partition("```")[0], names)
    assert torch.equal(logits(names["reloaded"]), logits(names["adapted"].eval()))
    merged = names["reloaded"].merge_and_unload()
    changed = {key for key, value in merged.state_dict().items() if not torch.equal(value, start.state_dict()[key])}
    assert {".rewiring." in key for key in changed} == {True, False}
    assert all(".rewiring." in key or "_proj" in key for key in changed)
    merged.save_pretrained("merged")
    loaded = blocks.from_pretrained(names["AutoModelForCausalLM"], "merged")
    assert_close(logits(loaded), logits(names["adapted"]), rtol=1e-4, atol=1e-4)
    from peft import AutoPeftModelForCausalLM

    with pytest.raises(ValueError, match="load it with blocks.from_pretrained"):
        AutoPeftModelForCausalLM.from_pretrained("adapter")


LOAD = """
import sys, torch, blocks
from transformers import AutoModelForCausalLM
ids, expected = torch.load(sys.argv[1] + "/expected.pt")
torch.set_num_threads(int(sys.argv[2]))
assert torch.equal(blocks.from_pretrained(AutoModelForCausalLM, sys.argv[1])(ids).logits, expected)
"""


@pytest.mark.rare
@pytest.mark.pretrained
@pytest.mark.parametrize("design", rewiring.DESIGNS)
def test_smollm2_keeps_its_loss_trains_and_loads_in_a_new_process(transformers, design, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(rewiring.PRETRAINED, dtype=torch.float32)
    ids = rewiring.pretrained_batch()[:1, :64]
    before = model(ids, labels=ids).loss.item()
    optimizer, losses = torch.optim.AdamW(blocks.rewire(model, design).parameters(), 1e-5), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[0] == pytest.approx(before, abs=0.01)
    assert losses[2] < losses[1] < losses[0]
    model.save_pretrained(tmp_path)
    torch.save((ids, model(ids).logits.detach()), tmp_path / "expected.pt")
    run_python(LOAD, tmp_path, torch.get_num_threads())
