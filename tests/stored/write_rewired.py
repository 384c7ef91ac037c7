"""Writes rewired models as a release stores them: `python tests/stored/write_rewired.py FOLDER`. Never change those."""

import sys
from pathlib import Path

import torch
import transformers

import blocks

SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"max_position_embeddings": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ORDERINGS = {
    "llama": blocks.ManifoldHyperConnections(streams=2),
    "bert": "sandwich",
    "olmo2": blocks.Ordering(norm_out=True, gate=0.5),
}

if __name__ == "__main__":
    folder, ids, stored = Path(sys.argv[1]), torch.arange(1, 7)[None], {}
    torch.manual_seed(0)
    for family, ordering in ORDERINGS.items():
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **SIZES)).eval()
        for parameter in blocks.rewire(model, ordering).parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.3)
        model.save_pretrained(folder / family)
        stored[family] = {"model": model, "ids": ids, "output": model(ids)[0].detach()}
    torch.save(stored, folder / "pickles.pt")
