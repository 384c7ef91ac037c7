"""Writes rewired models as a release stores them: `python tests/stored/write_rewired.py FOLDER`. Never change those."""

import sys
from pathlib import Path

import torch

import blocks

SIZES = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 8, "max_position_embeddings": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GEMMA, PICTURE = TEXT | {"num_key_value_heads": 2, "head_dim": 4}, SIZES | {"image_size": 4, "patch_size": 2}
# Those whose wiring depends on more than their ordering: a norm on the branch, a LayerScale, and no final norm.
CASES = {
    "gemma2-pre": ("gemma2", GEMMA, "pre"),
    "gemma2-sandwich": ("gemma2", GEMMA, "sandwich"),
    "gemma2-branch": ("gemma2", GEMMA, "branch"),
    "gemma2-mhc": ("gemma2", GEMMA, "mhc"),
    "dinov2-sandwich": ("dinov2", PICTURE, "sandwich"),
    "clip-hc": ("clip_vision_model", PICTURE, "hc"),
    "clip-attnres": ("clip_vision_model", PICTURE, "attnres"),
    "clip-post": ("clip_vision_model", PICTURE, "post"),
}


def rewired(case):
    import transformers

    family, sizes, ordering = CASES[case]
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(family, **sizes)).eval()
    x = torch.arange(1, 7)[None] if "vocab_size" in sizes else torch.arange(48.0).sin().view(1, 3, 4, 4)
    return blocks.rewire(model, ordering, example=(x,)), x


def outputs(model, x):
    return [value.detach() for value in model(x).values() if isinstance(value, torch.Tensor)]


def write_adapter(folder):
    import peft
    import transformers

    config = peft.LoraConfig(r=1, target_modules=["v_proj"], modules_to_save=["rewiring"], init_lora_weights=False)
    adapted = peft.get_peft_model(blocks.from_pretrained(transformers.AutoModel, folder / "gemma2-mhc"), config)
    adapted.save_pretrained(folder / "adapter")
    (folder / "adapter/README.md").unlink()
    torch.save(outputs(adapted, torch.arange(1, 7)[None]), folder / "adapter/outputs.pt")


if __name__ == "__main__":
    folder, stored = Path(sys.argv[1]), {}
    torch.manual_seed(0)
    for case in CASES:
        model, x = rewired(case)
        for parameter in model.parameters():
            parameter.detach().add_(torch.randn_like(parameter), alpha=0.3)
        model.save_pretrained(folder / case)
        stored[case] = {"model": model, "state": model.state_dict(), "outputs": outputs(model, x)}
    torch.save(stored, folder / "cases.pt")
    write_adapter(folder)
