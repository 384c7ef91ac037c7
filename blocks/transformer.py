"""A Transformer block and a stack of them, for every ordering."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .checks import check_choice, check_count, not_a_tensor
from .design import OrderingLike, Site
from .norms import NormLike, norm_builder
from .orderings import Ordering
from .residual import SublayerWrapper, final_norm, resolve
from .sublayers import ACTIVATIONS, INITS, FeedForward, SelfAttention


class TransformerBlock(nn.Module):
    """Self-attention, then feed-forward, each inside a `SublayerWrapper`. Maps [batch, tokens, dim] to the same.

    `ff_dim` defaults to 4 * dim. `init` is "xavier" or "normal" (deviation 0.02), before the ordering's scale.
    `qk_norm` normalizes each head's queries and keys, and `positions="rotary"` then turns them by their place.
    The other options are `SublayerWrapper`'s. In a parallel block `attention_residual` wraps the sum of both.
    """

    def __init__(
        self,
        dim: int,
        heads: int,
        ordering: OrderingLike = "post",
        norm: NormLike = "layer",
        *,
        causal: bool = False,
        ff_dim: int | None = None,
        activation: str = "relu",
        init: str = "xavier",
        qk_norm: bool = False,
        positions: str | None = None,
        rotary_base: float = 10000.0,
        eps: float = 1e-5,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        layer: int | None = None,
        depth: int | None = None,
        residual_scale: float | None = None,
        init_scale: float | None = None,
        bias: bool = True,
        backend: str = "auto",
        device: Any = None,
        dtype: torch.dtype | None = None,
        stream_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_count("dim", dim)
        ff_dim = 4 * dim if ff_dim is None else ff_dim
        check_count("heads", heads)
        check_count("ff_dim", ff_dim)
        if dim % heads:
            raise ValueError(f"heads must divide dim={dim}, got {heads}.")
        check_choice("activation", activation, ACTIVATIONS)
        check_choice("init", init, INITS)
        if positions is not None:
            _check_rotary(positions, rotary_base, dim // heads)
        self.dim = dim
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        wrapping: dict[str, Any] = dict(shared, eps=eps, backend=backend, stream_dtype=stream_dtype)
        wrapping.update(dropout=dropout, drop_path=drop_path, residual_scale=residual_scale, init_scale=init_scale)
        at = Site(dim, norm, eps, bias, backend, device, dtype, layer=layer, depth=depth, sublayer=0)
        step = resolve(ordering, at)
        parallel = isinstance(step, Ordering) and step.parallel
        first = last = SublayerWrapper(dim, lambda _: step, norm, sublayers=1 if parallel else 2, **wrapping)
        if not parallel:
            last = SublayerWrapper(dim, ordering, norm, layer=layer, depth=depth, sublayer=1, **wrapping)
        self.attention_residual, self.feed_forward_residual = first, None if parallel else last

        head_norm = norm_builder(dim // heads, norm, eps, bias, backend, device, dtype) if qk_norm else None
        base = float(rotary_base) if positions == "rotary" else None
        self.attention = SelfAttention(
            dim, heads, causal, head_norm, first.ordering.init_scale, base, init=init, **shared
        )
        self.feed_forward = FeedForward(dim, ff_dim, activation, last.ordering.init_scale, init=init, **shared)

        self.gate = None
        if first.ordering.gate == last.ordering.gate:  # The block owns a shared gate, so that it has one key.
            self.gate = first.gate
            first.gate = last.gate = None

    def reset_parameters(self) -> None:
        if self.gate is not None and (start := self.attention_residual.ordering.gate) is not None:
            nn.init.constant_(self.gate, start)

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        """`padding_mask` is [batch, tokens], True at padding."""
        _check_input(x, self.dim)

        def attend(inner: Tensor) -> Tensor:
            _check_mask(padding_mask, inner)  # Against the tokens, because x may be a design's state.
            return self.attention(inner, padding_mask)

        if self.feed_forward_residual is None:
            return self.attention_residual(x, lambda inner: attend(inner) + self.feed_forward(inner), gate=self.gate)
        x = self.attention_residual(x, attend, gate=self.gate)
        return self.feed_forward_residual(x, self.feed_forward, gate=self.gate)


class TransformerStack(nn.Module):
    """`depth` blocks and the ordering's final norm. It takes `TransformerBlock`'s options, except `layer`.

    With `stream_dtype`, the result has the dtype of the input again.
    """

    restores_dtype = False  # For pickles from before it existed.

    def __init__(
        self,
        dim: int,
        heads: int,
        depth: int,
        ordering: OrderingLike = "post",
        norm: NormLike = "layer",
        *,
        causal: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        check_count("depth", depth)
        self.blocks = nn.ModuleList(
            TransformerBlock(dim, heads, ordering, norm, causal=causal, layer=layer, depth=depth, **options)
            for layer in range(depth)
        )
        norm_options = {name: options[name] for name in options.keys() & {"eps", "bias", "backend", "device", "dtype"}}
        self.final_norm = final_norm(dim, ordering, norm, depth=depth, **norm_options)
        self.restores_dtype = options.get("stream_dtype") is not None

    def forward(self, x: Tensor, padding_mask: Tensor | None = None) -> Tensor:
        stream = x
        for block in self.blocks:
            stream = block(stream, padding_mask=padding_mask)
        y = self.final_norm(stream)
        return y.to(x.dtype) if self.restores_dtype else y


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
def _check_mask(padding_mask: Tensor | None, x: Tensor) -> None:
    if padding_mask is None or torch.jit.is_tracing():
        return
    if not isinstance(padding_mask, Tensor):
        raise not_a_tensor("padding_mask", padding_mask)
    if padding_mask.dtype != torch.bool:
        raise TypeError(f"padding_mask must be bool, True at padding, got {padding_mask.dtype}. Try `mask == 0`.")
    if padding_mask.shape != x.shape[:-1]:
        raise ValueError(
            f"padding_mask must be [batch, tokens], {tuple(x.shape[:-1])}, got {tuple(padding_mask.shape)}."
        )
