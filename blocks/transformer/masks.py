"""Checks attention's masks, and applies them. As in `nn.Transformer`, True hides a token and a float is added."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from ..checks import not_a_tensor
from ..kernels.reference_only import why_reference_only

PIECE = 256  # Queries.


@torch.fx.wrap
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    padding_mask: Tensor | None,
    causal: bool,
    attn_mask: Tensor | None = None,
    start: int = 0,
    grouped: bool = False,
) -> Tensor:
    """Attention for [..., heads, tokens, d]. The first `start` keys are those of earlier tokens, from a cache."""
    if padding_mask is None and attn_mask is None and start == 0:
        return F.scaled_dot_product_attention(query, key, value, is_causal=causal, enable_gqa=grouped)
    if causal and attn_mask is None and not why_reference_only(query, key, value) and query.shape[-2] > 2 * PIECE:
        return _in_pieces(query, key, value, padding_mask, start, grouped)
    visible = torch.ones(1, key.shape[-2], dtype=torch.bool, device=key.device)
    if causal:
        visible = visible.expand(query.shape[-2], -1).tril(start)
    if padding_mask is not None:
        visible = visible & ~padding_mask[..., None, None, :]
    if attn_mask is None:
        mask = visible
    elif (attn_mask := _for_each_head(attn_mask, query, key)).dtype == torch.bool:
        mask = visible & ~attn_mask
    else:
        mask = torch.where(visible, attn_mask.to(query.dtype), -math.inf)
    return F.scaled_dot_product_attention(query, key, value, mask, enable_gqa=grouped)


def _in_pieces(query: Tensor, key: Tensor, value: Tensor, padding: Tensor | None, start: int, grouped: bool) -> Tensor:
    """Causal attention for a few queries at a time, since a mask for them all would take quadratic memory."""
    padding = None if padding is None else padding.clone()  # The backward pass reads it, and the caller may reuse it.

    def piece(first: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        end = start + first + PIECE
        seen = key[..., :end, :], value[..., :end, :], None if padding is None else padding[..., :end]
        return attend(query[..., first : first + PIECE, :], *seen, True, None, start + first, grouped)

    # The backward pass would keep every piece's mask, so it makes each again instead. The largest comes first, so that
    # the others fit into the memory that it frees.
    run = (
        partial(checkpoint, piece, use_reentrant=False, preserve_rng_state=False) if torch.is_grad_enabled() else piece
    )
    pieces = [run(first, query, key, value) for first in reversed(range(0, query.shape[-2], PIECE))]
    return torch.cat(pieces[::-1], -2)


def _for_each_head(mask: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """The mask in a shape that broadcasts to the scores, [..., heads, queries, keys]."""
    if not isinstance(mask, Tensor):
        raise not_a_tensor("attn_mask", mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask must be bool, True where hidden, or a float to add to scores, got {mask.dtype}.")
    heads, pairs = query.shape[:-2], (query.shape[-2], key.shape[-2])
    if not torch.jit.is_tracing():
        leading = mask.shape[:-2]
        is_flat = len(leading) == 1 and leading[0] == math.prod(heads)
        broadcasts = len(leading) == len(heads) and all(own in (1, heads[axis]) for axis, own in enumerate(leading))
        if mask.shape[-2:] != pairs or not (not leading or is_flat or broadcasts):
            raise ValueError(
                f"attn_mask must be [tokens, cached and new tokens], {pairs}, got {tuple(mask.shape)}. Before those "
                f"it may have an axis of batch * heads = {math.prod(heads)}, or axes that broadcast to {tuple(heads)}."
            )
    return mask.unflatten(0, heads) if mask.dim() == 3 and len(heads) > 1 else mask


@torch.fx.wrap
def check_padding(mask: Tensor | None, tokens: Tensor, name: str = "padding_mask") -> None:
    if mask is None or torch.jit.is_tracing():  # Sizes are tensors there, and comparing them warns.
        return
    if not isinstance(mask, Tensor):
        raise not_a_tensor(name, mask)
    if mask.dtype != torch.bool:
        advice = "Pass an encoder's output as memory=" if mask.dim() == tokens.dim() else "Try `mask == 0`"
        raise TypeError(f"{name} must be bool, True at padding, got {mask.dtype}. {advice}.")
    if mask.shape != tokens.shape[:-1]:
        raise ValueError(f"{name} must be [batch, tokens], {tuple(tokens.shape[:-1])}, got {tuple(mask.shape)}.")


@torch.fx.wrap
def checked_memory(memory: Any, padding_mask: Tensor | None, x: Tensor) -> Tensor:
    if memory is None:
        raise ValueError("This block has cross-attention, so it needs memory=, the encoder's output.")
    if not isinstance(memory, Tensor):
        raise not_a_tensor("memory", memory)
    if torch.jit.is_tracing():
        return memory
    if memory.dim() != x.dim() or memory.shape[:-2] != x.shape[:-2] or memory.shape[-1] != x.shape[-1]:
        raise ValueError(f"memory must have the batch and width of x, {tuple(x.shape)}, got {tuple(memory.shape)}.")
    check_padding(padding_mask, memory, "memory_padding_mask")
    return memory
