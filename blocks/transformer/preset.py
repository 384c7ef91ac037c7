"""The presets: a Transformer block and a stack of them, with our own attention and feed-forward."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..calls import Call, given
from ..checks import check_choice, check_count, check_flag, not_a_tensor
from ..design import DEFAULT_NORM, NormLike, OrderingLike, Site, site_for
from ..layout import wrap_block
from ..stack import Block, Stack
from . import caching
from .caching import BlockCache
from .sublayers import ACTIVATIONS, INITS, CrossAttention, FeedForward, SelfAttention


class TransformerBlock(Block):
    """One Transformer block: self-attention, cross-attention if you ask for it, and a feed-forward.

    It maps `[batch, tokens, dim]` to the same shape, or a design's state to the next. It is called as a
    `TransformerStack` is, except that block i takes `cache[i]`. Its sublayers are called `attention`,
    `cross_attention` and `feed_forward`, and each has its own `SublayerWrapper`.

    The keywords from `dropout` on are those of `SublayerWrapper`. Some orderings need `layer` and `depth`. `bias`,
    `device` and `dtype` apply to the sublayers too.

    Args:
        dim: The number of features of a token, or a `Site`.
        heads: The number of attention heads. It must divide `dim`.
        ordering: A name such as `"post"`, `"pre"` or `"mhc"`, or anything else that `SublayerWrapper` takes.
        norm: A name such as `"layer"` (the default) or `"rms"`, or anything else that `SublayerWrapper` takes.
        causal: Whether a token sees only itself and earlier tokens.
        kv_heads: The number of heads of keys and values, each of which a group of query heads shares. It must divide
            `heads`, which is also the default.
        cross_attention: Whether the block also attends to a `memory`, as the decoder of an encoder-decoder does. That
            sublayer follows `kv_heads` and `qk_norm`, and uses no positions.
        ff_dim: The width of the feed-forward. The default is `4 * dim`.
        activation: `"relu"`, `"gelu"` or `"swiglu"`. SwiGLU has a third matrix, so `ff_dim=8 * dim // 3` gives it as
            many parameters as the others have by default.
        init: `"xavier"` draws each matrix from Xavier's normal distribution, and `"normal"` with a standard deviation
            of 0.02. The ordering's `init_scale` applies on top. Biases start at 0.
        qk_norm: Whether `norm` is applied to each head's queries and keys.
        positions: None, or `"rotary"`. That rotates features i and i + d/2 of each head's queries and keys by the angle
            `position * rotary_base ** (-2 * i / d)`, where d is the width of a head. It comes after `qk_norm`.
        rotary_base: The base in that angle.

    Examples:
        >>> blocks.TransformerBlock(64, heads=4, ordering="pre")(torch.randn(2, 10, 64)).shape
        torch.Size([2, 10, 64])
    """

    attention: nn.Module
    cross_attention: nn.Module
    feed_forward: nn.Module

    def __init__(
        self,
        dim: int | Site,
        heads: int,
        ordering: OrderingLike = "post",
        norm: NormLike = DEFAULT_NORM,
        *,
        causal: bool = False,
        kv_heads: int | None = None,
        cross_attention: bool = False,
        ff_dim: int | None = None,
        activation: str = "relu",
        init: str = "xavier",
        qk_norm: bool = False,
        positions: str | None = None,
        rotary_base: float = 10000.0,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        residual_scale: float | None = None,
        init_scale: float | None = None,
        stream_dtype: torch.dtype | None = None,
        eps: float = 1e-5,
        bias: bool = True,
        backend: str = "auto",
        memory_efficient: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        layer: int | None = None,
        depth: int | None = None,
    ) -> None:
        norms = {"eps": eps, "bias": bias, "backend": backend, "memory_efficient": memory_efficient}
        at = site_for(dim, norm, device=device, dtype=dtype, layer=layer, depth=depth, **norms)
        dim = at.dim
        _check_heads(dim, heads, kv_heads)
        ff_dim = 4 * dim if ff_dim is None else ff_dim
        check_count("ff_dim", ff_dim)
        check_choice("activation", activation, ACTIVATIONS)
        check_choice("init", init, INITS)
        check_flag("causal", causal)
        check_flag("qk_norm", qk_norm)
        if positions is not None:
            _check_rotary(positions, rotary_base, dim // heads)
        count = _count_sublayers(cross_attention)
        options: dict[str, Any] = {"dropout": dropout, "drop_path": drop_path, "stream_dtype": stream_dtype}
        options |= {"residual_scale": residual_scale, "init_scale": init_scale}
        wrappers = wrap_block(at if at.sublayers == count else at.moved_to(sublayers=count), ordering, **options)

        scales = [wrapper.ordering.init_scale for wrapper in wrappers]
        head_norm = partial(at.norm, dim=dim // heads) if qk_norm else None
        base = float(rotary_base) if positions == "rotary" else None
        linear = {"init": init, "bias": at.bias, "device": at.device, "dtype": at.dtype}
        attention = SelfAttention(dim, heads, causal, head_norm, scales[0], base, kv_heads, at.backend, **linear)
        sublayers: dict[str, nn.Module] = {"attention": attention}
        if cross_attention:
            scale = scales[1] if len(scales) > 1 else scales[0]  # A parallel block has one wrapper.
            sublayers["cross_attention"] = CrossAttention(dim, heads, head_norm, scale, kv_heads, **linear)
        sublayers["feed_forward"] = FeedForward(dim, ff_dim, activation, scales[-1], at.backend, **linear)
        super().__init__(sublayers, wrappers)
        self.dim = dim

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_padding_mask: Tensor | None = None,
        cache: BlockCache | None = None,
    ) -> Tensor:
        """The arguments are those of `TransformerStack.forward`. Block i takes `cache[i]` of the stack's cache."""
        _check_input(x, self.dim)
        calls = [Call(self.attention, padding_mask, **given(self.attention, attn_mask=attn_mask, cache=cache))]
        if "cross_attention" in self.names:
            calls.append(Call(self.cross_attention, memory, memory_padding_mask, cache))
        else:
            _refuse_memory(memory, memory_padding_mask)
        calls.append(Call(self.feed_forward))
        return self._run(x, calls)


