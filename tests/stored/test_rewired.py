"""Rewired models, as the releases stored them in tests/stored/format_rewired1 and format_rewired2, still open."""

import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from helpers import ROOT
from stored.comparing import OUTPUT_TOLERANCE
from stored.kinds import Averaging
from stored.write_rewired import CASES, FORMAT_1, FORMAT_2, IDS, MOVED, SCRIPTS, outputs, plain, rewired, script
from torch.testing import assert_close

import blocks

FIRST, SECOND = (ROOT / f"tests/stored/format_rewired{number}" for number in (1, 2))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert", "olmo2"])
def test_a_folder_and_a_pickle_give_the_same_outputs(family):
    from transformers import AutoModel

    stored = torch.load(FIRST / "pickles.pt", weights_only=False)[family]
    for model in stored["model"], blocks.from_pretrained(AutoModel, FIRST / family):
        assert_close(model(stored["ids"])[0], stored["output"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_folder_a_pickle_and_a_state_dict_compute_what_they_did_and_are_saved_again(case, tmp_path):
    from transformers import AutoModel

    folder, own = FIRST if case in FORMAT_1 else SECOND, {"ordering": Averaging} if case == "llama-own" else {}
    stored = torch.load(folder / ("moved.pt" if case in MOVED else "cases.pt"), weights_only=False)[case]
    x = plain(case)[1]

    def from_a_state_dict(state):
        model = rewired(case)[0]
        if case in FORMAT_2:
            model.load_state_dict(state)
            return model
        with pytest.raises(RuntimeError, match=r"blocks.legacy.load_rewired\(model, ordering, state_dict\)"):
            model.load_state_dict(state)
        return blocks.legacy.load_rewired(plain(case)[0], CASES[case][2], state, example=(x,))

    from_a_folder = blocks.from_pretrained(AutoModel, folder / case, **own)
    for model in stored["model"], from_a_folder, from_a_state_dict(stored["state"]):
        model.save_pretrained(tmp_path)
        pickled, anew = pickle.loads(pickle.dumps(model)), from_a_state_dict(model.state_dict())
        for version in model, pickled, anew, blocks.from_pretrained(AutoModel, tmp_path, **own):
            assert_close(outputs(version, x), stored["outputs"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
def test_empty_memory_is_not_taken_for_a_folders_wiring(monkeypatch):
    from transformers import AutoModel

    stale, empty_like = script("hc").state_dict()["layers.0.rewiring.wiring"], torch.empty_like

    def reused(like, **options):
        return stale.clone() if like.shape == stale.shape else empty_like(like, **options)

    stored = torch.load(FIRST / "pickles.pt", weights_only=False)["llama"]
    monkeypatch.setattr(torch, "empty_like", reused)
    model = blocks.from_pretrained(AutoModel, FIRST / "llama")
    assert_close(model(stored["ids"])[0], stored["output"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
def test_a_folders_own_code_loads_it(tmp_path, monkeypatch):
    from transformers import AutoModel

    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    model = AutoModel.from_pretrained(SECOND / "llama-ihc", trust_remote_code=True)
    expected = torch.load(SECOND / "cases.pt", weights_only=False)["llama-ihc"]["outputs"]
    assert_close(outputs(model, IDS), expected, rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("base", [FIRST / "gemma2-mhc", SECOND / "llama-ihc"], ids=lambda base: base.name)
def test_an_adapter_by_every_route(base, tmp_path, monkeypatch):
    from peft import PeftModel
    from transformers import AutoModel

    monkeypatch.chdir(base.parent)  # The adapter names its base by a relative path.
    blocks.from_pretrained(AutoModel, base).save_pretrained(tmp_path)
    models = [PeftModel.from_pretrained(blocks.from_pretrained(AutoModel, own), "adapter") for own in (base, tmp_path)]
    models.append(blocks.from_pretrained(AutoModel, base))
    models[-1].load_adapter("adapter")
    if base.parent == SECOND:
        models.append(AutoModel.from_pretrained("adapter", trust_remote_code=True))
    for model in models:
        assert_close(outputs(model, IDS), torch.load("adapter/outputs.pt"), rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
def test_a_folders_weights_load_as_a_state_dict_as_when_the_trainer_resumes():
    from safetensors.torch import load_file

    model, x = rewired("llama-ihc")
    model.load_state_dict(load_file(SECOND / "llama-ihc/model.safetensors"))
    expected = torch.load(SECOND / "cases.pt", weights_only=False)["llama-ihc"]["outputs"]
    assert_close(outputs(model, x), expected, rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.parametrize("case", SCRIPTS)
def test_a_users_own_model_as_a_pickle_on_the_meta_device_and_as_a_state_dict(case, garbage):
    stored, built = torch.load(SECOND / "scripts.pt", weights_only=False)[case], script(case)
    late = stored["meta"].to_empty(device="cpu")
    assert_close(dict(blocks.residual_parameters(late)), dict(blocks.residual_parameters(built)))
    for model in late, built:
        model.load_state_dict(stored["state"])
    for model in late, built, stored["model"]:
        assert_close(model(IDS), stored["output"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_distributed_checkpoint():
    model = script("post")
    dcp.load(state := model.state_dict(), checkpoint_id=SECOND / "distributed")
    model.load_state_dict(state)
    expected = torch.load(SECOND / "scripts.pt", weights_only=False)["post"]["output"]
    assert_close(model(IDS), expected, rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
def test_an_adapter_whose_design_moved_the_norms_loads_onto_a_base_with_those_rules(tmp_path):
    import peft
    from transformers import AutoModel

    config = peft.LoraConfig(r=1, target_modules=["v_proj"], modules_to_save=["rewiring"], init_lora_weights=False)
    older = blocks.from_pretrained(AutoModel, SECOND / "olmo2-ihc")
    weights = {key: own.clone() for key, own in older.state_dict().items() if ".rewiring." not in key}
    (adapted := peft.get_peft_model(older, config)).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(RuntimeError, match="rewire_as_in_0_3"):
        peft.PeftModel.from_pretrained(rewired("olmo2-ihc")[0], tmp_path)
    (base := plain("olmo2-ihc")[0]).load_state_dict(weights)
    blocks.legacy.rewire_as_in_0_3(base, CASES["olmo2-ihc"][2])
    assert_close(outputs(peft.PeftModel.from_pretrained(base, tmp_path), IDS), outputs(adapted, IDS))
