"""What attention remembers of earlier tokens while a stack decodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

from ..private import version_of


class Past(NamedTuple):
    """Keys and values are [batch, heads, tokens, d]. `padding` is None until a call brings a mask."""

    key: Tensor
    value: Tensor
    padding: Tensor | None


class Memory(NamedTuple):
    """The encoder's output, with the keys and values that cross-attention made of it."""

    tokens: Tensor
    key: Tensor
    value: Tensor
    padding: Tensor | None
    stamp: int | Tensor | None = None
    """Of the tokens, when the keys and values were made."""

    def is_of(self, tokens: Tensor) -> bool:
        """Whether the keys and values are known to belong to this very tensor, as it is now."""
        if tokens is not self.tokens or self.stamp is None or torch.compiler.is_compiling():
            return False
        if isinstance(self.stamp, Tensor):
            return torch.equal(tokens, self.stamp)
        return not tokens.is_inference() and self.stamp == version_of(tokens)

    def padding_for(self, tokens: Tensor) -> Tensor | None:
        """The padding holds for equal values too, because a copied or unpickled cache has a copy of the memory."""
        if self.padding is None or tokens is self.tokens:
            return self.padding
        if tokens.shape != self.tokens.shape or tokens.device != self.tokens.device:
            return None
        return self.padding & (tokens == self.tokens).all()  # A compiler could not follow a branch on the values.


def stamp_of(tokens: Tensor) -> int | Tensor | None:
    """What shows a later change in place: PyTorch's count of those, or a copy where it does not count them."""
    if torch.compiler.is_compiling():
        return None
    return tokens.clone() if tokens.is_inference() else version_of(tokens)


class BlockCache:
    """One block's part of a cache. It is no dict or dataclass, because FSDP would pass the block a copy of those."""

    def __init__(self) -> None:
        self.past: Past | None = None
        self.memory: Memory | None = None

    @property
    def length(self) -> int:
        """The number of tokens that the block has been fed, padding included."""
        return 0 if self.past is None else self.past.key.shape[-2]


@torch.fx.wrap
def part_for(cache: Any, layer: int, depth: int) -> BlockCache | None:
    if cache is None:
        return None
    if not isinstance(cache, list) or len(cache) != depth:
        raise TypeError(f"cache must come from new_cache() of this stack, which has {depth} blocks.")
    return cache[layer]


@torch.fx.wrap
def first_place(cache: Any, causal: bool, attn_mask: Tensor | None) -> int:
    """The place in the sequence of the first new token."""
    if cache is None:
        return 0
    if not isinstance(cache, BlockCache):
        raise TypeError(f"Block i takes cache[i] of a cache from stack.new_cache(), got {type(cache).__name__}.")
    if not torch.compiler.is_compiling() and ModuleTracker().is_bw:
        raise RuntimeError(
            "Checkpointing runs a block twice, which would add its tokens to the cache twice. "
            "Do not checkpoint a call with a cache."
        )
    if not causal and attn_mask is None:
        raise ValueError(
            "Cached tokens cannot see later ones, so the result would differ from a whole pass. "
            "Build the stack with causal=True, or pass an attn_mask."
        )
    return cache.length


@torch.fx.wrap
def extend(
    cache: BlockCache | None, key: Tensor, value: Tensor, padding: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Add the new tokens to the cache, and return the keys, values and padding of all tokens so far."""
    if cache is None:
        return key, value, padding
    past = cache.past or Past(key[..., :0, :], value[..., :0, :], None)
    if past.key.shape[:-2] != key.shape[:-2]:
        raise ValueError(
            f"The cache holds [batch, heads] of {tuple(past.key.shape[:-2])}, and the new tokens have "
            f"{tuple(key.shape[:-2])}. Start another batch with new_cache()."
        )
    if padding is not None or past.padding is not None:
        padding = torch.cat([_padding_of(past.key, past.padding), _padding_of(key, padding)], -1)
    cache.past = Past(torch.cat([past.key, key], -2), torch.cat([past.value, value], -2), padding)
    return cache.past


def _padding_of(key: Tensor, given: Tensor | None) -> Tensor:
    return key.new_zeros(*key.shape[:-3], key.shape[-2], dtype=torch.bool) if given is None else given


@contextmanager
def unchanged_on_error(cache: Any) -> Iterator[None]:
    """A call that fails halfway would otherwise leave its tokens in the first blocks' caches."""
    parts = [part for part in cache if isinstance(part, BlockCache)] if isinstance(cache, list) else []
    before = [(part, part.past, part.memory) for part in parts]
    try:
        yield
    except BaseException:
        for part, past, memory in before:
            part.past, part.memory = past, memory
        raise
