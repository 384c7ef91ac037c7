"""A rewired model's folder loads as that model by every route, or is refused."""

import copy
import json
import os
import pickle

import pytest
import torch
from conversion.test_rewire_pretraining import Derf, Encoder, pre
from conversion.test_rewire_transformers import IDS, logits
from helpers import ROOT, disturb, on_ranks, run_python, sampled
from surveys import pretrained
from surveys.families import tiny
from torch.testing import assert_close

import blocks

pytestmark = pytest.mark.slow
transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
PICTURE, PIXELS = SIZES | {"image_size": 8, "patch_size": 4}, torch.arange(384.0).sin().view(2, 3, 8, 8)
ADVICE = "load it with blocks.from_pretrained"


def test_a_family_that_builds_some_parameters_off_the_meta_device_loads(tmp_path):
    (model := blocks.rewire(tiny("diffllama"), "mhc")).save_pretrained(tmp_path)
    assert torch.equal(logits(blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)), logits(model))


def test_the_trainer_trains_saves_and_resumes(tmp_path):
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
    with pytest.raises(RuntimeError, match="was saved from mhc"):
        other = blocks.rewire(tiny("llama"), "post")
        train(other, tmp_path / "other", resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))


def own_ordering(at):
    return blocks.Ordering(norm_in=True, norm_out=at.sublayer == 1, residual_scale=1.5, layer_scale=0.5)


@pytest.mark.parametrize(
    "ordering", ["scaled_pre", "rezero", "gated", blocks.HyperConnections(streams=2), blocks.Ordering(gate=2)], ids=str
)
def test_a_folder_restores_the_model_and_refuses_a_plain_load(ordering, tmp_path):
    model = disturb(blocks.rewire(tiny("llama"), ordering), 0.1)
    for folder in tmp_path / "first", tmp_path / "second":
        model.save_pretrained(folder, max_shard_size="50KB")
        for kind in transformers.AutoModelForCausalLM, transformers.AutoModel:
            with pytest.raises(ValueError, match="trust_remote_code=True"):
                kind.from_pretrained(folder, trust_remote_code=False)
        with pytest.raises(ValueError, match=ADVICE):
            transformers.LlamaForCausalLM.from_pretrained(folder)
        loaded = blocks.from_pretrained(transformers.AutoModelForCausalLM, folder)
        assert type(loaded) is transformers.LlamaForCausalLM
        assert torch.equal(logits(loaded), logits(model))
        assert [own.requires_grad for own in loaded.parameters()] == [own.requires_grad for own in model.parameters()]
        model = pickle.loads(pickle.dumps(loaded))
    base = blocks.from_pretrained(transformers.AutoModel, folder, dtype=torch.bfloat16)
    assert_close(base(IDS)[0].float(), model.model(IDS)[0], rtol=0.1, atol=0.1)
    assert all((own.dtype == torch.float32) == (".design." in name) for name, own in base.named_parameters())


@pytest.mark.parametrize("ordering", ["post", "mhc"])
def test_the_auto_classes_load_it_with_trust(ordering, tmp_path):
    (model := disturb(blocks.rewire(tiny("llama"), ordering), 0.1)).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert torch.equal(logits(loaded), logits(model))
    base = transformers.AutoModel.from_pretrained(tmp_path, trust_remote_code=True, attn_implementation="eager")
    assert base.config._attn_implementation == "eager"
    assert_close(base(IDS)[0], model.model(IDS)[0], rtol=1e-4, atol=1e-4)
    loaded.save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert torch.equal(logits(again), logits(model))


