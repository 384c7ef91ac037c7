"""Writes rewired models as a release stores them: `PYTHONPATH=tests python -m stored.write_rewired FOLDER`.

Once its release is out, nothing in FOLDER may change.
"""

import sys
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from stored import kinds
from torch import nn
from torch.nn import functional as F

import blocks

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 8, "max_position_embeddings": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA, PICTURE = TEXT | {"num_key_value_heads": 2, "head_dim": 4}, SIZES | {"image_size": 4, "patch_size": 2}
# Those of format 1 whose wiring depends on more than their ordering: a norm on the branch, a LayerScale, no final norm.
FORMAT_1 = {
    "gemma2-pre": ("gemma2", GEMMA, "pre"),
    "gemma2-sandwich": ("gemma2", GEMMA, "sandwich"),
    "gemma2-branch": ("gemma2", GEMMA, "branch"),
    "gemma2-mhc": ("gemma2", GEMMA, "mhc"),
    "dinov2-sandwich": ("dinov2", PICTURE, "sandwich"),
    "clip-hc": ("clip_vision_model", PICTURE, "hc"),
    "clip-attnres": ("clip_vision_model", PICTURE, "attnres"),
    "clip-post": ("clip_vision_model", PICTURE, "post"),
}
# A design, a bypassed final norm, an added one, new norms, and a user's design that has no `reset_parameters`.
FORMAT_2 = {
    "llama-ihc": ("llama", TEXT, blocks.IdentityHyperConnections(streams=2)),
    "gemma2-post": ("gemma2", GEMMA, "post"),
    "bert-sandwich": ("bert", TEXT, "sandwich"),
    "llama-dyt": ("llama", TEXT, "pre", "dyt"),
    "llama-own": ("llama", TEXT, kinds.Averaging),
}
# Under the rules of format 2, a design moved the norms of the branches.
MOVED = {"olmo2-ihc": ("olmo2", TEXT, blocks.IdentityHyperConnections(streams=2))}
CASES = FORMAT_1 | FORMAT_2 | MOVED
IDS = torch.arange(1, 7)[None]


def plain(case):
    import transformers

    family, sizes, *_ = CASES[case]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()
    return model, IDS if "vocab_size" in sizes else torch.arange(48.0).sin().view(1, 3, 4, 4)


def rewired(case):
    (model, x), (_, _, ordering, *norm) = plain(case), CASES[case]
    return blocks.rewire(model, ordering, example=(x,), norm=norm[0] if norm else None), x


def outputs(model, x):
    return [value.detach() for value in model(x).values() if isinstance(value, torch.Tensor)]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.first, self.second = kinds.OwnRMSNorm("input"), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        x = x + self.first(self.norm(x)).tanh()
        return x + self.second(F.rms_norm(x, (8,)))


class Script(nn.Module):
    """A model from a user's own script. Some of its norms are functions, the final one among them."""

    def __init__(self):
        super().__init__()
        self.words, self.layers, self.head = nn.Embedding(8, 8), nn.ModuleList([Block(), Block()]), nn.Linear(8, 8)

    def forward(self, ids):
        x = self.words(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(F.rms_norm(x, (8,)))


SCRIPTS = {
    "hc": ("hc", None),
    "post": ("post", None),
    "sandwich": ("sandwich", None),
    "own norm": ("pre", nn.LayerNorm),
}


def script(case):
    ordering, norm = SCRIPTS[case]
    return blocks.rewire(Script(), ordering, norm=norm, example=(IDS,))


def disturbed(model):
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.3)
    return model


def write_models_of_transformers(folder, cases=FORMAT_2, name="cases.pt"):
    stored = {}
    for case in cases:
        model, x = rewired(case)
        disturbed(model).save_pretrained(folder / case)
        stored[case] = {"model": model, "state": model.state_dict(), "outputs": outputs(model, x)}
    torch.save(stored, folder / name)


def write_adapter(folder):
    import peft
    import transformers

    config = peft.LoraConfig(r=1, target_modules=["v_proj"], modules_to_save=["rewiring"], init_lora_weights=False)
    base = blocks.from_pretrained(transformers.AutoModel, folder / "llama-ihc")
    base.name_or_path = "llama-ihc"
    adapted = peft.get_peft_model(base, config)
    for parameter in filter(lambda own: own.requires_grad, adapted.parameters()):
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.3)
    adapted.save_pretrained(folder / "adapter")
    (folder / "adapter/README.md").unlink()
    torch.save(outputs(adapted, IDS), folder / "adapter/outputs.pt")


def write_scripts(folder):
    stored = {}
    for case in SCRIPTS:
        model = disturbed(script(case))
        with torch.device("meta"):
            empty = script(case)
        stored[case] = {"model": model, "meta": empty, "state": model.state_dict(), "output": model(IDS).detach()}
    torch.save(stored, folder / "scripts.pt")
    dcp.save(stored["post"]["state"], checkpoint_id=folder / "distributed")


if __name__ == "__main__":
    from stored import write_rewired  # Pickles must not name `__main__`.

    folder = Path(sys.argv[1])
    torch.manual_seed(0)
    write_models_of_transformers(folder)
    write_models_of_transformers(folder, MOVED, "moved.pt")
    write_adapter(folder)
    write_rewired.write_scripts(folder)
