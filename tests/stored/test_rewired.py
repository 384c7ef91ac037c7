"""Rewired models, as the first format of their record stored them in tests/stored/format_rewired1, still open."""

import pytest
import torch
from helpers import ROOT
from stored.comparing import OUTPUT_TOLERANCE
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