def test_a_server_cannot_take_it_for_a_plain_model(tmp_path):
    """Servers go by the config's names, or build from the config and copy the weights in by key."""
    import safetensors.torch

    blocks.rewire(tiny("llama"), "post").save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "config.json").read_text())
    assert (stored["model_type"], stored["architectures"]) == ("addnorm_rewired", ["RewiredLlamaForCausalLM"])
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True)
    with pytest.raises(ValueError, match="cannot be built from its config alone"):
        transformers.AutoModel.from_config(config, trust_remote_code=True)
    with pytest.raises(RuntimeError, match="Unexpected key.*rewiring.wiring"):
        tiny("llama").load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    pickle.loads(pickle.dumps(config)).save_pretrained(tmp_path / "again")
    assert json.loads((tmp_path / "again/config.json").read_text()) == stored
    for _ in range(2):  # Saving must not take the guard away.
        with pytest.raises(ValueError, match=ADVICE):
            transformers.LlamaForCausalLM.from_pretrained(tmp_path, config=config)
        config.save_pretrained(tmp_path)


def test_saved_weights_have_their_true_shapes(tmp_path):
    import safetensors.torch

    (model := blocks.rewire(tiny("llama"), "post")).save_pretrained(tmp_path)
    assert_close(safetensors.torch.load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


def test_the_folders_config_is_of_the_family_and_keeps_what_the_user_changes(tmp_path):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    classifier = transformers.GPT2ForSequenceClassification(
        transformers.GPT2Config(**sizes, num_labels=3, pad_token_id=0)
    )
    blocks.rewire(classifier, "ihc").save_pretrained(tmp_path)
    config = transformers.AutoConfig.from_pretrained(tmp_path, trust_remote_code=True, resid_pdrop=0.25)
    assert isinstance(config, transformers.GPT2Config)
    assert (config.hidden_size, config.model_type) == (32, "addnorm_rewired")
    config.pooling, auto = "last", transformers.AutoModelForSequenceClassification
    loaded = auto.from_pretrained(tmp_path, config=config, trust_remote_code=True).config
    assert (loaded.pooling, loaded.resid_pdrop, loaded.model_type) == ("last", 0.25, "gpt2")
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        auto.from_pretrained(tmp_path, num_labels=5, trust_remote_code=True)
    assert len(blocks.from_pretrained(auto, tmp_path, num_labels=5, ignore_mismatched_sizes=True).score.weight) == 5


def test_the_models_own_config_does_not_get_a_plain_class_past_the_folder(tmp_path):
    (model := blocks.rewire(tiny("llama"), "post")).save_pretrained(tmp_path)
    for kind in transformers.AutoModelForCausalLM, transformers.LlamaForCausalLM:
        with pytest.raises(ValueError, match=ADVICE):
            kind.from_pretrained(tmp_path, config=model.config)
        assert torch.equal(logits(blocks.from_pretrained(kind, tmp_path, config=model.config)), logits(model))


def test_a_users_registered_family_is_still_built_from_a_rewired_config():
    class OwnConfig(transformers.LlamaConfig):
        model_type = "own_llama"

    class OwnModel(transformers.LlamaModel):
        config_class = OwnConfig

    transformers.AutoModel.register(OwnConfig, OwnModel)
    model = blocks.rewire(OwnModel(OwnConfig(**SIZES, vocab_size=20)), "post")
    plain = transformers.AutoModel.from_config(model.config)
    assert type(plain) is OwnModel
    assert not hasattr(plain.layers[0], "rewiring")


def test_a_rewired_model_does_not_name_the_plain_one_as_its_source(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    model = blocks.rewire(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), "post")
    assert {model.name_or_path, model.model.name_or_path, model.config._name_or_path} == {""}
    model.save_pretrained(tmp_path)
    assert blocks.from_pretrained(type(model), tmp_path).config._name_or_path == str(tmp_path)


def test_an_older_transformers_is_refused_before_any_training(monkeypatch):
    monkeypatch.setattr("blocks.rewiring.rewire.version", lambda name: "4.57.1")
    with pytest.raises(ValueError, match="transformers 4.57.1 could not load"):
        blocks.rewire(tiny("llama"), "post")


WRAPS = """
import pickle, sys, torch, transformers, blocks
methods = lambda: dict(vars(transformers.PreTrainedModel)), lambda: dict(vars(transformers.PreTrainedConfig))
before, layer = [own() for own in methods], torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
blocks.rewire(torch.nn.TransformerEncoder(layer, 1), "pre", example=(torch.randn(1, 2, 8),))
assert [own() for own in methods] == before
whole = pickle.load(open(sys.argv[1] + "/model.pickle", "rb"))
print([name for own, old in zip(methods, before) for name in own() if own()[name] is not old.get(name)])
whole.save_pretrained(sys.argv[1])
assert "peft" not in sys.modules
"""


def test_one_method_is_wrapped_and_only_for_a_model_of_that_library(tmp_path):
    whole = transformers.BertModel(transformers.BertConfig(**SIZES, vocab_size=128)).eval()
    blocks.rewire(whole.encoder, "pre", example=(torch.randn(1, 3, 32),))
    (tmp_path / "model.pickle").write_bytes(pickle.dumps(whole))
    assert run_python(WRAPS, tmp_path).splitlines()[0] == "['save_pretrained']"
    assert_close(blocks.from_pretrained(transformers.BertModel, tmp_path)(IDS)[0], whole(IDS)[0])


WITHOUT_THE_PACKAGE = """
import sys, transformers
sys.modules["blocks"] = None
try:
    transformers.AutoModel.from_pretrained(sys.argv[1], trust_remote_code=True)
except ImportError as error:
    print(error)
"""


def test_the_error_names_the_missing_package_and_our_loader_runs_no_code_of_the_folder(tmp_path):
    (model := blocks.rewire(tiny("llama"), "post")).save_pretrained(tmp_path)
    assert "rewired with addnorm" in run_python(WITHOUT_THE_PACKAGE, tmp_path)
    (tmp_path / "addnorm_rewired.py").write_text("raise SystemExit")
    assert torch.equal(logits(blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)), logits(model))