class TransformerStack(Stack):
    """A Transformer encoder or decoder: a `Stack` of `TransformerBlock`s, without embeddings or an output layer.

    It maps `[batch, tokens, dim]` to the same shape. It needs no `scale_init_()` and refuses it, because each linear
    map's `reset_parameters()` applies the ordering's `init_scale`.

    The keywords from `causal` on are those of `TransformerBlock`. `drop_path` also takes a list with one rate for each
    block. With `stream_dtype`, the result has the input's dtype.

    Args:
        dim: The number of features of a token.
        heads: The number of attention heads. It must divide `dim`.
        depth: The number of blocks.
        ordering: A name such as `"post"`, `"pre"` or `"mhc"`, or anything else that `SublayerWrapper` takes.
        norm: A name such as `"layer"` or `"rms"`, or anything else that `SublayerWrapper` takes.

    Examples:
        >>> stack, x = blocks.TransformerStack(64, heads=4, depth=2, causal=True), torch.randn(2, 10, 64)
        >>> cache = stack.new_cache()
        >>> pieces = [stack(piece, cache=cache) for piece in x.split([7, 1, 2], dim=1)]
        >>> torch.allclose(torch.cat(pieces, dim=1), stack(x), atol=1e-4)
        True
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        depth: int,
        ordering: OrderingLike = "post",
        norm: NormLike = "layer",
        *,
        causal: bool = False,
        kv_heads: int | None = None,
        cross_attention: bool = False,
        ff_dim: int | None = None,
        activation: str = "relu",
        init: str = "xavier",
        qk_norm: bool = False,
        positions: str | None = None,
        rotary_base: float = 10000.0,
        dropout: float = 0.0,
        drop_path: float | Sequence[float] = 0.0,
        residual_scale: float | None = None,
        init_scale: float | None = None,
        stream_dtype: torch.dtype | None = None,
        eps: float = 1e-5,
        bias: bool = True,
        backend: str = "auto",
        memory_efficient: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # A `Stack` takes finished sublayers, and ours are drawn as their block is built.
        check_count("depth", depth)
        place: dict[str, Any] = {"layer": 0, "sublayers": [_count_sublayers(cross_attention)] * depth}
        first = Site(dim, norm, eps, bias, backend, device, dtype, memory_efficient=memory_efficient, **place)
        block = partial(
            TransformerBlock, heads=heads, causal=causal, kv_heads=kv_heads, cross_attention=cross_attention
        )
        block = partial(block, qk_norm=qk_norm, positions=positions, rotary_base=rotary_base, dropout=dropout)
        block = partial(block, ff_dim=ff_dim, activation=activation, init=init)
        block = partial(block, residual_scale=residual_scale, init_scale=init_scale)
        self._build(first, ordering, block, drop_path, stream_dtype)

    def scale_init_(self) -> None:
        raise TypeError("A TransformerStack needs no scale_init_(). Each linear map's reset_parameters() scales it.")

    def new_cache(self) -> list[BlockCache]:
        """Return an empty cache of keys and values, with a part for each block. `cache[0].length` counts its tokens."""
        return [BlockCache() for _ in self.blocks]

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        memory: Tensor | None = None,
        memory_padding_mask: Tensor | None = None,
        cache: list[BlockCache] | None = None,
    ) -> Tensor:
        """Run every block and the final norm.

        Args:
            x: The tokens, of shape `[batch, tokens, dim]`.
            padding_mask: Booleans of shape `[batch, tokens]`, True at padding. It covers only the tokens of `x`,
                because a cache remembers the padding of earlier ones.
            attn_mask: Of shape `[tokens, cached and new tokens]`: True where a token may not look, or floats to add to
                the scores. It may have `[batch * heads]` or `[batch, heads]` before those axes. `causal` still applies.
            memory: What cross-attention reads, of shape `[batch, memory tokens, dim]`.
            memory_padding_mask: Booleans of shape `[batch, memory tokens]`, True at padding.
            cache: The result of `new_cache()`. The tokens of `x` follow those in the cache, and are added to it.
        """
        optional: dict[str, Any] = {
            "attn_mask": attn_mask,
            "memory": memory,
            "memory_padding_mask": memory_padding_mask,
        }
        state, blocks = self._start(x), list(self.blocks)
        with nullcontext() if cache is None else caching.unchanged_on_error(cache):
            for layer, block in enumerate(blocks):
                if cache is not None:
                    optional["cache"] = caching.part_for(cache, layer, len(blocks))
                state = block(state, padding_mask=padding_mask, **given(block, **optional))
            return self._end(state, x)


def _count_sublayers(cross_attention: bool) -> int:
    check_flag("cross_attention", cross_attention)
    return 3 if cross_attention else 2


def _check_heads(dim: int, heads: int, kv_heads: int | None) -> None:
    check_count("heads", heads)
    if dim % heads:
        raise ValueError(f"heads must divide dim={dim}, got {heads}.")
    if kv_heads is not None:
        check_count("kv_heads", kv_heads)
        if heads % kv_heads:
            raise ValueError(f"kv_heads must divide heads={heads}, got {kv_heads}.")


def _check_rotary(positions: str, base: float, head_dim: int) -> None:
    check_choice("positions", positions, ["rotary"])
    if head_dim % 2:
        raise ValueError(f"Rotary positions turn pairs of features, so dim / heads must be even, got {head_dim}.")
    if not 1 <= base < math.inf:
        raise ValueError(f"rotary_base must be finite and at least 1, got {base!r}.")


@torch.fx.wrap
def _check_input(x: Tensor, dim: int) -> None:
    if torch.jit.is_tracing():  # Sizes are tensors there, and comparing them warns.
        return
    if not isinstance(x, Tensor):
        raise not_a_tensor("x", x)
    if x.dim() < 2 or x.shape[-1] != dim:
        raise ValueError(f"x must be [batch, tokens, {dim}], got {tuple(x.shape)}.")


@torch.fx.wrap
def _refuse_memory(memory: Tensor | None, padding_mask: Tensor | None) -> None:
    if memory is not None or padding_mask is not None:
        raise ValueError("memory= and memory_padding_mask= need a block that is built with cross_attention=True.")
