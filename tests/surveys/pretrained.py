"""A small pretrained model, and its loss right after rewiring."""

import copy
import pydoc_data.topics

import torch
from torch import Tensor

import blocks

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def batch() -> Tensor:
    """Four rows of 128 tokens, from some English that Python comes with."""
    from transformers import AutoTokenizer

    text = " ".join(pydoc_data.topics.topics["types"].split())[:5000]
    return AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0, :512].view(4, 128)


@torch.no_grad()
def losses(dtype: torch.dtype, orderings: list[str]) -> dict[str, float]:
    from transformers import AutoModelForCausalLM

    plain, ids = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype), batch()
    found = {"as it is": plain(ids, labels=ids).loss.item()}
    for ordering in orderings:
        found[ordering] = blocks.rewire(copy.deepcopy(plain), ordering)(ids, labels=ids).loss.item()
    return found