def test_it_loads_with_some_blocks_on_disk(tmp_path):
    (model := disturb(blocks.rewire(tiny("llama"), "mhc"), 0.1)).save_pretrained(tmp_path)
    places = dict.fromkeys(["lm_head", "model.embed_tokens", "model.norm", "model.rotary_emb"], "cpu")
    places |= {f"model.layers.{number}": "cpu" if number % 2 else "disk" for number in range(4)}
    options = {"device_map": places, "offload_folder": tmp_path / "offloaded"}
    offloaded = blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, **options)
    offloaded.save_pretrained(tmp_path / "again")
    for own in offloaded, blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "again"):
        assert_close(logits(own), logits(model))


def test_a_config_that_is_saved_apart_from_the_weights(tmp_path):
    (model := disturb(blocks.rewire(tiny("llama"), "post"), 0.1)).config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match=ADVICE):
        transformers.LlamaForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(logits(blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)), logits(model))
    transformers.LlamaForCausalLM(model.config).save_pretrained(tmp_path / "twin")
    copy.deepcopy(model.config).save_pretrained(tmp_path / "twin")
    with pytest.raises(ValueError, match="do not fit this ordering"):
        blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "twin")
    tiny("llama").config.save_pretrained(tmp_path)
    assert "addnorm" not in (tmp_path / "config.json").read_text()


@pytest.mark.parametrize("saved", [None, ["rewiring"]])
def test_an_adapter_loads_onto_its_own_wiring_only(saved, tmp_path):
    import peft

    def base():
        return blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path / "base")

    blocks.rewire(tiny("gemma2"), "pre").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(target_modules=["v_proj"], modules_to_save=saved, init_lora_weights=False)
    adapted, folder = peft.get_peft_model(base(), config), str(tmp_path / "adapter")
    expected = logits(adapted)
    adapted.load_state_dict(adapted.state_dict())
    adapted.save_pretrained(folder)
    (by_transformers := base()).load_adapter(folder)
    by_name = transformers.AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    for model in adapted, by_transformers, by_name:
        assert torch.equal(logits(model), expected)
    if saved:
        with pytest.raises(RuntimeError, match="was saved from pre"):
            peft.PeftModel.from_pretrained(blocks.rewire(tiny("gemma2"), "post"), folder)
        with pytest.raises(ValueError, match="was saved from pre"):
            blocks.rewire(tiny("gemma2"), "post").load_adapter(folder)
    with pytest.raises(ValueError, match="Rewire before you add an adapter"):
        blocks.rewire(peft.get_peft_model(tiny("llama"), config), "mhc", example=(IDS,))


