"""Rewired models, as the first format of their record stored them in tests/stored/format_rewired1, still open."""

import pytest
import torch
from helpers import ROOT
from stored.comparing import OUTPUT_TOLERANCE
from stored.write_rewired import CASES, outputs, rewired
from torch.testing import assert_close

import blocks

FOLDER = ROOT / "tests/stored/format_rewired1"


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert", "olmo2"])
def test_a_folder_and_a_pickle_give_the_same_outputs(family):
    from transformers import AutoModel

    stored = torch.load(FOLDER / "pickles.pt", weights_only=False)[family]
    for model in stored["model"], blocks.from_pretrained(AutoModel, FOLDER / family):
        assert_close(model(stored["ids"])[0], stored["output"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_wiring_that_has_since_changed_computes_what_it_did_and_is_saved_again(case, tmp_path):
    from transformers import AutoModel

    stored = torch.load(FOLDER / "cases.pt", weights_only=False)[case]
    from_a_state_dict, x = rewired(case)
    from_a_state_dict.load_state_dict(stored["state"])
    for model in stored["model"], blocks.from_pretrained(AutoModel, FOLDER / case), from_a_state_dict:
        model.save_pretrained(tmp_path)
        anew = rewired(case)[0]
        anew.load_state_dict(model.state_dict())
        for own in model, anew, blocks.from_pretrained(AutoModel, tmp_path):
            assert_close(outputs(own, x), stored["outputs"], rtol=0, atol=OUTPUT_TOLERANCE)


@pytest.mark.slow
def test_an_adapter():
    from peft import PeftModel
    from transformers import AutoModel

    model = PeftModel.from_pretrained(blocks.from_pretrained(AutoModel, FOLDER / "gemma2-mhc"), FOLDER / "adapter")
    expected = torch.load(FOLDER / "adapter/outputs.pt")
    assert_close(outputs(model, torch.arange(1, 7)[None]), expected, rtol=0, atol=OUTPUT_TOLERANCE)
