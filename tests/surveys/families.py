"""Tiny random models of transformers' families of causal language models."""

import importlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

WIDTH, DEPTH, VOCABULARY, MOST_PARAMETERS = 32, 4, 128, 3e6
# The value for each of the keys under which configs hold a size.
SIZES = {
    VOCABULARY: "vocab_size",
    WIDTH: "hidden_size word_embed_proj_dim",
    64: "max_position_embeddings",
    48: "intermediate_size ffn_dim decoder_ffn_dim",
    16: "moe_intermediate_size shared_expert_intermediate_size",
    8: "head_dim kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim mamba_d_state mamba_chunk_size",
    4: "num_hidden_layers decoder_layers num_attention_heads decoder_attention_heads rotary_dim "
    "num_experts num_local_experts n_routed_experts",
    2: "num_key_value_heads num_experts_per_tok eos_token_id",
    1: "n_group topk_group first_k_dense_replace bos_token_id",
    0: "pad_token_id",
}


def tiny(family: str) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    usual = AutoConfig.for_model(family)
    sizes = {key: size for size, keys in SIZES.items() for key in keys.split() if hasattr(usual, key)}
    if "kv_lora_rank" in sizes:  # Latent attention does not group its heads.
        sizes["num_key_value_heads"] = 4
    if isinstance(getattr(type(usual), "head_dim", None), property):
        del sizes["head_dim"]
    config = AutoConfig.for_model(family, **sizes)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size >= MOST_PARAMETERS or config.hidden_size != WIDTH:
        raise ValueError(f"{family} does not shrink by the common keys.")
    torch.manual_seed(0)
    return disturbed(AutoModelForCausalLM.from_config(config, dtype=torch.float32))


def disturbed(model: Any) -> Any:
    """The model in eval mode. Every parameter is disturbed, because gains of 1 would hide a wrong wiring."""
    for parameter in model.parameters():
        parameter.detach().add_(torch.randn_like(parameter), alpha=0.05)
    return model.eval()


def every_family() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def those_that_shrink(families: Iterable[str]) -> Iterator[tuple[str, Any]]:
    for family in families:
        try:
            model = tiny(family)
            with torch.no_grad():
                runs = model(input_ids=torch.arange(3, 13).view(2, 5)).logits.isfinite().all()
        except Exception:  # Its config has other keys, or it needs another package.
            continue
        if runs:
            yield family, model


def norm_classes(files: str = "*") -> list[nn.Module]:
    """One of each class with RMSNorm or LayerNorm in its name that builds from a width and runs on [2, 32, 32]."""
    import transformers

    norms = []
    for path in sorted(Path(transformers.__file__).parent.glob(f"models/{files}/modeling_*.py")):
        for name in re.findall(r"^class (\w*(?:RMSNorm|LayerNorm)\w*)\(", path.read_text("utf-8"), re.MULTILINE):
            try:
                norm = getattr(importlib.import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)(32)
                for parameter in norm.parameters():
                    nn.init.normal_(parameter)
                norm(torch.randn(2, 32, 32))
            except Exception:  # It needs a config, another input or another package.
                continue
            norms.append(norm)
    return norms