def test_one_tower_of_clip(tmp_path):
    model = transformers.CLIPModel(transformers.CLIPConfig(text_config=SIZES, vision_config=PICTURE)).eval()
    disturb(blocks.rewire(model, "post", example={"input_ids": IDS, "pixel_values": PIXELS}), 0.1)
    model.save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=f"{ADVICE}|mismatch"):
        transformers.CLIPVisionModel.from_pretrained(tmp_path)
    with pytest.raises(ValueError, match="Load it with the class that saved it, and take any part from that"):
        blocks.from_pretrained(transformers.CLIPVisionModel, tmp_path)
    blocks.from_pretrained(transformers.CLIPModel, tmp_path).vision_model.save_pretrained(tmp_path / "tower")
    tower = blocks.from_pretrained(transformers.CLIPVisionModel, tmp_path / "tower")
    assert_close(tower(PIXELS).pooler_output, model.vision_model(PIXELS).pooler_output)


@pytest.mark.parametrize("rewires_the_whole", [True, False])
def test_the_language_model_of_llava_in_either_direction(rewires_the_whole, tmp_path):
    vision = transformers.CLIPVisionConfig(**PICTURE)
    config = transformers.LlavaConfig(vision_config=vision, text_config=tiny("llama").config, image_token_index=2)
    whole = transformers.LlavaForConditionalGeneration(config).eval()
    example = {"input_ids": torch.tensor([[2, 2, 2, 2, 3, 4]]), "pixel_values": PIXELS[:1]}
    if rewires_the_whole:
        blocks.rewire(whole, "mhc", example=example)
    else:
        blocks.rewire(whole.model.language_model, "post")
    disturb(whole, 0.1)
    for name, model, inputs in ("whole", whole, example), ("part", whole.model.language_model, {"input_ids": IDS}):
        model.save_pretrained(tmp_path / name)
        assert_close(blocks.from_pretrained(type(model), tmp_path / name)(**inputs)[0], model(**inputs)[0])
        with pytest.raises(ValueError, match=ADVICE):
            type(model).from_pretrained(tmp_path / name)


def test_a_model_of_diffusers_whose_norms_have_no_weights(tmp_path):
    kind = pytest.importorskip("diffusers").DiTTransformer2DModel
    model = kind(num_attention_heads=2, attention_head_dim=8, num_layers=2, sample_size=4, in_channels=3).eval()
    example = PIXELS[..., :4, :4], torch.tensor([1, 2]), torch.tensor([3, 4])
    disturb(blocks.rewire(model, "hc", example=example), 0.1).save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=ADVICE):
        kind.from_pretrained(tmp_path)
    loaded = blocks.from_pretrained(kind, tmp_path)
    assert torch.equal(loaded(*example)[0], model(*example)[0])
    from diffusers.training_utils import EMAModel

    alike = blocks.rewire(kind.from_config(model.config), "scaled_pre", example=example)  # It has the same parameters.
    with pytest.raises(ValueError, match="would save a plain model"):
        EMAModel(alike.parameters(), model_cls=kind, model_config=alike.config).save_pretrained(tmp_path)
    kind.from_config(loaded.config).save_pretrained(tmp_path)
    assert not hasattr(kind.from_pretrained(tmp_path).transformer_blocks[0], "rewiring")
    assert "addnorm" not in (tmp_path / "config.json").read_text()


def prune(layers):
    del layers[1::2]


def swap(layers):
    layers[0], layers[2] = layers[2], layers[0]


