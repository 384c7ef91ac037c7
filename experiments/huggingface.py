"""`architecture=huggingface`: a family of transformers at the run's size, rewired to the run's ordering.

Runs are named after `build`'s import path, so it has to stay here.
"""

from typing import Any

import torch
from torch import Tensor, nn

import blocks
from blocks.design import OrderingLike
from blocks.residual import resolve

from .errors import UserError, require_transformers

# The value, output and feed-forward weights, under the names that Llama and most of its relatives give them.
SCALED_WEIGHTS = ["*.v_proj.weight", "*.o_proj.weight", "mlp.*_proj.weight"]
FEED_FORWARD_KEYS = "intermediate_size", "ffn_dim", "n_inner"


class Logits(nn.Module):
    """Maps ids [batch, tokens] to logits. `model` is the model of transformers, which can be saved and can generate."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: Tensor) -> Tensor:
        return self.model(input_ids=ids, use_cache=False).logits


def build(
    vocabulary_size: int,
    context: int,
    dim: int,
    depth: int,
    ordering: OrderingLike,
    norm: Any,
    family: str,
    heads: int,
    ff_dim: int | None,
    scaled_weights: list[str] | None = None,
    final_norm: str | list[str] | None = None,
    **further: Any,
) -> Logits:
    """The family keeps its own initialisation, and its own norm if `norm` is empty."""
    require_transformers("it")
    from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

    if family not in CONFIG_MAPPING:
        raise UserError(f"architecture.family={family} is no model_type of transformers, such as llama or qwen3.")
    usual = AutoConfig.for_model(family)
    if unknown := [key for key in further if not hasattr(usual, key)]:
        raise UserError(f"{type(usual).__name__} has no key {unknown[0]}.")
    if dim % heads:
        raise UserError(f"model.heads={heads} must divide model.dim={dim}.")
    sizes = {
        "vocab_size": vocabulary_size,
        "hidden_size": dim,
        "num_hidden_layers": depth,
        "num_attention_heads": heads,
    }
    if missing := [key for key in sizes if not hasattr(usual, key)]:
        raise UserError(f"{type(usual).__name__} has no {missing[0]}, so it cannot be built at the run's size.")

    optional: dict[str, Any] = {"max_position_embeddings": context, "num_key_value_heads": heads}
    optional |= {"head_dim": dim // heads} | dict.fromkeys(FEED_FORWARD_KEYS, ff_dim or 4 * dim)
    optional |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"])  # The lab's ids mean something else.
    optional |= {key: 0.0 for key, value in vars(usual).items() if "drop" in key and isinstance(value, float)}
    optional = {key: value for key, value in optional.items() if _can_be_set(usual, key)}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes | optional | further))
    names = scaled_weights or (SCALED_WEIGHTS if _scales_weights(ordering, dim, depth) else None)
    return Logits(blocks.rewire(model, ordering, norm=norm or None, scaled_weights=names, final_norm=final_norm))


def _can_be_set(config: Any, key: str) -> bool:
    return hasattr(config, key) and not isinstance(getattr(type(config), key, None), property)


def _scales_weights(ordering: OrderingLike, dim: int, depth: int) -> bool:
    """The names need fit the family only if they are used."""
    with torch.random.fork_rng(devices=[]):
        step = resolve(ordering, blocks.Site(dim, "layer", layer=depth - 1, depth=depth, sublayer=0, sublayers=1))
    return (step.terms if isinstance(step, blocks.Design) else step).init_scale != 1