def append_a_plain_block(layers):
    layers.append(tiny("llama").model.layers[0])


def append_a_copy(layers):
    layers.append(copy.deepcopy(layers[1]))


@pytest.mark.parametrize("change", [prune, swap, append_a_plain_block, append_a_copy])
@pytest.mark.parametrize("ordering", ["post", "scaled_pre"])
def test_what_is_saved_is_the_live_model(ordering, change, tmp_path):
    model = disturb(blocks.rewire(tiny("llama"), ordering), 0.1)
    change(model.model.layers)
    model.config.num_hidden_layers = max(4, len(model.model.layers))
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)), logits(model))


def test_a_design_without_its_end_is_not_saved_and_a_model_from_its_config_is_plain(tmp_path):
    model = blocks.rewire(tiny("llama"), "mhc")
    (plain := transformers.AutoModelForCausalLM.from_config(model.config).eval()).save_pretrained(tmp_path)
    del model.model.layers[-1]
    with pytest.raises(RuntimeError, match="must stay the last"):
        model.save_pretrained(tmp_path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(plain))


def test_a_users_ordering_is_passed_again(tmp_path):
    model = disturb(blocks.rewire(tiny("llama"), own_ordering), 0.1)
    model.save_pretrained(tmp_path)

    def load(**options):
        return blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path, **options)

    assert torch.equal(logits(load(ordering=lambda at: own_ordering(at))), logits(model))
    with pytest.raises(ValueError, match="your own ordering, own_ordering. Pass it again as ordering="):
        load()
    with pytest.raises(ValueError, match="not the one that .* was rewired to"):
        load(ordering="sandwich")
    with pytest.raises(ValueError, match="not the one that .* was rewired to"):
        load(ordering=lambda at: blocks.Ordering(norm_in=True, norm_out=at.sublayer == 1, layer_scale=0.5))


def test_a_twin_of_the_same_config_stays_plain_and_an_owner_does_not(tmp_path):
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
        (('"format": 3', '"format": 4'), "from a newer addnorm"),
        ((r"{\"name", r"{\"class"), "is damaged"),
        (("base_model.layers", "base_model.h"), "does not have"),
    ],
)
def test_a_record_that_cannot_be_used_is_named(change, message, tmp_path):
    blocks.rewire(tiny("llama"), "post").save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text((tmp_path / "config.json").read_text().replace(*change))
    with pytest.raises(ValueError, match=message):
        blocks.from_pretrained(transformers.AutoModelForCausalLM, tmp_path)


def test_the_manuals_export_runs_with_torch_alone(tmp_path, monkeypatch):
    page = (ROOT / "docs/rewiring.md").read_text().partition("## Shipping without addnorm")[2]
    monkeypatch.chdir(tmp_path)
    model = disturb(blocks.rewire(tiny("llama"), "ihc")).eval()
    exec(page.partition("```python")[2].partition("```")[0], {"model": model, "ids": IDS[:1], "torch": torch})
    torch.save((IDS[:, :3], model(IDS[:, :3]).logits.detach()), "expected.pt")
    run_python("""
        import sys, torch
        sys.modules["blocks"] = sys.modules["transformers"] = None
        ids, expected = torch.load("expected.pt")
        torch.testing.assert_close(torch.export.load("model.pt2").module()(ids), expected, atol=1e-4, rtol=1e-4)
    """)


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

    by_name = AutoPeftModelForCausalLM.from_pretrained("adapter", trust_remote_code=True)
    assert torch.equal(logits(by_name), logits(names["adapted"]))


LOAD = """
import sys, torch, blocks
from transformers import AutoModelForCausalLM, pipeline
ids, expected = torch.load(sys.argv[1] + "/expected.pt")
torch.set_num_threads(int(sys.argv[2]))
assert torch.equal(blocks.from_pretrained(AutoModelForCausalLM, sys.argv[1])(ids).logits, expected)
generator = pipeline("text-generation", sys.argv[1], trust_remote_code=True)
assert torch.equal(generator.model(ids).logits, expected)
assert "Paris" in generator("The capital of France is", max_new_tokens=3, do_sample=False)[0]["generated_text"]
"""


@pytest.mark.rare
@pytest.mark.pretrained
@pytest.mark.parametrize("design", ["hc", "mhc", "attnres"])
def test_smollm2_keeps_its_loss_trains_and_loads_in_a_new_process(design, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(pretrained.NAME, dtype=torch.float32)
    ids = pretrained.batch()[:1, :64]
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
    transformers.AutoTokenizer.from_pretrained(pretrained.NAME).save_pretrained(tmp_path)
    torch.save((ids, model(ids).logits.detach()), tmp_path / "expected.pt")
    run_python(LOAD, tmp_path, torch.get_num_threads())


@pytest.mark.parametrize(
    "ordering, norm", [("pre", "dyt"), ("mhc", blocks.DyT(alpha=0.3)), ("post", "rms1p"), ("sandwich", Derf)], ids=str
)
def test_a_folder_restores_new_norms(ordering, norm, tmp_path):
    model, again = (
        disturb(blocks.rewire(tiny("llama"), ordering, norm=norm), 0.1),
        {"norm": Derf} if norm is Derf else {},
    )
    for folder in tmp_path / "first", tmp_path / "second":
        model.save_pretrained(folder)
        loaded = blocks.from_pretrained(transformers.AutoModelForCausalLM, folder, **again)
        assert torch.equal(logits(loaded), logits(model))
        assert [own.requires_grad for own in loaded.parameters()] == [own.requires_grad for own in model.parameters()]
        model = loaded
    assert torch.equal(blocks.from_pretrained(transformers.AutoModel, folder, **again)(IDS)[0], model.model(IDS)[0])
    with pytest.raises(ValueError, match="do not fit|is not the one"):
        blocks.from_pretrained(transformers.AutoModel, folder, norm="rms")
    if norm is Derf:
        with pytest.raises(ValueError, match="your own norm, Derf. Pass it again as norm="):
            blocks.from_pretrained(transformers.AutoModel, folder)


class WithFunctions(transformers.PreTrainedModel):
    config_class = transformers.LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.encoder = Encoder(pre)
        self.post_init()

    def forward(self, ids):
        return self.encoder(ids)


@pytest.mark.parametrize("ordering, norm", [("post", None), ("ihc", "rms")])
def test_a_folder_restores_norm_functions(ordering, norm, tmp_path):
    ids = IDS % 20
    model = blocks.rewire(WithFunctions(transformers.LlamaConfig()), ordering, norm=norm, example=(ids,))
    disturb(model).eval().save_pretrained(tmp_path)
    loaded = blocks.from_pretrained(WithFunctions, tmp_path)
    assert torch.equal(loaded(ids), model(ids))
    assert not loaded.encoder.gain.requires_grad


def load_sharded(rank, folder, expected):
    from torch.distributed.tensor import DTensor
    from transformers.distributed import DistributedConfig

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    options = {"distributed_config": DistributedConfig(fsdp_size=2), "trust_remote_code": True}
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert all(isinstance(own, DTensor) for own in model.model.layers.parameters())
    assert_close(logits(model), expected)
    model(IDS, labels=IDS).loss.backward()
    assert all(own.grad is not None for own in model.parameters() if own.requires_grad)
    model.save_pretrained(folder / "again")


@pytest.mark.parametrize("ordering", sampled(["post", "ihc"], "ihc"))
def test_transformers_own_fsdp_loads_and_saves_it(ordering, tmp_path):
    (model := disturb(blocks.rewire(tiny("llama"), ordering), 0.1)).save_pretrained(tmp_path)
    on_ranks(2, tmp_path, load_sharded, tmp_path, logits(model))
    assert torch.equal(logits(blocks.from_pretrained(type(model), tmp_path / "again")), logits(model))
